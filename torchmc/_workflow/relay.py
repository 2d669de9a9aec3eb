"""Carry results from a spawned or forked worker back to the process that launched it."""

import os
import secrets
import shutil
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, Generic, TypeVar

from torchmc._workflow.ranks import dumps, loads
from torchmc.files import replacing

T = TypeVar("T")


class Relay(Generic[T]):
    """A value that a worker changes on its own copy, and can send to the launching process.

    No code of ours runs in the launcher when its workers end. So a worker leaves the value in a
    private temporary folder, and the launcher picks it up when asked for it. Without workers the
    folder is never made.
    """

    def __init__(self, value: T) -> None:
        self._value = value
        self._launcher = os.getpid()
        self._file = Path(tempfile.gettempdir()) / f"torchmc-{secrets.token_hex(16)}" / "value.pt"
        weakref.finalize(self, _remove, self._file.parent, self._launcher)

    @property
    def in_worker(self) -> bool:
        return os.getpid() != self._launcher

    def latest(self) -> T:
        if not self.in_worker and self._file.exists():
            self._value = loads(self._file.read_bytes())
            self._file.unlink()
        return self._value

    def send(self) -> None:
        """Exactly one worker on each machine should call this."""
        if self.in_worker:
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            with replacing(self._file) as draft:
                draft.write_bytes(dumps(self._value))

    def __getstate__(self) -> dict[str, Any]:
        value = self.latest()
        # An ordinary copy gets a folder of its own.
        return {"_value": value} if get_spawning_popen() is None else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_file" not in state:
            Relay.__init__(self, state["_value"])
        vars(self).update(state)


def _remove(folder: Path, launcher: int) -> None:
    if os.getpid() == launcher:
        shutil.rmtree(folder, ignore_errors=True)

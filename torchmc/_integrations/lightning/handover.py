"""Carry results from spawned or forked workers back to the process that launched them."""

import os
import secrets
import shutil
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from torchmc._integrations.lightning.ranks import dumps, loads
from torchmc.files import replacing


class Handover:
    """Named values which, when a worker sets them, the launching process sees too.

    Under ``ddp_spawn`` and ``ddp_fork`` hooks run on a copy of the callback, and no hook runs in
    the launcher afterwards. So a worker leaves each value in a private temporary folder, and the
    launcher picks it up when asked for it. Other strategies never create the folder.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._launcher = os.getpid()
        self._folder = Path(tempfile.gettempdir()) / f"torchmc-{secrets.token_hex(16)}"
        weakref.finalize(self, _remove, self._folder, self._launcher)

    @property
    def in_worker(self) -> bool:
        return os.getpid() != self._launcher

    def get(self, name: str) -> Any:
        self.pick_up()
        return self._values.get(name)

    def pop(self, name: str) -> Any:
        self.pick_up()
        return self._values.pop(name, None)

    def set(self, name: str, value: Any, *, send: bool = False) -> None:
        """Store ``value``. Exactly one worker on each machine should ``send`` it."""
        self.pick_up()
        self._values[name] = value
        if send and self.in_worker:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with replacing(self._folder / f"{name}.pt") as draft:
                draft.write_bytes(dumps(value))

    def pick_up(self) -> None:
        """In the launcher, take in what workers have sent."""
        if not self.in_worker:
            for file in self._folder.glob("*.pt"):
                self._values[file.stem] = loads(file.read_bytes())
                file.unlink()

    def __getstate__(self) -> dict[str, Any]:
        self.pick_up()
        if get_spawning_popen() is None:
            return {"_values": self._values}  # an ordinary copy gets a folder of its own
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_folder" not in state:
            Handover.__init__(self)
        vars(self).update(state)


def _remove(folder: Path, launcher: int) -> None:
    if os.getpid() == launcher:
        shutil.rmtree(folder, ignore_errors=True)

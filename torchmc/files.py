"""What all that torchmc stores has in common: it is written whole, and has a format version."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft path of the same name, which replaces ``path`` if the block ends cleanly.

    A kill or a full disk leaves the earlier file whole.
    """
    final = Path(path).resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=final.parent, prefix=".draft-") as folder:
        draft = Path(folder) / final.name
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if final.exists():
            shutil.copymode(final, draft)
        draft.replace(final)


def check_version(what: str, found: int, newest: int) -> None:
    """Refuse ``what`` if a later release wrote it."""
    if found > newest:
        raise ValueError(
            f"{what} has format version {found}, and this torchmc reads up to {newest}; "
            "upgrade torchmc"
        )

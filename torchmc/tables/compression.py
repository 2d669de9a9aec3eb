"""A file's bytes, through the compression that its suffix names."""

import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import pyarrow as pa

from torchmc.tables.file_columns import STANDARD_INPUT, TableError

_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
COMPRESSED = (*_ARROW_CODECS, ".xz", ".zip")


def decompressed(path: Path) -> bytes:
    """All that ``path`` holds. It is read once, so it may be a pipe."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".zip":
            return _only_member(path)
        stored = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
        if suffix == ".xz":
            return lzma.decompress(stored)
    # zipfile raises a RuntimeError for a password, or for a method that it lacks.
    except (BadZipFile, RuntimeError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise TableError(path, f"this file cannot be read ({error})") from None
    if suffix in _ARROW_CODECS:
        return pa.input_stream(pa.py_buffer(stored), _ARROW_CODECS[suffix]).read()
    return stored


@contextmanager
def compressing(path: Path) -> Iterator[IO[bytes]]:
    """A stream that writes ``path``."""
    suffix = path.suffix.lower()
    stream: Any
    if suffix == ".zip":
        with (
            ZipFile(path, "w", ZIP_DEFLATED) as archive,
            archive.open(
                path.stem + ".csv" * ("." not in path.stem), "w", force_zip64=True
            ) as stream,
        ):
            yield stream
    elif suffix == ".xz":
        with lzma.open(path, "wb") as stream:
            yield stream
    else:
        with pa.output_stream(path, _ARROW_CODECS.get(suffix)) as stream:
            yield stream


def _only_member(path: Path) -> bytes:
    with ZipFile(path) as archive:
        # macOS adds hidden files of its own to an archive.
        files = [item.filename for item in archive.infolist() if not item.is_dir()]
        names = [name for name in files if not Path(name).name.startswith(".")]
        if len(names) != 1:
            problem = f"expected one file in this archive, not {names!s:.200}; unpack the table"
            raise TableError(path, problem)
        return archive.read(names[0])

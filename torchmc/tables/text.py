"""A text file's lines, and the way back to the same bytes."""

import codecs
import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchmc.tables.arrow_columns import cut_text
from torchmc.tables.compression import compressing, decompressed
from torchmc.tables.file_columns import TableError

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16le",
    codecs.BOM_UTF16_BE: "utf-16be",
}
_NOT_TEXT = "this is not text in UTF-8, Windows-1252 or marked UTF-16"


class EncodedText:
    """A file in UTF-8, UTF-16 or Windows-1252, which may be compressed."""

    def __init__(self, path: Path) -> None:
        stored = decompressed(path)
        self._mark = next(filter(stored.startswith, _MARKS), b"")
        self.encoding = _MARKS.get(self._mark, "utf-8")
        self.utf8 = body = stored.removeprefix(self._mark)
        if not body:
            raise TableError(path, "the file is empty")
        if self.encoding == "utf-8" and b"\0" not in body and not _is_utf8(body):
            _refuse_broken_utf8(path, body)
            self.encoding = "windows-1252"
        if self.encoding != "utf-8":
            try:
                self.utf8 = body.decode(self.encoding).encode()
            except UnicodeDecodeError:
                raise TableError(path, _NOT_TEXT) from None
        if b"\0" in self.utf8:
            raise TableError(path, _NOT_TEXT)

    def lines(self) -> io.TextIOWrapper:
        """The lines, each with its own line ending."""
        return io.TextIOWrapper(io.BytesIO(self.utf8), "utf-8", newline="")

    def write(self, target: Path, lines: Iterable[str]) -> None:
        """Write ``lines`` in this file's encoding, with its byte-order mark if it had one."""
        with compressing(target) as stream:
            stream.write(self._mark)
            with io.TextIOWrapper(stream, self.encoding, newline="") as text:
                text.writelines(lines)


def _is_utf8(body: bytes) -> bool:
    """Decoding would say so too, but only by making a copy."""
    try:
        cut_text(body, np.array([0, len(body)])).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _refuse_broken_utf8(path: Path, body: bytes) -> None:
    """One stray byte in UTF-8 would turn every other accented letter into two wrong ones."""
    text = body.decode("utf-8", "surrogateescape")
    strays = list(re.finditer("[\udc80-\udcff]", text))
    # Windows-1252 seldom makes valid UTF-8 by chance: it takes a pair such as Ã¼.
    if strays and len(re.findall("[^\0-\x7f\udc80-\udcff]", text)) >= len(strays) / 10:
        row = 1 + text.count("\n", 0, strays[0].start())
        problem = "this file is UTF-8, but a byte here is not; mend it, or save the file again"
        raise TableError(path, problem, row=row)

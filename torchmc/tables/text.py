"""A text file's lines, and the way back to the same bytes."""

import codecs
import io
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from bs4.dammit import UnicodeDammit

from torchmc.tables.compression import compressing, decompressed
from torchmc.tables.table import TableError

_ENCODINGS = ["utf-8", "windows-1252", "utf-16le", "utf-16be"]
# It would log the failure that is raised below.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


class TextFile:
    """A file in UTF-8, UTF-16 or Windows-1252, which may be compressed."""

    def __init__(self, path: Path) -> None:
        stored = decompressed(path)
        if stored in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise TableError(path, "the file is empty")
        decoded = UnicodeDammit(stored, user_encodings=_ENCODINGS[:2])
        self.encoding = decoded.original_encoding
        garbled = decoded.contains_replacement_characters or "\0" in (decoded.unicode_markup or "")
        if garbled or self.encoding not in _ENCODINGS:
            raise TableError(path, "this is not text in UTF-8, Windows-1252 or marked UTF-16")
        self._body = decoded.detector.markup
        if self.encoding == "windows-1252":
            _refuse_broken_utf8(path, self._body)
        self._mark = stored[: len(stored) - len(self._body)]

    def lines(self) -> io.TextIOWrapper:
        """The lines, each with its own line ending."""
        return io.TextIOWrapper(io.BytesIO(self._body), self.encoding, newline="")

    def write(self, target: Path, lines: Iterable[str]) -> None:
        """Write ``lines`` in this file's encoding, with its byte-order mark if it had one."""
        with compressing(target) as stream:
            stream.write(self._mark)
            with io.TextIOWrapper(stream, self.encoding, newline="") as text:
                text.writelines(lines)


def _refuse_broken_utf8(path: Path, body: bytes) -> None:
    """One stray byte in UTF-8 would turn every other accented letter into two wrong ones."""
    text = body.decode("utf-8", "surrogateescape")
    strays = list(re.finditer("[\udc80-\udcff]", text))
    # Windows-1252 seldom makes valid UTF-8 by chance: it takes a pair such as Ã¼.
    if strays and len(re.findall("[^\0-\x7f\udc80-\udcff]", text)) >= len(strays) / 10:
        row = 1 + text.count("\n", 0, strays[0].start())
        problem = "this file is UTF-8, but a byte here is not; mend it, or save the file again"
        raise TableError(path, problem, row=row)

"""Find the header among the first rows, and columns in the header."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from torchmc.tables.file_columns import TableError

SEARCHED_ROWS = 100


def loose(name: str) -> str:
    """A name without regard to case, or to how its words are separated."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """Return how many wanted names the likeliest header holds, and its index in ``rows``."""
    names = {loose(name) for name in wanted}

    def likeness(row: Sequence[str]) -> tuple[int, int]:
        found = len(names.intersection(map(loose, row)))
        # A title fills fewer cells than a header. The first may be an index without a name.
        return found, 0 if found else sum(bool(cell.strip()) for cell in row[1:]) + any(row)

    scores = [likeness(row) for row in rows] or [(0, 0)]
    return max(scores)[0], scores.index(max(scores))


def column_positions(path: Path, header: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Map each wanted name, or else every name, to its position in ``header``."""
    names = [name.strip() or f"Unnamed: {index}" for index, name in enumerate(header)]
    spellings = [loose(name) for name in names]
    positions = {}
    for name in wanted or names:
        found = [index for index, other in enumerate(names) if other == name.strip()]
        found = found or [index for index, other in enumerate(spellings) if other == loose(name)]
        if len(found) > 1:
            places = " and ".join(str(index + 1) for index in found)
            raise TableError(path, f"columns {places} share this name; rename one", column=name)
        if not found:
            near = ", ".join(f"{n!r:.40}" for n in get_close_matches(name, names, n=8, cutoff=0))
            raise TableError(path, f"there is no column {name!r}; the nearest are {near}")
        positions[name] = found[0]
    return positions

"""R's ``write.table`` starts each row with its name, and has no header cell for those."""

import re
from collections.abc import Sequence


def has_row_names(header: Sequence[str], rows: Sequence[Sequence[str]], quoted: bool) -> bool:
    """Whether ``rows`` each have a cell more than ``header``, and start with distinct names."""
    rows = [row for row in rows if row]
    if not rows or not all(header) or any(len(row) != len(header) + 1 for row in rows):
        return False
    names = {row[0] for row in rows}
    # A delimiter at the end of each line, or a decimal comma, also makes a cell more.
    return (
        any(row[-1].strip() for row in rows)
        and (quoted or len(header) > 1)
        and len(names) == len(rows) > 1
        and not any(re.fullmatch(r"0([.,]\d+)?", name) for name in names)
    )

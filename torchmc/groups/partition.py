"""What splitting one column gives."""

from typing import Any, NamedTuple

import numpy as np


class Partition(NamedTuple):
    """Disjoint parts of one column: each has a name and tests, and ``codes (N,)`` index them."""

    column: str
    parts: list[tuple[str, dict[str, Any]]]
    codes: np.ndarray  # len(parts) for a row in no part
    may_be_codes: bool = False  # whole numbers that were taken for amounts

"""What the rows with one level, or in one range, of a column are called."""

import math
from typing import Any

import numpy as np

from torchmc.groups.columns import as_level

WEEKDAYS = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"
MONTHS = "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"


def name_level(column: str, level: Any) -> str:
    return f"{column} is missing" if level is None else f"{column}={level}"


def name_range(column: str, low: float, high: float, of_dates: bool = False) -> str:
    """Closed on the left. Dates are given in seconds.

    >>> name_range("age", 30.0, 60), name_range("day", -math.inf, 86_400, of_dates=True)
    ('30<=age<60', 'day<1970-01-02')
    """
    spell = spell_date if of_dates else as_level
    if low == -math.inf:
        return column if high == math.inf else f"{column}<{spell(high)}"
    return (
        f"{column}>={spell(low)}" if high == math.inf else f"{spell(low)}<={column}<{spell(high)}"
    )


def spell_date(seconds: float) -> Any:
    return as_level(np.datetime64(round(seconds), "s"))

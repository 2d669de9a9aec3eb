"""Features as one matrix of numbers, with what each of its columns stands for."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from torch import Tensor

MAX_FEATURES = 4096
CALENDAR = "month", "weekday", "hour"

# "embedding" is a coordinate of a tensor, and "code" the levels of a column of whole numbers.
Kind = Literal["number", "embedding", "date", "category", "code"]


class Feature(NamedTuple):
    """A date is in seconds since 1970, and a level is its place in ``levels``. NaN is a gap, or a
    level that is not among them.
    """

    name: str
    kind: Kind
    levels: tuple[object, ...] = ()

    @property
    def has_levels(self) -> bool:
        return self.kind in ("category", "code")


@dataclass(frozen=True)
class Features:
    """``(M, C)`` values, and ``(N,)`` which of them each row has, so taking rows copies none."""

    values: Tensor
    columns: tuple[Feature, ...]
    row: Tensor

    def take(self, index: Tensor | slice) -> Self:
        return replace(self, row=self.row[index])

    def of(self, index: Tensor | slice) -> Tensor:
        """``(n, C)`` float64 values of some rows."""
        return self.values.index_select(0, self.row[index]).double()


def calendar(seconds: Tensor) -> list[Tensor]:
    """The month (1 to 12), weekday (Monday is 0) and hour of float64 seconds since 1970.

    Years are counted from March, so that a leap day comes last. Then 400 years are four centuries
    of 36,524.25 days, a century is years of 365.25, and a year is months of 30.6, rounded down.

    >>> import torch
    >>> [part.item() for part in calendar(torch.tensor([951_829_200.0], dtype=torch.float64))]
    [2.0, 1.0, 13.0]
    """

    def remainder(number: Tensor, period: int) -> Tensor:  # ONNX's own keeps the number's sign
        return number - (number / period).floor() * period

    days = (seconds / 86_400).floor()
    of_century = (remainder(4 * (days + 719_468) + 3, 146_097) / 4).floor()  # from 1 March 0
    of_year = (remainder(4 * of_century + 3, 1461) / 4).floor()
    month = remainder(((5 * of_year + 2) / 153).floor() + 2, 12) + 1
    return [month, remainder(days + 3, 7), remainder((seconds / 3600).floor(), 24)]

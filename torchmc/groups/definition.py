"""The ``Groups`` class: settings in, named conditions fitted once, membership out."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.arguments import MAX_GROUPS
from torchmc.files import check_version
from torchmc.groups.column_splitting import automatically, by_levels, by_quantiles, by_ranges, cross
from torchmc.groups.columns import Column, as_level, read_columns
from torchmc.groups.conditions import Condition, evaluate, parse
from torchmc.groups.periods import CYCLES, PERIODS, by_dates

FORMAT_VERSION = 1
MAX_DEPTH = 4
MAX_COMBINATIONS = 20_000  # sets of columns to intersect
MAX_CELLS = 2**33  # rows times groups in one call; each takes a byte


class Guessed(UserWarning):
    """Numbers that look like codes were cut into quartiles."""


class Unassigned(UserWarning):
    """Some rows are in none of a column's groups."""


class Groups:
    """Named, overlapping groups from the columns of a data frame or a mapping.

    ``fit`` settles the groups once. Calling the object then gives ``(N, G)`` boolean membership
    with the same columns on any data: missing is a level, and an unseen level joins no group,
    with a warning.

    Args:
        columns: Split by what they hold: a number with more than 20 distinct values into
            quartiles, as many dates into periods, anything else into its levels. ``"day:month"``
            asks for months; so do ``day``, ``quarter``, ``year``, ``weekday`` and ``hour``.
        levels: Columns split into their levels, whatever they hold.
        ranges: Edges at which to cut a number or a date, as in ``{"age": [30, 60]}``.
        quantiles: How many ranges of equal size to cut a number into, as in ``{"income": 5}``.
        conditions: Groups by name, as in ``{"young women": {"sex": "F", "age": {"<": 30}}}``.
            A test is a value, a list of values, or a mapping from ``==``, ``!=``, ``in``,
            ``not in``, ``<``, ``<=``, ``>``, ``>=`` or ``contains`` to its operand. Dates
            are ordered by a date, and have a ``month``, ``weekday`` and ``hour``. All tests
            must hold; of a list of such conditions, any one. These groups come last, are always
            kept, are not intersected, and need no ``fit``.
        depth: Also intersect the splits of up to this many columns.
        min_size: Leave out splits and intersections with fewer rows than this at ``fit``.
            A value below 1 is a share of the rows.

    Attributes:
        guessed: The ``columns`` of whole numbers that ``fit`` took for amounts rather than codes.

    >>> people = {"sex": ["F", "M", "F"], "age": [25, 40, 70]}
    >>> groups = Groups(["sex"], ranges={"age": [60]}).fit(people)
    >>> groups.names
    ['sex=F', 'sex=M', 'age<60', 'age>=60']
    >>> groups({"sex": ["M", "F"], "age": [61, 30]}).int().tolist()
    [[0, 1, 0, 1], [1, 0, 1, 0]]
    """

    def __init__(
        self,
        columns: Iterable[str] = (),
        *,
        levels: Iterable[str] = (),
        ranges: Mapping[str, Sequence[Any]] | None = None,
        quantiles: Mapping[str, int] | None = None,
        conditions: Mapping[str, Any] | None = None,
        depth: int = 1,
        min_size: float = 1,
    ) -> None:
        splits: list[tuple[str, str, Any]] = [
            *map(_unless_a_period, _names(columns)),
            *((name, "levels", None) for name in _names(levels)),
            *((str(c), "ranges", _edges(c, edges)) for c, edges in (ranges or {}).items()),
            *((str(c), "quantiles", _count(c, count)) for c, count in (quantiles or {}).items()),
        ]
        # A column named twice keeps its first place and takes the more explicit split.
        self._splits = {name: (kind, setting) for name, kind, setting in splits}
        dated = [name for name, kind, _ in splits if kind == "dates"]
        if len(set(dated)) < len(dated):
            raise ValueError(f"a column of dates can be split in one way only, not as in {dated}")
        self._explicit = {str(name): parse(name, c) for name, c in (conditions or {}).items()}
        if not self._splits and not self._explicit:
            raise ValueError("name at least one column or condition")
        if depth not in range(1, MAX_DEPTH + 1):
            raise ValueError(f"depth must be a whole number from 1 to {MAX_DEPTH}, not {depth!r}")
        if not 0 <= min_size < math.inf:
            raise ValueError(f"min_size must be a number of rows or a share, not {min_size!r}")
        crossings = sum(math.comb(len(self._splits), size) for size in range(1, depth + 1))
        if crossings > MAX_COMBINATIONS:
            raise ValueError(
                f"{len(self._splits)} columns to depth {depth} make {crossings:,} sets of columns, "
                f"and the limit is {MAX_COMBINATIONS:,}. Name fewer columns or lower the depth."
            )
        self.depth, self.min_size = depth, min_size
        self.guessed: list[str] = []
        self._covering: dict[str, list[int]] = {}  # columns' groups that held every row at `fit`
        self._conditions = None if self._splits else self._collect(iter(()))

    def fit(self, table: Any) -> Self:
        """Find the levels, quantiles and intersections in ``table``. A refit forgets."""
        if not self._splits:
            return self
        columns = read_columns(table, list(self._splits))
        rows = len(next(iter(columns.values())).data)
        if rows == 0:
            raise ValueError("groups cannot be fitted on a table with no rows")
        share = round(self.min_size * rows, 6)
        min_rows = max(1, math.ceil(share if self.min_size < 1 else self.min_size))
        split = {
            "auto": lambda column, _: automatically(column, min_rows),
            "levels": lambda column, _: by_levels(column, min_rows),
            "dates": by_dates,
            "ranges": by_ranges,
            "quantiles": by_quantiles,
        }
        parts = [split[kind](columns[c], setting) for c, (kind, setting) in self._splits.items()]
        self._conditions = self._collect(
            (name, [clause])
            for size in range(1, self.depth + 1)
            for crossed in combinations(parts, size)
            for name, clause in cross(crossed, min_rows)
        )
        self._covering, start = {}, 0
        for part in parts:
            sizes = np.bincount(part.codes, minlength=len(part.parts))[: len(part.parts)]
            stop = start + int((sizes >= min_rows).sum())
            if sizes[sizes >= min_rows].sum() == rows:
                self._covering[part.column] = [start, stop]
            start = stop
        self.guessed = [part.column for part in parts if part.may_be_codes]
        for name in self.guessed:
            _warn_of_codes(columns[name])
        return self

    def __call__(self, table: Any) -> Tensor:
        """Membership of each row of ``table`` in each group: ``(N, G)`` booleans on the CPU."""
        columns = read_columns(table, self.columns)
        rows = len(next(iter(columns.values())).data)
        if rows * len(self) > MAX_CELLS:
            raise ValueError(
                f"{rows:,} rows in {len(self):,} groups would take {rows * len(self) >> 30} GiB, "
                f"and the limit is {MAX_CELLS >> 30}. Use fewer groups, or fewer rows at a time."
            )
        members = torch.from_numpy(evaluate(list(self.conditions.values()), columns))
        for name, outside in self.unassigned(members).items():
            value = columns[name].data[outside[0]]
            value = value if columns[name].values is None else columns[name].values[value]
            problem = (
                f"column {name!r}: {len(outside):,} of the rows are in none of its groups, such as "
                f"{as_level(value)!r:.60} in row {outside[0]}. GroupSplines gives them the average "
                "of those groups' corrections."
            )
            warnings.warn(problem, Unassigned, stacklevel=2)
        return members

    def unassigned(self, members: Tensor) -> dict[str, np.ndarray]:
        """By column, the rows of ``members`` whose level, or gap, was not there at ``fit``."""
        parts = {name: members.numpy()[:, slice(*ends)] for name, ends in self._covering.items()}
        return {
            name: np.flatnonzero(~part.any(1))
            for name, part in parts.items()
            if np.count_nonzero(part) < len(part)
        }

    @property
    def is_fitted(self) -> bool:
        return self._conditions is not None

    @property
    def conditions(self) -> dict[str, Condition]:
        """Each group's name and its condition, spelled out, in the order of the columns."""
        if self._conditions is None:
            raise RuntimeError("these Groups are not fitted; call fit(table) first")
        return self._conditions

    @property
    def names(self) -> list[str]:
        """The G names, such as ``"job=retired & age>=60"``."""
        return list(self.conditions)

    @property
    def columns(self) -> list[str]:
        """The columns that a table must have."""
        conditions = (self._conditions or self._explicit).values()
        tested = (column for condition in conditions for clause in condition for column in clause)
        return list(dict.fromkeys([*(() if self._conditions else self._splits), *tested]))

    def to_dict(self) -> dict[str, Any]:
        """The fitted groups, ready for JSON."""
        groups = [{"name": name, "any": parse(name, c)} for name, c in self.conditions.items()]
        return {"format_version": FORMAT_VERSION, "groups": groups, "covering": self._covering}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Restore the result of ``to_dict``. The groups are final: ``fit`` leaves them alone."""
        try:
            check_version("this set of groups", stored["format_version"], FORMAT_VERSION)
            groups = cls(conditions={group["name"]: group["any"] for group in stored["groups"]})
            groups._covering = dict(stored.get("covering", _named_as_levels(groups)))
            return groups
        except (KeyError, TypeError) as error:
            raise ValueError(f"not the result of Groups.to_dict(): {error!r}") from error

    def __len__(self) -> int:
        return len(self.conditions)

    def __bool__(self) -> bool:
        return True  # otherwise truth would ask for the length, which needs a fit

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Groups) or None in (self._conditions, other._conditions):
            return self is other
        return list(self.conditions.items()) == list(other.conditions.items())

    def __repr__(self) -> str:
        if self._conditions is None:
            return f"Groups({list(self._splits)}, not fitted)"
        guess = f", with {self.guessed} taken for amounts" if self.guessed else ""
        return f"Groups({len(self)} from {self.columns}{guess})"

    def _collect(self, found: Iterator[tuple[str, Condition]]) -> dict[str, Condition]:
        conditions: dict[str, Condition] = {}
        for source in (found, self._explicit.items()):
            for name, condition in source:
                if name in conditions:
                    raise ValueError(f"two groups would be called {name!r}; rename one")
                if len(conditions) == MAX_GROUPS:
                    raise ValueError(
                        f"there would be more than {MAX_GROUPS:,} groups, which is the limit. "
                        "Name fewer columns, lower the depth or raise the minimum size."
                    )
                conditions[name] = condition
        if not conditions:
            raise ValueError(f"no group reaches the minimum size of {self.min_size}")
        return conditions


def _named_as_levels(groups: Groups) -> dict[str, list[int]]:
    """For groups that were stored without saying which of them split a column."""
    found: dict[str, list[int]] = {}
    for index, (name, (clause, *_)) in enumerate(groups.conditions.items()):
        column, *others = clause
        if not others and (
            name.startswith(f"{column}=") or (column in found and name == f"{column} is missing")
        ):
            found.setdefault(column, [index, index])[1] = index + 1
    return found


def _warn_of_codes(column: Column) -> None:
    """Whole numbers that are all as long, and repeat, are more often codes than amounts."""
    numbers = column.as_numbers()
    distinct = np.unique(numbers[np.isfinite(numbers)])
    digits = {len(f"{number:.0f}") for number in distinct[[0, -1]]}
    if distinct[0] >= 100 and len(digits) == 1 and 5 * len(distinct) < len(numbers):
        problem = (
            f"column {column.name!r} was taken for an amount and cut into quartiles. If it holds "
            "codes, name it under levels; if not, naming it under quantiles ends this warning."
        )
        warnings.warn(problem, Guessed, stacklevel=3)


def _unless_a_period(name: str) -> tuple[str, str, str | None]:
    column, _, kind = name.rpartition(":")
    return (
        (column, "dates", kind) if column and kind in (*PERIODS, *CYCLES) else (name, "auto", None)
    )


def _names(columns: Iterable[str]) -> list[str]:
    if isinstance(columns, Mapping):
        raise TypeError("columns is a list of names; pass named groups as conditions={...}")
    return [columns] if isinstance(columns, str) else [str(name) for name in columns]


def _edges(column: str, edges: Sequence[Any]) -> list[Any]:
    found = [as_level(edge) for edge in edges]
    kind: Any = str if Column({column: found}, column).is_dates() else int | float
    numbers = sorted({edge for edge in found if isinstance(edge, kind)})  # type: ignore[type-var]
    if found != numbers or not 0 < len(numbers) < MAX_GROUPS:
        raise ValueError(
            f"the edges of {column!r} must be 1 to {MAX_GROUPS - 1:,} finite, increasing numbers "
            "or dates"
        )
    return numbers


def _count(column: str, count: int) -> int:
    if count not in range(2, MAX_GROUPS + 1):
        raise ValueError(f"{column!r} can be cut into 2 to {MAX_GROUPS:,} quantiles, not {count!r}")
    return int(count)

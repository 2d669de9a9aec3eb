"""Conditions on columns. They are plain data, and nothing in them is ever run."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import torch

from torchmc._inputs.features import CALENDAR, calendar
from torchmc.groups.columns import FIRST_MARKS, NO_NUMBER, Column, as_level

Clause = dict[str, dict[str, Any]]  # {column: {operator: operand}}, all of which must hold
Condition = list[Clause]  # any of which must hold

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS = ("==", "!=", "in", "not in", *_ORDERINGS, "contains", *CALENDAR)
_CALENDAR_VALUES = {"month": range(1, 13), "weekday": range(7), "hour": range(24)}
_COLLECTIONS = (list, tuple, set, frozenset, range, np.ndarray)
_BLOCK_CELLS, _BLOCK_GROUPS = 2**20, 64


def parse(name: str, condition: Any) -> Condition:
    """Check a condition as a user wrote it, and spell out its short forms.

    >>> parse("young women", {"sex": "F", "age": {"<": 30}})
    [{'sex': {'in': ['F']}, 'age': {'<': 30}}]
    """
    clauses = condition if isinstance(condition, list | tuple) else [condition]
    if not clauses or not all(isinstance(clause, Mapping) and clause for clause in clauses):
        raise ValueError(
            f"group {name!r}: a condition maps columns to tests, as in "
            f"{{'sex': 'F', 'age': {{'<': 30}}}}, or is a list of such; got {condition!r}"
        )
    return [
        {
            str(column): _parse_tests(f"group {name!r}, column {column!r}", tests)
            for column, tests in clause.items()
        }
        for clause in clauses
    ]


def _parse_tests(place: str, tests: Any) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for test, operand in (tests if isinstance(tests, Mapping) else {"in": tests}).items():
        if test not in _OPERATORS:
            raise ValueError(f"{place}: {test!r} is not one of {', '.join(_OPERATORS)}")
        if test in _ORDERINGS:
            parsed[test] = as_level(operand)
            if not (isinstance(parsed[test], int | float) or _as_date(operand).is_dates()):
                raise ValueError(
                    f"{place}: {test} needs a finite number or a date such as 2027-01-31, not "
                    f"{operand!r}"
                )
        elif test in CALENDAR:
            allowed = _CALENDAR_VALUES[test]
            parsed[test] = list(
                map(as_level, operand if isinstance(operand, _COLLECTIONS) else [operand])
            )
            if not all(value in allowed for value in parsed[test]):
                raise ValueError(
                    f"{place}: {test} takes {allowed[0]} to {allowed[-1]}, not {operand!r}"
                )
        elif test == "contains":
            if not isinstance(operand, str) or not operand:
                raise ValueError(f"{place}: contains needs some text, not {operand!r}")
            parsed[test] = operand
        else:
            test = {"==": "in", "!=": "not in"}.get(test, test)
            if test in parsed:
                raise ValueError(f"{place}: give the values for {test!r} as one list")
            operands = operand if isinstance(operand, _COLLECTIONS) else [operand]
            if isinstance(operands, set | frozenset):
                operands = sorted(operands, key=str)
            parsed[test] = [as_level(value) for value in operands]
    if not parsed:
        raise ValueError(f"{place}: there is no test")
    return parsed


def _as_date(operand: Any) -> Column:
    return Column({"date": [as_level(operand)]}, "date")


def tests_dates(test: str, operand: Any) -> bool:
    return test in CALENDAR or (test in _ORDERINGS and isinstance(operand, str))


def evaluate(conditions: Sequence[Condition], columns: Mapping[str, Column]) -> np.ndarray:
    """Say which of the N rows meet each of the G conditions, as ``(N, G)`` booleans."""
    # Intersections repeat their parents' tests, so each distinct test is numbered and run once.
    numbers: dict[str, int] = {}
    tests: list[tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]] = []

    def number(column: str, test: str, operand: Any) -> int:
        key = repr((column, test, operand))
        if key not in numbers:
            numbers[key] = len(tests)
            if tests_dates(test, operand):
                tests.append((columns[column].as_seconds(), partial(_test_dates, test, operand)))
            else:
                tests.append((columns[column].data, _prepare(columns[column], test, operand)))
        return numbers[key]

    plans = [
        [[number(c, *test) for c in clause for test in clause[c].items()] for clause in condition]
        for condition in conditions
    ]
    rows = len(next(iter(columns.values())).data)
    members = np.zeros((rows, len(plans)), dtype=bool)
    # Tiles, so that many groups do not mean short runs of rows and a Python call for each.
    step = _BLOCK_CELLS // _BLOCK_GROUPS
    for first, start in product(range(0, len(plans), _BLOCK_GROUPS), range(0, rows, step)):
        some, run = plans[first : first + _BLOCK_GROUPS], slice(start, start + step)
        needed = {t for plan in some for clause in plan for t in clause}
        passed = {t: tests[t][1](tests[t][0][run]) for t in needed}
        block = [
            reduce(operator.or_, (reduce(operator.and_, (passed[t] for t in c)) for c in plan))
            for plan in some
        ]
        _put_transposed(members[run, first : first + _BLOCK_GROUPS], np.stack(block))
    return members


def _put_transposed(zeros: np.ndarray, tile: np.ndarray) -> None:
    if 32 * np.count_nonzero(tile) < tile.size:  # as for the levels of a column with thousands
        zeros.T[np.divmod(np.flatnonzero(tile), tile.shape[1])] = True
    else:
        zeros[:] = tile.T


def _prepare(column: Column, test: str, operand: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a run of ``column.data`` to the rows that pass."""
    if column.values is None:
        return lambda numbers: _test_numbers(column.name, numbers, test, operand)
    if test in _ORDERINGS:
        passes = _ORDERINGS[test](column.numbers, operand)
    elif test == "contains":
        passes = [isinstance(value, str) and operand in value for value in column.values]
    else:
        wanted = set(operand)
        if wanted >= {None, *FIRST_MARKS}:  # a missing amount, however it is marked
            wanted.update(NO_NUMBER)
        passes = [(level in wanted) == (test == "in") for level in column.levels]
    return np.asarray(passes, dtype=bool).take


def _test_dates(test: str, operand: Any, seconds: np.ndarray) -> np.ndarray:
    if test in _ORDERINGS:
        return _ORDERINGS[test](seconds, _as_date(operand).as_seconds())
    return np.isin(calendar(torch.from_numpy(seconds))[CALENDAR.index(test)].numpy(), operand)


def _test_numbers(name: str, numbers: np.ndarray, test: str, operand: Any) -> np.ndarray:
    if test in _ORDERINGS:
        return _ORDERINGS[test](numbers, operand)
    if test == "contains":
        if not np.isnan(numbers).all():  # a batch with no text at all may arrive as NaN
            raise ValueError(f"column {name!r} holds numbers, and contains needs text")
        operand = []
    found = np.zeros(len(numbers), dtype=bool)
    for level in operand:
        if level is None:
            found |= np.isnan(numbers)
        elif not isinstance(level, str):
            found |= numbers == level
        elif level in ("inf", "-inf"):
            found |= numbers == float(level)
    return ~found if test == "not in" else found

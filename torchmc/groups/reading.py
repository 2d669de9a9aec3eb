"""``groups`` as users hold them: membership, ids, or a table that brings its names."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from torchmc.groups.columns import Column, all_columns
from torchmc.groups.definition import Groups
from torchmc.groups.frames import is_table

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Grouping(NamedTuple):
    """What torchmc's mathematics takes as ``groups``; their names; and what made them."""

    members: Any
    names: Sequence[str] | None = None
    definition: Groups | None = None


def read_groups(groups: Any, names: Sequence[str] | None = None) -> Grouping:
    """A table of only booleans, or 0 and 1, is membership. Any other is split by ``Groups``."""
    if not is_table(groups) or (names is not None and are_ids(groups)):
        return Grouping(groups, names)
    if not (columns := all_columns(groups)):
        return Grouping(None, names)
    if all(map(_is_membership, columns.values())):
        definition = Groups(conditions={name: {name: True} for name in columns})
    else:
        definition = Groups(list(columns)).fit(groups)
        if names is not None:
            raise ValueError("a table of raw columns names its own groups; leave out group_names")
    return Grouping(definition(groups), definition.names if names is None else names, definition)


def members_by(definition: Groups | None, groups: Any) -> Any:
    """For later rows, whose groups must be those that were settled before."""
    if not is_table(groups):
        return groups
    if definition is not None and not (
        are_ids(groups) and str(groups.name) not in definition.columns
    ):
        return definition(groups)
    if are_ids(groups):
        return groups
    if not all(map(_is_membership, all_columns(groups).values())):
        raise ValueError(
            "groups is a table of raw columns, and nothing here says how to split them; pass "
            "torchmc.Groups(columns).fit(table)(table)"
        )
    return read_groups(groups).members


def taking_tables(function: Callable[Arguments, Result], place: int) -> Callable[Arguments, Result]:
    """The function, whose argument ``groups`` at this place may now be a table."""

    @wraps(function)
    def reading(*given: Any, **named: Any) -> Result:
        if len(given) > place:
            given = (*given[:place], read_groups(given[place]).members, *given[place + 1 :])
        elif "groups" in named:
            named["groups"] = read_groups(named["groups"]).members
        return function(*given, **named)

    reading.__module__ = "torchmc.functional"  # where pickle will look for it
    return reading


def are_ids(groups: Any) -> bool:
    """A pandas series of integers, which is the groups' numbers where those are known."""
    return getattr(groups, "ndim", 0) == 1 and getattr(groups.dtype, "kind", "O") in "iu"


def _is_membership(column: Column) -> bool:
    if column.values is None:
        return column.data.dtype == bool or bool(np.isin(column.data, (0, 1)).all())
    return not column.is_category and len(column.values) <= 2 and {*column.levels} <= {0, 1}

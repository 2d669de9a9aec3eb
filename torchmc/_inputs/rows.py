"""The one place where arguments are converted and checked."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_GROUPS = 4096
MAX_BINS = 1000
MAX_WEIGHT = 1e12

ArrayLike = Any  # a tensor, a NumPy array, a pandas column or a list

# What a value check can find, two to an argument: NaN, then a value out of range.
FAULTS = (
    "probs contains NaN",
    "probs must lie in [0, 1]; if these are logits, pass torch.sigmoid(logits)",
    "target contains NaN",
    "target must lie in [0, 1]; for more than two classes see torchmc.functional.top_label",
    "groups contains NaN",
    "groups must be 0/1 membership of shape (N, G), or ids from 0 to G - 1 of shape (N,)",
    "weight contains NaN",
    f"weight must lie between 0 and {MAX_WEIGHT:g}",
)
Flags = tuple[Tensor | bool, ...]
_SOUND = (False, False)


class Rows(NamedTuple):
    """Checked rows on one device: ``(N,)`` score, target and weight, ``(N, G)`` boolean groups."""

    score: Tensor
    target: Tensor
    groups: Tensor
    weight: Tensor | None

    def take(self, index: Tensor | slice) -> "Rows":
        score, target, groups, weight = self

        def taken(column: Tensor) -> Tensor:  # index_select is several times quicker than indexing
            return column[index] if isinstance(index, slice) else column.index_select(0, index)

        return Rows(
            taken(score), taken(target), taken(groups), weight if weight is None else taken(weight)
        )

    def in_float64(self) -> "Rows":
        weight = None if self.weight is None else self.weight.double()
        return Rows(self.score.double(), self.target.double(), self.groups, weight)

    def weight_or_ones(self) -> Tensor:
        return torch.ones_like(self.target) if self.weight is None else self.weight

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight


def as_tensor(values: ArrayLike, name: str, device: torch.device | None = None) -> Tensor:
    """``values`` as a detached tensor. Python floats keep their 64 bits."""
    if isinstance(values, Tensor):
        values = values.detach() if values.requires_grad else values
        return values if device in (None, values.device) else values.to(device)
    import numpy as np

    try:
        return torch.as_tensor(np.require(values, requirements=["C", "W"]), device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers or booleans only") from error


def as_column(
    values: ArrayLike, name: str, rows: int | None = None, device: torch.device | None = None
) -> Tensor:
    """``(N,)`` or ``(N, 1)`` values as ``(N,)``."""
    column = as_tensor(values, name, device)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1 or (rows is not None and column.shape[0] != rows):
        expected = "(N,)" if rows is None else f"({rows},), one value a row"
        raise ValueError(f"{name} must have shape {expected}, not {tuple(column.shape)}")
    return column


def result_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def refuse_nan_logits(logits: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and logits.numel() and logits.max().isnan():
        raise ValueError("logits contains NaN (or a row whose classes are all infinite alike)")
    return logits


def as_binary_logits(logits: Tensor) -> Tensor:
    """``(N,)``, ``(N, 1)`` or ``(N, 2)`` logits as the ``(N,)`` log odds of label 1."""
    if logits.ndim == 2 and logits.shape[1] > 2:
        raise ValueError(
            f"logits has {logits.shape[1]} classes, and this is a binary head; "
            "use MulticlassTemperatureScaling() or TopLabel(head)"
        )
    if logits.ndim not in (1, 2) or (logits.ndim == 2 and logits.shape[1] == 0):
        raise ValueError(
            f"logits must have shape (N,), (N, 1) or (N, 2), not {tuple(logits.shape)}"
        )
    logits = logits.to(result_dtype(logits))
    if logits.ndim == 1:
        return logits
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def check_count(name: str, value: int, most: int) -> int:
    if not isinstance(value, Integral) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return int(value)


def _range_faults(values: Tensor, top: float) -> Flags:
    if values.dtype == torch.bool or values.numel() == 0:
        return _SOUND
    ends = (values if values.dtype.is_signed else values.long()).aminmax()
    # Python numbers are quicker, but reading them off another device would wait for it.
    low, high = (end.item() if values.is_cpu else end.double() for end in ends)
    return high != high, (low < 0) | (high > top)


def _membership(groups: Tensor, rows: int, num_groups: int | None) -> tuple[Tensor, Flags]:
    is_integer = not groups.is_floating_point() and groups.dtype != torch.bool
    if groups.ndim == 1 and is_integer and num_groups and groups.shape[0] == rows:
        ids = groups.long()
        member = ids[:, None] == torch.arange(num_groups, device=ids.device)
        return member, () if torch.compiler.is_compiling() else _range_faults(ids, num_groups - 1)
    if groups.ndim != 2 or groups.shape[0] != rows:
        raise ValueError(
            f"groups must have shape ({rows}, G), one column of 0/1 membership a group, "
            f"not {tuple(groups.shape)}; torchmc.Groups builds it from columns"
        )
    if num_groups is not None and groups.shape[1] != num_groups:
        raise ValueError(f"groups has {groups.shape[1]} columns, but {num_groups} are expected")
    if groups.shape[1] > MAX_GROUPS + 1:  # room for the whole population as one more
        raise ValueError(f"groups has {groups.shape[1]:,} columns; the limit is {MAX_GROUPS:,}")
    member = groups.bool()
    if groups.dtype == torch.bool or torch.compiler.is_compiling():
        return member, _SOUND
    return member, (groups.isnan().any(), (groups != member).any())


def raise_faults(faults: Flags, messages: tuple[str, ...] = FAULTS) -> None:
    for found, message in zip(faults, messages, strict=False):
        if found:
            raise ValueError(message)


def as_groups(groups: ArrayLike, rows: int, num_groups: int | None = None) -> Tensor:
    """``(N, G)`` boolean membership. With ``num_groups``, integer ids ``(N,)`` work too."""
    if groups is None:
        if num_groups:
            raise ValueError(f"groups is missing; expected shape ({rows}, {num_groups})")
        return torch.zeros(rows, 0, dtype=torch.bool)
    member, faults = _membership(as_tensor(groups, "groups"), rows, num_groups)
    raise_faults(faults, FAULTS[4:])
    return member


def name_groups(names: Sequence[str] | None, num_groups: int) -> list[str]:
    if names is None:
        return [f"group {index}" for index in range(num_groups)]
    if isinstance(names, str) or len(names) != num_groups:
        raise ValueError(f"group_names must list one name for each of the {num_groups} groups")
    return [str(name) for name in names]


def with_everyone(groups: Tensor) -> Tensor:
    """``(N, G + 1)`` membership whose last column is the whole population."""
    return torch.cat([groups, groups.new_ones(groups.shape[0], 1)], 1)


def unchecked_rows(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike,
    weight: ArrayLike,
    num_groups: int | None = None,
) -> tuple[Rows, Flags]:
    """Rows with shapes checked, and a flag for each of ``FAULTS``. Never waits for the device.

    Without groups, the whole population is the one group.
    """
    probs = as_column(probs, "probs")
    rows, device = probs.shape[0], probs.device
    target = as_column(target, "target", rows, device)
    if groups is None:
        if num_groups not in (None, 1):
            as_groups(None, rows, num_groups)
        groups = torch.ones(rows, 1, dtype=torch.bool, device=device)
    member, group_faults = _membership(as_tensor(groups, "groups", device), rows, num_groups)
    weight = None if weight is None else as_column(weight, "weight", rows, device)
    faults = (
        *_range_faults(probs, 1),
        *_range_faults(target, 1),
        *group_faults,
        *(_SOUND if weight is None else _range_faults(weight, MAX_WEIGHT)),
    )
    return Rows(probs, target, member, weight), faults


def scored_rows(probs: ArrayLike, target: ArrayLike, groups: ArrayLike, weight: ArrayLike) -> Rows:
    """Checked rows whose score is a probability; weights are scaled to a maximum of 1."""
    rows, faults = unchecked_rows(probs, target, groups, weight)
    raise_faults(faults)
    if rows.weight is None or not rows.weight.any():
        return rows
    weight = rows.weight.double()
    return rows._replace(weight=weight / weight.max())


def drop_weightless(rows: Rows) -> Rows:
    """The rows that count, in float64."""
    if rows.weight is not None and not rows.weight.all():
        rows = rows.take(rows.weight.nonzero()[:, 0])
    if rows.target.shape[0] == 0:
        raise ValueError("there are no rows, or none with a weight above 0")
    return rows.in_float64()


def fitting_rows(logits: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike) -> Rows:
    """Checked float64 rows whose score is ``logits`` and whose weights are all positive."""
    count, device = logits.shape[0], logits.device
    refuse_nan_logits(logits)
    target = as_column(target, "target", count, device)
    raise_faults(_range_faults(target, 1), FAULTS[2:])
    if weight is not None:
        weight = as_column(weight, "weight", count, device)
        raise_faults(_range_faults(weight, MAX_WEIGHT), FAULTS[6:])
    return drop_weightless(Rows(logits, target, as_groups(groups, count).to(device), weight))

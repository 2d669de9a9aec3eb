"""Each shared argument as a tensor of the right shape. No value is read here."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_GROUPS = 4096
MAX_PAIRS = 2**15  # of an output and a group, everyone included
MAX_BINS = 1000

ArrayLike = Any  # a tensor, a NumPy array, a pandas column or a list


def as_tensor(values: ArrayLike, name: str, device: torch.device | None = None) -> Tensor:
    """``values`` as a detached tensor. Python floats keep their 64 bits."""
    if not isinstance(values, Tensor):
        try:
            values = torch.as_tensor(np.require(values, requirements=["C", "W"]))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers or booleans only") from error
    values = values.detach() if values.requires_grad else values
    return values if device is None or device == values.device else values.to(device)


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


def as_binary_logits(logits: Tensor) -> Tensor:
    """``(N,)``, ``(N, 1)`` or ``(N, 2)`` logits as the ``(N,)`` log odds of label 1."""
    if logits.ndim == 2 and logits.shape[1] > 2:
        raise ValueError(
            f"logits has {logits.shape[1]} classes, and this is a binary head; "
            "use GroupSoftmax(), MulticlassTemperatureScaling() or TopLabel(head). For labels "
            'that do not exclude each other, use PerLabel(head) and task="multilabel"'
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


def check_pairs(outputs: int, num_groups: int) -> None:
    if outputs * num_groups > MAX_PAIRS:
        raise ValueError(
            f"{outputs:,} outputs in {num_groups:,} groups are {outputs * num_groups:,} pairs; "
            f"the limit is {MAX_PAIRS:,}"
        )


def shaped_groups(
    groups: ArrayLike, rows: int, num_groups: int | None, device: torch.device
) -> Tensor:
    """``(N, G)`` membership in any dtype or, if ``num_groups`` is known, integer ids ``(N,)``."""
    if groups is None:
        if num_groups:
            raise ValueError(f"groups is missing; expected shape ({rows}, {num_groups})")
        return torch.zeros(rows, 0, dtype=torch.bool, device=device)
    groups = as_tensor(groups, "groups", device)
    is_integer = not groups.is_floating_point() and groups.dtype != torch.bool
    if groups.ndim == 1 and is_integer and num_groups and groups.shape[0] == rows:
        return groups
    if groups.ndim != 2 or groups.shape[0] != rows:
        raise ValueError(
            f"groups must have shape ({rows}, G), one column of 0/1 membership a group, "
            f"not {tuple(groups.shape)}; torchmc.Groups builds it from columns"
        )
    if num_groups is not None and groups.shape[1] != num_groups:
        raise ValueError(f"groups has {groups.shape[1]} columns, but {num_groups} are expected")
    if groups.shape[1] > MAX_GROUPS + 1:  # room for the whole population as one more
        raise ValueError(f"groups has {groups.shape[1]:,} columns; the limit is {MAX_GROUPS:,}")
    return groups


def as_matrix(groups: Tensor, num_groups: int) -> Tensor:
    """Shaped groups as ``(N, G)`` booleans."""
    if groups.ndim == 2:
        return groups.bool()
    return groups.long()[:, None] == torch.arange(num_groups, device=groups.device)


def with_everyone(groups: Tensor) -> Tensor:
    """``(N, G + 1)`` booleans whose last column is the whole population."""
    return torch.cat([groups, groups.new_ones(groups.shape[0], 1)], 1)


def name_groups(names: Sequence[str] | None, num_groups: int) -> list[str]:
    if names is None:
        return [f"group {index}" for index in range(num_groups)]
    if isinstance(names, str) or len(names) != num_groups:
        raise ValueError(f"group_names must list one name for each of the {num_groups} groups")
    return [str(name) for name in names]


def name_outputs(names: Sequence[str] | None, noun: str, outputs: int) -> list[str]:
    if names is None:
        return [f"{noun} {index}" for index in range(outputs)]
    if isinstance(names, str) or not len(names) == len(set(map(str, names))) == outputs:
        raise ValueError(f"output_names must list a distinct name for each of {outputs} outputs")
    return [str(name) for name in names]

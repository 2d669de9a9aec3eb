"""Triton kernels. Each equals a torch form, and is reached only through ``trusted_kernels``.

A float literal in a kernel is float32, so constants that need more are made with ``tl.full``.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_A_PROGRAM, _GROUPS_A_PROGRAM = 64, 32
_ROWS_A_COPY, _CACHED_SUMS = 2**16, 2**21  # 16 MB, which an A100's or H100's L2 cache holds
_PROGRAMS = 1024


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, ties to even, as ``torch.round``; for sizes under 2**51."""
    shift = tl.full([], 1.5 * 2**52, tl.float64)
    return (x + shift) - shift


@triton.jit
def _digit(value: tl.tensor, DIGIT: tl.constexpr, WEIGHTED: tl.constexpr) -> tl.tensor:
    """One of the fixed-point digits of a tally: worth 2**-30, 1, or 2**-60."""
    if not WEIGHTED:
        digit = _rounded(value * 1073741824.0)
    elif DIGIT == 1:
        digit = _rounded(value)
    else:
        fraction = (value - _rounded(value)) * 1073741824.0
        digit = _rounded(fraction)
        if DIGIT == 2:
            digit = _rounded((fraction - digit) * 1073741824.0)
    return digit.to(tl.int64)


@triton.jit
def _note(fault: tl.tensor, found: tl.tensor) -> None:
    count = tl.sum(found.to(tl.int64))
    tl.atomic_add(fault, count, count > 0, sem="relaxed")


@triton.jit
def _loaded(column: tl.tensor, real: tl.tensor) -> tl.tensor:
    values = tl.load(column, real, 0)
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit
def _checked(column: tl.tensor, real: tl.tensor, top: tl.tensor, faults: tl.tensor) -> tl.tensor:
    """A column's values in float64. NaN and values outside [0, top] are noted, and become 0."""
    values = _loaded(column, real)
    _note(faults, values != values)
    _note(faults + 1, (values < 0) | (values > top))
    return tl.where((values >= 0) & (values <= top), values, 0)


@triton.jit(do_not_specialize=["rows", "outputs", "num_groups", "cells", "copies"])
def tally_kernel(
    probs: tl.tensor,
    target: tl.tensor,
    groups: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    faults: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    num_groups: tl.tensor,
    cells: tl.tensor,
    copies: tl.tensor,
    SLACK: tl.constexpr,
    MAX_WEIGHT: tl.constexpr,
    IGNORED: tl.constexpr,
    SMOOTH: tl.constexpr,
    IDS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real, one = row < rows, tl.full([], 1, tl.float64)
    output = tl.program_id(2)
    score = row * outputs + output
    known = real & (_loaded(target + score, real) != IGNORED)
    p = _checked(probs + score, known, one, faults)
    residual = p - _checked(target + score, known, one, faults + 2)
    mass = tl.full([ROWS], 1, tl.float64)
    if WEIGHTED:
        mass = _checked(weight + row, real, tl.full([], MAX_WEIGHT, tl.float64), faults + 6)
        residual = residual * mass

    if IDS:
        group = tl.load(groups + row, real, 0).to(tl.int64)[:, None]
        member = (group >= 0) & (group < num_groups)
        _note(faults + 5, ~member)
    else:
        group = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)).to(tl.int64)[None, :]
        inside = real[:, None] & (group < num_groups)
        entry = tl.load(groups + row[:, None] * num_groups + group, inside, 0)
        if entry.dtype == tl.int1:
            member = entry
        else:
            entry = entry.to(tl.float32) if entry.dtype == tl.bfloat16 else entry
            member = entry != 0
            _note(faults + 4, entry != entry)
            _note(faults + 5, member & (entry != 1))
    member = member & known[:, None]

    if SMOOTH:  # a row's two nodes are neighbours, so one memory transaction adds both shares
        side = tl.arange(0, 2)[None, :]
        position = p * (cells - 1).to(tl.float64)
        left = tl.minimum(position.to(tl.int32), cells - 2)
        right = (position - left.to(tl.float64)) * residual
        cell = left[:, None] + side
        share = tl.where(side == 0, (residual - right)[:, None], right[:, None])
    else:
        position = p * (cells.to(tl.float64) * tl.full([], SLACK, tl.float64))
        cell = tl.minimum(position.to(tl.int32), cells - 1)[:, None]
        share = residual[:, None]

    DIGITS: tl.constexpr = 3 if WEIGHTED else 1
    copy = (tl.program_id(0) % copies).to(tl.int64)
    for digit in tl.static_range(DIGITS):
        table = sums + (((copy * DIGITS + digit) * outputs + output) * num_groups + group) * (
            cells + 1
        )
        place = table[:, :, None] + cell[:, None, :]
        amount = tl.broadcast_to(_digit(share, digit, WEIGHTED)[:, None, :], place.shape)
        tl.atomic_add(place, amount, member[:, :, None] & (amount != 0), sem="relaxed")
        total = tl.where(member, _digit(mass, digit, WEIGHTED)[:, None], 0)
        if not IDS:
            total = tl.sum(total, 0, keep_dims=True)
        tl.atomic_add(table + cells, total, total != 0, sem="relaxed")


def add_tally(
    sums: Tensor,
    faults: Tensor,
    columns: tuple[Tensor, Tensor, Tensor, Tensor | None],
    smooth: bool,
    slack: float,
    max_weight: float,
    ignored: int,
) -> None:
    """Check probabilities, labels, groups and weights, and add them to a contiguous tally.

    The first two may be ``(N, K)``. A label that is ``ignored`` is left out.

    Up to 131,071 contiguous rows are one launch. More take turns among copies of the tally, so
    that scores which pile up in one cell do not all queue for its address.
    """
    probs, target, groups, weight = (x if x is None else x.contiguous() for x in columns)
    assert probs is not None
    assert groups is not None
    rows, (num_groups, width), ids = probs.shape[0], sums.shape[-2:], groups.ndim == 1
    digits, outputs = 1 if weight is None else 3, probs.shape[1:].numel()
    copies = max(1, min(rows // _ROWS_A_COPY, _CACHED_SUMS // (digits * sums.shape[1:].numel())))
    into = sums if copies == 1 else sums.new_zeros(copies, digits, *sums.shape[1:])
    tiles = 1 if ids else triton.cdiv(num_groups, _GROUPS_A_PROGRAM)
    with torch.cuda.device_of(sums):
        tally_kernel[triton.cdiv(rows, _ROWS_A_PROGRAM), tiles, outputs](
            *(probs, target, groups, probs if weight is None else weight, into, faults),
            *(rows, outputs, num_groups, width - 1, copies),
            *(slack, max_weight, ignored, smooth, ids, weight is not None),
            *(_ROWS_A_PROGRAM, _GROUPS_A_PROGRAM),
            enable_fp_fusion=False,  # a fused multiply-add would change the last bit
        )
    if copies > 1:
        sums[:digits] += into.sum(0)


_FEW_CELL_SIZES = ["rows", "cells", "inner", "rounds"]
_FEW_CELL_STRIDES = [f"{x}_{step}" for x in ("cell", "value") for step in ("outer", "inner", "row")]


@triton.jit(do_not_specialize=_FEW_CELL_SIZES + _FEW_CELL_STRIDES)
def few_cell_kernel(
    cell: tl.tensor,
    value: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    cells: tl.tensor,
    inner: tl.tensor,
    rounds: tl.tensor,
    cell_outer: tl.tensor,
    cell_inner: tl.tensor,
    cell_row: tl.tensor,
    value_outer: tl.tensor,
    value_inner: tl.tensor,
    value_row: tl.tensor,
    CELLS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cell += batch // inner * cell_outer + batch % inner * cell_inner
    value += batch // inner * value_outer + batch % inner * value_inner
    slot = tl.arange(0, CELLS)
    total = tl.zeros([ROWS, CELLS], tl.float64)
    turn = part * rounds
    while turn < (part + 1) * rounds:
        row = turn * ROWS + tl.arange(0, ROWS)
        turn += 1
        here = tl.load(cell + row * cell_row, row < rows, -1)
        amount = tl.load(value + row * value_row, row < rows, 0)
        total += tl.where(here[:, None] == slot[None, :], amount[:, None], 0)
    place = partial + (batch * tl.num_programs(1) + part) * cells + slot
    tl.store(place, tl.sum(total, 0), slot < cells)


def few_cell_sums(cell: Tensor, value: Tensor, cells: int) -> Tensor:
    """``(..., cells)`` sums of float64 ``(..., N)`` values, with up to two leading sizes.

    Each program sums its rows in registers. There are no atomics, so a rerun gives the same bits.
    """
    leading, padding = value.shape[:-1], (None,) * (3 - value.ndim)
    cell, value = cell[padding], value[padding]
    outer, inner, rows = value.shape
    turns = triton.cdiv(rows, _ROWS_A_PROGRAM)
    parts = max(1, min(turns // 4, _PROGRAMS // (outer * inner)))
    partial = value.new_empty(*leading, parts, cells)
    with torch.cuda.device_of(value):
        few_cell_kernel[outer * inner, parts](
            *(cell, value, partial, rows, cells, inner, triton.cdiv(turns, parts)),
            *(*cell.stride(), *value.stride(), triton.next_power_of_2(cells), _ROWS_A_PROGRAM),
        )
    return partial.sum(-2)

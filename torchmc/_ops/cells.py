"""The cells that scores fall in, and sums into cells."""

from types import ModuleType

import torch
from torch import Tensor

from torchmc._ops.fusing import TRIAL_ROWS, trusted_kernels
from torchmc._ops.policy import product_dtype, wants_kernels

# A score this close under a bin's edge, relatively, is on it: 0.7 is 0.69999999 in float32.
EDGE_SLACK = 1 + 2.0**-22
FEW_CELLS = 32
_CACHE_LINES = 16  # numbers between two threads' sums, so that they share no line
_SMALL_PRODUCT = 2**22  # multiplications that float64 does at once on any device


def bin_index(probs: Tensor, n_bins: int) -> Tensor:
    """The equal-width bin of each float64 score; bins are closed on the left."""
    return (probs * (n_bins * EDGE_SLACK)).long().clamp_(0, n_bins - 1)


def between_nodes(probs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The mesh node at or below each score, and the share that goes to the next one."""
    position = probs * (nodes - 1.0)
    left = position.long().clamp_(0, nodes - 2)
    return left, position.sub_(left)


def nearest_node(probs: Tensor, nodes: int) -> Tensor:
    return (probs * (nodes - 1.0)).round_().long()


def empty_sums(like: Tensor, *shape: int) -> Tensor:
    """Zeros for :func:`add_cell_sums` to add to."""
    return like.new_zeros(*shape[:-1], shape[-1] + _CACHE_LINES)[..., : shape[-1]]


def add_cell_sums(sums: Tensor, cell: Tensor, value: Tensor) -> Tensor:
    """Add ``(..., N)`` values to ``(..., cells)`` sums by ``cell``. Leading sizes broadcast.

    On a GPU, rows that go into few cells would queue for the same addresses, so a kernel sums
    them without atomics.

    >>> add_cell_sums(torch.zeros(2), torch.tensor([1, 0, 1]), torch.tensor([1.0, 2.0, 4.0]))
    tensor([2., 5.])
    """
    shape = (*sums.shape[:-1], value.shape[-1])
    cell = cell if cell.shape == shape else cell.expand(shape)
    value = value if value.shape == shape else value.expand(shape)
    if wants_kernels(sums.device) and _suits_kernel(sums) and cell.numel():
        if sums.is_complex():  # two sums at once
            into, parts = (torch.view_as_real(x).movedim(-1, 0) for x in (sums, value))
            add_cell_sums(into, cell, parts)
            return sums

        def agrees(kernels: ModuleType) -> bool:
            some = cell[..., :TRIAL_ROWS], value[..., :TRIAL_ROWS]
            expected = torch.zeros_like(sums).scatter_add_(-1, *some)
            found = kernels.few_cell_sums(*some, sums.shape[-1])
            return bool(((found - expected).abs() > 1e-9 * some[1].abs().max()).sum() == 0)

        if kernels := trusted_kernels(sums.device, ("few cells", sums.shape[-1]), agrees):
            return sums.add_(kernels.few_cell_sums(cell, value, sums.shape[-1]))
    return sums.scatter_add_(-1, cell, value)


def _suits_kernel(sums: Tensor) -> bool:
    most_sizes = {torch.float64: 3, torch.complex128: 2}.get(sums.dtype, 0)
    return sums.shape[-1] <= FEW_CELLS and sums.ndim <= most_sizes


def gram_sums(design: Tensor, weight: Tensor) -> Tensor:
    """``(B, V, T, T)`` sums of ``w x x'`` for ``(B, T, n)`` columns x and ``(B, V, n)`` weights w.

    A large one is multiplied in float32, which most GPUs do 32 times as fast as float64. The
    caller keeps n to about a thousand, and adds up the float64 results.
    """
    (batch, terms, rows), kinds = design.shape, weight.shape[1]
    large = batch * kinds * terms * terms * rows > _SMALL_PRODUCT
    dtype = product_dtype(design.device) if large else torch.float64
    design, weight = design.to(dtype), weight.to(dtype)
    scaled = (weight[:, :, None] * design[:, None]).flatten(1, 2)
    # Autocast leaves a call with `out` alone.
    grams = torch.bmm(scaled, design.mT, out=scaled.new_empty(batch, kinds * terms, terms))
    return grams.view(batch, kinds, terms, terms).double()

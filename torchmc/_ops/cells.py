"""The primitive under nearly everything: a sum over (group, score cell)."""

from collections.abc import Iterator

import torch
from torch import Tensor

# A score this close under a bin's edge, relatively, is on it: 0.7 is 0.69999999 in float32.
EDGE_SLACK = 1 + 2.0**-22

_WORDS = {4: torch.int32, 8: torch.int64}


def bin_index(probs: Tensor, n_bins: int) -> Tensor:
    """The equal-width bin of each float64 score; bins are closed on the left."""
    return (probs * (n_bins * EDGE_SLACK)).long().clamp_(0, n_bins - 1)


def row_blocks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices of rows, sized so that ``width`` numbers a row stay in cache or fill a GPU."""
    size = max(256, 2 ** (19 if device.type == "cpu" else 26) // max(width, 1))
    return (slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size))


def pattern_codes(groups: Tensor, bits: int) -> Tensor:
    """``(N, G)`` membership as ``(N, ceil(G / bits))`` integers, one bit a group."""
    rows, num_groups = groups.shape
    padded = groups.new_zeros(rows, -(-num_groups // bits) * bits)
    padded[:, :num_groups] = groups
    # Read `bits` booleans as one word; the product gathers their low bits in its top byte.
    top = 8 * (bits - 1)
    gather = sum(1 << (top - 7 * bit) for bit in range(bits))
    words = padded.view(_WORDS[bits]).mul_(gather)
    return words.bitwise_right_shift_(top).bitwise_and_(2**bits - 1)


def group_cell_sums(groups: Tensor, cell: Tensor, value: Tensor, cells: int) -> Tensor:
    """``(G, cells)`` sums of ``value`` by ``cell``, both ``(K, N)``, over each group's rows.

    Rows are first summed by their pattern over a few groups at a time, so a row costs one
    addition for every eight groups.

    >>> groups = torch.tensor([[True, False], [True, True]])
    >>> group_cell_sums(groups, torch.tensor([[0, 1]]), torch.tensor([[5, 7]]), 2).tolist()
    [[5, 7], [0, 7]]
    """
    rows, num_groups = groups.shape
    if rows == 0 or num_groups == 0:
        return value.new_zeros(num_groups, cells)
    load = cell.numel() // cells  # wider patterns pay once their table is well filled
    if num_groups == 1 or num_groups * cell.numel() < (2**20 if load < 4 else 2**15):
        member = groups.T.to(value.dtype, memory_format=torch.contiguous_format)
        inside = (member[:, None] * value).flatten(1)
        index = cell.reshape(1, -1).expand(num_groups, -1)
        return value.new_zeros(num_groups, cells).scatter_add_(1, index, inside)
    bits = 4 if load < 512 or num_groups <= 4 else 8
    words = -(-num_groups // bits)
    table = value.new_zeros(words, cells << bits)
    for block in row_blocks(rows, words * cell.shape[0], value.device):
        codes = pattern_codes(groups[block], bits).T.to(
            torch.int64, memory_format=torch.contiguous_format
        )
        index = torch.add(cell[None, :, block], codes[:, None], alpha=cells).flatten(1)
        table.scatter_add_(1, index, value[:, block].reshape(1, -1).expand(words, -1))
    sums = []
    for _ in range(bits - 1):
        outside, inside = table.view(words, 2, -1, cells).unbind(1)
        sums.append(inside.sum(1))
        table = outside + inside
    lowest = table.view(words, 2, cells)[:, 1]
    return torch.stack([lowest, *reversed(sums)], 1).view(-1, cells)[:num_groups]


def group_sums(groups: Tensor, *values: Tensor) -> Tensor:
    """``(len(values), G)`` sums of each ``(N,)`` value over each group's rows."""
    sums = values[0].new_zeros(groups.shape[1], len(values))
    slot = torch.arange(len(values), device=groups.device)[:, None]
    for block in row_blocks(groups.shape[0], len(values), groups.device):
        stacked = torch.stack([value[block] for value in values])
        sums += group_cell_sums(groups[block], slot.expand_as(stacked), stacked, len(values))
    return sums.T

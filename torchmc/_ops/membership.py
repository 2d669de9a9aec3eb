"""Which rows are in which groups, in a form that makes sums by group and cell cheap.

A row is a few integer codes. A sum costs one addition for each code, not one for each group.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._ops.cells import add_cell_sums, empty_sums
from torchmc._ops.policy import (
    HOST,
    allocate,
    at_a_time,
    can_look,
    in_blocks,
    is_traced,
    row_blocks,
    true_entries,
)

# For a slice of rows: their (..., n) cells, then one or two (..., n) shares. The first share goes
# to that cell, and the second to the next.
Spread = Callable[[slice], tuple[Tensor, ...]]
Reduce = Callable[[Tensor, int], Tensor]

ALL_ROWS = slice(None)
MANY_GROUPS = 64
_LOW_BITS_TO_TOP_BYTE = 0x0102040810204080  # times eight booleans read as one int64


class Summable(ABC):
    """N rows in G groups, which can be summed by group."""

    rows: int
    num_groups: int
    device: torch.device
    _sizes: Tensor | None = None

    @abstractmethod
    def add_sums(self, sums: Tensor, spread: Spread) -> Tensor:
        """Add what ``spread`` gives for each block of rows to ``(..., G, cells)`` sums."""

    def sums(self, value: Tensor, cell: Tensor, cells: int) -> Tensor:
        """``(..., G, cells)`` sums of ``(..., N)`` values by ``cell``, over each group's rows.

        >>> groups = packed(torch.tensor([[True, False], [True, True]]))
        >>> groups.sums(torch.tensor([5, 7]), torch.tensor([0, 1]), 2).tolist()
        [[5, 7], [0, 7]]
        """
        sums = value.new_zeros(*value.shape[:-1], self.num_groups, cells)
        return self.add_sums(sums, lambda block: (cell[..., block], value[..., block]))

    def totals(self, values: Callable[[slice], Tensor]) -> Tensor:
        """``(..., G)`` sums over each group's rows of the ``(..., n)`` values of each block."""
        none = values(slice(0))
        sums = none.new_zeros(*none.shape[:-1], self.num_groups, 1)
        cell = none.new_zeros(1, dtype=torch.int64)
        return self.add_sums(sums, lambda block: (cell, values(block)))[..., 0]

    def sizes(self) -> Tensor:
        """``(G,)`` how many rows each group has."""
        if self._sizes is None:
            self._sizes = self._count()
        return self._sizes

    def add_sizes(self, totals: Tensor, each: int) -> None:
        """Add ``each`` for every member to ``(..., G)`` integer totals."""
        totals.add_(self.sizes(), alpha=each)

    def _count(self) -> Tensor:
        ones = torch.ones(1, dtype=torch.int64, device=self.device).expand(self.rows)
        return self.totals(ones.__getitem__)


class Matrix(Summable):
    """``(N, G)`` booleans as they are: an addition for each row and group, and no table."""

    def __init__(self, groups: Tensor) -> None:
        self.groups, self.device = groups, groups.device
        self.rows, self.num_groups = groups.shape

    def add_sums(self, sums: Tensor, spread: Spread) -> Tensor:
        for block in row_blocks(self.rows, sums.numel() // sums.shape[-1], self.device):
            cell, *shares = spread(block)
            member = self.groups[block].T.to(sums.dtype, memory_format=torch.contiguous_format)
            for step, share in enumerate(shares):
                add_cell_sums(sums[..., step:], cell.unsqueeze(-2), share.unsqueeze(-2) * member)
        return sums

    def _count(self) -> Tensor:
        return self.groups.sum(0)


class _Entries(Matrix):
    """A small batch on the CPU, where it is quickest to add each (row, group) straight in."""

    def __init__(self, groups: Tensor) -> None:
        super().__init__(groups)
        self.row, self.group = groups.nonzero(as_tuple=True)

    def add_sizes(self, totals: Tensor, each: int) -> None:
        if totals.ndim > 1:
            return super().add_sizes(totals, each)
        totals.scatter_(0, self.group, each, reduce="add")

    def add_sums(self, sums: Tensor, spread: Spread) -> Tensor:
        if sums.shape[-1] == 1:
            return super().add_sums(sums, spread)
        (cell, *shares), row, group = spread(ALL_ROWS), self.row, self.group
        flat = sums.view(*sums.shape[:-2], -1)
        place = cell.index_select(-1, row).add_(group, alpha=sums.shape[-1])
        for step, share in enumerate(shares):
            into, share = flat[..., step:] if step else flat, share.index_select(-1, row)
            if flat.ndim == 1:
                into.index_add_(0, place, share)
            else:
                add_cell_sums(into, place, share)
        return sums


class Membership(Summable):
    """``(W, N)`` codes for N rows in ``num_groups`` groups."""

    def __init__(self, codes: Tensor, num_groups: int) -> None:
        self.codes, self.num_groups = codes, num_groups
        self.rows, self.device = codes.shape[1], codes.device

    def take(self, index: Tensor | slice) -> Self:
        if isinstance(index, slice):
            return type(self)(self.codes[:, index], self.num_groups)
        taken = self.codes.gather(1, index.expand(self.codes.shape[0], -1))
        return type(self)(taken, self.num_groups)

    def none(self) -> "Membership":
        """The same rows in no groups."""
        return Bits(self.codes.new_empty((0, self.rows), dtype=torch.uint8), 0)

    def sum_over_groups(self, values: Tensor) -> Tensor:
        """``(N,)`` sums of ``(G,)`` values over the groups that each row is in."""
        return self._over_groups(values, torch.sum)

    def max_over_groups(self, values: Tensor) -> Tensor:
        """``(N,)`` the largest of ``(G,)`` non-negative values over each row's groups, or 0."""
        return self._over_groups(values, torch.amax)

    @abstractmethod
    def with_everyone(self) -> Self:
        """The same with the whole population as one more group, the last."""

    @abstractmethod
    def columns(self, groups: Tensor) -> Tensor:
        """``(S, N)`` booleans for ``(S,)`` group numbers."""

    @abstractmethod
    def member_lists(self) -> tuple[Tensor, ...]:
        """The rows of each group, in order. It waits for the device."""

    def entries(self, width: int) -> Iterator[tuple[Tensor, Tensor, range]]:
        """Batches of whole groups: each member's row and group, and which groups those are.

        A batch is sized for ``width`` numbers an entry. It waits for the device.
        """
        lists, first = self.member_lists(), 0
        sizes = torch.tensor([len(members) for members in lists], device=HOST)
        batch = sizes.cumsum(0) // at_a_time(width, self.device)
        for some in sizes.split(batch.unique_consecutive(return_counts=True)[1].tolist()):
            row = torch.cat(lists[first : first + len(some)])
            group = first + torch.repeat_interleave(some.to(row.device), output_size=len(row))
            yield row, group, range(first, first := first + len(some))

    def disjoint_runs(self) -> list[range]:
        """All the groups, cut into runs of neighbours that are known to share no row."""
        return [range(group, group + 1) for group in range(self.num_groups)]

    @abstractmethod
    def _over_groups(self, values: Tensor, reduce: Reduce) -> Tensor: ...


class Bits(Membership):
    """A code is a byte, with a bit for each of eight groups.

    Rows are summed by code and cell, and that table is then folded into the groups.
    """

    def add_sums(self, sums: Tensor, spread: Spread) -> Tensor:
        *leading, _, cells = sums.shape
        if self.num_groups == 0:
            return sums
        if _is_light(self.rows, cells):
            every = torch.arange(self.num_groups, device=self.device)
            return Matrix(self.columns(every).T).add_sums(sums, spread)
        # A table for every byte pays once the rows fill it. Until then, half a byte is a code.
        bits = 8 if self.rows > 256 * cells and self.num_groups > 4 else 4
        words = -(-self.num_groups // bits)
        table = empty_sums(sums, *leading, words, cells << bits)
        for block in row_blocks(self.rows, table[..., 0].numel() // 2 + 4, self.device):
            cell, *shares = spread(block)
            codes = self.codes[:, block]
            if bits == 4:
                codes = torch.stack([codes & 15, codes >> 4], 1).flatten(0, 1)[:words]
            place = torch.add(cell[..., None, :], codes, alpha=cells)
            for step, share in enumerate(shares):
                add_cell_sums(table[..., step:], place, share[..., None, :])
        return sums.add_(_folded(table, bits)[..., : self.num_groups, :])

    def _count(self) -> Tensor:
        if not (can_look(self.codes) and self.num_groups):
            return super()._count()
        by_code = torch.stack([word.bincount(minlength=256) for word in self.codes])
        return _folded(by_code.double(), 8)[: self.num_groups, 0].long()

    def with_everyone(self) -> Self:
        word, bit = divmod(self.num_groups, 8)
        codes = pad(self.codes, (0, 0, 0, word + 1 - self.codes.shape[0]))
        codes[word].bitwise_or_(1 << bit)
        return type(self)(codes, self.num_groups + 1)

    def columns(self, groups: Tensor) -> Tensor:
        bit = (groups & 7).to(torch.uint8)[:, None]
        words = self.codes.index_select(0, groups >> 3)
        return words.bitwise_right_shift_(bit).bitwise_and_(1).view(torch.bool)

    def member_lists(self) -> tuple[Tensor, ...]:
        sizes = self.sizes().tolist()
        step, lists = at_a_time(8 * self.rows, self.device), []
        for first in range(0, self.num_groups, step):
            some = torch.arange(first, min(first + step, self.num_groups), device=self.device)
            rows = true_entries(self.columns(some))
            lists += (rows % self.rows if step > 1 else rows).split(sizes[first : first + step])
        return tuple(lists)

    def _over_groups(self, values: Tensor, reduce: Reduce) -> Tensor:
        by_bit = pad(values, (0, -self.num_groups % 8)).view(-1, 1, 8)
        by_code = reduce(by_bit * bits_of(torch.arange(256, device=self.device), 8), 2)
        return in_blocks(
            lambda codes: reduce(by_code.gather(1, codes.T.long()), 0),
            self.codes.T,
            width=2 * self.codes.shape[0],
        )


class Lists(Membership):
    """A code is a group's number, or -1. For many groups, of which each row is in few.

    A row's groups are listed in rising order.
    """

    def add_sums(self, sums: Tensor, spread: Spread) -> Tensor:
        cells, flat = sums.shape[-1], sums.view(*sums.shape[:-2], -1)
        for block in row_blocks(self.rows, 4 * flat[..., 0].numel(), self.device):
            cell, *shares = spread(block)
            for codes in self.codes[:, block]:
                group = codes.clamp(0, self.num_groups - 1)
                place, listed = torch.add(cell, group.long(), alpha=cells), group == codes
                for step, share in enumerate(shares):
                    add_cell_sums(flat[..., step:], place, share * listed)
        return sums

    def with_everyone(self) -> Self:
        return type(self)(pad(self.codes, (0, 0, 0, 1), value=self.num_groups), self.num_groups + 1)

    def columns(self, groups: Tensor) -> Tensor:
        return (self.codes == groups.to(self.codes.dtype)[:, None, None]).any(1)

    def member_lists(self) -> tuple[Tensor, ...]:
        group, entry = self.codes.T.flatten().sort(stable=True)
        every = torch.arange(self.num_groups + 1, dtype=group.dtype, device=self.device)
        ends = torch.searchsorted(group, every).tolist()
        rows = entry // self.codes.shape[0]
        return tuple(rows[start:stop] for start, stop in pairwise(ends))

    def disjoint_runs(self) -> list[range]:
        # For each group, the last one before it that shares a row with it. Entry 0 is for -1.
        latest = torch.full((self.num_groups + 1,), -1, device=self.device)
        later, earlier = self.codes[1:].long() + 1, self.codes[:-1].long().cummax(0).values
        latest.scatter_reduce_(0, later.flatten(), earlier.flatten(), "amax")
        starts = [0]
        for group, overlapping in enumerate(latest[1:].tolist()):
            if overlapping >= starts[-1]:
                starts.append(group)
        return [range(*ends) for ends in pairwise([*starts, self.num_groups])]

    def _over_groups(self, values: Tensor, reduce: Reduce) -> Tensor:
        return reduce(pad(values, (0, 1)).take(self.codes.long()), 0)  # -1 takes the 0


def bits_of(codes: Tensor, bits: int) -> Tensor:
    """``(..., bits)`` booleans, from the lowest bit of each integer up."""
    places = torch.arange(bits, dtype=codes.dtype, device=codes.device)
    return (codes[..., None] >> places).bitwise_and_(1).bool()


def as_bytes(member: Tensor) -> Tensor:
    """Booleans in the form that converts to numbers several times faster, which ONNX lacks."""
    return member if is_traced() else member.view(torch.uint8)


def as_numbers(member: Tensor, dtype: torch.dtype) -> Tensor:
    return as_bytes(member).to(dtype)


def _is_light(rows: int, cells: int) -> bool:
    """Whether so few rows are summed more quickly group by group than through a table of codes."""
    return rows < 512 + 4 * cells


def _folded(table: Tensor, bits: int) -> Tensor:
    """``(..., W, 2**bits * cells)`` sums by code and cell as ``(..., W * bits, cells)`` by bit."""
    if table.is_floating_point():
        has_bit = bits_of(torch.arange(1 << bits, device=table.device), bits).T.to(table.dtype)
        return (has_bit @ table.unflatten(-1, (1 << bits, -1))).flatten(-3, -2)
    if bits == 8:  # a GPU has no product of int64 matrices
        halves = table.unflatten(-1, (16, 16, -1))
        table = torch.stack([halves.sum(-3), halves.sum(-2)], -3).flatten(-4, -3).flatten(-2)
    by_bit = [
        table.unflatten(-1, (8 >> bit, 2, 1 << bit, -1))[..., 1, :, :].sum((-3, -2))
        for bit in range(4)
    ]
    return torch.stack(by_bit, -2).flatten(-3, -2)


def _as_bits(groups: Tensor) -> Bits:
    """``(N, G)`` booleans as codes. It never waits for the device."""
    rows, num_groups = groups.shape
    words = -(-num_groups // 8)
    codes = allocate(groups, words, rows, dtype=torch.uint8)
    for block in row_blocks(rows, words, groups.device) if groups.numel() else ():
        padded = groups.new_zeros(block.stop - block.start, 8 * words)
        padded[:, :num_groups] = groups[block]
        gathered = padded.view(torch.int64).mul_(_LOW_BITS_TO_TOP_BYTE).bitwise_right_shift_(56)
        codes[:, block] = gathered.T
    return Bits(codes, num_groups)


def packed(groups: Tensor) -> Membership:
    """``(N, G)`` booleans in the form with fewer codes. With many groups, choosing is a wait."""
    bits = _as_bits(groups)
    if bits.num_groups <= MANY_GROUPS or 4 * bits.codes.count_nonzero() >= bits.codes.numel():
        return bits
    word, row = bits.codes.nonzero().T
    entry, bit = bits_of(bits.codes[word, row], 8).nonzero().T
    row, group = row[entry], 8 * word[entry] + bit
    row, order = row.sort(stable=True)  # the words were in order, so a row's groups now are
    place = torch.arange(row.shape[0], device=row.device) - torch.searchsorted(row, row)
    longest = int(place.max()) + 1 if row.numel() else 1
    if longest >= bits.codes.shape[0]:
        return bits
    codes = row.new_full((longest, bits.rows), -1, dtype=torch.int16)
    return Lists(codes.index_put_((place, row), group[order].short()), bits.num_groups)


def summable(groups: Tensor, num_groups: int, cells: int) -> Summable:
    """``(N, G)`` membership or ``(N,)`` ids, ready for a few sums into ``cells``, with no wait."""
    if groups.ndim == 1:
        return Lists(groups.long()[None], num_groups)
    if _is_light(groups.shape[0], cells) and num_groups <= MANY_GROUPS:
        return (_Entries if can_look(groups) else Matrix)(groups.bool())
    return (packed if can_look(groups) else _as_bits)(groups.bool())

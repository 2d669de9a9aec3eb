"""Runs of groups that hold each row once, as a column's levels do, and rows that are in none."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import Rows
from torchmc._ops.membership import as_numbers
from torchmc._ops.policy import HOST, can_look


class Partitions(NamedTuple):
    """P runs of neighbouring groups.

    Attributes:
        partitions: ``(P, 2)`` where each starts and stops.
        partition_of: ``(G,)`` each group's run, and
        shares: ``(G,)`` its share of the calibration rows' weight; both 0 if it is in none.
    """

    partitions: Tensor
    partition_of: Tensor
    shares: Tensor


def find_partitions(rows: Rows) -> Partitions:
    """A run holds each row once if random tags on the rows add up over it as they do over all."""
    device, size = rows.target.device, rows.target.shape[0]

    def tags(block: slice) -> Tensor:
        number = torch.arange(*block.indices(size), device=device).mul_(0x5851F42D4C957F2D)
        number.bitwise_xor_(number >> 29).mul_(0x2545F4914F6CDD1D).bitwise_right_shift_(40)
        return number.double().add_(2**23 + 1)

    *totals, whole = rows.groups.with_everyone().totals(tags).long().tolist()
    runs, starts, passed = [], {0: 0}, 0
    for stop, total in enumerate(totals, start=1):
        passed += total
        if passed - whole in starts:
            runs.append((starts[passed - whole], stop))
            starts, passed = {}, 0
        starts[passed] = stop
    run_of = torch.full((len(totals),), -1, device=HOST)
    for number, (start, stop) in enumerate(runs):
        run_of[start:stop] = number
    run_of, ends = run_of.to(device), torch.tensor(runs, dtype=torch.int64, device=HOST).view(-1, 2)
    shares = rows.group_weights() / rows.weight_or_ones().sum() * (run_of >= 0)
    return Partitions(ends.to(device), run_of.clamp(min=0), shares)


def with_unknown_as_average(groups: Tensor, found: Partitions) -> Tensor:
    """``(N, G)`` membership as numbers. A row in none of a run's groups has a share of each."""
    ends, partition_of, shares = found
    member = as_numbers(groups, shares.dtype)
    if ends.shape[0] == 0 or (can_look(member) and (member @ shares.sign() == len(ends)).all()):
        return member
    before = pad((member * shares.sign()).cumsum(1), (1, 0))
    is_unknown = before.index_select(1, ends[:, 0]) == before.index_select(1, ends[:, 1])
    return member + is_unknown.to(shares.dtype).index_select(1, partition_of) * shares

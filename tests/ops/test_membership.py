from itertools import combinations

import pytest
import torch

from torchmc._ops.membership import Bits, Lists, packed, summable


def partitioned(rows, *levels, overlapping=0):
    """A few overlapping groups, then one group for each level of some columns, with gaps."""
    columns = [torch.randint(count + 1, (rows, 1)) == torch.arange(count) for count in levels]
    return torch.cat([torch.rand(rows, overlapping) < 0.4, *columns], 1)


SHAPES = [(1,), (3,), (4,), (8,), (9,), (70,), (0, 300), (3, 200, 150)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("rows", "cells"), [(0, 3), (1, 3), (40, 50), (900, 20), (70_000, 5)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_sums_equal_a_sum_over_each_groups_rows(shape, rows, cells, dtype, device):
    torch.manual_seed(rows + len(shape))
    groups = partitioned(rows, *shape[1:], overlapping=shape[0])
    groups = groups.T.contiguous().T  # column-major, as from a data frame
    cell = torch.randint(cells - 1, (rows,))
    shares = torch.randint(-(2**30), 2**30, (2, rows)).to(dtype)
    group, row = groups.T.nonzero().T
    expected = shares.new_zeros(groups.shape[1], cells)
    for step, share in enumerate(shares):
        expected.index_put_((group, cell[row] + step), share[row], accumulate=True)
    totals = shares.new_zeros(2, groups.shape[1]).index_add_(1, group, shares[:, row])

    cell, shares, there = cell.to(device), shares.to(device), groups.to(device)
    for members in (packed(there), summable(there, groups.shape[1], cells)):
        sums = shares.new_zeros(expected.shape)
        members.add_sums(sums, lambda block: (cell[block], *shares[:, block]))
        assert torch.equal(sums.cpu(), expected)
        assert torch.equal(members.totals(lambda block: shares[:, block]).cpu(), totals)
        assert torch.equal(members.sizes().cpu(), groups.sum(0))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_forms_answer_as_the_matrix_does(shape, device):
    torch.manual_seed(0)
    groups, order = partitioned(500, *shape[1:], overlapping=shape[0]), torch.randperm(500)[:400]
    members = packed(groups.to(device)).with_everyone().take(order.to(device))
    assert isinstance(members, Lists if len(shape) > 1 else Bits)
    groups = torch.cat([groups, torch.ones(500, 1, dtype=torch.bool)], 1)[order]
    numbers, values = torch.arange(groups.shape[1]), torch.randint(1000, (groups.shape[1],))
    assert torch.equal(members.columns(numbers.to(device)).cpu(), groups.T)
    lists = [column.nonzero()[:, 0].tolist() for column in groups.T]
    assert [rows.tolist() for rows in members.member_lists()] == lists
    assert torch.equal(members.sum_over_groups(values.to(device)).cpu(), (groups * values).sum(1))
    assert torch.equal(members.max_over_groups(values.to(device)).cpu(), (groups * values).amax(1))
    runs = members.disjoint_runs()
    assert [group for run in runs for group in run] == numbers.tolist()
    assert not any(set(lists[a]) & set(lists[b]) for run in runs for a, b in combinations(run, 2))
    assert len(runs) <= shape[0] + len(shape)

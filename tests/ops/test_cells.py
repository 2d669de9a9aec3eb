import pytest
import torch

from torchmc._ops.cells import bin_index, group_cell_sums, group_sums


@pytest.mark.parametrize("num_groups", [1, 3, 4, 8, 9, 70])
@pytest.mark.parametrize(("rows", "cells"), [(0, 3), (1, 3), (40, 50), (900, 20), (70_000, 5)])
def test_sums_equal_a_sum_over_each_groups_rows(num_groups, rows, cells):
    torch.manual_seed(rows + num_groups)
    groups = (torch.rand(num_groups, rows) < 0.4).T  # column-major, as from a data frame
    cell, value = torch.randint(cells, (2, rows)), torch.randint(-(2**30), 2**30, (2, rows))
    expected = [
        value.new_zeros(cells).index_add(0, cell[:, member].flatten(), value[:, member].flatten())
        for member in groups.T
    ]
    assert torch.equal(group_cell_sums(groups, cell, value, cells), torch.stack(expected))
    assert torch.equal(group_sums(groups, *value), value @ groups.long())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n_bins", [10, 15, 100, 1000])
def test_a_typed_edge_starts_its_bin(dtype, n_bins):
    edges = torch.tensor([k / n_bins for k in range(n_bins + 1)], dtype=dtype).double()
    assert bin_index(edges, n_bins).tolist() == [*range(n_bins), n_bins - 1]
    assert bin_index(edges[1:] - 1e-6, n_bins).tolist() == list(range(n_bins))

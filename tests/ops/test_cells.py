import pytest
import torch

from torchmc._ops.cells import bin_index, gram_sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n_bins", [10, 15, 100, 1000])
def test_a_typed_edge_starts_its_bin(dtype, n_bins):
    edges = torch.tensor([k / n_bins for k in range(n_bins + 1)], dtype=dtype).double()
    assert bin_index(edges, n_bins).tolist() == [*range(n_bins), n_bins - 1]
    assert bin_index(edges[1:] - 1e-6, n_bins).tolist() == list(range(n_bins))


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
@pytest.mark.parametrize("blocks", [1, 40])
def test_grams_keep_float32s_digits_under_autocast_and_any_precision(
    precision, blocks, accelerator
):
    torch.manual_seed(0)
    design, weight = (torch.rand(blocks, n, 500).double().to(accelerator) for n in (30, 3))
    expected = torch.einsum("btn,bun,bvn->bvtu", design, design, weight)
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(accelerator, torch.bfloat16):
            found = gram_sums(design, weight)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, expected, rtol=2e-6, atol=0)

"""Histogram binning (Zadrozny and Elkan, 2001)."""

from torch import Tensor

from torchmc._inputs.arguments import MAX_BINS, check_count
from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import bin_index
from torchmc._ops.policy import in_blocks
from torchmc._solvers.hkrr import bin_means
from torchmc.heads.base import Head, Tables


class HistogramBinning(Head):
    """The mean label of each equal-width bin; a bin without rows gives its middle.

    >>> import torch
    >>> logits = torch.tensor([0.1, 0.2, 0.8, 0.9]).logit()
    >>> HistogramBinning(n_bins=2).fit(logits, [0, 1, 1, 1])(logits)
    tensor([0.5000, 0.5000, 1.0000, 1.0000])
    """

    table_names = ("levels",)
    levels: Tensor

    def __init__(self, n_bins: int = 10) -> None:
        super().__init__(n_bins=check_count("n_bins", n_bins, MAX_BINS))

    def _solve(self, rows: LogitRows) -> Tables:
        probs, n_bins = in_blocks(Tensor.sigmoid, rows.logits), self.settings["n_bins"]
        return {"levels": bin_means(probs, rows.target, rows.weight_or_ones(), n_bins)}

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return self.levels[bin_index(logits.sigmoid(), self.levels.shape[0])]

"""Expected calibration error over equal-width bins."""

from torch import Tensor

from torchmc._errors.tally import Cells, tallied
from torchmc._inputs.arguments import MAX_BINS, ArrayLike, check_count, result_dtype
from torchmc._inputs.checking import labelled_rows


def bins(n_bins: int = 10) -> Cells:
    return Cells(check_count("n_bins", n_bins, MAX_BINS), smooth=False)


def binned_error(residuals: Tensor) -> Tensor:
    return residuals.abs().sum(-1)


def ece(
    probs: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    weight: ArrayLike = None,
    n_bins: int = 10,
) -> Tensor:
    """The sum over bins of ``|sum of weight * (probs - target)|``, over the total weight.

    Bins have equal width and are closed on the left; the last is closed on both sides.

    Args:
        probs: ``(N,)`` probabilities of label 1.
        target: ``(N,)`` labels, 0/1 or soft.
        groups: ``(N, G)`` membership.
        weight: ``(N,)`` non-negative row weights.
        n_bins: The number of bins.

    Returns:
        ``(G,)``, NaN for an empty group; a scalar without ``groups``.

    >>> round(ece([0.95, 1.0], [1, 0]).item(), 3)
    0.475
    """
    rows = labelled_rows(probs, target, groups, weight)
    error = binned_error(tallied(rows, bins(n_bins)))
    return (error[0] if groups is None else error).to(result_dtype(rows.score))

"""Group calibration errors as torchmetrics classes."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from torchmc._errors.binned import bin_tally, binned_error
from torchmc._errors.smooth import NODES, node_tally, smooth_error
from torchmc._inputs.rows import (
    FAULTS,
    MAX_BINS,
    MAX_GROUPS,
    ArrayLike,
    Flags,
    Rows,
    check_count,
    raise_faults,
    unchecked_rows,
)
from torchmc._ops.tally import DIGITS, mean_residuals, worst

Reduction = Literal["max", "mean", "none"]


class _GroupError(Metric):
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0
    plot_legend_name = "Group"
    sums: Tensor
    faults: Tensor

    def __init__(self, num_groups: int, reduction: Reduction, cells: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if reduction not in ("max", "mean", "none"):
            raise ValueError(f"reduction must be 'max', 'mean' or 'none', not {reduction!r}")
        self.num_groups = check_count("num_groups", num_groups, MAX_GROUPS + 1)
        self.reduction = reduction
        self.add_state("sums", torch.zeros(DIGITS, num_groups, cells + 1, dtype=torch.int64), "sum")
        self.add_state("faults", torch.zeros(len(FAULTS), dtype=torch.int64), "sum")

    def _tally(self, rows: Rows) -> Tensor:
        raise NotImplementedError

    def _errors(self) -> Tensor:
        raise NotImplementedError

    def _read(self, *arguments: ArrayLike) -> tuple[Rows, Flags]:
        rows, faults = unchecked_rows(*arguments, num_groups=self.num_groups)  # type: ignore[misc]
        if rows.score.is_cpu:
            raise_faults(faults)
            return rows, ()
        return rows, faults  # looking would wait for the device, so compute() does

    def update(
        self,
        probs: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike = None,
        *,
        weight: ArrayLike = None,
    ) -> None:
        """Add ``(N,)`` probabilities and labels, with ``(N, G)`` membership or ``(N,)`` ids."""
        rows, faults = self._read(probs, target, groups, weight)
        # A state that was reset in inference mode refuses changes outside it.
        if self.sums.is_inference() and not torch.is_inference_mode_enabled():
            self.sums, self.faults = self.sums.clone(), self.faults.clone()
        with torch.inference_mode():  # which makes each small operation cheaper
            digits = self._tally(rows)
        self.sums[: digits.shape[0]].add_(digits)
        for index, found in enumerate(faults):
            if found is not False:
                self.faults[index].add_(found)

    def forward(
        self,
        probs: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike = None,
        *,
        weight: ArrayLike = None,
    ) -> Tensor:
        """Add a batch and return its own value."""
        # torchmetrics sets the state aside during this call, and an error would lose it.
        self._read(probs, target, groups, weight)
        return super().forward(probs, target, groups, weight=weight)

    def compute(self) -> Tensor:
        """A scalar over the groups that have rows, or ``(G,)`` with NaN for the others."""
        raise_faults(tuple(self.faults.tolist()))
        errors = self._errors().float()
        if self.reduction == "none":
            return errors
        return worst(errors) if self.reduction == "max" else errors.nanmean()

    def _wrap_compute(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        squeezing = super()._wrap_compute(compute)

        @wraps(compute)
        def keeping_group_axis() -> Tensor:
            return squeezing().reshape(-1) if self.reduction == "none" else squeezing()

        return keeping_group_axis

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current value, or given ones; returns the figure and its axes."""
        return self._plot(val, ax)


class GroupSmoothECE(_GroupError):
    """:func:`~torchmc.functional.smooth_ece` of each group, over any number of batches and ranks.

    Args:
        num_groups: G.
        reduction: ``"max"`` or ``"mean"`` over the groups that have rows, or ``"none"``.
        kwargs: Passed to ``torchmetrics.Metric``.

    >>> metric = GroupSmoothECE(num_groups=2, reduction="none")
    >>> metric.update(torch.tensor([0.2, 0.6]), torch.tensor([0, 1]), torch.tensor([0, 1]))
    >>> metric.compute()
    tensor([0.2000, 0.4000])
    """

    def __init__(self, num_groups: int, reduction: Reduction = "max", **kwargs: Any) -> None:
        super().__init__(num_groups, reduction, NODES, **kwargs)

    def _tally(self, rows: Rows) -> Tensor:
        return node_tally(rows)

    def _errors(self) -> Tensor:
        return smooth_error(mean_residuals(self.sums))


class GroupECE(_GroupError):
    """:func:`~torchmc.functional.ece` of each group, over any number of batches and ranks.

    Args:
        num_groups: G.
        reduction: ``"max"`` or ``"mean"`` over the groups that have rows, or ``"none"``.
        n_bins: The number of equal-width bins.
        kwargs: Passed to ``torchmetrics.Metric``.

    >>> GroupECE(num_groups=2)(torch.tensor([0.2, 0.6]), torch.tensor([0, 1]), torch.tensor([0, 1]))
    tensor(0.4000)
    """

    def __init__(
        self, num_groups: int, reduction: Reduction = "max", n_bins: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(num_groups, reduction, check_count("n_bins", n_bins, MAX_BINS), **kwargs)
        self.n_bins = n_bins

    def _tally(self, rows: Rows) -> Tensor:
        return bin_tally(rows, self.n_bins)

    def _errors(self) -> Tensor:
        return binned_error(mean_residuals(self.sums))

"""Group calibration errors as torchmetrics classes."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from torchmc._errors.binned import binned_error, bins
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import DIGITS, REDUCTIONS, Cells, add_to_tally, mean_residuals
from torchmc._inputs.arguments import MAX_GROUPS, ArrayLike, check_count
from torchmc._inputs.checking import Given, check_scored, given_rows
from torchmc._inputs.faults import FAULTS, raise_counted
from torchmc._ops.policy import can_look, working_device

Reduction = Literal["max", "mean", "none"]


class _GroupError(Metric):
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0
    plot_legend_name = "Group"
    sums: Tensor
    faults: Tensor

    def __init__(self, num_groups: int, reduction: Reduction, cells: Cells, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be 'max', 'mean' or 'none', not {reduction!r}")
        self.num_groups = check_count("num_groups", num_groups, MAX_GROUPS + 1)
        self.reduction, self._cells = reduction, cells
        shape = DIGITS, num_groups, cells.size + 1
        self.add_state("sums", torch.zeros(shape, dtype=torch.int64), "sum")
        self.add_state("faults", torch.zeros(len(FAULTS), dtype=torch.int64), "sum")

    def _errors(self, residuals: Tensor) -> Tensor:
        raise NotImplementedError

    def _read(
        self, probs: ArrayLike, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
    ) -> tuple[Given, bool]:
        """The batch, and whether its values are checked. Where that would wait, compute() does."""
        given = given_rows(probs, target, groups, weight, self.num_groups)
        device = given.score.device
        if device != self.sums.device and device != working_device(self.sums.device):
            raise RuntimeError(
                f"the batch is on {device} and the metric is on {self.sums.device}; "
                "move the metric there with .to(device)"
            )
        if checked := can_look(given.score):
            check_scored(given, self.num_groups, strict=False)
        return given, checked

    def update(
        self,
        probs: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike = None,
        *,
        weight: ArrayLike = None,
    ) -> None:
        """Add ``(N,)`` probabilities and labels, with ``(N, G)`` membership or ``(N,)`` ids."""
        given, checked = self._read(probs, target, groups, weight)
        # A state that was reset in inference mode refuses changes outside it.
        if self.sums.is_inference() and not torch.is_inference_mode_enabled():
            self.sums, self.faults = self.sums.clone(), self.faults.clone()
        with torch.inference_mode():  # which makes each small operation cheaper
            if given.score.device == self.sums.device:
                add_to_tally(self.sums, self.faults, given, self._cells, checked)
            else:  # the state is on a device without float64, and the batch has left it
                sums = torch.zeros_like(self.sums, device=given.score.device)
                add_to_tally(sums, self.faults.cpu(), given, self._cells, checked)
                self.sums += sums.to(self.sums.device)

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
        raise_counted(self.faults.tolist())
        residuals = mean_residuals(self.sums.to(working_device(self.sums.device)))
        errors = self._errors(residuals).float().to(self.sums.device)
        return REDUCTIONS[self.reduction](errors)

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
        super().__init__(num_groups, reduction, MESH, **kwargs)

    def _errors(self, residuals: Tensor) -> Tensor:
        return smooth_error(residuals)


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
        super().__init__(num_groups, reduction, bins(n_bins), **kwargs)
        self.n_bins = n_bins

    def _errors(self, residuals: Tensor) -> Tensor:
        return binned_error(residuals)

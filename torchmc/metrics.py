"""Group calibration errors as torchmetrics classes."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from torchmc._errors.binned import binned_error, bins
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import DIGITS, REDUCTIONS, Cells, add_to_tally, mean_residuals
from torchmc._inputs.arguments import (
    MAX_GROUPS,
    MAX_PAIRS,
    ArrayLike,
    as_tensor,
    check_count,
    check_pairs,
)
from torchmc._inputs.batch import IGNORED, Batch, read_labelled
from torchmc._inputs.checking import Given, check_scored, given_rows
from torchmc._inputs.faults import FAULTS, raise_counted
from torchmc._inputs.positions import every_position
from torchmc._inputs.scoring import as_scored, in_standard_form
from torchmc._inputs.tasks import TaskName, task_named, task_of
from torchmc._ops.policy import can_look, working_device
from torchmc.groups import Groups
from torchmc.groups.reading import members_by

Reduction = Literal["max", "mean", "none"]


class _GroupError(Metric):
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0
    plot_legend_name = "Group"
    sums: Tensor
    faults: Tensor

    def __init__(
        self,
        num_groups: int | Groups,
        reduction: Reduction,
        cells: Cells,
        *,
        task: TaskName | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        ignore_index: int = IGNORED,
        **kwargs: Any,
    ) -> None:
        named = task_named(task)
        many = named is not None and bool(named.output)
        super().__init__(**{"dist_sync_fn": _gathered_alike if many else None, **kwargs})
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be 'max', 'mean' or 'none', not {reduction!r}")
        self.groups = num_groups if isinstance(num_groups, Groups) else None
        num_groups = len(num_groups) if isinstance(num_groups, Groups) else num_groups
        self.num_groups = check_count("num_groups", num_groups, MAX_GROUPS + 1)
        self.reduction, self.task, self.ignore_index = reduction, task, ignore_index
        self._cells, self._task, self._many = cells, named, many
        outputs = num_labels if num_classes is None else num_classes
        outputs = 0 if outputs is None else check_count("the number of outputs", outputs, MAX_PAIRS)
        self.add_state("sums", self._no_sums([outputs] * many, None), "sum")
        self.add_state("faults", torch.zeros(len(FAULTS), dtype=torch.int64), "sum")

    def _no_sums(self, outputs: Sequence[int], device: torch.device | None) -> Tensor:
        check_pairs(sum(outputs), self.num_groups)
        shape = DIGITS, *outputs, self.num_groups, self._cells.size + 1
        return torch.zeros(shape, dtype=torch.int64, device=device)

    def _errors(self, residuals: Tensor) -> Tensor:
        raise NotImplementedError

    def _read(
        self, probs: ArrayLike, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
    ) -> tuple[Given, bool]:
        """The batch, and whether its values are checked. Where that would wait, compute() does."""
        batch = Batch(as_tensor(probs, "probs"), target, members_by(self.groups, groups), weight)
        device = working_device(batch.logits.device)
        if device != self.sums.device and device != working_device(self.sums.device):
            raise RuntimeError(
                f"the batch is on {device} and the metric is on {self.sums.device}; "
                "move the metric there with .to(device)"
            )
        if batch.logits.ndim > 1 or self.ignore_index != IGNORED:
            batch = batch._replace(logits=batch.logits.to(device))
            batch = every_position(in_standard_form(batch, self._task, self.ignore_index))
        checked = can_look(batch.logits) or device != batch.logits.device
        given = read_labelled(self._checked, batch) if checked else self._given(batch, False)
        if self._many and (outputs := given.score.shape[1]) != self.sums.shape[1]:
            if self.sums.shape[1]:
                raise ValueError(
                    f"probs has {outputs} outputs, but {self.sums.shape[1]} are expected"
                )
            is_saved = "sums" in self.state_dict()
            self.add_state("sums", self._no_sums([outputs], self.sums.device), "sum", is_saved)
        return given, checked

    def _given(self, batch: Batch, check: bool) -> Given:
        if batch.logits.ndim > 1 or self._many:
            batch = as_scored(batch, task_of(batch.logits, self._task), check)
        return given_rows(*batch[:4], self.num_groups, many=self._many)

    def _checked(self, batch: Batch) -> Given:
        check_scored(given := self._given(batch, True), self.num_groups, strict=False)
        return given

    def update(
        self,
        probs: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike = None,
        *,
        weight: ArrayLike = None,
    ) -> None:
        """Add probabilities and labels, with ``(N, G)`` membership or ``(N,)`` ids."""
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
        """A scalar over the groups that have rows, or ``(G,)`` with NaN for the others.

        With K classes or labels it is over all pairs of one and a group, or ``(K, G)``.
        """
        raise_counted(self.faults.tolist())
        residuals = mean_residuals(self.sums.to(working_device(self.sums.device)))
        errors = self._errors(residuals).float().to(self.sums.device)
        if self._many and self.reduction != "none":  # there may be no outputs yet
            errors = pad(errors.flatten(), (0, 1), value=torch.nan)
        return REDUCTIONS[self.reduction](errors)

    def _wrap_compute(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        squeezing = super()._wrap_compute(compute)

        @wraps(compute)
        def keeping_group_axis() -> Tensor:
            if self.reduction != "none":
                return squeezing()
            return squeezing().reshape(*[-1] * self._many, self.num_groups)

        return keeping_group_axis

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current value, or given ones; returns the figure and its axes."""
        return self._plot(val, ax)


def _gathered_alike(state: Tensor, group: Any = None) -> list[Tensor]:
    """Each rank's state. One that has had no batch does not know the number of outputs."""
    states = gather_all_tensors(state, group)
    return [each for each in states if each.numel()] or states


class GroupSmoothECE(_GroupError):
    """:func:`~torchmc.functional.smooth_ece` of each group, over any number of batches and ranks.

    Args:
        num_groups: G; or fitted ``Groups``, and then ``update`` takes raw columns too.
        reduction: ``"max"`` or ``"mean"`` over the groups that have rows, or ``"none"``.
        task: As for :func:`torchmc.audit`, whose shapes it takes.
        num_classes, num_labels: K. By default the first batch tells.
        ignore_index: A label that is left out, as -100 always is.
        kwargs: Passed to ``torchmetrics.Metric``.

    >>> metric = GroupSmoothECE(num_groups=2, reduction="none")
    >>> metric.update(torch.tensor([0.2, 0.6]), torch.tensor([0, 1]), torch.tensor([0, 1]))
    >>> metric.compute()
    tensor([0.2000, 0.4000])
    """

    def __init__(
        self, num_groups: int | Groups, reduction: Reduction = "max", **kwargs: Any
    ) -> None:
        super().__init__(num_groups, reduction, MESH, **kwargs)

    def _errors(self, residuals: Tensor) -> Tensor:
        return smooth_error(residuals)


class GroupECE(_GroupError):
    """:func:`~torchmc.functional.ece` of each group, over any number of batches and ranks.

    Args:
        num_groups: G; or fitted ``Groups``, and then ``update`` takes raw columns too.
        reduction: ``"max"`` or ``"mean"`` over the groups that have rows, or ``"none"``.
        n_bins: The number of equal-width bins.
        kwargs: As for :class:`GroupSmoothECE`, such as ``task``.

    >>> GroupECE(num_groups=2)(torch.tensor([0.2, 0.6]), torch.tensor([0, 1]), torch.tensor([0, 1]))
    tensor(0.4000)
    """

    def __init__(
        self,
        num_groups: int | Groups,
        reduction: Reduction = "max",
        n_bins: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_groups, reduction, bins(n_bins), **kwargs)
        self.n_bins = n_bins

    def _errors(self, residuals: Tensor) -> Tensor:
        return binned_error(residuals)

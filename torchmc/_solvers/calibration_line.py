"""Each group's calibration slope and intercept, as clinical validation reports them.

The slope is that of a logistic regression of the label on the logit. The intercept is the shift of
the logit that makes the mean right, with the slope held at 1 (Van Calster and others, 2019).
"""

import torch
from torch import Tensor

from torchmc._errors.figures import Entries, Figure, clipped_logits
from torchmc._solvers.logistic import log_loss
from torchmc._solvers.newton import Problem, Quadratic, minimise


class _Regressions(Problem):
    """One for each group, on ``(P, E)`` terms."""

    def __init__(self, entries: Entries, terms: Tensor, offset: Tensor) -> None:
        self.entries, self.terms, self.offset = entries, terms, offset
        self.total = entries.sums(terms[0]).clamp(min=1e-300)

    def logits(self, point: Tensor) -> Tensor:
        return (self.entries.each(point.T) * self.terms).sum(0).add_(self.offset)

    def __call__(self, point: Tensor) -> Quadratic:
        entries, terms, logits = self.entries, self.terms, self.logits(point)
        probs = logits.sigmoid()
        loss = entries.sums(log_loss(logits, entries.target, probs)) / self.total
        gradient = entries.sums(terms * (probs - entries.target)) / self.total
        hessian = entries.sums(terms[:, None] * (terms * (probs * (1 - probs)))) / self.total
        return loss, gradient.T, hessian.movedim(-1, 0)

    def last_coefficient(self, is_defined: Tensor) -> Figure:
        """A row's influence is its slope of the log likelihood, over the Hessian."""
        entries = self.entries
        self.entries = entries._replace(weight=entries.weight * entries.each(is_defined))
        point = minimise(self, self.total.new_zeros(entries.groups, len(self.terms)))
        inverse = torch.linalg.inv_ex(self(point)[2]).inverse[:, -1].T / self.total
        residual = entries.weight * (entries.target - self.logits(point).sigmoid())
        influence = (entries.each(inverse) * self.terms).sum(0) * residual
        value = point[:, -1].masked_fill(~is_defined, torch.nan)
        return Figure(value, influence, entries.weight / entries.each(self.total))


def calibration_line(entries: Entries) -> dict[str, Figure]:
    """NaN where there is no finite fit: with one outcome only, or if a score separates the two."""
    logits, target = clipped_logits(entries), entries.target
    ones = torch.ones_like(logits)
    sides = torch.stack([target < 1, target > 0])
    signed = torch.stack([logits, -logits])[:, None].where(sides, -torch.inf).flatten(0, 1)
    ends = signed.new_full((4, entries.groups), -torch.inf)
    ends.scatter_reduce_(1, entries.group.expand(4, -1), signed, "amax")
    highest, lowest = ends[:2], -ends[2:]
    centred = logits - entries.each(entries.sums(logits) / entries.sums(ones))
    overlap = (highest > lowest.flip(0)).all(0)
    slope = _Regressions(entries, torch.stack([ones, centred]), logits).last_coefficient(overlap)
    shift = _Regressions(entries, ones[None], logits).last_coefficient(highest.isfinite().all(0))
    return {"slope": slope._replace(value=slope.value + 1), "intercept": shift}

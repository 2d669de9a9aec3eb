"""Whole arguments that cannot plausibly be what they were passed as.

Values never decide what an argument means. They can only stop a result that would be wrong, or
raise a warning where the input may be meant.
"""

import warnings

from torch import Tensor

from torchmc._inputs.batch import is_labelled
from torchmc._inputs.rows import Rows
from torchmc._inputs.tasks import Task
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import read_numbers

_FEWEST_ROWS = 20
_MOST_ROWS = 2**18  # that are looked at
_MOST_SHARES = 20  # distinct labels that can still be shares of votes
BEYOND_DOUBT = 4.0  # standard errors

BACKWARDS = (
    "the scores run backwards: the higher the score, the rarer label 1 is. They may be those of "
    "label 0; if so, use 1 - probs, or -logits"
)
_NOT_LOGITS = (
    "these logits look like probabilities: {}. Pass the model's output before its sigmoid or "
    "softmax, or convert with {} (in a command, leave out --logits)"
)
_SWAPPED = (
    "every score is 0 or 1 and the labels are fractions, so the two look swapped: torchmc takes "
    "the scores first. If they are meant, clamp the scores to just inside 0 and 1"
)


def _some(column: Tensor) -> Tensor:
    return column[:: column.shape[0] // _MOST_ROWS + 1]


def say(problem: str, sure: bool) -> None:
    if sure:
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=5)


def check_order(scores: Tensor, target: Tensor, *, strict: bool) -> None:
    """Catch labels in the place of scores. Call it only for scores that run from 0 to 1."""
    if scores.shape[0] < _FEWEST_ROWS or not target.is_floating_point():
        return
    scores, target = _some(scores), _some(target)
    are_hard = ((scores == 0) | (scores == 1)).all()
    if all(read_numbers([are_hard, (target.frac() > 0).sum() > len(target) / 2])):
        # True hard scores are nearer to soft labels than draws from those labels would be.
        like_draws = (scores.double() - target).square().sum() > 0.9 * (target * (1 - target)).sum()
        is_sure = bool(like_draws) or not scores.is_floating_point()
        say(_SWAPPED, strict and is_sure and len(target.unique()) > _MOST_SHARES)


def check_logits(
    logits: Tensor,
    target: Tensor | None = None,
    weight: Tensor | None = None,
    ends: list[float] | None = None,
) -> None:
    """Catch probabilities, or labels, in the place of logits.

    Logits that all lie in [0, 1] are refused if, read as probabilities, they fit the labels far
    better. Without labels to ask, that is a warning. ``ends`` are the least and the greatest.
    """
    if logits.shape[0] < _FEWEST_ROWS:
        return
    low, high = ends or read_numbers(list(logits.aminmax()))
    if not 0 <= low < high <= 1:
        return
    if logits.ndim == 2 and logits.shape[1] > 1:
        if ((_some(logits).double().sum(1) - 1).abs() < 0.02).all():
            raise ValueError(_NOT_LOGITS.format("each row sums to 1", "torch.log(p)"))
        return
    logits, fit_better = logits.flatten(), False
    if target is not None:
        if (low, high) == (0, 1):
            check_order(logits, target, strict=True)
        gain = (target - logits.sigmoid()).square() - (target - logits).square()
        gain = (gain if weight is None else gain * weight).double()
        fit_better = bool(gain.sum() > 3 * gain.norm())
    # An untrained model's logits can huddle anywhere, but do not press against an end.
    is_spread = high - low > min(0.25, 9 * low, 9 * (1 - high))
    if is_spread or fit_better:
        problem = _NOT_LOGITS.format("all lie between 0 and 1", "torch.logit(p)")
        say(problem, is_spread and fit_better)


def check_outputs(
    task: Task, logits: Tensor, outcome: Tensor | None = None, weight: Tensor | None = None
) -> None:
    """:func:`check_logits` for any task. Many labels are looked at as one."""
    if task.output and not task.sums_to_one:
        some = slice(None, None, logits.numel() // _MOST_ROWS + 1)
        logits = logits[some]
        known = ~logits.isnan() if outcome is None else is_labelled(outcome := outcome[some])
        weight = None if weight is None else weight[some, None].expand_as(logits)[known]
        logits, outcome = logits[known], None if outcome is None else outcome[known].double()
    check_logits(logits, outcome, weight)


def rise_with_score(rows: Rows, scores: Tensor, *, are_probs: bool = False) -> Tensor:
    """By how many standard errors the labels rise with the scores; far below 0, they fall."""
    weight, count, cluster = rows.weight, rows.count, rows.cluster
    logits = _some(scores).logit() if are_probs else _some(scores)
    score, label = logits.clamp(-10, 10).float(), _some(rows.target).float()
    if weight is None:
        joint = score.sub_(score.mean()).mul_(label - label.mean())
    else:
        share = (_some(weight) / _some(weight).sum()).float()
        joint = score.sub_((score * share).sum()).mul_(label - (label * share).sum()).mul_(share)
    if cluster is not None:
        independent = add_cell_sums(joint.new_zeros(len(cluster)), _some(cluster), joint)
    else:
        independent = joint if count is None else joint / _some(count).sqrt()
    return joint.sum() / independent.norm()

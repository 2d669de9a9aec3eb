"""Which groups would one correction for everyone leave wrong, and which of them say it all?"""

import torch
from torch import Tensor

from torchmc._audit.results import Culprit
from torchmc._audit.significance import NODES, Settings, Test, error_on_own_scale, rank_nodes
from torchmc._errors.noise.model import Traits, measured_noise
from torchmc._errors.scale import Scale
from torchmc._errors.smooth import MESH, smooth_error
from torchmc._errors.tally import residuals_by_cell
from torchmc._inputs.rows import Rows
from torchmc._inputs.splitting import in_folds
from torchmc._ops.cells import add_cell_sums
from torchmc._ops.policy import in_blocks
from torchmc._solvers.splines.evidence import as_evidence
from torchmc._solvers.splines.overall import fit_global_curves, global_logits

_FOLDS = 5
_MOST_NAMED = 3
_NODES_A_BAND = 11


def cross_fitted(rows: Rows, traits: Traits) -> tuple[Rows, Tensor]:
    """The rows, and their probabilities after a global recalibration that never saw their fold."""
    rows, fold = in_folds(rows, _FOLDS)
    logits = in_blocks(torch.logit, rows.score)
    evidence, _ = as_evidence(rows._replace(score=logits, groups=rows.groups.none()), traits)
    knots, values = fit_global_curves(evidence, fold, _FOLDS)
    probs = torch.empty_like(logits)
    for number in range(_FOLDS):
        plain = rows.count is None and rows.cluster is None
        held = slice(number, None, _FOLDS) if plain else (fold == number).nonzero()[:, 0]
        probs[held] = global_logits(logits[held], knots[number], values[number]).sigmoid_()
    return rows, probs


def after_global_correction(
    rows: Rows, names: list[str], traits: Traits, scale: Scale, settings: Settings
) -> tuple[list[Culprit], Tensor, Tensor]:
    """The culprits, worst first; and each group's mean score minus outcome, and its error."""
    raw, probs = cross_fitted(rows, traits)
    rows, node = raw._replace(score=probs), in_blocks(lambda p: rank_nodes(scale, p), raw.score)
    test = Test(raw, measured_noise(rows, traits), scale, settings)
    residuals = test.residuals(rows, node)
    smece = smooth_error(residuals_by_cell(rows, MESH))
    error = error_on_own_scale(residuals, scale) if scale.is_rare else smece
    surprise, bias = test.surprise(residuals), residuals.sum(1)
    is_off = test.is_off(test.p_value(surprise), error)
    figures = torch.stack([is_off, smece, bias, error, surprise], 1)[:-1].tolist()
    off = {group: rest for group, (is_off, *rest) in enumerate(figures) if is_off}
    named = _distinct({group: rest[-1] for group, rest in off.items()}, rows, node, test, scale)
    worst_first = sorted(off, key=lambda group: -off[group][2])
    return [Culprit._make([names[g], *off[g][:3], g in named]) for g in worst_first], bias, error


def _distinct(
    surprise: dict[int, float], rows: Rows, node: Tensor, test: Test, scale: Scale
) -> list[int]:
    """Take the most surprising group, correct it and the rest apart, and see which stay off."""
    named: list[int] = []
    while surprise:
        named.append(max(surprise, key=surprise.__getitem__))
        del surprise[named[-1]]
        if not surprise or len(named) == _MOST_NAMED:
            break
        member = rows.groups.columns(node.new_full((1,), named[-1]))[0]
        rows = _corrected(rows, node // _NODES_A_BAND * 2 + member)
        residuals = test.residuals(rows, node)
        left = test.surprise(residuals)
        is_off = test.is_off(test.p_value(left), error_on_own_scale(residuals, scale))
        found = left.where(is_off, 0).tolist()
        surprise = {group: found[group] for group in surprise if found[group]}
    return named


def _corrected(rows: Rows, cell: Tensor) -> Rows:
    """With each cell's residual taken out, by one Newton step on its logits."""
    response = (1 - rows.score).mul_(rows.score).abs_()
    amounts = rows.weighted(torch.stack([rows.target - rows.score, response]))
    sums = add_cell_sums(amounts.new_zeros(2, 2 * (NODES // _NODES_A_BAND + 1)), cell, amounts)
    return rows._replace(score=response.mul_((sums[0] / sums[1]).take(cell)).add_(rows.score))

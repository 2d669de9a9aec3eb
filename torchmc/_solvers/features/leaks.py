"""Columns that are the label, or were written after it was known."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchmc._inputs.rows import LogitRows
from torchmc._inputs.splitting import as_outcomes
from torchmc._solvers.features.cells import Cells, quantiles
from torchmc._solvers.splines.overall import fit_global_curves, global_logits

IS_THE_LABEL = "it is the label"
GIVES_IT_AWAY = "it gives the label away"
_ROWS_A_LABEL, _CUTTING_ROWS, _PARTS = 2**14, 512, 16
_NEARLY_ALL, _A_LARGE_PART = 0.7, 0.2  # of the log loss
_EXCEPTIONS = 0.005  # as a share of those that the model expects
_FEWEST_ROWS = 5  # of the rarer outcome, under which a column may equal the label by chance
_LEAST_SAVING = 15.0  # in log likelihood


def find_leaks(rows: LogitRows) -> dict[int, str]:
    """The columns that leak, with how.

    A column leaks if it alone, cut into cells, saves 70% of the log loss that the recalibrated
    model has left. It also does if cells with one outcome only save 20%, as does the reason for a
    refusal, which only refusals have. Each cell pays for its rate, as in the Bayesian information
    criterion, so that many small ones do not seem to predict.
    """
    assert rows.features is not None
    first = slice(_ROWS_A_LABEL)
    is_label = (rows.features.of(first) - rows.target[first, None]).abs().amax(0) < 1e-6
    is_label &= (rows.target[first] != rows.target[first].median()).sum() >= _FEWEST_ROWS
    rows, cells = _balanced_sample(as_outcomes(rows))
    assert rows.features is not None
    (knots,), (values,) = fit_global_curves(rows)
    logits, target = global_logits(rows.logits, knots, values), rows.target
    loss = softplus(logits) - target * logits
    amounts = rows.weighted(torch.stack([torch.ones_like(loss), target, logits.sigmoid(), loss]))
    size, events, expected, of_model = cells.sums(cells.of(rows.features.of(slice(None))), amounts)

    seen, due = (torch.stack([each, size - each]).clamp(min=0) for each in (events, expected))
    own = -torch.xlogy(seen, seen / size.clamp(min=1e-300)).sum(0) + size.log1p() / 2 + 0.5
    saved, is_pure = (of_model - own).clamp(min=0), (seen <= _EXCEPTIONS * due).any(0)
    in_all, in_pure = cells.by_feature(torch.stack([saved, saved * is_pure]))
    total = amounts[3].sum()
    leaks = (in_all > _NEARLY_ALL * total) | (in_pure > _A_LARGE_PART * total)
    leaks &= in_all > _LEAST_SAVING
    found = enumerate(zip(*torch.stack([is_label, leaks]).tolist(), strict=True))
    return {
        n: IS_THE_LABEL if is_it else GIVES_IT_AWAY for n, (is_it, leak) in found if is_it or leak
    }


def _balanced_sample(rows: LogitRows) -> tuple[LogitRows, Cells]:
    """Rows of both outcomes, weighed to stand for all; and cells that resolve the rarer one."""
    assert rows.features is not None

    def evenly(index: Tensor, most: int) -> Tensor:
        return index[:: len(index) // most + 1]

    sides = [side.nonzero()[:, 0] for side in (rows.target > 0.5, rows.target <= 0.5)]
    sides = [side for side in sides if len(side)]
    cuts = [quantiles(rows.features.of(evenly(side, _CUTTING_ROWS)), _PARTS) for side in sides]
    edges = torch.cat(cuts, 1)
    # A value at an edge gets a cell of its own, since many rows may share it.
    edges = torch.cat([edges, edges.nextafter(edges.new_full((), torch.inf))], 1).sort().values
    taken = [evenly(side, _ROWS_A_LABEL) for side in sides]
    weight = rows.weight_or_ones()
    weight = torch.cat(
        [weight[x] * len(side) / len(x) for x, side in zip(taken, sides, strict=True)]
    )
    sample = rows.take(torch.cat(taken))
    weight *= sample.count_or_ones().sum() / weight.sum()
    return replace(sample, weight=weight), Cells(rows.features.columns, edges)

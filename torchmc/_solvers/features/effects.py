"""What a fitted correction did to its calibration rows, kept so that it can explain itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._solvers.features.cells import Cells, quantiles
from torchmc._solvers.features.correction import Correction
from torchmc._solvers.features.inputs import SCORE, inputs_of, owners
from torchmc._solvers.features.network import hidden_units
from torchmc._solvers.features.terms import design

SHARES = 0.5, 0.9, 0.99, 1.0
_PARTS = 5
_MOST_ROWS, _MOST_VALUES, _ROWS_A_FEATURE = 2**15, 2**20, 2048


class Effects(NamedTuple):
    """
    Attributes:
        effect_size: ``(C,)`` the standard deviation of each feature's part of the logit.
        effect_edges: Of the :class:`Cells`.
        effect_moves: ``(2, cells)`` each one's share of the weight, and its mean change.
        effect_reach: The size of the change that the ``SHARES`` of the rows stay within.
    """

    effect_size: Tensor
    effect_edges: Tensor
    effect_moves: Tensor
    effect_reach: Tensor


def sample_of(rows: LogitRows) -> LogitRows:
    """Enough of the shuffled rows."""
    assert rows.features is not None
    return rows.take(slice(min(_MOST_ROWS, _MOST_VALUES // len(rows.features.columns) + 1024)))


def measure_effects(rows: LogitRows, change: Tensor, correction: Correction) -> Effects:
    """For globally calibrated rows, whose probabilities the head moves by ``change``."""
    assert rows.features is not None
    values, weight = rows.features.of(slice(None)), rows.weight_or_ones()
    cells = Cells(rows.features.columns, quantiles(values[:_ROWS_A_FEATURE], _PARTS))
    mass, total = cells.sums(cells.of(values), torch.stack([weight, weight * change]))
    moves = torch.stack([mass / weight.sum(), (total / mass).nan_to_num()])
    size, order = change.abs().sort()
    passed = weight[order].cumsum(0)
    at = torch.searchsorted(passed, torch.stack([passed[-1] * share for share in SHARES])).clamp(
        max=len(size) - 1
    )
    return Effects(
        _sizes(rows.take(slice(_ROWS_A_FEATURE)), correction), cells.edges, moves, size[at]
    )


def _sizes(rows: LogitRows, correction: Correction) -> Tensor:
    """A term's part is its value times the logit's slope in it. That is exact for the additive
    model, and shares out the network, which is linear wherever the same units are active.
    """
    assert rows.features is not None
    reading, terms, (coefficients, level_effect), network, _ = correction
    values, member = rows.features.of(slice(None)), rows.groups.columns(reading.read_groups).T
    inputs, levels = inputs_of(rows.logits, values, member, reading)
    columns = design(inputs, terms)
    active = hidden_units(columns, network).sign_().mul_(network.outer[:, None])
    slopes = coefficients[:-1, None] + network.inner.T @ active
    count = values.shape[1]
    owner = owners(reading, count)[terms.source]
    parts = values.new_zeros(count + 1, len(values))  # the last is the score's and the groups'
    parts.index_add_(
        0, owner.masked_fill((owner == SCORE) | (owner > count), count), slopes * columns
    )
    parts.index_add_(0, reading.read_levels, level_effect[levels])
    share = rows.weight_or_ones() / rows.weight_or_ones().sum()
    return ((parts[:-1] - (parts[:-1] @ share)[:, None]).square() @ share).sqrt()

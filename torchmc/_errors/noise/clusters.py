"""Design effects: how many times the variance of independent rows that of clustered ones is.

A group's own is the sum of its clusters' squared residuals over that of its rows'. With few
clusters or few events that says little, so it leans on the one that everyone's correlation r
implies: ``1 + r (m - 1)``, where m is the effective size of the group's part of a cluster.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import add_cell_sums

HALF_TRUSTED = 10  # observations at which a group's own estimate counts as much as everyone's


class DesignEffects(NamedTuple):
    of_rows: Tensor  # (N,)
    of_groups: Tensor  # (G,)
    doubt: Tensor  # (G,) one over the degrees of freedom


def leaning_on(pooled: Tensor, own: Tensor, trust: Tensor) -> Tensor:
    """A group's own variance, raised toward the pooled one as far as it is not to be trusted."""
    return own.maximum(torch.lerp(pooled, own, trust))


def design_effects(
    rows: ProbRows, variance: Tensor, squares: Tensor, events: Tensor
) -> DesignEffects:
    """
    Args:
        rows: Their last group is everyone.
        variance: ``(N,)`` of each row's residual, if its labels were independent and 0 or 1.
        squares: ``(G,)`` sums of the observations' squared residuals.
        events: ``(G,)`` how many events' worth that is.
    """
    assert rows.cluster is not None
    # By weight, since how many of a cluster's rows were kept may depend on its labels.
    spread = rows.weighted((rows.probs * (1 - rows.probs)).sqrt())
    parts = torch.stack([spread, spread.square() / rows.count_or_ones(), variance])
    observed, together, fourth, *alone = _cluster_sums(rows, parts)
    size = _effective_size(together, *alone)
    # Two levels were fitted to the clusters' residuals.
    clusters = (together.square() / fourth).nan_to_num(1)
    freedom = (clusters - 2).clamp(min=0.5)
    own = (observed / squares).nan_to_num(0, 0) * (clusters / freedom).clamp(max=2)

    correlation = ((own[-1] - 1) / (size[-1] - 1).clamp(min=1e-9)).clamp(0, 1)
    # Until a few clusters have had an event, a cluster's rows might all share one label.
    seen = freedom.minimum(events / own.clamp(min=1))
    correlation = correlation + (1 - correlation) / (1 + seen[-1].square())
    pooled = 1 + correlation * (size - 1)
    seen = freedom.minimum(events / pooled)
    trust = seen / (seen + HALF_TRUSTED)
    doubt = (trust.square() / freedom).maximum(1 / freedom[-1]) * (1 - 1 / size).square()

    sums = add_cell_sums(torch.zeros_like(parts), rows.cluster, parts)
    of_clusters = 1 + correlation * (_effective_size(sums[0].square(), *sums[1:]) - 1)
    return DesignEffects(
        of_clusters[rows.cluster], leaning_on(pooled, own, trust).clamp(min=1), doubt
    )


def _effective_size(together: Tensor, apart: Tensor, variance: Tensor) -> Tensor:
    """The design effect if all pairs of rows in a cluster were fully correlated."""
    return 1 + ((together - apart) / variance).nan_to_num().clamp(min=0)


def _cluster_sums(rows: ProbRows, parts: Tensor) -> Tensor:
    """``(5, G)`` sums over clusters: of the squared residual, of the first of ``(3, N)`` parts to
    the powers 2 and 4, and of the other two.

    Residuals at high and at low scores are each centred within the group, so that a true error is
    not taken for correlation. A cluster can be off in both alike, or be overconfident, so the
    larger of their sum and their difference counts.
    """
    response = rows.weighted(rows.probs * (1 - rows.probs) + 1e-12)
    is_high = rows.probs > response @ rows.probs / response.sum()
    halves = torch.stack([~is_high, is_high])
    residual = rows.weighted(rows.target - rows.probs)
    values = torch.cat([halves * residual, halves * response, parts])
    totals = rows.groups.totals(lambda block: values[:, block])
    shift = (totals[:2] / totals[2:4]).nan_to_num()
    sums = totals.new_zeros(4, rows.groups.num_groups)
    for group, of_cluster in _by_group_and_cluster(rows, values[:5]):
        low, high = of_cluster[:2] - shift[:, group] * of_cluster[2:4]
        square = of_cluster[4].square()
        terms = low.square() + high.square(), 2 * low * high, square, square.square()
        add_cell_sums(sums, group, torch.stack(terms))
    return torch.stack([sums[0] + sums[1].abs(), sums[2], sums[3], *totals[5:]])


def _by_group_and_cluster(rows: ProbRows, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of ``(P,)`` groups and ``(V, P)`` sums, one for each cluster that a group meets."""
    assert rows.cluster is not None
    cluster, order = rows.cluster.sort(stable=True)
    values = values[:, order]
    for row, group, _ in rows.groups.take(order).entries(4):
        keys, pair = (group * len(order) + cluster[row]).unique_consecutive(return_inverse=True)
        sums = values.new_zeros(len(values), len(keys))
        yield keys // len(order), add_cell_sums(sums, pair, values.index_select(1, row))

"""What the residuals of a perfectly calibrated model look like: labels drawn from the scores."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchmc._errors.noise.model import Noise, independent_noise
from torchmc._errors.smooth import NODES, smooth_error
from torchmc._inputs.arguments import ArrayLike, check_count
from torchmc._inputs.checking import counted_rows, scored_rows
from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import nearest_node
from torchmc._ops.policy import HOST, at_a_time, in_blocks

MAX_SIMULATIONS = 100_000
_DRAWS, _DRAWS_PER_GROUP = 50_000, (250, 2000)
# A draw is one of this many integers, plus as many. Read as floats, those keep their order.
_CHANCES = 2**29
_FLOOR_TO = 0.05  # how exactly, relatively, each simulation's smECE is solved
_MESHES = 65, 257, NODES
_SCORE_BITS, _HASH_BITS, _LABEL_BITS = 18, 32, 12  # of a row's key, from the top


def in_canonical_order(rows: ProbRows) -> ProbRows:
    """The rows in an order that only their values decide, so that shuffling changes no draw.

    Rows are sorted by score, then by a hash of their score, weight and groups, then by label.
    """
    odd = np.random.default_rng(0).integers(2**62, size=rows.groups.num_groups + 2) * 2 + 1
    mixers = torch.from_numpy(odd).to(rows.probs.device)

    def key(of_groups: Tensor, score: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        mixed = of_groups + score.float().view(torch.int32) * mixers[:1]
        mixed += weight.float().view(torch.int32) * mixers[1:2]
        key = (score * 2**_SCORE_BITS).long() << _HASH_BITS
        key |= (mixed >> (64 - _HASH_BITS)) & (2**_HASH_BITS - 1)
        return key << _LABEL_BITS | (target * (2**_LABEL_BITS - 1)).long()

    of_groups = rows.groups.sum_over_groups(mixers[2:])
    return rows.take(
        in_blocks(key, of_groups, rows.probs, rows.target, rows.weight_of_each()).argsort()
    )


class Draws:
    """Uniform integers for each of R rows in S simulations, the same on every device.

    Simulation ``(a, b)`` of a square takes the exclusive or of a row's a-th and b-th numbers from
    two short lists, which are drawn on the host. Within a simulation the rows are independent, and
    so are any three simulations. So a mean over the simulations has the expectation, variance and
    skew that it has with independent ones, from 2 sqrt(S) numbers a row.
    """

    def __init__(self, rows: int, simulations: int, seed: int, device: torch.device) -> None:
        self.side = math.isqrt(simulations - 1) + 1
        generator = np.random.default_rng(seed % 2**64).bit_generator
        bits = torch.from_numpy(generator.random_raw(rows * self.side).view(np.int32)).to(device)
        self.first, self.second = bits.bitwise_and_(_CHANCES - 1).view(2, rows, self.side)
        self.first += _CHANCES

    def batches(self, simulations: int, size: int) -> Iterator[Tensor]:
        """``(R, s)`` for the first ``simulations``, each of which makes ``size`` numbers."""
        step = at_a_time(size // 4, self.first.device)
        # Simulations are the last axis, along which sums are slow unless it is long.
        across = min(max(step, min(32, 2**23 // size), 8), self.side)
        down = max(step // self.side, 1)
        for a in range(0, -(-simulations // self.side), down):
            for b in range(0, self.side, across):
                if (left := simulations - a * self.side - b) > 0:
                    square = (
                        self.first[:, a : a + down, None] ^ self.second[:, None, b : b + across]
                    )
                    yield square.flatten(1)[:, :left]


def two_point(variance: Tensor, lean: Tensor) -> tuple[Tensor, Tensor]:
    """The chance c <= 1/2 and jump j for which ``j (Bernoulli(c) - c)`` has these moments.

    ``lean`` is the third moment of label minus score over its variance. The draw is of score minus
    label, so a positive lean is a jump down. Such a draw has variance ``j**2 c (1 - c)`` and skew
    ``s = (1 - 2 c) / sqrt(c (1 - c))``. With ``r = sqrt(4 + s**2)`` that gives
    ``c (1 - c) = 1 / r**2``, so ``|j| = r sqrt(variance)`` and ``c = 2 / (r (r + |s|))``.

    >>> [round(x.item(), 4) for x in two_point(torch.tensor(0.1 * 0.9), torch.tensor(1 - 0.2))]
    [0.1, -1.0]
    """
    skew = lean / variance.sqrt()
    root = (4 + skew.square()).sqrt()
    return 2 / (root * (root + skew.abs())), variance.sqrt() * root * torch.where(skew < 0, 1, -1)


class CalibratedLabels:
    """Residuals that have the given noise, summed by group and mesh node.

    Every observation of a small group is drawn. In a large group one stands in for several, with a
    two-point draw of the same variance and skew as their sum, so the cost does not grow with N.
    """

    def __init__(
        self, rows: ProbRows, noise: Noise, simulations: int, seed: int, outputs: int = 1
    ) -> None:
        self.total, self.standard_error = noise.total, noise.standard_error
        chosen, share = self._stand_ins(rows, noise, rows.groups.num_groups * outputs)
        by_score = rows.probs[chosen].argsort(stable=True)
        chosen, share = chosen[by_score], share[by_score]
        self.probs, variance = rows.probs[chosen], noise.of_rows[chosen] * share
        chance, self.jump = two_point(variance, noise.lean[chosen])
        bar = (chance * _CHANCES).round_().int()[:, None]
        self.bar, self.chance = (bar + _CHANCES).view(torch.float32), bar.float() / _CHANCES

        groups = rows.groups.take(chosen)
        self.scale = (noise.variance / groups.totals(variance.__getitem__)).sqrt() / self.total
        self.members = groups.member_lists()
        self.draws = Draws(chosen.shape[0], simulations, seed, chosen.device)

    def _stand_ins(self, rows: ProbRows, noise: Noise, tested: int) -> tuple[Tensor, Tensor]:
        """Sample observations in proportion to their largest share of any group's variance.

        Returns their rows, and how many times its row's variance each stands for.
        """
        fewest, most = _DRAWS_PER_GROUP
        draws = min(max(_DRAWS // tested, fewest), most)
        of_groups = noise.variance
        if rows.weight is not None or rows.cluster is not None:  # then that may be far from the sum
            of_groups = rows.groups.totals(noise.of_rows.__getitem__)
        due = rows.groups.max_over_groups(draws / of_groups.clamp(min=1e-30)).mul_(noise.of_rows)
        torch.minimum(due, rows.count_or_ones(), out=due)
        passed = due.clone().cumsum_(0).add_(0.5).floor_()
        if rows.count is None:
            chosen = torch.cat([passed[:1] > 0, passed[1:] > passed[:-1]]).nonzero()[:, 0]
        else:
            chosen = torch.repeat_interleave(passed.diff(prepend=passed.new_zeros(1)).long())
        return chosen, 1 / due[chosen]

    def residuals(
        self, simulations: int, node: Tensor, nodes: int, groups: list[int]
    ) -> Iterator[Tensor]:
        """Batches of ``(len(groups), nodes, s)`` mean residuals. ``node`` rises with ``score``."""
        lists = [self.members[group] for group in groups]
        row = torch.cat(lists)
        table = torch.tensor([groups, [len(rows) for rows in lists]], device=HOST)
        number, sizes = table.to(row.device)
        place = torch.repeat_interleave(sizes, output_size=row.shape[0])
        size = (self.jump[row] * self.scale[number][place]).float()
        bag = node[row].add_(place, alpha=nodes)
        starts = torch.searchsorted(bag, torch.arange(len(groups) * nodes, device=row.device))

        def summed(values: Tensor) -> Tensor:  # a sparse product: a bag is one group at one node
            sums = embedding_bag(row, values, starts, mode="sum", per_sample_weights=size)
            return sums.view(len(groups), nodes, -1)

        expected = summed(self.chance)
        for draws in self.draws.batches(simulations, max(self.bar.shape[0], starts.shape[0])):
            yield summed(draws.view(torch.float32).lt_(self.bar)).sub_(expected)

    def smooth_errors(self, simulations: int) -> Tensor:
        """``(simulations, G)`` smECE; NaN for an empty group."""
        # A group's mesh resolves its noise floor, which is a few standard errors wide.
        needed = (0.5 / self.standard_error).nan_to_num(0).clamp(max=NODES).to(HOST)
        mesh = torch.bucketize(needed, needed.new_tensor(_MESHES))
        errors, order = [], []
        for kind in mesh.unique().tolist():
            order += (groups := (mesh == kind).nonzero()[:, 0].tolist())
            node = nearest_node(self.probs, _MESHES[kind])
            batches = self.residuals(simulations, node, _MESHES[kind], groups)
            errors.append(torch.cat([smooth_error(r.permute(2, 0, 1), _FLOOR_TO) for r in batches]))
        place = torch.tensor(order, device=HOST).argsort().to(self.total.device)
        return torch.cat(errors, 1).index_select(1, place).masked_fill(self.total == 0, math.nan)


def noise_floor(
    probs: ArrayLike,
    groups: ArrayLike = None,
    *,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    simulations: int = 200,
    seed: int = 0,
) -> Tensor:
    """``(simulations, G)`` smECE of labels drawn from the ``(N,)`` scores themselves.

    The mean over simulations is the error that a perfectly calibrated model shows on these rows.
    Without the labels it cannot allow for clusters, or weights that depend on them; an audit does.

    >>> import torch
    >>> round(noise_floor(torch.linspace(0.05, 0.6, 45), simulations=2000).mean().item(), 2)
    0.08
    """
    check_count("simulations", simulations, MAX_SIMULATIONS)
    rows = in_canonical_order(
        counted_rows(ProbRows, scored_rows(probs, probs, groups, weight), count)
    )
    return CalibratedLabels(rows, independent_noise(rows), simulations, seed).smooth_errors(
        simulations
    )

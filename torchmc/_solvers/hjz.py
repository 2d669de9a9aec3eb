"""The game dynamics of Haghtalab, Jordan and Zhao (2023): an adversary against a learner.

An action a is a direction d = +-1, a group and a bin of the current probability p. In round t its
gain is ``g_t(a) = d * mean(weight * (y - p) * [row is in that group and bin])``.

The adversary picks an action (arXiv 2302.10863):

- best response: that of the largest gain;
- Hedge: one in proportion to its weight, whose log grows by ``r g_t`` in each round, with
  ``r = 50 adversary_decay**t``;
- optimistic Hedge: the same with ``r (2 g_t - g_(t-1))``.

The learner has a weight for each label in each row, so a logit. With ``e = decay**t`` it moves
the chosen rows by:

- Hedge: ``e d / 2`` in the logit;
- optimistic Hedge: ``e (d - d_last / 2)``, where ``d_last`` is the row's last direction;
- Prod: ``log((1 - e (1 - d) / 2) / (1 - e / 2))``;
- gradient descent: ``e d / 4`` in the probability, which is then kept in [0, 1].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._ops.cells import EDGE_SLACK, bin_index
from torchmc._ops.membership import as_bytes
from torchmc._ops.policy import HOST, allocate, at_a_time, can_look, in_blocks, moved
from torchmc._ops.replay import repeatable
from torchmc._ops.selection import Selection, select
from torchmc._solvers.logistic import finite

LEARNERS = ("hedge", "optimistic_hedge", "prod", "gradient_descent")
ADVERSARIES = ("best_response", "hedge", "optimistic_hedge")
_CERTAIN = math.log(999)  # an infinite logit starts at 0.999, within the learner's reach
_FIRST_RATE = 50
_TIES = 1e12  # gains are rounded to one part in this, so that row order cannot settle a tie


class Players(NamedTuple):
    learner: str
    adversary: str
    decay: float
    adversary_decay: float
    seed: int


class Moves(NamedTuple):
    """Round t adds ``move[t]`` to the rows of ``group[t]`` whose state lies in ``span[t]``.

    The state is the logit, unless ``bounds`` is (0, 1): then it is the probability. An optimistic
    learner has ``recall[t]`` = (step, direction), and takes back step times a row's last direction.
    """

    group: Tensor
    span: Tensor
    move: Tensor
    recall: Tensor
    bounds: Tensor


def _move(learner: str, step: float, direction: float) -> float:
    if learner == "prod":
        return math.log(max(1 - step * (0.5 - direction), 1e-12) / (1 - step / 2))
    # Projecting both classes' weights back onto the simplex halves the gradient step.
    return step * direction * {"hedge": 1, "optimistic_hedge": 2, "gradient_descent": 0.5}[learner]


def _gumbel_noise(players: Players, rounds: int, actions: int) -> Tensor:
    """The largest of log weight plus this noise is a sample in proportion to weight."""
    noise = torch.zeros(rounds, actions, dtype=torch.float64, device=HOST)
    if players.adversary == "best_response":
        return noise
    return -(-noise.uniform_(generator=torch.Generator().manual_seed(players.seed)).log()).log()


class _Schedule(NamedTuple):
    """All that is known of S games before they start. T is the rounds, and A the actions."""

    on_probs: Tensor  # (S,) 1 where the state is a probability, and 0 where it is a logit
    samples: Tensor  # (S, 1) whether the adversary samples
    steps: Tensor  # (T, S) the learner's step
    rounds: Tensor  # (T, S, 5) move up, move down, recall, rate of the gain, rate of the last gain
    noise: Tensor  # (T, S, A)


def _schedule(
    settings: list[Players], rounds: int, actions: int, device: torch.device
) -> _Schedule:
    def of_round(players: Players, t: int) -> list[float]:
        step, rate = players.decay**t, _FIRST_RATE * players.adversary_decay**t
        recall = step * (players.learner == "optimistic_hedge")
        foresight = rate * (players.adversary == "optimistic_hedge")
        moves = [_move(players.learner, step, direction) for direction in (0.5, -0.5)]
        return [step, *moves, recall, rate + foresight, -foresight]

    times = range(1, rounds + 1)
    noise = torch.stack([_gumbel_noise(s, rounds, actions) for s in settings], 1)
    table = noise.new_tensor([[of_round(s, t) for s in settings] for t in times])
    on_probs = noise.new_tensor([s.learner == "gradient_descent" for s in settings])
    samples = noise.new_tensor([[s.adversary != "best_response"] for s in settings]).bool()
    return _Schedule(*moved(device, on_probs, samples, table[..., 0], table[..., 1:], noise))


class _Games:
    """S games on the same rows. Calling it plays one round of each, as a step.

    An action is a direction, a group and a bin. Its gain is the cell's residual sum, signed so
    that it is positive when moving the cell that way helps.
    """

    def __init__(self, rows: LogitRows, plan: _Schedule, n_bins: int, learners: set[str]) -> None:
        self.rows, self.plan, self.n_bins, self.learners = rows, plan, n_bins, learners
        self.weight = None if rows.weight is None else rows.weight / rows.weight.mean()
        shape = plan.on_probs.shape[0], rows.target.shape[0]
        self.state, self.residual = allocate(rows.logits, 2, *shape)
        self.bins, self.direction = allocate(rows.logits, 2, *shape, dtype=torch.int16).zero_()
        self.sums = rows.logits.new_zeros(shape[0], rows.groups.num_groups, n_bins)
        rows.groups.add_sums(self.sums, self._begin)
        self.log_weights, self.last_gain = plan.noise.new_zeros(2, *plan.noise.shape[1:])
        self.round = self.bins.new_zeros(1, dtype=torch.int64)
        self.actions = torch.zeros_like(plan.steps, dtype=torch.int64)
        # Each action's direction, group and bin.
        every = torch.arange(plan.noise.shape[2], device=self.sums.device)
        down, group = every // self.sums[0].numel(), every // n_bins % rows.groups.num_groups
        self.meaning = torch.stack([down, group, every % n_bins], 1)

    def _begin(self, block: slice) -> tuple[Tensor, Tensor]:
        logits, on_probs = self.rows.logits[block], self.plan.on_probs[:, None]
        self.state[:, block] = torch.lerp(finite(logits, _CERTAIN), logits.sigmoid(), on_probs)
        weight = None if self.weight is None else self.weight[block]
        probs = self._as_probs(self.state[:, block], on_probs)
        bins, residual = self._scored(probs, self.rows.target[block], weight)
        self.bins[:, block], self.residual[:, block] = bins, residual
        return bins, residual

    def _as_probs(self, state: Tensor, on_probs: Tensor | None) -> Tensor:
        """Also brings a state that is a probability back within its bounds, in place."""
        if on_probs is None:
            return state.sigmoid()
        state.lerp_(state.clamp(0, 1), on_probs)
        return state.sigmoid().lerp_(state, on_probs)

    def _scored(
        self, probs: Tensor, target: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        residual = target - probs
        return bin_index(probs, self.n_bins), residual if weight is None else residual.mul_(weight)

    def __call__(self) -> None:
        now = self.plan.rounds.index_select(0, self.round)[0]
        moves, recall, rate, last_rate = now.split([2, 1, 1, 1], 1)
        action = self._adversary(rate, last_rate)
        down, group, cell = self.meaning.index_select(0, action).unbind(1)
        self._learner(group, cell, moves.gather(1, down[:, None])[:, 0], recall[:, 0], 1 - 2 * down)
        self.actions.index_copy_(0, self.round, action[None])
        self.round += 1

    def _adversary(self, rate: Tensor, last_rate: Tensor) -> Tensor:
        """Hedge's weights grow with the gains; an optimistic one counts the newest twice."""
        upward = self.sums.flatten(1) / self.state.shape[1]
        gain = torch.cat([upward, -upward], 1)
        self.log_weights.addcmul_(gain, rate).addcmul_(self.last_gain, last_rate)
        self.last_gain.copy_(gain)
        sample = self.log_weights + self.plan.noise.index_select(0, self.round)[0]
        return torch.where(self.plan.samples, sample, gain.mul_(_TIES).round_()).argmax(1)

    def _learner(
        self, group: Tensor, cell: Tensor, move: Tensor, recall: Tensor, sign: Tensor
    ) -> None:
        """Move the rows of each game's group and bin."""
        groups, cell = self.rows.groups, cell.to(self.bins.dtype)[:, None]
        # A comparison is several times quicker into its own dtype.
        inside = torch.eq(self.bins, cell, out=torch.empty_like(self.bins)).bool()
        chosen = select(inside.logical_and_(groups.columns(group)))
        state = chosen.of(self.state) + chosen.of_settings(move)
        if "optimistic_hedge" in self.learners:
            state.addcmul_(chosen.of(self.direction), chosen.of_settings(recall), value=-0.5)
            chosen.put(self.direction, chosen.of_settings(sign.to(self.direction.dtype)))
        mixed = "gradient_descent" in self.learners
        probs = self._as_probs(state, chosen.of_settings(self.plan.on_probs) if mixed else None)
        chosen.put(self.state, state)
        self._recount(chosen, probs, cell)

    def _recount(self, chosen: Selection, probs: Tensor, cell: Tensor) -> None:
        """Take moved rows' old residuals out of ``cell``'s sums, and add their new ones."""
        groups = self.rows.groups
        weight = None if self.weight is None else chosen.of_rows(self.weight)
        bins, residual = self._scored(probs, chosen.of_rows(self.rows.target), weight)
        both = torch.stack([chosen.of(self.residual), residual])
        lost, gained = chosen.group_sums(groups, both, bins, self.n_bins)
        left = cell.long()[:, None].expand(-1, groups.num_groups, -1)
        self.sums.add_(gained).scatter_add_(2, left, lost.sum(2, keepdim=True).neg_())
        chosen.put(self.residual, residual)
        chosen.put(self.bins, bins)


def _fit_together(
    rows: LogitRows, settings: list[Players], rounds: int, n_bins: int
) -> list[Moves]:
    device = rows.logits.device
    plan = _schedule(settings, rounds, 2 * rows.groups.num_groups * n_bins, device)
    games = _Games(rows, plan, n_bins, {players.learner for players in settings})
    play = repeatable(games, device)
    for _ in range(rounds):
        play()
    down, group, cell = games.meaning[games.actions.T].unbind(2)
    edges = torch.arange(n_bins + 1, device=device).double() / (n_bins * EDGE_SLACK)
    edges = torch.where(plan.on_probs[:, None] > 0, edges, edges.logit())
    edges[:, 0].fill_(-math.inf)
    edges[:, -1].fill_(math.inf)
    span = torch.stack([edges.gather(1, cell), edges.gather(1, cell + 1)], 2)
    move = plan.rounds.transpose(0, 1).gather(2, down[..., None])[..., 0]
    recall = torch.stack([plan.steps.T, 0.5 - down.double()], 2)
    bounds = torch.arange(2, dtype=torch.float64, device=device)
    return [
        Moves(
            group[i],
            span[i],
            move[i],
            recall[i, : rounds if players.learner == "optimistic_hedge" else 0],
            bounds[: 2 if players.learner == "gradient_descent" else 0],
        )
        for i, players in enumerate(settings)
    ]


def fit_hjz(rows: LogitRows, settings: list[Players], rounds: int, n_bins: int) -> list[Moves]:
    """Moves for each setting, fitted side by side on rows whose score is a logit."""
    if len(settings) > 1 and can_look(rows.logits):  # put each cell's rows close together
        coarse = in_blocks(lambda logits: (logits.sigmoid() * 15.9).byte(), rows.logits)
        rows = rows.take(coarse.argsort(stable=True))
    waiting = sorted(set(settings))  # by learner: a batch leaves out what only others need
    count = rows.target.shape[0]  # where a selection is found, a round touches few of these
    together = at_a_time(count // 2 if can_look(rows.logits) else 4 * count, rows.logits.device)
    fits: dict[Players, Moves] = {}
    for first in range(0, len(waiting), together):
        some = waiting[first : first + together]
        fits.update(zip(some, _fit_together(rows, some, rounds, n_bins), strict=True))
    return [fits[players] for players in settings]


def apply_hjz(logits: Tensor, groups: Tensor, fits: Sequence[Moves]) -> Tensor:
    """``(S, N)`` probabilities: the rounds of S heads, replayed on ``(N,)`` float64 logits.

    The heads have the same kind of learner, and so tables of the same shapes.
    """
    group, span, move, recall, bounds = (torch.stack(part, 1) for part in zip(*fits, strict=True))
    on_probs, optimistic = bounds.shape[0] > 0, recall.shape[0] > 0
    state = (logits.sigmoid() if on_probs else finite(logits, _CERTAIN)).expand(len(fits), -1)
    last_direction = torch.zeros_like(state)
    chosen = as_bytes(groups.T.contiguous()[group])
    # For many rows, converting a round at a time stays in cache; for few it only adds operations.
    few = can_look(logits) and chosen.numel() <= at_a_time(4, logits.device)
    members = (chosen.to(state.dtype) if few else chosen).unbind()
    lows, highs, sizes = span[..., :1].unbind(), span[..., 1:].unbind(), move[..., None].unbind()
    steps, directions = recall[..., :1].unbind(), recall[..., 1:].unbind()
    for t, size in enumerate(sizes):
        inside = state.clamp(lows[t], highs[t]).eq_(state).mul_(members[t])
        if optimistic:
            size = torch.addcmul(size, last_direction, steps[t], value=-1)
            last_direction = torch.lerp(last_direction, directions[t], inside)
        state = torch.addcmul(state, inside, size)
        if on_probs:
            state = state.clamp_(0, 1)
    return state if on_probs else state.sigmoid()

"""The game dynamics of Haghtalab, Jordan and Zhao (2023): an adversary against a learner."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import Rows
from torchmc._ops.cells import EDGE_SLACK, bin_index, group_cell_sums
from torchmc._solvers.logistic import finite

LEARNERS = ("hedge", "optimistic_hedge", "prod", "gradient_descent")
ADVERSARIES = ("best_response", "hedge", "optimistic_hedge")
_CERTAIN = math.log(999)  # an infinite logit starts at 0.999, within the learner's reach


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


def _start(logits: Tensor, on_probs: bool) -> Tensor:
    return logits.sigmoid() if on_probs else finite(logits, _CERTAIN)


def _move(learner: str, step: float, direction: float) -> float:
    if learner == "prod":
        return math.log(max(1 - step * (0.5 - direction), 1e-12) / (1 - step / 2))
    # Projecting both classes' weights back onto the simplex halves the gradient step.
    return step * direction * {"hedge": 1, "optimistic_hedge": 2, "gradient_descent": 0.5}[learner]


def _gumbel_noise(players: Players, rounds: int, actions: int) -> Tensor:
    """The largest of log weight plus this noise is a sample in proportion to weight."""
    if players.adversary == "best_response":
        return torch.zeros(rounds, actions, dtype=torch.float64)
    generator = torch.Generator().manual_seed(players.seed)
    return -(-torch.rand(rounds, actions, dtype=torch.float64, generator=generator).log()).log()


def fit_hjz(rows: Rows, settings: list[Players], rounds: int, n_bins: int) -> list[Moves]:
    """Moves for each setting, fitted side by side on rows whose score is a logit."""
    logits, target, groups, _ = rows
    count, batch, cells = logits.shape[0], len(settings), groups.shape[1] * n_bins
    weight = rows.weight_or_ones() / rows.weight_or_ones().sum()
    table, times = logits.new_tensor, range(1, rounds + 1)
    on_probs = table([s.learner == "gradient_descent" for s in settings]).bool()
    optimistic = table([s.learner == "optimistic_hedge" for s in settings])
    steps = table([[s.decay**t for s in settings] for t in times])
    moves = table(
        [[[_move(s.learner, s.decay**t, d) for d in (0.5, -0.5)] for s in settings] for t in times]
    )
    samples = table([s.adversary != "best_response" for s in settings])[:, None]
    foresight = table([s.adversary == "optimistic_hedge" for s in settings])[:, None]
    rates = table([[100 * s.adversary_decay**t for s in settings] for t in times])[..., None]
    noise = torch.stack([_gumbel_noise(s, rounds, 2 * cells) for s in settings], 1).to(logits)

    starts = {kind: _start(logits, kind) for kind in set(on_probs.tolist())}
    first = {}
    for kind, start in starts.items():
        probs = start if kind else start.sigmoid()
        bins = bin_index(probs, n_bins)
        sums = group_cell_sums(groups, bins[None], ((target - probs) * weight)[None], n_bins)
        first[kind] = start, probs, bins.short(), sums
    state, probs, bins, sums = map(
        torch.stack, zip(*(first[kind] for kind in on_probs.tolist()), strict=True)
    )
    last_direction = torch.zeros_like(state, dtype=torch.float32)
    columns = groups.T.contiguous()
    log_weights, last_gain = logits.new_zeros(2, batch, 2 * cells)
    played = []
    for t in range(rounds):
        gain = torch.cat([sums.flatten(1), -sums.flatten(1)], 1)
        log_weights = log_weights + rates[t] / 2 * (gain + foresight * (gain - last_gain))
        last_gain = gain
        # Rounding settles ties, such as twin groups, the same way in any row order.
        preference = torch.where(samples > 0, log_weights + noise[t], (gain * 1e12).round())
        action = preference.argmax(1)
        down, group, cell = action // cells, action % cells // n_bins, action % n_bins
        direction, move = 0.5 - down.double(), moves[t].gather(1, down[:, None])[:, 0]
        played.append((group, cell, direction, move))

        at = ((bins == cell.short()[:, None]) & columns[group]).view(-1).nonzero()[:, 0]
        setting = at // count
        row = at - setting * count
        taken_back = (steps[t] * optimistic).take(setting) * last_direction.take(at)
        moved = state.take(at) + (move.take(setting) - taken_back)
        clamped = on_probs.take(setting)
        moved_probs = torch.where(clamped, moved.clamp(0, 1), moved.sigmoid())
        moved_bins = bin_index(moved_probs, n_bins)
        # Only one cell's rows moved, so the sums are updated, not rebuilt.
        place = torch.stack([cell.take(setting), moved_bins]) + setting * n_bins
        label = target.take(row)
        change = torch.stack([probs.take(at) - label, label - moved_probs]) * weight.take(row)
        update = group_cell_sums(groups.index_select(0, row), place, change, batch * n_bins)
        sums = sums + update.reshape(-1, batch, n_bins).transpose(0, 1)
        state.view(-1).scatter_(0, at, torch.where(clamped, moved_probs, moved))
        probs.view(-1).scatter_(0, at, moved_probs)
        bins.view(-1).scatter_(0, at, moved_bins.short())
        last_direction.view(-1).scatter_(0, at, direction.float().take(setting))

    group, cell, direction, move = (torch.stack(part, 1) for part in zip(*played, strict=True))
    edges = torch.arange(n_bins + 1, device=logits.device).double() / (n_bins * EDGE_SLACK)
    edges = torch.where(on_probs[:, None], edges, edges.logit())
    edges[:, 0], edges[:, -1] = -math.inf, math.inf
    span = torch.stack([edges.gather(1, cell), edges.gather(1, cell + 1)], 2)
    recall = torch.stack([steps.T, direction], 2)
    return [
        Moves(
            group[i],
            span[i],
            move[i],
            recall[i, : rounds if players.learner == "optimistic_hedge" else 0],
            table([0.0, 1.0] if players.learner == "gradient_descent" else []),
        )
        for i, players in enumerate(settings)
    ]


def apply_hjz(logits: Tensor, groups: Tensor, moves: Moves) -> Tensor:
    """Replay the rounds on ``(N,)`` float64 logits; returns probabilities."""
    on_probs, optimistic = moves.bounds.shape[0] > 0, moves.recall.shape[0] > 0
    state = _start(logits, on_probs)
    last_direction = torch.zeros_like(state)
    # For a row outside the round's group, the span is made empty.
    members = groups.T.contiguous().index_select(0, moves.group)
    lows = torch.where(members, moves.span[:, :1], math.inf).unbind()
    highs, sizes = moves.span[:, 1].unbind(), moves.move.unbind()
    steps, directions = moves.recall[:, 0].unbind(), moves.recall[:, 1].unbind()
    for t, (low, high, size) in enumerate(zip(lows, highs, sizes, strict=True)):
        inside = state.clamp(low, high).eq_(state)
        if optimistic:
            size = torch.addcmul(size, last_direction, steps[t], value=-1)
            last_direction = torch.lerp(last_direction, directions[t], inside)
        state = torch.addcmul(state, inside, size)
        if on_probs:
            state = state.clamp_(0, 1)
    return state if on_probs else state.sigmoid()

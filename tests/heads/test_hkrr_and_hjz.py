import math
from itertools import product

import numpy as np
import pytest
import torch
from multicalibration import MulticalibrationPredictor

import torchmc as mc
from tests.examples import miscalibrated
from torchmc._ops import policy
from torchmc.heads.base import fit_together


def tenths(probs):
    return np.minimum((probs * 10 + 1e-9).astype(int), 9)


@pytest.mark.parametrize("seed", range(8))
def test_hkrr_stops_only_when_no_cell_is_violated(seed):
    logits, target, groups = miscalibrated(1500, 5, seed)
    alpha, weight = [0.1, 0.05, 0.025, 0.0125][seed % 4], 1 + np.arange(1500) % (seed + 1)
    head = mc.HKRR(alpha, discretize=False).fit(logits, target, groups, weight=weight)
    probs, checked = head(logits.double(), groups).numpy(), 0
    for member, tenth in product([*groups.T.numpy(), np.ones(1500, bool)], range(10)):
        cell = member & (tenths(probs) == tenth)
        if weight[cell].sum() >= alpha / 10 * weight[member].sum():
            assert abs(np.average((target.numpy() - probs)[cell], weights=weight[cell])) < alpha / 2
            checked += 1
    assert checked > 20


@pytest.mark.parametrize("weighted", [False, True])
def test_hkrr_on_blocks_of_rows_and_runs_of_levels_equals_a_group_at_a_time(weighted, monkeypatch):
    logits, target, overlapping = miscalibrated(6000, 2)
    groups = torch.cat([overlapping, torch.arange(6000)[:, None] % 99 == torch.arange(100)], 1)
    weight = 1 + np.arange(6000) % (3 if weighted else 1)
    p, y, changed = logits.double().sigmoid().numpy(), target.numpy(), True
    while changed:
        before = p.copy()
        for member in groups.T.numpy():
            for cell in [member & (tenths(p) == tenth) for tenth in range(10)]:
                if cell.any() and weight[cell].sum() >= 0.02 * weight[member].sum():
                    gap = np.average((y - p)[cell], weights=weight[cell])
                    p[cell] = np.clip(p[cell] + gap * (abs(gap) >= 0.1), 0, 1)
        changed = (p != before).any()
    monkeypatch.setattr(policy, "_CPU", policy._CPU._replace(block=2**14))
    head = mc.HKRR(0.2, discretize=False, include_all=False)
    head.fit(logits, target, groups, weight=weight if weighted else None)
    for rows in (slice(None), slice(300)):
        assert head(logits[rows].double(), groups[rows]).numpy() == pytest.approx(p[rows], abs=1e-9)


def test_hkrr_discretizes_to_bin_means():
    logits, target, groups = miscalibrated()
    fine, coarse = (
        mc.HKRR(0.05, discretize=flag).fit(logits, target, groups)(logits.double(), groups).numpy()
        for flag in (False, True)
    )
    assert coarse == pytest.approx([fine[tenths(fine) == tenth].mean() for tenth in tenths(fine)])


@pytest.mark.parametrize("head", [mc.HKRR(0.1, include_all=False), mc.HJZ(include_all=False)])
def test_without_everyone_rows_in_no_group_are_left_alone(head):
    logits, target, groups = miscalibrated()
    head.settings.update({"discretize": False} if isinstance(head, mc.HKRR) else {})
    outside = ~groups.any(1)
    probs = head.fit(logits, target, groups)(logits, groups)
    torch.testing.assert_close(probs[outside], logits.sigmoid()[outside])
    with pytest.raises(ValueError, match="without groups"):
        head.fit(logits, target)


@pytest.mark.parametrize(
    ("learner", "theirs"), [("hedge", "Hedge"), ("optimistic_hedge", "OptimisticHedge")]
)
def test_hjz_matches_the_papers_package(learner, theirs):
    (logits, target, groups), unseen = miscalibrated(600), miscalibrated(300, seed=1)

    def members(groups):
        return [column.nonzero()[:, 0].tolist() for column in groups.T]

    oracle = MulticalibrationPredictor("HJZ")
    settings = {"algorithm": theirs, "other_algorithm": "None", "lr": 0.9, "other_lr": 0.9}
    oracle.fit(
        logits.double().sigmoid().numpy(),
        target.long().numpy(),
        members(groups),
        {**settings, "n_bins": 10, "iterations": 30},
    )
    expected = oracle.predict(unseen[0].double().sigmoid().numpy(), members(unseen[2]))
    head = mc.HJZ(learner, include_all=False).fit(logits, target, groups)
    assert head(unseen[0].double(), unseen[2]).numpy() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("learner", ["prod", "gradient_descent"])
def test_hjz_follows_the_definition_on_two_class_weights(learner):
    logits, target, groups = miscalibrated(600)
    p, y = logits.double().sigmoid().numpy(), target.numpy()
    for t in range(1, 31):
        cells = [g & (tenths(p) == tenth) for g, tenth in product(groups.T.numpy(), range(10))]
        cell = max(cells, key=lambda cell: abs((y - p)[cell].sum()))
        weights = np.stack([1 - p[cell], p[cell]], 1)
        loss = np.array([0.5, 0.5 - 0.5 * np.sign((y - p)[cell].sum())])
        if learner == "prod":
            weights *= 1 - 0.9**t * loss
            p[cell] = weights[:, 1] / weights.sum(1)
        else:
            weights -= 0.9**t * loss
            p[cell] = np.clip(weights[:, 1] + (1 - weights.sum(1)) / 2, 0, 1)
    head = mc.HJZ(learner, include_all=False).fit(logits, target, groups)
    assert head(logits.double(), groups).numpy() == pytest.approx(p, abs=1e-9)


@pytest.mark.parametrize(("adversary", "times"), [("hedge", 1), ("optimistic_hedge", 2)])
def test_a_sampling_adversary_picks_signs_in_proportion_to_their_weights(adversary, times):
    heads = [mc.HJZ(adversary=adversary, rounds=1, n_bins=1, seed=seed) for seed in range(1000)]
    fit_together(heads, [0.0], [0.51])
    raised = np.mean([head(torch.zeros(1)).item() > 0.5 for head in heads])
    assert raised == pytest.approx(1 / (1 + math.exp(-90 * 0.01 * times)), abs=0.04)


def test_hjz_moves_hard_scores():
    logits = torch.full((10,), -math.inf)
    assert mc.HJZ().fit(logits, torch.ones(10))(logits).min() > 0.05


def test_hjz_refuses_a_game_too_large_to_hold():
    with pytest.raises(ValueError, match="rounds x bins x groups"):
        mc.HJZ(rounds=1000, n_bins=1000).fit([0.0], [1], torch.ones(1, 4096))

import json
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import binom

from tests.examples import calibrated, draw, miscalibrated
from torchmc import audit
from torchmc._audit.null import Draws
from torchmc.functional import ece, smooth_ece

each_device = pytest.mark.usefixtures("device")


def test_calibrated_models_are_left_alone_and_p_values_are_valid():
    alarms, smallest = 0, []
    for seed in range(400):
        logits, _, groups = calibrated(600, 4, seed)
        probs = [logits, logits - 4, logits.round(), logits * 3][seed % 4].sigmoid()
        weight = torch.empty(600).log_normal_(5, 1.5, generator=torch.manual_seed(seed))
        weight = weight if seed % 3 == 0 else None
        result = audit(probs, draw(probs, seed), groups, weight=weight, simulations=99, seed=seed)
        alarms += result.verdict in ("recalibrate", "multicalibrate")
        smallest.append(min(result.p_value.min(), result.overall.p_value))
    assert alarms <= 20 + 9  # two standard deviations of simulation error
    for level in (0.05, 0.5):
        rate = (torch.stack(smallest) <= level).double().mean().item()
        assert rate == pytest.approx(level, abs=2.5 * (level * (1 - level) / 400) ** 0.5)


def test_doubled_logits_need_recalibrating_and_a_shifted_group_is_named():
    doubled, shifted = Counter(), 0
    for seed in range(20):
        logits, target, groups = calibrated(6000, 15, seed, shares=(0.06, 0.6))
        doubled[audit((2 * logits).sigmoid(), target, groups, simulations=100).verdict] += 1
        result = audit((logits + groups[:, 0]).sigmoid(), target, groups, simulations=100)
        shifted += result.verdict == "multicalibrate" and '"group 0" (too high' in result.summary
    assert doubled["recalibrate"] >= 18
    assert shifted >= 18


def test_a_significant_error_under_the_tolerance_is_left():
    logits, _, groups = calibrated(1_000_000)
    probs = logits.sigmoid() * 0.98
    target = draw(probs + 0.008)
    result = audit(probs, target, groups, simulations=200)
    assert (result.verdict, result.overall.p_value.item() < 0.01) == ("leave", True)
    assert audit(probs, target, groups, simulations=200, tolerance=0.003).verdict == "recalibrate"


def test_the_default_dtype_changes_no_simulation():
    logits, target, groups = calibrated()
    probs = logits.sigmoid()
    expected = audit(probs, target, groups, simulations=100).to_dict()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert audit(probs, target, groups, simulations=100).to_dict() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_share_of_the_simulations_varies_as_with_independent_draws():
    shares = []
    for seed in range(1500):
        draws = torch.cat([*Draws(40, 200, seed, torch.device("cpu")).batches(200, 2**16)], 1)
        assert draws.shape == (40, 200)
        shares.append(((draws < 1.1 * 2**29).sum(0) >= 8).double().mean())
    chance = binom.sf(7, 40, 0.1)
    assert np.mean(shares) == pytest.approx(chance, rel=0.03)
    assert np.var(shares) == pytest.approx(chance * (1 - chance) / 200, rel=0.12)


@each_device
def test_hundreds_of_levels_of_one_column():
    logits, _, _ = calibrated(40_000)
    ids = torch.arange(40_000, device=logits.device) % 400
    target = draw((logits + 3 * (ids == 7)).sigmoid())
    groups = ids[:, None] == torch.arange(400, device=ids.device)
    result = audit(logits.sigmoid(), target, groups, simulations=100, alpha=0.01)
    assert [culprit.name for culprit in result.culprits] == ["group 7"]
    alone = audit(logits.sigmoid(), target, groups[:, 7:8])
    assert result.smece[7].item() == pytest.approx(alone.smece.item(), abs=1e-6)
    assert result.noise_floor[7].item() == pytest.approx(alone.noise_floor.item(), rel=0.1)


@each_device
def test_a_small_groups_error_is_noise():
    logits, target, _ = calibrated(3000)
    result = audit(logits.sigmoid(), target, (torch.arange(3000) < 45)[:, None])
    assert result.noise_floor.item() == pytest.approx(0.09, abs=0.015)
    assert result.verdict == "leave"
    assert '"group 0" (45 rows), could have gone unseen' in result.summary


def test_the_error_said_to_be_detectable_is_detected():
    logits, _, groups = calibrated(3000)
    probs = logits.sigmoid() * 0.6
    shift = audit(probs, draw(probs), groups).detectable[0] * groups[:, 0]
    found = [audit(probs, draw(probs + shift, s), groups, simulations=100) for s in range(20)]
    assert sum(result.flagged[0] for result in found) >= 13


def test_findings_match_direct_computation(device):
    logits, target, groups = miscalibrated()
    probs, weight = logits.sigmoid().double(), torch.arange(2000.0, device=device).double() % 3
    groups[:, 0].fill_(False)
    result = audit(probs, target, groups, weight=weight, group_names=list("abcd"))
    mass = groups.double().T * weight
    for found, expected in [
        (result.count, (mass > 0).sum(1)),
        (result.mean_score, mass @ probs / mass.sum(1)),
        (result.observed_rate, mass @ target.double() / mass.sum(1)),
        (result.ece, ece(probs, target, groups, weight=weight)),
        (result.smece, smooth_ece(probs, target, groups, weight=weight)),
        (result.p_value.isnan().cpu(), torch.tensor([True, False, False, False])),
    ]:
        torch.testing.assert_close(found, expected, equal_nan=True)
    assert result.to_frame()["group"].tolist() == [*"abcd", "Everyone"]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["groups"][0]["smece"] is None
    assert '"b" (too low by' in " ".join(str(result).split())


@each_device
def test_row_order_among_ties_and_the_scale_of_weights_change_nothing():
    logits, target, groups = miscalibrated(30_000)
    rows = (logits.round().sigmoid(), target, groups)
    expected = audit(*rows, simulations=100).to_dict()
    assert audit(*(x[target.argsort()] for x in rows), simulations=100).to_dict() == expected
    heavy = audit(*rows, weight=torch.full((30_000,), 4096), simulations=100)
    assert heavy.p_value.tolist() == [group["p_value"] for group in expected["groups"]]


@each_device
def test_a_seed_gives_the_same_p_values_on_every_device():
    logits, _, groups = calibrated(20_000, 9)
    rows = logits.sigmoid(), draw((logits + groups[:, 1] / 4).sigmoid()), groups
    found, expected = audit(*rows, seed=5), audit(*(column.cpu() for column in rows), seed=5)
    assert ((expected.p_value > 0.01) & (expected.p_value < 0.99)).any()
    assert found.p_value.tolist() == expected.p_value.tolist()
    assert found.p_value.tolist() != audit(*rows, seed=6).p_value.tolist()
    assert [c.name for c in found.culprits] == [c.name for c in expected.culprits]
    torch.testing.assert_close(found.noise_floor.cpu(), expected.noise_floor, rtol=0.01, atol=0)


@each_device
def test_soft_labels_get_a_p_value_and_their_own_noise_floor():
    logits, _, groups = calibrated(5000)
    result = audit(logits.sigmoid(), (logits + groups[:, 1]).sigmoid(), groups)
    assert result.p_value[1] < 0.01
    assert (result.verdict, result.culprits[0].name) == ("multicalibrate", "group 1")
    votes = sum(draw(logits.sigmoid(), seed) for seed in range(9)) / 9
    soft, counted = (audit(logits.sigmoid(), votes, groups, count=n) for n in (None, [9] * 5000))
    assert soft.soft_labels
    assert not counted.soft_labels
    torch.testing.assert_close(soft.noise_floor, counted.noise_floor, rtol=0.12, atol=0)


@each_device
def test_ids_work_with_names():
    logits, target, _ = calibrated()
    ids, names = torch.arange(2000) % 3, list("abcd")
    expected = audit(logits.sigmoid(), target, ids[:, None] == torch.arange(4), group_names=names)
    for given in (ids, ids.tolist()):
        found = audit(logits.sigmoid(), target, given, group_names=names)
        assert found.to_dict() == expected.to_dict()
    with pytest.raises(ValueError, match="ids from 0"):
        audit(logits.sigmoid(), target, ids, group_names=names[:2])


@each_device
def test_hard_scores_one_row_and_no_groups():
    logits, target, groups = calibrated()
    assert audit((logits > 0).float(), target, groups).verdict == "recalibrate"
    assert audit(target, target, groups).verdict == "leave"
    assert audit([0.3], [1], [[1]]).verdict == "undecided"
    assert audit((2 * logits).sigmoid(), target).verdict == "recalibrate"
    assert audit(logits.sigmoid(), target, groups[:, :0]).count.shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulations": 10**9}, "from 1 to 100,000"),
        ({"alpha": 1e-4}, "needs simulations=10000"),
        ({"tolerance": -1}, "tolerance"),
        ({"group_names": ["a", "b"]}, "one name for each of the 1 groups"),
        ({"weight": [0]}, "no rows"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        audit([0.3], [1], [[1]], **options)

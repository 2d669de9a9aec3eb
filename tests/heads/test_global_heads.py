import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize, minimize_scalar
from sklearn.calibration import _SigmoidCalibration
from sklearn.isotonic import IsotonicRegression
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import torchmc as mc
from tests.examples import draw, miscalibrated, rows_for

GRID = torch.linspace(-9, 9, 501, dtype=torch.float64)


@pytest.mark.parametrize("logits", [[4.0] * 4, [[4.0]] * 4, [[-1.0, 3.0]] * 4])
def test_temperature_is_solved_to_convergence(logits):
    head = mc.TemperatureScaling().fit(logits, [1, 1, 1, 0])
    assert head.temperature == pytest.approx(4 / math.log(3), rel=1e-7)
    assert head(torch.tensor(logits)).tolist() == pytest.approx([0.75] * 4)


def test_backwards_scores_warn_and_give_a_half():
    with pytest.warns(UserWarning, match="backwards"):
        head = mc.TemperatureScaling().fit([2.0, -2.0], [0, 1])
    assert 0 < head.temperature < math.inf
    assert head(torch.tensor([2.0, -2.0])).tolist() == pytest.approx([0.5, 0.5], abs=1e-3)


def test_a_fixed_temperature_needs_no_fit_and_ignores_one():
    head, logits = mc.TemperatureScaling(2), torch.tensor([-math.inf, 1, math.inf])
    assert torch.equal(head(logits), (logits / 2).sigmoid())
    assert head.fit([1.0], [0]).temperature == 2


@pytest.mark.parametrize("head", [mc.TemperatureScaling(), mc.PlattScaling(), mc.BetaCalibration()])
def test_hard_scores_are_mapped_to_their_accuracy(head):
    logits = torch.tensor([-math.inf, math.inf]).repeat_interleave(1000)
    target = (torch.arange(2000) % 5 > 0) == (logits > 0)
    assert head.fit(logits, target)(logits[999:1001]).tolist() == pytest.approx(
        [0.2, 0.8], abs=1e-3
    )


@pytest.mark.parametrize("soft", [False, True])
def test_multiclass_temperature_minimises_cross_entropy(soft):
    head = mc.MulticlassTemperatureScaling()
    logits, target, _ = rows_for(head)
    target = (logits / 1.7).softmax(1) if soft else target
    best = minimize_scalar(lambda t: cross_entropy(logits.double() / t, target).item(), (1, 3)).x
    assert head.fit(logits, target).temperature == pytest.approx(best, rel=1e-4)
    torch.testing.assert_close(head(logits), (logits / head.temperature).softmax(1))


def test_multiclass_heads_take_the_log_of_hard_probabilities():
    logits = torch.eye(3).log().repeat(10, 1)
    target = (torch.arange(30) + (torch.arange(30) < 6)) % 3
    for head in (mc.MulticlassTemperatureScaling(), mc.TopLabel(mc.IsotonicRegression())):
        assert head.fit(logits, target).confidence(logits).tolist() == pytest.approx([0.8] * 30)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("on_probabilities", [False, True])
def test_platt_matches_scikit_learn(weighted, on_probabilities):
    logits, target, _ = miscalibrated(300)
    weight = np.random.default_rng(0).uniform(0.5, 3, 300) if weighted else None
    feature = torch.sigmoid if on_probabilities else torch.clone
    oracle = _SigmoidCalibration().fit(feature(logits.double()).numpy(), target.numpy(), weight)
    head = mc.PlattScaling(on_probabilities).fit(logits, target, weight=weight)
    assert head(GRID).numpy() == pytest.approx(oracle.predict(feature(GRID).numpy()), abs=1e-5)


@pytest.mark.parametrize("bend", [0, 1])
def test_beta_matches_a_bounded_optimiser(bend):
    logits = miscalibrated(3000)[0].double()
    target = draw((logits * 0.5 + bend * 0.4 * logits.square() - 1).sigmoid()).double()
    positives = target.sum()
    smoothed = torch.where(target > 0, (positives + 1) / (positives + 2), 1 / (3002 - positives))

    def log_odds(theta, x):
        return theta[0] * x.sigmoid().log() - theta[1] * (-x).sigmoid().log() + theta[2]

    best = minimize(
        lambda theta: binary_cross_entropy_with_logits(log_odds(theta, logits), smoothed).item(),
        [1, 1, 0],
        bounds=[(0, None), (0, None), (None, None)],
        tol=1e-14,
    ).x
    assert (best[0] == 0) == bool(bend)
    probs = mc.BetaCalibration().fit(logits, target)(GRID)
    torch.testing.assert_close(probs, log_odds(best, GRID).sigmoid(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_isotonic_matches_scikit_learn(seed):
    logits, target, _ = miscalibrated([5, 300, 20_000][seed % 3], seed=seed)
    logits, rng = logits.double(), np.random.default_rng(seed)
    if seed % 4 == 1:
        logits = logits.round(decimals=1)
    if seed % 4 == 2:  # a ramp that ends in a drop: pooling neighbours would take a pass a row
        target = logits.sigmoid() * (logits < logits.quantile(0.95))
    weight = rng.lognormal(0, 2, len(logits)) if seed > 5 else None
    oracle = IsotonicRegression(out_of_bounds="clip").fit(logits.sigmoid(), target, weight)
    points = torch.cat([GRID, logits])
    probs = mc.IsotonicRegression().fit(logits, target, weight=weight)(points)
    assert probs.numpy() == pytest.approx(oracle.predict(points.sigmoid()), abs=1e-7)


def test_isotonic_pools_ties_and_clamps():
    tied = torch.tensor([0.2, 0.2, 0.2, 0.8]).logit()
    assert mc.IsotonicRegression().fit(tied, [1, 1, 0, 0])(GRID).unique().tolist() == [0.5]
    head = mc.IsotonicRegression().fit(torch.tensor([0.1, 0.2, 0.3, 0.4]).logit(), [0, 0, 1, 1])
    assert head(torch.tensor([0.01, 0.9]).logit()).tolist() == [0, 1]


def test_histogram_gives_bin_means():
    logits = torch.tensor([0.0, 0.05, 0.3, 0.39, 1.0]).logit()
    head = mc.HistogramBinning().fit(logits, [1, 0, 1, 0, 0], weight=[1, 3, 1, 1, 1])
    probs = head(torch.tensor([0.09, 0.3, 0.51, 0.9]).logit())
    assert probs.tolist() == pytest.approx([0.25, 0.5, 0.55, 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: mc.TemperatureScaling(0),
        lambda: mc.HistogramBinning(10**9),
        lambda: mc.HKRR(0),
        lambda: mc.HKRR(0.1, n_bins=2.5),
        lambda: mc.HJZ(learner="Hedge"),
        lambda: mc.HJZ(adversary="none"),
        lambda: mc.HJZ(decay=2),
        lambda: mc.HJZ(rounds=10**9),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match="must"):
        build()


def test_calibrated_serves_the_model_in_eval_mode():
    logits, target, groups = miscalibrated()
    head = mc.GroupSplines().fit(logits, target, groups)
    served = mc.Calibrated(torch.nn.Dropout(0.5), head)
    assert torch.equal(served(logits, groups=groups), head(logits, groups))

import matplotlib
import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from tests.examples import calibrated, draw, miscalibrated
from torchmc.functional import ece, noise_floor, reliability, smooth_ece, top_label

both = pytest.mark.parametrize("error", [ece, smooth_ece])


def reflected_kernel(t, p, width):
    images = [sign * p + 2 * turn for sign in (1, -1) for turn in range(-2, 3)]
    bumps = sum(np.exp(-0.5 * ((t[:, None] - image) / width) ** 2) for image in images)
    return bumps / (width * np.sqrt(2 * np.pi))


def smece_by_definition(p, y, weight):
    def smoothed_error(width):
        points = int(max(500, 12 / width))
        t = (np.arange(points) + 0.5) / points
        return np.abs(reflected_kernel(t, p, width) @ ((p - y) * weight)).mean() / weight.sum()

    if smoothed_error(0.001) <= 0.001:
        return smoothed_error(0.001)
    return brentq(lambda width: smoothed_error(width) - width, 0.001, 1, xtol=1e-7)


@pytest.mark.parametrize("kind", ["plain", "ends", "hard", "tied", "soft", "tiny", "alternating"])
def test_smece_matches_its_definition(kind):
    rng = np.random.default_rng(len(kind))
    p = rng.beta(0.7, 1.3, 80)
    p = {
        "ends": np.where(p < 0.3, 0, np.where(p > 0.7, 1, p)),
        "hard": p.round(),
        "tied": p.round(1),
        "alternating": np.linspace(0.3, 0.7, 80),
    }.get(kind, p)
    y = {
        "soft": np.clip(p + rng.normal(0, 0.03, 80), 0, 1),
        "tiny": np.clip(p + rng.normal(0, 0.001, 80), 0, 1),
        "alternating": np.arange(80) // 4 % 2,
    }.get(kind, rng.random(80) < 0.2 + 0.5 * p)
    weight = rng.uniform(0.5, 2, 80)
    expected = smece_by_definition(p, y, weight)
    assert smooth_ece(p, y, weight=weight).item() == pytest.approx(expected, abs=1e-4)


def test_smece_matches_relplot_away_from_the_ends():
    with matplotlib.rc_context():
        import relplot
    logits, target, groups = miscalibrated(5000)
    probs = logits.sigmoid().double() * 0.8 + 0.1
    expected = [relplot.smECE(probs[g].numpy(), target[g].numpy()) for g in groups.T]
    assert smooth_ece(probs, target, groups).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("at_zero", "at_half"), [(100, 250), (0, 350)])
def test_mass_at_an_end_keeps_its_weight(at_zero, at_half):
    target = np.r_[np.arange(500) < at_zero, np.arange(500) < at_half]
    assert smooth_ece(np.repeat([0, 0.5], 500), target).item() == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize(
    ("probs", "target", "expected"),
    [
        ([0.95, 1], [1, 0], 0.475),
        ([0, 0, 1, 1], [0, 1, 1, 1], 0.25),
        ([0.3] * 10 + [0.7] * 10, [1] * 5 + [0] * 5 + [1] * 9 + [0], 0.2),
        ([0.1, 0.2], [0, 0], 0.15),
        ([0.29, 0.3, 0.69, 0.7], [0, 1, 1, 0], 0.5),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_known_ece(probs, target, expected, dtype):
    result = ece(torch.tensor(probs, dtype=dtype), target)
    assert (result.item(), result.dtype, result.shape) == (pytest.approx(expected), dtype, ())


def test_ece_matches_a_histogram():
    logits, target, groups = miscalibrated()
    probs = logits.sigmoid().double()
    sums = [np.histogram(probs[g], 15, (0, 1), weights=(probs - target)[g])[0] for g in groups.T]
    expected = np.abs(sums).sum(1) / groups.sum(0).numpy()
    assert ece(probs, target, groups, n_bins=15).numpy() == pytest.approx(expected, abs=1e-8)


@both
def test_long_float32_sums_do_not_drift(error):
    assert error(torch.full((2_000_000,), 0.9), torch.arange(2_000_000) % 10 > 0) < 1e-6


@both
@pytest.mark.parametrize("scale", [1e-30, 1, 1e10])
def test_a_weight_repeats_its_row(error, scale):
    logits, target, groups = miscalibrated(500)
    rows, times = (logits.sigmoid(), target, groups), torch.arange(500) % 4
    repeated = error(*(column.repeat_interleave(times, 0) for column in rows))
    torch.testing.assert_close(error(*rows, weight=times.double() * scale), repeated)


@both
def test_each_group_scores_as_it_would_alone_and_an_empty_one_is_nan(error):
    logits, target, groups = miscalibrated()
    groups[:, 0] = False
    result = error(logits.sigmoid().numpy(), target.bool().numpy(), groups.numpy().astype(np.uint8))
    alone = torch.stack([error(logits.sigmoid()[g], target[g]) for g in groups.T])
    torch.testing.assert_close(result, alone, equal_nan=True)
    assert result.isnan().tolist() == [True, False, False, False]


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": [0.2, np.nan, 0.8]}, "probs contains NaN"),
        ({"probs": [-2, 0.2, 3]}, "sigmoid"),
        ({"probs": np.full((3, 2), 0.5)}, "probs must have shape"),
        ({"target": [0, 1, 2]}, r"target must lie in \[0, 1\]"),
        ({"target": [0, 1, np.nan]}, "target contains NaN"),
        ({"target": [0, 1]}, "target must have shape"),
        ({"target": ["no", "yes", "no"]}, "target must hold numbers"),
        ({"groups": [0, 1, 1]}, "groups must have shape"),
        ({"groups": [[0.5], [1], [1]]}, "0/1 membership"),
        ({"groups": [[np.nan], [1], [1]]}, "groups contains NaN"),
        ({"groups": np.ones((3, 5000), bool)}, "the limit is 4,096"),
        ({"weight": [1, -1, 1]}, "weight must lie"),
        ({"weight": [1, np.inf, 1]}, "weight must lie"),
        ({"weight": [1, np.nan, 1]}, "weight contains NaN"),
    ],
)
def test_bad_input_names_its_cause(error, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        error(**{"probs": [0.2, 0.5, 0.8], "target": [0, 1, 1], **change})


def test_reliability_is_kernel_regression_with_a_pointwise_band():
    logits, target, _ = miscalibrated(400)
    p, y = logits.sigmoid().double().numpy(), target.numpy()
    curves = reliability(p, y)
    kernel = reflected_kernel(curves.mesh.numpy(), p, min(curves.smece.item(), 0.05))
    assert curves.density[0].numpy() == pytest.approx(kernel.mean(1), abs=1e-3)
    assert curves.rate[0].numpy() == pytest.approx(kernel @ y / kernel.sum(1), abs=1e-3)
    margin = 1.96 * np.sqrt(kernel**2 @ (p * (1 - p))) / kernel.sum(1)
    upper = np.minimum(kernel @ p / kernel.sum(1) + margin, 1)
    assert curves.upper[0].numpy() == pytest.approx(upper, abs=0.01)


@pytest.mark.parametrize(("rows", "offset"), [(300, 0), (60_000, 0), (60_000, -6)])
def test_noise_floor_is_the_mean_error_of_labels_drawn_row_by_row(rows, offset):
    logits, _, groups = calibrated(rows, 3)
    probs, weight = (logits + offset).sigmoid(), 1 + torch.arange(rows) % 5
    drawn = [smooth_ece(probs, draw(probs, seed), groups, weight=weight) for seed in range(120)]
    simulated = noise_floor(probs, groups, weight=weight, simulations=400)
    torch.testing.assert_close(simulated.mean(0), torch.stack(drawn).mean(0), rtol=0.1, atol=0)


def test_top_label_is_the_largest_softmax_probability():
    torch.manual_seed(0)
    logits, target = torch.randn(50, 6) * 4, torch.randint(6, (50,))
    logits[0] = torch.eye(6)[2].log()
    confidence, correct = top_label(logits, target)
    torch.testing.assert_close(confidence.sigmoid(), logits.softmax(1).amax(1))
    assert torch.equal(correct.bool(), logits.argmax(1) == target)
    assert torch.equal(top_label(logits, torch.eye(6)[target])[1].float(), correct)
    with pytest.raises(ValueError, match="class numbers from 0 to 5"):
        top_label(logits, target + 1)

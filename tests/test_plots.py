import io
import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

import torchmc
from torchmc import plots
from torchmc._figures.style import OFF

NAMES = [r"$\oops$ 5$", "_hidden", "<b>=1</b>", "empty"]


def simulated(groups=4, rows=3000):
    """Logits that are 1.5 too low in group 0. The last group has no rows."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(rows, generator=generator)
    members = torch.rand(rows, groups, generator=generator) < 0.2
    members[:, -1] = False
    truth = (logits + 1.5 * members[:, 0]).sigmoid()
    return logits, truth, torch.bernoulli(truth, generator=generator), members


@pytest.fixture(scope="module")
def audits():
    logits, truth, target, groups = simulated()
    return [
        torchmc.audit(probs, target, groups, group_names=NAMES, simulations=100)
        for probs in (logits.sigmoid(), truth)
    ]


def texts(figure):
    figure.savefig(io.BytesIO(), dpi=30)  # a name read as mathematics would fail here
    return [text.get_text() for text in figure.findobj(matplotlib.text.Text)]


def test_the_diagram_shows_our_curve_and_our_smece(audits):
    audit = audits[0]
    figure = plots.plot_reliability(audit, NAMES[0])
    assert f"smECE: {audit.smece[0]:.3f}" in texts(figure)
    assert f"{NAMES[0]} ({audit.count[0]:,} rows)" in texts(figure)
    x, y = figure.axes[0].collections[-1].get_offsets().T
    expected = np.interp(x, audit.reliability.mesh, audit.reliability.rate[0])
    np.testing.assert_allclose(y, expected, atol=1e-6)
    assert f"smECE: {audit.overall.smece:.3f}" in texts(plots.plot_reliability(audit))


@pytest.mark.parametrize(("group", "message"), [("empty", "no rows"), ("other", "no group")])
def test_a_diagram_needs_a_group_with_rows(audits, group, message):
    with pytest.raises(ValueError, match=message):
        plots.plot_reliability(audits[0], group)


def test_before_and_after_show_each_error_against_its_band(audits):
    figure = plots.plot_before_after(*audits)
    assert any(text.startswith(NAMES[0]) for text in texts(figure))
    order = audits[0].smece[:3].argsort(descending=True)
    for axes, audit in zip(figure.axes, audits, strict=True):
        dots, everyone = axes.collections[-1], audit.overall
        assert dots.get_offsets()[:, 0].tolist() == pytest.approx(
            [float(everyone.smece), *audit.smece[order].tolist()]
        )
        assert [bar.get_width() for bar in axes.patches] == pytest.approx(
            [float(everyone.noise_ceiling), *audit.noise_ceiling[order].tolist()]
        )
        red = [to_hex(colour) == OFF for colour in dots.get_facecolors()]
        assert red == [bool(everyone.flagged), *audit.flagged[order].tolist()]


def test_with_too_many_groups_the_worst_are_shown_and_it_says_so(audits):
    shown = texts(plots.plot_before_after(*audits, max_groups=1))
    assert any(text.startswith("The 1 worst of 4 groups") for text in shown)
    assert any(text.startswith(NAMES[0]) for text in shown)
    assert not any(text.startswith(NAMES[1]) for text in shown)


def test_audits_of_different_groups_are_refused(audits):
    _, truth, target, groups = simulated()
    with pytest.raises(ValueError, match="same groups"):
        plots.plot_before_after(audits[0], torchmc.audit(truth, target, groups, simulations=100))


def test_hard_scores_soft_labels_and_top_label_can_be_drawn():
    logits, truth, _, groups = simulated()
    audit = torchmc.audit((logits > 0).float(), truth, groups, top_label=True, simulations=100)
    assert "Top-label confidence" in texts(plots.plot_reliability(audit, 0))
    assert "Top-label calibration error (smECE)" in texts(plots.plot_before_after(audit, audit))


def test_adjustments_put_the_most_moved_group_first():
    logits, _, target, groups = simulated()
    adjustments = torchmc.GroupSplines().fit(logits, target, groups.flip(1)).explain(NAMES[::-1])
    figure = adjustments.plot()
    assert set(NAMES) <= set(texts(figure))
    assert figure.axes[0].get_title("left") == NAMES[0]
    np.testing.assert_allclose(figure.axes[0].lines[-1].get_ydata(), adjustments.shift[3])


def test_the_user_s_style_and_pyplot_are_left_alone(audits):
    with matplotlib.rc_context({"font.size": 31, "text.usetex": True, "axes.facecolor": "black"}):
        before, figures = matplotlib.rcParams.copy(), plt.get_fignums()
        drawn = [plots.plot_reliability(audits[0]), plots.plot_before_after(*audits)]
        assert (matplotlib.rcParams.copy(), plt.get_fignums()) == (before, figures)
    assert all(texts(figure) for figure in drawn)


def test_the_first_diagram_of_a_process_changes_no_setting_and_picks_no_backend():
    script = """
import matplotlib, torch, torchmc
matplotlib.rcParams["font.size"] = 31
before = dict(dict.items(matplotlib.rcParams))
from torchmc.plots import plot_reliability
probs = torch.linspace(0, 1, 50)
plot_reliability(torchmc.audit(probs, probs.round(), probs[:, None] > 0.3))
assert dict(dict.items(matplotlib.rcParams)) == before
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_exact_zeros_of_a_rare_outcome_are_drawn_at_their_observed_rate():
    probs = torch.cat([torch.zeros(20_000), torch.full((2000,), 0.1)])
    target = torch.cat([torch.arange(20_000) % 200 == 0, torch.arange(2000) % 10 == 0])
    curves = torchmc.functional.reliability(probs, target)
    assert curves.rate[0, 0].item() == pytest.approx(0.005, rel=0.01)

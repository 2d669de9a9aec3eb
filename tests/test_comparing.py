"""compare, against scikit-learn and statsmodels, and its intervals by simulation."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from bs4 import BeautifulSoup
from sklearn import metrics

import torchmc as mc
from tests.examples import calibrated, draw, draw_classes, people, where
from torchmc._audit.intervals import AT_A_THRESHOLD, FIGURES, figures_by_group
from torchmc._inputs.checking import counted_rows, scored_rows
from torchmc._inputs.rows import ProbRows

QUICK = {"simulations": 19}


def oracle(p, y, w, cluster):
    yes, logit = p >= 0.4, np.log(p / (1 - p))
    glm = {"family": sm.families.Binomial(), "var_weights": w}
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": cluster, "use_correction": False}}
    line = sm.GLM(y, sm.add_constant(logit), **glm).fit(**robust)
    return line.bse[1], {
        "events": w @ y,
        "expected": w @ p,
        "ratio": w @ y / (w @ p),
        "slope": line.params[1],
        "intercept": sm.GLM(y, np.ones_like(p), offset=logit, **glm).fit().params[0],
        "log_loss": metrics.log_loss(y, p, sample_weight=w),
        "brier": metrics.brier_score_loss(y, p, sample_weight=w),
        "auc": metrics.roc_auc_score(y, p, sample_weight=w),
        "selected": np.average(yes, weights=w),
        "fnr": 1 - metrics.recall_score(y, yes, sample_weight=w),
        "fpr": 1 - metrics.recall_score(y, yes, pos_label=0, sample_weight=w),
    }


@pytest.mark.filterwarnings("ignore:cov_type")
@pytest.mark.parametrize("weighted", [False, True])
def test_the_figures_equal_scikit_learns_and_statsmodels(weighted, device):
    logits, target, groups = calibrated(3000, shares=(0.2, 0.6))
    models = {
        "tied": logits.double().sigmoid().clamp(0.1, 0.9).round(decimals=1),
        "new": (logits / 2).double().sigmoid(),
    }
    w, cluster = np.random.default_rng(0).lognormal(0, 0.5 * weighted, 3000), np.arange(3000) // 3
    frame = mc.compare(
        models, target, groups, threshold=0.4, weight=w, cluster=cluster, **QUICK
    ).to_frame()
    members = np.c_[groups.cpu().numpy(), np.ones(3000, bool)]
    for name, probs in models.items():
        for row, own in zip(frame[frame["model"] == name].itertuples(), members.T, strict=True):
            error, expected = oracle(
                probs.cpu().numpy()[own], target.cpu().numpy()[own], w[own], cluster[own]
            )
            assert {key: getattr(row, key) for key in expected} == pytest.approx(expected, abs=1e-6)
            assert (row.slope_high - row.slope) / 1.96 == pytest.approx(error, rel=0.05)
    first, second = (frame[frame["model"] == name].reset_index() for name in models)
    np.testing.assert_allclose(second["auc_diff"], second["auc"] - first["auc"])
    assert (first["brier_diff_high"] == 0).all()


def simulated(kind, rows, seed):
    """Two models' checked rows in two groups, as they are held."""
    rng = np.random.default_rng(seed)
    cluster = np.arange(rows) // (5 if kind == "clusters" else 1)
    shared = rng.normal(size=(3, rows))[:, cluster]
    logit = shared[0] + 0.5 * rng.normal(size=rows) - 0.5
    target = rng.random(rows)[cluster] < 1 / (1 + np.exp(-logit))
    weight = {
        "weights": rng.lognormal(0, 0.7, rows),
        "down-sampled": np.where(target, 1, 3.0) * (target | (rng.random(rows) < 1 / 3)),
    }.get(kind)
    groups = np.c_[shared[1] > 0.5, np.ones(rows, bool)]
    scores = (torch.tensor(x).sigmoid() for x in (1.3 * logit + 0.2, logit + 0.5 * shared[2]))
    given = (scored_rows(probs, target, groups, weight) for probs in scores)
    return [counted_rows(ProbRows, x, None, cluster if kind == "clusters" else None) for x in given]


@pytest.mark.parametrize("kind", ["plain", "weights", "down-sampled", "clusters"])
def test_intervals_cover_the_truth(kind):
    """Over 150 runs the standard error of a coverage of 90% is 2.5 points."""
    truth = figures_by_group(simulated("plain", 400_000, 999), 0.5, 0.1)[1]
    runs = [figures_by_group(simulated(kind, 1500, seed), 0.5, 0.1)[1] for seed in range(150)]
    covered = {
        name: np.mean(
            [
                ((x[f"{name}_low"] <= truth[name]) & (truth[name] <= x[f"{name}_high"])).numpy()
                for x in runs
            ],
            0,
        )
        for figure in (*FIGURES, *AT_A_THRESHOLD)
        for name in (figure, f"{figure}_diff")
    }
    assert min(map(min, covered.values())) > 0.81, covered
    assert np.mean(list(covered.values())) == pytest.approx(0.9, abs=0.025)


def test_counts_equal_the_expanded_rows():
    logits, _, groups = calibrated(200)
    count = 1 + torch.arange(200) % 9
    events = torch.binomial(count.float(), logits.sigmoid(), torch.Generator().manual_seed(0))
    row = torch.arange(200).repeat_interleave(count)
    labels = torch.cat([torch.arange(n) < k for n, k in zip(count, events, strict=True)])
    models = {"a": logits.sigmoid(), "b": (logits / 2).sigmoid()}
    counted = mc.compare(
        models, events.double() / count, groups, count=count, threshold=0.5, **QUICK
    )
    expanded = mc.compare(
        {x: p[row] for x, p in models.items()}, labels, groups[row], threshold=0.5, **QUICK
    )
    pd.testing.assert_frame_equal(*(x.to_frame().loc[:, "ratio":] for x in (counted, expanded)))


def test_what_cannot_be_known_is_nan_and_no_event_still_has_an_interval():
    probs = torch.tensor([0.1] * 50 + [0.3] * 25 + [0.7] * 25)
    groups = torch.stack([torch.arange(100) < 50, torch.arange(100) >= 50, torch.zeros(100) > 0], 1)
    result = mc.compare({"m": probs}, probs > 0.5, groups, threshold=0.7, **QUICK)
    none, separated, empty, _ = result.to_frame().itertuples()
    assert np.isnan(
        [none.auc, none.slope, none.intercept, none.fnr, separated.slope, empty.brier]
    ).all()
    assert (none.ratio, none.ratio_low) == (0, 0)
    assert none.ratio_high == pytest.approx(3.7 / 5, rel=0.15)  # Poisson's bound, on 5 expected
    assert (separated.auc, separated.fnr, separated.selected) == pytest.approx((1, 0, 0.5))
    assert 0.1 < separated.fnr_high < 0.2
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.fixture(scope="module")
def harmed():
    """The right probabilities put nearly all of the young under the threshold."""
    logits, table = people(8000)
    young = where(table["age"] < 25)
    models = {"before": (logits + 0.8).sigmoid(), "after": (logits + 0.8 - 2 * young).sigmoid()}
    groups = {
        "age": np.where(young, "under 25", "older"),
        "job": table["job"].replace("cook", "<b>"),
    }
    return mc.compare(models, draw(models["after"]), groups, threshold=0.5, simulations=99)


def test_a_change_in_decisions_is_said_and_comes_first(harmed, tmp_path):
    old, new = harmed.to_frame().query("group == 'age=under 25'")["fnr"]
    said = f'for "age=under 25", the share of true cases that are missed goes from {old:.0%}'
    said += f" to {new:.0%}"
    assert new > old + 0.3
    assert said in harmed.summary
    assert repr(harmed).splitlines()[3].startswith("age=under 25")
    harmed.to_html(tmp_path / "page.html", {"File": "<i>march.csv"})
    page = BeautifulSoup((tmp_path / "page.html").read_bytes(), "html.parser")
    assert said in page.ul.text
    assert [header["class"] for header in page.select("body > header")] == [["off"], []]
    young = page.select(".figures tbody")[1]
    assert young.th.contents[0] == "age=under 25"
    assert young.select_one(".worse").contents[0] == f"{new:.1%}"
    assert "<i>march.csv" in page.dl.text
    assert not page.select("script, b:not([style]), i:not([style])")
    assert len({tag["id"] for tag in page.select("[id]")}) == len(page.select("[id]"))


@pytest.mark.parametrize("task", ["top_label", "multiclass", "multilabel"])
def test_many_outputs(task, tmp_path):
    torch.manual_seed(0)
    logits, groups = 2 * torch.randn(1500, 4), {"side": np.arange(1500) % 3}
    as_probs = torch.sigmoid if task == "multilabel" else lambda x: x.softmax(1)
    target = draw(as_probs(logits)) if task == "multilabel" else draw_classes(as_probs(logits))
    target[:100] = -100
    models = {"sure": as_probs(3 * logits), "right": as_probs(logits)}
    result = mc.compare(models, target, groups, task=task, **QUICK)
    frame = result.to_frame().query("model == 'right' and group == 'Everyone'")
    assert len(frame) == (1 if task == "top_label" else 4)
    assert (frame["log_loss_diff_high"] < 0).all()
    assert (frame["count"] == 1400).all()
    result.to_html(tmp_path / "page.html")
    assert "nan" not in (tmp_path / "page.html").read_text().split("<body>")[1].lower()


def test_a_confident_network_gets_stretched_axes_and_no_curve_without_rows():
    torch.manual_seed(0)
    confident = mc.audit((7 + 1.5 * torch.randn(3000)).sigmoid(), torch.rand(3000) < 0.8, **QUICK)
    assert confident.reliability.in_log_odds
    assert not confident.rare
    probs = 0.4 + 0.2 * torch.rand(200)
    curves = mc.audit(probs, torch.rand(200) < 0.9, **QUICK).reliability
    drawn = curves.mesh[curves.rate[0].isfinite()]
    assert 0.37 < drawn.min() < drawn.max() < 0.63


def test_bad_arguments_are_named():
    probs = torch.rand(50)
    with pytest.raises(TypeError, match="maps names"):
        mc.compare(probs, probs > 0.5)
    with pytest.raises(ValueError, match="model 'b': probs must lie"):
        mc.compare({"a": probs, "b": probs.logit()}, probs > 0.5, **QUICK)
    with pytest.raises(ValueError, match="threshold is a probability"):
        mc.compare({"a": probs}, probs > 0.5, threshold=50)

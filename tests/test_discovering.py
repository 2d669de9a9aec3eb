"""discover, on simulated rows in which it is known where the model is wrong."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import torchmc as mc
from tests.examples import draw, draw_classes, people, where

PLANTED = {
    "job=retired & balance>=": lambda t: (t["job"] == "retired") & (t["balance"] >= 5000),
    "job in {cook, nurse}": lambda t: t["job"].isin(["cook", "nurse"]),
    "job is missing": lambda t: t["job"].isna(),
    "job!=cook": lambda t: t["job"] != "cook",
    "<=age<": lambda t: t["age"].between(40, 49),
    "age>=": lambda t: t["age"] >= 40,
    "income is missing & owner=1": lambda t: t["income"].isna() & t["owner"],
    "day>=2025-": lambda t: t["day"] >= "2025-08-01",
    "day:weekday in {Sat, Sun}": lambda t: t["day"].dt.weekday >= 5,
    "day:month=Dec": lambda t: t["day"].dt.month == 12,
}


def overlap(one, other):
    return ((one & other).sum() / (one | other).sum()).item()


def planted(rows, shift, seed=0):
    logits, table = people(rows, seed)
    return logits.sigmoid(), draw((logits + where(shift(table))).sigmoid(), seed), table


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_group_comes_first(name):
    probs, target, table = planted(30_000, PLANTED[name])
    found = mc.discover(probs, target, table, simulations=199)
    assert name in found.names[0]
    assert found.flagged[0]
    assert len(found.names) <= 2
    stored = mc.Groups.from_dict(json.loads(json.dumps(found.groups.to_dict())))
    members = stored(table)[:, 0]
    assert overlap(members, where(PLANTED[name](table)).bool()) > 0.8
    assert members[found.examples[found.names[0]]].tolist() == [True] * 5


def test_several_errors_are_ranked_and_none_is_repeated():
    def shift(t):
        return 1.5 * (t["job"] == "cook") + 0.9 * (t["age"] < 30) + 0.5 * t["income"].isna()

    probs, target, table = planted(40_000, shift)
    found = mc.discover(probs, target, table.assign(years=table["age"] + 0.5), simulations=199)
    assert found.names[0] == "job=cook"
    assert found.names[1].startswith(("age<", "years<"))
    assert found.names[2:] == ["income is missing"]
    assert found.verdict == "multicalibrate"
    assert "FeatureCorrection" in found.summary
    assert found.searched + found.overall.count == 40_000


def test_overconfidence_in_a_group_is_found_though_its_mean_is_right():
    logits, table = people(20_000)
    target = draw((logits * (1 - 0.7 * where(table["job"] == "nurse"))).sigmoid())
    assert mc.discover(logits.sigmoid(), target, table, simulations=199).names[0] == "job=nurse"


def test_an_error_for_everyone_asks_for_no_groups():
    probs, target, table = planted(20_000, lambda t: np.full(len(t), 0.5))
    assert mc.discover(probs, target, table, simulations=199).verdict == "recalibrate"


def null_rows(kind, seed):
    logits, table = people(1500, seed)
    probs, named = logits.sigmoid(), {}
    target = draw(probs, seed)
    if kind == "clusters":
        row = torch.arange(300).repeat(5)
        return probs[row], target[row], table.iloc[row], {"cluster": row}
    if kind == "counts":
        named["count"] = torch.full((1500,), 50.0).double()
        target = torch.binomial(named["count"], probs, torch.Generator().manual_seed(seed)) / 50
    if kind == "ties":  # which are merged into counts
        probs = torch.full_like(probs, 0.3)
        target, table = draw(probs, seed), table[["job", "owner"]]
    return probs, target, table, named


@pytest.mark.parametrize("kind", ["plain", "clusters", "counts", "ties"])
def test_false_alarms_are_rare(kind):
    """At a rate of 10%, 30 runs give over 7 alarms less than once in a hundred times."""
    alarms = 0
    for seed in range(30):
        *rows, named = null_rows(kind, seed)
        found = mc.discover(*rows, **named, alpha=0.1, tolerance=0, simulations=99)
        alarms += bool((found.p_value <= 0.1).any())
    assert alarms <= 7


def test_down_sampled_rows_of_a_rare_outcome():
    logits, table = people(300_000)
    logits = logits - 6
    target = draw((logits + 1.5 * where(table["job"] == "cook")).sigmoid())
    kept = (target + draw(torch.full_like(target, 0.02), 1) > 0).numpy()
    whole = mc.discover(logits.sigmoid(), target, table, simulations=199)
    rows = logits[kept].sigmoid(), target[kept], table[kept]
    sampled = mc.discover(*rows, weight=50 - 49 * target[kept], simulations=199)
    for found in whole, sampled:
        assert (found.names[0], found.flagged[0]) == ("job=cook", True)
        assert (found.events[0] / found.expected[0]).item() == pytest.approx(4.3, rel=0.25)


def test_row_order_and_unlabelled_rows_change_nothing(device):
    probs, target, table = planted(4000, PLANTED["job is missing"])
    expected = mc.discover(probs[:3000], target[:3000], table[:3000], simulations=99)
    target[3000:], order = -100, np.random.default_rng(0).permutation(4000)
    given = probs[order].to(device), target[order].to(device), table.iloc[order]
    found = mc.discover(*given, simulations=99)
    assert found.names == expected.names
    torch.testing.assert_close(found.smece.cpu(), expected.smece)


@pytest.mark.parametrize("kind", ["cluster", "direction"])
def test_regions_of_embeddings(kind, device):
    torch.manual_seed(0)
    topic, logits = torch.randint(12, (12_000,)), torch.randn(12_000)
    vectors = torch.randn(12_000, 96) + (kind == "cluster") * torch.randn(12, 96)[topic]
    is_off = topic == 3 if kind == "cluster" else vectors @ torch.randn(96) > 8
    given = logits.sigmoid(), draw((logits + 1.5 * is_off).sigmoid()), vectors
    found = mc.discover(*(column.to(device) for column in given), simulations=199)
    assert found.flagged[0]
    assert overlap(found.groups(vectors)[:, 0], is_off) > (0.8 if kind == "cluster" else 0.4)
    assert is_off[found.examples[found.names[0]]].sum() >= 3
    assert found.groups.names == found.names


def test_the_top_label_and_what_is_refused():
    _, table = people(6000)
    torch.manual_seed(0)
    logits = 2 * torch.randn(6000, 4)
    target = draw_classes((logits * where(table["job"] != "cook")[:, None]).softmax(1))
    found = mc.discover(logits.softmax(1), target, table, simulations=99)
    assert (found.names[0], found.top_label) == ("job=cook", True)
    with pytest.raises(ValueError, match="one outcome at a time"):
        mc.discover(logits.softmax(1), target, table, task="multiclass")
    probs, target, table = planted(600, PLANTED["age>="])
    with pytest.raises(ValueError, match="too few rows, or clusters"):
        mc.discover(probs, target, table, cluster=[1] * 600)
    with pytest.raises(ValueError, match="sigmoid"):
        mc.discover(probs.logit(), target, table)
    with pytest.warns(UserWarning, match="'id', since it is an identifier.*'y', since it is the"):
        found = mc.discover(probs, target, table.assign(y=target, id=range(600)))
    assert list(found.left_out) == ["id", "y"]


def test_the_page_keeps_a_levels_name_as_text(tmp_path):
    probs, target, table = planted(6000, lambda t: 2.0 * (t["job"] == "cook"))
    found = mc.discover(probs, target, pd.Series(table["job"].replace("cook", "<b>"), name="job"))
    found.to_html(tmp_path / "page.html")
    assert "job=&lt;b&gt;" in (tmp_path / "page.html").read_text()
    assert json.loads(json.dumps(found.to_dict()))["conditions"]["job=<b>"]

import json
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import torchmc as mc


def facts(name):
    page = BeautifulSoup(Path(name).read_bytes(), "html.parser")
    return {term.text: term.find_next("dd").text for term in page.select("dt")}, page


def test_compare_equals_the_function(scores, run):
    line = "compare scores.csv --score score truth --label label --groups job --threshold 0.5"
    assert '"truth" predicts better than "score"' in " ".join(
        run(f"{line} --table t.parquet --html p.html").split()
    )
    expected = mc.compare(scores[["score", "truth"]], scores["label"], scores["job"], threshold=0.5)
    pd.testing.assert_frame_equal(pd.read_parquet("t.parquet"), expected.to_frame())
    assert json.loads(run(f"{line} --json"))["models"]["truth"]["verdict"] == "leave"
    assert facts("p.html")[0].items() > {"File": "scores.csv", "Scores": "score, truth"}.items()


def test_many_classes_are_compared_with_against(scores, run):
    p = scores["score"]
    scores.assign(a0=1 - p, a1=p / 2, a2=p / 2, b0=1 - p, b1=0.99 * p, b2=0.01 * p).to_csv(
        "many.csv"
    )
    line = "compare many.csv --score a0 a1 a2 --label label --task multiclass"
    assert "clearly better" in " ".join(run(f"{line} --against b0 b1 b2").split())
    assert "b0 to b2" in run("compare many.csv --score a0 a1 a2 --label label --against b0 b1 b2")
    assert "--against" in run(line, 2)
    assert "as many columns" in run(f"{line} --against b0", 2)


def test_fit_writes_before_and_after(scores, run):
    line = "fit scores.csv --score score --label label --groups job -o head --html p.html"
    assert "changes decisions" in " ".join(run(f"{line} --threshold 0.5").split())
    said, page = facts("p.html")
    assert said["Rows"].startswith("500 that were held out")
    assert [tag.text for tag in page.select("body > header small")] == ["raw", "calibrated"]
    assert "need held-out rows" in run(f"{line} --holdout 0", 2)


@pytest.mark.parametrize("split", ["day:month", "day:2027-02-01"])
def test_dates_are_groups(split, scores, run):
    scores.assign(day=pd.Timestamp("2027-01-01") + pd.to_timedelta(scores.index % 59, "D")).to_csv(
        "d.csv"
    )
    report = json.loads(run(f"audit d.csv --score score --label label --groups {split} --json"))
    assert [group["count"] for group in report["groups"]] == [1054, 946]


@pytest.mark.parametrize("models", ["label score", "score label", "score --against label"])
def test_the_label_is_no_models_score(models, scores, run):
    assert "is the label" in run(f"compare scores.csv --score {models} --label label", 2)

"""Counts, clusters, holdouts, gaps and slips, through the commands. All rows are simulated."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchmc

COLUMNS = "--score score --label label"
AUDIT, FIT = f"audit scores.csv {COLUMNS}", f"fit scores.csv {COLUMNS} -o head"


def test_a_rare_group_at_twice_its_risk_fails_the_check(scores, run):
    rows = {"score": 0.001, "label": [0.002, 0.001], "n": [100_000, 400_000], "kind": ["a", "b"]}
    pd.DataFrame(rows).to_csv("scores.csv")
    line = f"{AUDIT} --groups kind --count n --check"
    assert "200 events against 100 expected" in " ".join(run(line, status=1).split())
    assert "Leave" in run(f"{line} --tolerance 0.01")


def test_aggregated_rows(scores, run):
    rows = {"score": [0.1, 0.1, 0.5, 0.5], "label": [1, 0, 1, 0], "n": [6000, 4000, 9000, 1000]}
    pd.DataFrame(rows).to_csv("scores.csv")
    undecided = json.loads(run(f"{AUDIT} --weight n --check --json", status=1))
    assert (undecided["verdict"], "--count" in undecided["summary"]) == ("undecided", True)
    assert json.loads(run(f"{AUDIT} --count n --json"))["verdict"] == "recalibrate"
    pd.DataFrame({"score": [0.1, 0.5], "label": [0.6, 0.9], "n": 10_000}).to_csv("rates.csv")
    for file in ("scores.csv", "rates.csv"):
        report = json.loads(run(f"fit {file} {COLUMNS} -o head --count n --json"))
        assert report["fitted_rows"] + report["held_out_rows"] == 20_000
        assert report["held_out_rows"] == pytest.approx(5000, abs=250)
        assert report["after"]["verdict"] == "leave"
        probs = torchmc.load("head")(torch.tensor([0.1, 0.5]).logit())
        assert probs.tolist() == pytest.approx([0.6, 0.9], abs=0.01)


def test_quantiles_and_sizes_of_groups_follow_the_counts(scores, run):
    counted = scores.assign(n=np.where(scores.age < 30, 20, 1))
    counted.to_csv("scores.csv")
    counted.loc[counted.index.repeat(counted.n)].to_csv("expanded.csv")
    options = "--groups age job --depth 2 --min-size 600"
    assert run(f"{AUDIT} {options} --count n") == run(f"audit expanded.csv {COLUMNS} {options}")


@pytest.fixture
def snapshots(scores):
    """Twelve months of each of 1,500 customers, at 60 branches that mean nothing."""
    people = scores[:1500].assign(label=(scores.score > np.random.default_rng(1).random(2000)) * 1)
    people = people.assign(customer=people.index.map("c{}".format), branch=people.index % 60)
    months = people.loc[people.index.repeat(12)].assign(month=np.tile(range(12), 1500))
    months.to_csv("scores.csv")
    return months


def test_a_holdout_by_cluster_is_honest(snapshots, run):
    leaky = json.loads(run(f"{FIT} --groups branch:levels --json"))
    assert leaky["after"]["log_loss"] < leaky["before"]["log_loss"] - 0.02
    report = json.loads(run(f"{FIT} --groups branch:levels --cluster customer --json"))
    assert report["held_out_rows"] == 4500
    assert report["after"]["log_loss"] == pytest.approx(report["before"]["log_loss"], abs=0.004)
    assert report["after"]["verdict"] == "leave"
    run(f"{AUDIT} --groups branch:levels --check", status=1)
    run(f"{AUDIT} --groups branch:levels --check --cluster customer")
    assert "same time" in run(f"{FIT} --cluster customer --holdout-by month", status=2)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_the_latest_rows_can_be_held_out(scores, run, suffix):
    day = np.arange(2000) % 100
    dated = scores.assign(when=pd.to_datetime(day, unit="D"), day=day * 10)
    dated.loc[day >= 75, "label"] = 1
    getattr(dated, f"to_{suffix.replace('xlsx', 'excel')}")(f"dated.{suffix}")
    for column in ("when", "day"):
        report = json.loads(run(f"fit dated.{suffix} {COLUMNS} -o h --holdout-by {column} --json"))
        assert (report["held_out_rows"], report["after"]["overall"]["observed_rate"]) == (500, 1)


def test_an_ambiguous_date_is_refused(scores, run):
    scores.assign(when="01/02/2027").to_csv("scores.csv")
    assert "row 2: found '01/02/2027'" in run(f"{FIT} --holdout-by when", status=2)


def test_a_separate_file_judges_the_head_without_the_clusters_it_has_seen(scores, run):
    scores = scores.assign(person=scores.index // 2)
    scores[:1200].to_csv("scores.csv")
    scores[1100:].to_parquet("later.parquet")
    report = json.loads(run(f"{FIT} --groups job --holdout-file later.parquet --json"))
    assert (report["fitted_rows"], report["held_out_rows"]) == (1200, 900)
    assert report["after"]["log_loss"] < report["before"]["log_loss"]
    line = f"{FIT} --groups job --holdout-file later.parquet --cluster person --json"
    assert json.loads(run(line))["held_out_rows"] == 800
    assert "left out 100 rows" in run.printed.err
    assert "another file" in run(f"{FIT} --holdout-file ./scores.csv", status=2)
    assert "would replace" in run(f"{FIT} --holdout-file head", status=2)


def test_fit_takes_the_audits_settings_and_advises_knowing_the_head(scores, run):
    line = f"{FIT} --groups job --method PlattScaling --holdout 0.5 --json"
    after = json.loads(run(f"{line} --alpha 0.1 --tolerance 0.02 --simulations 99"))["after"]
    assert (after["alpha"], after["tolerance"], after["groups"][2]["p_value"]) == (0.1, 0.02, 0.01)
    assert "lowered the log loss" in after["summary"]
    assert "It ignores groups" in after["summary"]
    assert "Fit GroupSplines" not in after["summary"]
    assert "alpha" in run(f"{line} --alpha 2", status=2)


def test_after_a_head_that_had_too_few_rows_more_are_advised(scores, run):
    scores[:150].to_csv("few.csv")
    scores[150:].to_csv("scores.csv")
    line = f"fit few.csv {COLUMNS} -o head --groups job --holdout-file scores.csv --json"
    after = json.loads(run(line))["after"]
    assert after["verdict"] != "leave"
    assert "More calibration rows" in after["summary"]
    assert "Fit GroupSplines" not in after["summary"]


@pytest.mark.parametrize("gap", ["", "NA", "\\N"])
@pytest.mark.parametrize(("labels", "option"), [((0, 1), ""), (("good", "bad"), "--positive bad")])
def test_unknown_outcomes_are_dropped_only_when_asked(scores, run, gap, labels, option):
    worded = scores.assign(label=np.array(labels, object)[scores.label])
    worded[scores.index % 4 > 0].to_csv("known.csv")
    worded.loc[::4, "label"] = gap
    worded.to_csv("scores.csv")
    message = run(f"{AUDIT} {option}", status=2)
    assert "row 2" in message
    assert "--drop-missing" in message
    found = run(f"{AUDIT} --groups job age --drop-missing {option}")
    assert "left out 500 rows without a label" in run.printed.err
    assert found == run(f"audit known.csv {COLUMNS} --groups job age {option}")
    assert "on 1,125 rows" in run(f"{FIT} --drop-missing {option}")


def test_a_label_called_none_is_not_a_gap(scores, run):
    scores.assign(label=np.where(scores.label, "fraud", "none")).to_csv("scores.csv")
    assert json.loads(run(f"{AUDIT} --positive fraud --json"))["overall"]["count"] == 2000


def test_slips_in_the_columns(scores, run):
    for command in (AUDIT, FIT):
        assert "leave out --logits" in run(f"{command} --logits", status=2)
    assert "look swapped" in run("audit scores.csv --score label --label score", status=2)
    assert not Path("head").exists()
    scores.assign(score=1 - scores.score).to_csv("scores.csv")
    report = json.loads(run(f"{FIT} --json"))
    assert "run backwards" in run.printed.err
    assert all("run backwards" in report[stage]["summary"] for stage in ("before", "after"))


def test_a_guessed_split_is_stated(scores, run):
    scores.assign(zip=10_000 + scores.index % 100).to_csv("scores.csv")
    run(f"{AUDIT} --groups zip job")
    assert run.printed.err.count("\n") == 1
    assert "ask for zip:levels" in run.printed.err
    run(f"{AUDIT} --groups zip:q4")
    assert not run.printed.err


def test_predicted_classes_are_tested(scores, run):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6000, 3)) * 2
    frame = pd.DataFrame(logits + np.array([1.5, 0, 0]), columns=["cat", "dog", "owl"])
    frame["label"] = frame.columns[(logits + rng.gumbel(size=logits.shape)).argmax(1)]
    frame.to_csv("scores.csv")
    report = json.loads(
        run("fit scores.csv --score cat dog owl --logits --label label -o h --json")
    )
    assert report["after"]["verdict"] == "multicalibrate"
    assert '"predicted class 0" (too high' in report["after"]["summary"]

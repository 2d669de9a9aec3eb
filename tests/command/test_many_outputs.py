"""The commands on a score column for each class or label."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import torchmc as mc
from tests.examples import draw, draw_classes, labelled_rows
from torchmc.tables import read_table

PETS = ["cat", "dog", "owl"]
SCORES = "--score p_cat p_dog p_owl"
OPTIONS = {
    "multiclass": f"{SCORES} --label pet --task multiclass --groups area",
    "multilabel": f"{SCORES} --label owl cat dog --task multilabel --groups area",
}
each_task = pytest.mark.parametrize("task", OPTIONS)


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Writes simulated scores that are too low for owls in the woods."""
    monkeypatch.chdir(tmp_path)

    def write(task, rows=4000):
        logits, groups = labelled_rows(rows, 3, rarest=-1)
        logits, woods = logits.double(), groups[:, 3]
        truth = logits + 1.5 * woods[:, None] * torch.tensor([0, 0, 1])
        frame = pd.DataFrame({"area": np.where(woods, "woods", "town")})
        if task == "multiclass":
            probs, target = logits.softmax(1), draw_classes(truth.softmax(1))
            frame["pet"] = np.array(PETS)[target]
        else:
            probs, target = logits.sigmoid(), draw(truth.sigmoid())
            frame[PETS] = np.where(target, "yes", "no")
        frame[[f"p_{pet}" for pet in PETS]] = probs.numpy()
        frame.to_csv("t.csv", index=False)
        return frame, probs, target, torch.stack([~woods, woods], 1)

    return write


@each_task
def test_an_audit_is_that_of_the_tensors(task, pets, run):
    _, *rows = pets(task)
    names = {"group_names": ["area=town", "area=woods"], "output_names": PETS}
    printed = run(f"audit t.csv {OPTIONS[task]} --json --check --table r.csv --html r.html", 1)
    assert json.loads(printed) == mc.audit(*rows, task=task, **names).to_dict()
    assert json.loads(printed)["worst"][0] == "owl"
    assert read_table("r.csv").output.tolist() == np.repeat(PETS, 3).tolist()


@each_task
@pytest.mark.parametrize("suffix", ["csv", "parquet", "feather", "jsonl", "xlsx"])
def test_apply_adds_a_column_for_each(task, suffix, pets, run):
    frame, probs, _, groups = pets(task, 600)
    assert "owl: area=woods" in run(f"fit t.csv {OPTIONS[task]} -o h")
    if suffix == "jsonl":
        frame.to_json("new.jsonl", orient="records", lines=True, double_precision=15)
    else:
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(f"new.{suffix}")
    assert "'calibrated_cat' to 'calibrated_owl'" in run(f"apply h new.{suffix} -o out.{suffix}")
    expected = mc.load("h")(probs.log() if task == "multiclass" else probs.logit(), groups)
    found = read_table(f"out.{suffix}", [f"calibrated_{pet}" for pet in PETS])
    np.testing.assert_allclose(found, expected, atol=1e-9)
    assert "has this column already" in run(f"apply h out.{suffix} -o again.{suffix}", 2)


def test_a_temperature_gives_every_class_if_it_was_fitted_for_that(pets, run):
    pets("multiclass", 300)
    run(f"fit t.csv {OPTIONS['multiclass']} --method MulticlassTemperatureScaling -o h")
    assert "each class" in run("apply h t.csv -o out.csv")
    run(f"fit t.csv {SCORES} --label pet --method GroupSoftmax -o h")
    assert "each class" in run("apply h t.csv -o out.csv")
    assert "GroupSoftmax is" in run(
        f"fit t.csv {OPTIONS['multiclass']} --method PlattScaling -o h", 2
    )


def test_a_missing_label_leaves_the_rows_others_in(pets, run):
    frame = pets("multilabel", 500)[0]
    frame.loc[:49, "cat"], frame.loc[:99, "dog"], frame.loc[:9, "owl"] = "", "-100", "-1"
    frame.to_csv("t.csv", index=False)
    line = f"audit t.csv {OPTIONS['multilabel']} --json --ignore-index -1"
    assert "--drop-missing" in run(line, 2)
    outputs = json.loads(run(f"{line} --drop-missing"))["outputs"]
    assert [output["overall"]["count"] for output in outputs] == [450, 400, 490]


def test_an_ignored_class_leaves_its_row_out(pets, run):
    frame = pets("multiclass", 500)[0]
    frame.assign(pet=frame.pet.where(frame.index >= 20, "255")).to_csv("t.csv")
    printed = run(f"audit t.csv {SCORES} --label pet --ignore-index 255 --json")
    assert json.loads(printed)["overall"]["count"] == 480


def test_columns_that_do_not_go_together_are_refused(pets, run):
    pets("multilabel", 100)
    for options, cause in [
        ("--label cat dog owl", "--task multilabel"),
        ("--label cat", "--task multilabel"),
        ("--label cat dog --task multilabel", "2 columns for 3"),
        ("--label cat cat dog --task multilabel", "twice"),
        ("--label cat dog owl --task multilabel --groups owl", "is the label"),
        ("--label cat dog owl --task multilabel --logits", "look like probabilities"),
    ]:
        assert cause in run(f"audit t.csv {SCORES} {options}", 2)


def test_the_file_may_follow_the_label(scores, run):
    assert run("audit --score score --label label scores.csv") == run(
        "audit scores.csv --score score --label label"
    )

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import torchmc
from tests.tables.forms import FORMS, clean_frame, save

AUDIT = "audit scores.csv --simulations 50 --score score --label label"


def test_json_is_the_audit_of_masks_built_by_hand(scores, run):
    scores.assign(w=scores.age / 7).to_csv("scores.csv")
    Path("named.json").write_text('{"old spies": {"job": "007", "age": {">": 80}}}')
    masks = {
        **{f"job={job}": scores.job == job for job in ("007", "NA", "retired")},
        "age<60": scores.age < 60,
        "age>=60": scores.age >= 60,
        "old spies": (scores.job == "007") & (scores.age > 80),
    }
    expected = torchmc.audit(
        scores.score,
        scores.label,
        pd.DataFrame(masks).to_numpy(),
        group_names=list(masks),
        weight=scores.age / 7,
        simulations=50,
    )
    printed = run(f"{AUDIT} --groups job age:60 --conditions named.json --weight w --json")
    assert json.loads(printed) == expected.to_dict()


def test_check_is_a_release_gate(scores, run):
    assert "job=retired" in run(f"{AUDIT} --groups job --check", status=1)
    assert "Leave" in run(f"{AUDIT.replace('score score', 'score truth')} --groups job --check")
    assert "Everyone" in run(AUDIT)


def test_every_form_of_a_file_gives_the_same_audit(tmp_path, run):
    options = "--score 'risk score' --label label --groups team income:q2 --json --simulations 20"
    results = {
        form: run(f"audit {save(tmp_path, form, clean_frame())} {options}") for form in FORMS
    }
    assert [form for form in FORMS if results[form] != results["clean.csv"]] == []
    names = [group["group"] for group in json.loads(results["clean.csv"])["groups"]]
    assert names[:5] == ["team=7", "team=007", "team=Crème, €", "team=NA", "team=a;b"]


def test_every_spelling_of_labels_and_scores_gives_the_same_audit(scores, run):
    scores = scores[:200].assign(other=1 - scores.score)

    def smece(options, no=0, yes=1, name="t.csv"):
        frame = scores.assign(label=scores.label.map({0: no, 1: yes}))
        frame.to_csv(name) if name == "t.csv" else frame.to_parquet(name)
        printed = run(f"audit {name} --label label --json --simulations 20 {options}")
        return json.loads(printed)["overall"]["smece"]

    found = [
        *(
            smece("--score score", *pair)
            for pair in [("FALSE", "TRUE"), ("no", " Yes"), (0.0, 1.0)]
        ),
        smece("--score score", False, True, "t.parquet"),
        smece("--score score", "no", "yes", "t.parquet"),
        smece("--score score --positive Bad", "good", "bad"),
        smece("--score score --positive 2", 1, 2),
        smece("--score logit --logits"),
        smece("--score other score --classes 0 1"),
    ]
    assert found == pytest.approx([smece("--score score")] * len(found), abs=1e-9)


def test_several_score_columns_are_audited_by_top_label(scores, run):
    rng = np.random.default_rng(0)
    probs, label = rng.dirichlet([1, 1, 1], 300), rng.integers(3, size=300)
    frame = pd.DataFrame(probs, columns=["p_cat", "p_cow", "p_crow"])
    frame.assign(name=np.array(["Cat", "cow", "crow"])[label], number=label).to_csv("t.csv")
    line = "audit t.csv --simulations 20 --score p_cat p_cow p_crow --label"
    overall = json.loads(run(f"{line} name --json"))["overall"]
    assert overall["mean_score"] == pytest.approx(probs.max(1).mean())
    assert overall["observed_rate"] == pytest.approx((probs.argmax(1) == label).mean())
    assert "top-label" in run(f"{line} number --classes 0 1 2").lower()
    assert "name others with --classes" in run(f"{line} number", status=2)
    assert "row 2: the probabilities of the classes add up to" in run(
        "audit t.csv --score p_cat p_cow --label name", status=2
    )


def test_names_stay_text_in_the_page_and_the_spreadsheet(scores, run):
    scores.assign(**{"=A1": "<script>$x$"})[:200].to_csv("scores.csv")
    run(f"{AUDIT} --groups =A1 --html out/page.html --table out/t.xlsx")
    page = Path("out/page.html").read_text()
    assert "=A1=&lt;script&gt;$x$" in page
    assert "<script>$x$" not in page
    cell = openpyxl.load_workbook("out/t.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=A1=<script>$x$", "s")


@pytest.mark.parametrize(
    ("column", "value", "options", "message"),
    [
        ("score", "", "", "found an empty cell; expected a score"),
        ("score", "NaN", "", "found 'NaN'"),
        ("score", "45", "", "percentage with its % sign (or --logits)"),
        ("label", "", "", "found an empty cell"),
        ("label", "-1", "", "--positive"),
        ("label", "may\nbe", "", "found 'may\\nbe'"),
        ("label", "2", "--positive 1", "'1' or one other label"),
        ("label", "", "--positive 1", "found an empty cell"),
        ("age", "-3", "--weight age", "a weight of 0 or more"),
        ("age", "old", "--groups age:30", "'old' is not a number"),
    ],
)
def test_a_bad_cell_is_located(scores, run, column, value, options, message):
    frame = scores[:50].astype(str)
    frame.loc[7, column] = value
    Path("scores.csv").write_text("Title\n\n" + frame.to_csv(index=False))
    for command in (AUDIT, "fit scores.csv --score score --label label -o head"):
        error = run(f"{command} {options}", status=2)
        assert error.startswith(f"torchmc: error: scores.csv, column {column!r}, row 11: ")
        assert message in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--groups jobs", "no column 'jobs'; the nearest are 'job'"),
        ("--groups Label", "is the label"),
        ("--groups age age:30", "twice"),
        ("--groups age:60,30", "increasing"),
        ("--groups job --depth 9", "depth"),
        ("--positive yes", "no label is 'yes'"),
        ("--conditions scores.csv", "not JSON"),
        ("--conditions none.json", "none.json"),
        ("--sheet A", "only a workbook"),
        ("--table t.docx", "must end in"),
        ("--alpha 2", "alpha"),
        ("--simulations 1000000000", "simulations"),
    ],
)
def test_a_bad_option_is_explained(scores, run, options, message):
    assert message in run(f"{AUDIT} {options}", status=2)

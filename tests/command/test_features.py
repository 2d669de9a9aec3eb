"""--discover and --features, on a simulated file with an id and a column that leaks."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import torchmc as mc
from tests.examples import draw, excess_loss, people, where

COLUMNS = "--score p --label y"


@pytest.fixture
def table(tmp_path, monkeypatch):
    logits, table = people(6000)
    shift = 1.5 * where(table["job"] == "retired") - where(table["day"].dt.weekday >= 5)
    truth = (logits + shift).sigmoid()
    target = draw(truth).int().numpy()
    table = table.assign(id=range(6000), p=logits.sigmoid(), y=target, paid=target * table["age"])
    monkeypatch.chdir(tmp_path)
    table.to_csv("scores.csv", index=False)
    table.attrs["truth"] = truth.tolist()
    return table


def test_discover_on_all_columns(table, run):
    report = json.loads(run(f"audit scores.csv {COLUMNS} --discover --json --html page.html"))
    names = [group["group"] for group in report["groups"]]
    assert names[:2] == ["job=retired", "day:weekday in {Sat, Sun}"]
    assert list(report["left_out"]) == ["id", "paid"]
    assert "left out 'id', since it is an identifier" in run.printed.err
    assert set(table["job"][np.array(report["examples"]["job=retired"]) - 2]) == {"retired"}
    with open("found.json", "w") as file:  # noqa: PTH123
        json.dump(report["conditions"], file)
    again = json.loads(run(f"audit scores.csv {COLUMNS} --conditions found.json --json"))
    assert again["groups"][1]["count"] == (table["day"].dt.weekday >= 5).sum()
    run(f"audit scores.csv {COLUMNS} --discover job age --check", 1)


def test_every_format_gives_the_same_groups(table, run):
    table.attrs.clear()
    table.to_parquet("scores.parquet")
    table.to_csv("german.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    files = "scores.csv", "scores.parquet", "german.csv"
    assert len({run(f"audit {file} --score P --label Y --discover") for file in files}) == 1


def test_fit_apply_and_export(table, run):
    printed = run(f"fit scores.csv {COLUMNS} --features --groups owner -o head")
    assert "Fitted FeatureCorrection() on 4,500 rows" in printed
    assert "job=retired" in printed
    table.drop(columns=["y", "paid", "id"]).to_csv("later.csv", index=False)
    run("apply head later.csv -o out.csv")
    probs = torch.tensor(pd.read_csv("out.csv")["calibrated"].to_numpy())
    assert excess_loss(probs, torch.tensor(table.attrs["truth"])) < 0.006
    head, logits = mc.load("head"), torch.tensor(table["p"].to_numpy()).logit()
    torch.testing.assert_close(head(logits, head.groups(table), features=table), probs)

    assert "features.job string (N)" in run("export head -o head.onnx")
    columns = {name: table[name].to_numpy(float) for name in ("age", "balance", "income", "owner")}
    columns["job"] = table["job"].fillna("").to_numpy(object)
    columns["day"] = table["day"].to_numpy("M8[s]").astype(float)
    feed = {f"features.{name}": column for name, column in columns.items()}
    feed |= {"logits": logits.float().numpy(), "groups": head.groups(table).numpy()}
    (exported,) = onnxruntime.InferenceSession("head.onnx").run(None, feed)
    np.testing.assert_allclose(exported, probs, atol=1e-5)


def test_held_out_rows_have_no_say(table, run):
    late = table["day"] >= table["day"].quantile(0.8)
    changed = table.assign(job=table["job"].mask(late, "new"), y=table["y"].mask(late, 0))
    changed.to_csv("changed.csv", index=False)
    for name in "scores", "changed":
        run(f"fit {name}.csv {COLUMNS} --features job age:levels --holdout-by day -o {name}.head")
    one, other = (mc.load(f"{name}.head") for name in ("scores", "changed"))
    assert all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))
    assert [feature.kind for feature in one.encoding.features] == ["category"] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit --discover job y", "'y' is the label"),
        ("audit --discover --groups job", "finds its own groups"),
        ("audit --discover jobb", "no column 'jobb'"),
        ("audit --discover id paid", "no column of the features can be used"),
        ("audit --keep id", "goes with --features"),
        ("fit -o head --features --method HKRR", "takes no --method"),
        ("fit -o head --method FeatureCorrection", "needs --features"),
    ],
)
def test_what_is_refused(line, message, table, run):
    command, _, options = line.partition(" ")
    assert message in run(f"{command} scores.csv {COLUMNS} {options}", 2)


def test_a_bad_cell_is_named_by_its_row(table, run):
    run(f"fit scores.csv {COLUMNS} --features age day --holdout 0 -o head")
    table.astype({"day": str}).assign(day=lambda t: t["day"].mask(t.index == 7, "soon")).to_csv(
        "bad.csv"
    )
    assert "column 'day', row 9: 'soon' is not a date" in run("apply head bad.csv -o out.csv", 2)

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

import torchmc
from torchmc._workflow.holdout import random_holdout
from torchmc.command.fit import methods
from torchmc.tables import read_table

FIT = "fit scores.csv --score score --label label -o head"


def test_from_a_spreadsheet_to_onnx_runtime(scores, run):
    printed = run(f"{FIT} --groups job age:40")
    assert "on 1,500 rows" in printed
    assert "Verdict before: multicalibrate" in printed
    new = scores[:300].drop(columns="label").rename(columns=str.upper)
    new.to_excel("new.xlsx", index=False, engine="openpyxl")
    run("apply head new.xlsx -o out.xlsx")
    assert run.printed.err == ""
    out = read_table("out.xlsx")
    pd.testing.assert_frame_equal(out.drop(columns="calibrated"), read_table("new.xlsx"))
    assert (out.calibrated - out.TRUTH).abs().mean() < (out.SCORE - out.TRUTH).abs().mean() / 2

    assert "groups bool (N, 5) -> probs" in run("export head -o head.onnx")
    assert run.printed.err == ""
    groups = np.column_stack(
        [*(job == new.JOB for job in ("007", "NA", "retired")), new.AGE < 40, new.AGE >= 40]
    )
    feed = {"logits": np.float32(new.LOGIT), "groups": groups}
    run("export head -o narrow.onnx --float32")
    assert Path("narrow.onnx").read_bytes() != Path("head.onnx").read_bytes()
    for file in ("head.onnx", "narrow.onnx"):
        (probs,) = onnxruntime.InferenceSession(file).run(None, feed)
        np.testing.assert_allclose(probs, out.calibrated, atol=1e-5)


def test_hard_mistakes_cost_what_they_do_in_a_sweep(scores, run):
    scores.assign(score=scores.score.round()).to_csv("scores.csv", index=False)
    report = json.loads(run(f"{FIT} --json"))
    held = scores.iloc[random_holdout(len(scores), 0.25, 0)[1]]
    rows = torch.tensor(held.score.round().to_numpy()).logit(), held.label.to_numpy(), None
    swept = torchmc.sweep([torchmc.TemperatureScaling(1.0)], rows, rows).scores["log_loss"].item()
    assert report["before"]["log_loss"] == pytest.approx(swept)
    assert swept == pytest.approx(-np.log(1e-7) * (held.score.round() != held.label).mean(), 1e-5)


def test_held_out_rows_judge_the_saved_head_and_do_not_shape_it(scores, run):
    report = json.loads(run(f"{FIT} --groups job age --json"))
    run("apply head scores.csv -o out.csv")
    fitted_on, held_out = random_holdout(2000, 0.25, 0)
    assert sorted([*fitted_on, *held_out]) == list(range(2000))
    held = read_table("out.csv").iloc[held_out]
    assert report["before"]["log_loss"] == pytest.approx(log_loss(held.label, held.score))
    assert report["after"]["log_loss"] == pytest.approx(log_loss(held.label, held.calibrated))

    saved = Path("head").read_bytes()
    scores.loc[held_out, ["score", "label", "job", "age"]] = [0.5, 1, "new", 120]
    scores.to_csv("scores.csv")
    run(f"{FIT} --groups job age")
    assert Path("head").read_bytes() == saved


@pytest.mark.parametrize("method", [kind.__name__ for kind in methods() if not kind.uses_features])
def test_every_method_on_three_classes(scores, run, method):
    logits = 3 * torch.randn(300, 3, generator=torch.Generator().manual_seed(0)).double()
    label = (logits + 3 * torch.tensor(np.random.default_rng(0).gumbel(size=(300, 3)))).argmax(1)
    frame = pd.DataFrame(logits.numpy(), columns=["z0", "z1", "z2"])
    frame.assign(y=label.numpy()).to_parquet("t.parquet")
    settings = {"alpha": 0.1, "discretize": False} if method == "HKRR" else {}
    options = "".join(f" --set {key}={value}" for key, value in settings.items())
    columns = "--score z0 z1 z2 --logits --label y"
    run(f"fit t.parquet {columns} --task top_label --holdout 0 -o h --method {method}{options}")
    assert "confidence in the top label" in run("apply h t.parquet -o out.parquet")
    head = getattr(torchmc, method)(**settings)
    head = (head if head.task.name != "binary" else torchmc.TopLabel(head)).fit(logits, label)
    np.testing.assert_allclose(read_table("out.parquet").calibrated, head.confidence(logits))


def test_a_row_gets_the_same_number_in_any_company_and_spelling(scores, run):
    scores.assign(
        code=np.resize(["1,5", "x", "1e3"], 2000), rate=np.where(scores.job == "retired", 0.5, 2)
    ).to_csv("scores.csv")
    run(f"{FIT} --groups code rate --holdout 0")
    expected = torchmc.load("head")
    members = expected.groups({"code": ["1,5"], "rate": [0.5]})
    assert members.sum() == 2
    for rows in ("0,5;1,5;0,5", "50%;1,5;50%", "0.5;1,5;0,50\n0.1;y;unknown"):
        Path("new.csv").write_text(f"score;code;rate\n{rows}\n")
        run("apply head new.csv -o out.csv")
        assert read_table("out.csv").calibrated[0] == expected(torch.zeros(1).double(), members)
    assert "column 'code': 1 of the rows hold a level that has no group, such as 'y' in row 3" in (
        run.printed.err
    )


def test_the_scale_of_renamed_scores_is_not_guessed(scores, run):
    run("fit scores.csv --score logit --logits --label label -o head --holdout 0")
    run("apply head scores.csv -o a.csv")
    assert "--probabilities" in run("apply head scores.csv --score score -o b.csv", status=2)
    run("apply head scores.csv --score score --probabilities -o b.csv")
    np.testing.assert_allclose(read_table("a.csv").calibrated, read_table("b.csv").calibrated)


def test_a_head_saved_from_python(scores, run):
    groups = torchmc.Groups(["job"]).fit(scores)
    head = torchmc.HKRR(0.1).fit(scores.logit, scores.label, groups(scores))
    head.save("head")
    assert "--score" in run("apply head scores.csv -o out.csv", status=2)
    assert "groups=" in run("apply head scores.csv --score score -o out.csv", status=2)
    head.save("head", groups=groups)
    run("apply head scores.csv --score logit --logits -o out.csv")
    expected = head(torch.tensor(scores.logit), groups(scores))
    assert read_table("out.csv").calibrated.tolist() == expected.tolist()


def test_a_global_head_needs_no_group_columns(scores, run):
    run(f"{FIT} --groups job --method TemperatureScaling --set temperature=1 --holdout 0")
    Path("new.csv").write_text("score\n0\n0.5\n1\n")
    run("apply head new.csv -o out.csv")
    assert read_table("out.csv").calibrated.tolist() == pytest.approx([0, 0.5, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FIT} --holdout 25", "share"),
        (f"{FIT} --holdout 0.0001", "too few"),
        (f"{FIT} --method HKRR", "HKRR takes alpha"),
        (f"{FIT} --set depth=2", "takes no settings"),
        (f"{FIT} --method MulticlassTemperatureScaling", "three or more"),
        ("apply head scores.csv -o out.xlsx", "must end in '.csv'"),
        ("apply head scores.csv -o out.csv --column Truth", "has this column already"),
        ("apply head none.csv -o out.csv", "no such file"),
        ("apply scores.csv head -o out", "not a torchmc head file"),
        ("export none -o out", "no head file"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(scores, run, line, message):
    run(f"{FIT} --method PlattScaling --holdout 0")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(line, status=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_numbers_that_parquet_holds_as_text_are_still_amounts(scores, run):
    scores.astype({"age": str}).to_parquet("scores.parquet")
    report = json.loads(run(f"{FIT.replace('.csv', '.parquet')} --groups age --json"))
    assert len(report["before"]["groups"]) == 4

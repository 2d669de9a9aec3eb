"""The real tables against the counts, splits and results that the paper reports."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_modules.data import HMDA, MEPS, QMNIST, BankMarketing, CreditDefault
from lightning_modules.study import BaseModel, Study
from torchmc import Groups, GroupSplines

# Appendix C: rows and label mean of each group, then of the whole table.
APPENDIX_C = {
    CreditDefault: "3281 .2405, 15964 .2093, 6888 .1992, 18112 .2078, 1482 .2611, 225 .2667, "
    "4917 .2516, 2861 .2635, 2456 .2577, 1610 .2795, 8656 .2220, 10585 .1923, 6231 .1814, "
    "30000 .2212",
    BankMarketing: "9458 .1376, 7597 .1106, 1487 .0827, 9732 .0727, 2264 .2279, 27214 .1012, "
    "12790 .1495, 6851 .0863, 23202 .1056, 13301 .1501, 25130 .0770, 20081 .1670, 3050 .1951, "
    "17359 .1129, 12185 .1287, 45211 .1170",
    HMDA: "26416 .6806, 73527 .7940, 14128 .6704, 32143 .7319, 72635 .7713, 35164 .8029, "
    "10336 .7767, 9044 .6703, 8086 .8097, 1019 .5927, 2760 .7120, 3339 .8194, 114185 .7524",
}


@pytest.mark.parametrize(
    ("dataset", "first_group_in_test"), [(CreditDefault, 674), (BankMarketing, 1958), (HMDA, 5257)]
)
def test_groups_equal_appendix_c(real_data, dataset, first_group_in_test):
    data = dataset()
    labels = [*(data.target[members] for members in data.membership.T), data.target]
    found = ", ".join(f"{len(y)} {y.double().mean():.4f}".replace(" 0.", " .") for y in labels)
    assert found == APPENDIX_C[dataset]
    assert data.membership[data.splits.test, 0].sum() == first_group_in_test


def test_feature_widths(real_data):
    assert CreditDefault().num_features == 118
    assert BankMarketing().num_features == 41


def test_hmda_leaves_out_the_column_that_gives_the_label_away(real_data):
    data = HMDA("NV", purchaser_type=True, max_rows=20_000)
    rows = data.frame.drop(columns="label")
    leaking = data.encode(rows)
    sold = ~leaking["purchaser_type_0"] if "purchaser_type_0" in leaking else leaking.purchaser_type
    assert data.target[sold.to_numpy() > 0].all()
    assert not HMDA("NV").encode(rows).columns.str.startswith("purchaser_type").any()


def test_meps_reads_the_published_test_file(real_data, tmp_path, monkeypatch):
    (tmp_path / "meps").mkdir()
    for name in ("meps_{}_processed.csv", "mepsdata_{}_labels.txt"):
        for part in ("train", "test"):  # the test file stands in for both
            shutil.copyfile(
                real_data / "meps" / name.format("test"), tmp_path / "meps" / name.format(part)
            )
    monkeypatch.setenv("TORCHMC_DATA", str(tmp_path))
    data = MEPS()
    counts = [909, 693, 651, 526, 294, 2061, 442, 583, 1231, 909, 677, 197, 575, 885]
    assert (data.membership.sum(0) / 2).tolist() == counts
    assert data.num_features == 139


def test_qmnist_writers_belong_to_their_digits(real_data):
    data = QMNIST()
    published = gzip.decompress((real_data / "qmnist/t10k-labels-idx1-ubyte.gz").read_bytes())
    assert data.target.tolist() == list(published[8:])
    assert data.membership.sum(1).unique().tolist() == [2]  # one series, one range of writers


@pytest.mark.parametrize(
    ("dataset", "model", "settings", "reported"),
    [
        (
            CreditDefault,
            "logistic_regression",
            {"C": 4},
            {"ece": 0.010, "smece": 0.015, "max_smece": 0.056, "accuracy": 0.819},
        ),
        (CreditDefault, "naive_bayes", {}, {"ece": 0.187, "max_ece": 0.248, "accuracy": 0.807}),
        (BankMarketing, "naive_bayes", {}, {"ece": 0.122, "max_ece": 0.271, "accuracy": 0.857}),
    ],
)
def test_erm_rows_equal_the_papers(real_data, tmp_path, dataset, model, settings, reported):
    study = Study(dataset(), {model: BaseModel(settings=settings)}, fractions=[0], out=tmp_path)
    row = study.run().iloc[0]
    assert row["method"] == "ERM"
    assert row[list(reported)].to_dict() == pytest.approx(reported, abs=0.003)


MAIN_JOB = """
import sys
from lightning_modules.train import main
from torchmc._ops import fusing
main(["--config", sys.argv[1], "--trainer.max_epochs=1", "--trainer.default_root_dir=.",
      "--data.max_rows=3000"])
print(*sorted({str(variant[0]) for _, variant in fusing._trusted}), len(fusing._failed))
"""


def test_the_main_job_gives_the_same_figures_through_the_kernels(real_data, tmp_path):
    pytest.importorskip("triton")
    config, figures = Path(__file__).parents[2] / "configs/credit_default/mlp.yaml", {}
    for kernels, used in (("0", "0"), ("1", "False True few cells 0")):
        folder = tmp_path / kernels
        folder.mkdir()
        settings = {"TORCHMC_KERNELS": kernels, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        printed = subprocess.check_output(
            [sys.executable, "-c", MAIN_JOB, config],
            cwd=folder,
            env=os.environ | settings,
            text=True,
        )
        assert printed.splitlines()[-1] == used
        events = EventAccumulator(str(next(folder.rglob("events.*")).parent)).Reload()
        figures[kernels] = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert {"val/smece/max", "calibration/ece/max", "test/calibrated/smece/max"} < set(figures["1"])
    assert figures["1"] == pytest.approx(figures["0"], abs=1e-6)


def test_no_credit_default_customers_probability_falls_with_the_score(real_data):
    data = CreditDefault()
    table = data.frame.drop(columns=["ID", data.label])
    members = Groups(table.columns, min_size=0.01).fit(table)(table)
    features, target = StandardScaler().fit_transform(data.features), data.target
    model = LogisticRegression().fit(features[:10_000], target[:10_000])
    logits = torch.tensor(model.decision_function(features[10_000:]))
    head = GroupSplines().fit(logits, target[10_000:], members[10_000:])
    probs = [head(torch.full_like(logits, x / 4), members[10_000:]) for x in range(-20, 20)]
    assert torch.stack(probs).diff(dim=0).min() > 0

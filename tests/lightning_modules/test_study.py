"""``torchmc-study``: what it selects, and what survives an interruption."""

import errno
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

import torchmc
from lightning_modules.data import QMNIST, Table, TextFile
from lightning_modules.study import BaseModel, Study, figures, main, scoring
from lightning_modules.study.command import build_study
from lightning_modules.study.store import Store
from lightning_modules.study.summary import METRICS, VALIDATION, summarize
from lightning_modules.study.training import ESTIMATORS, predict_held_out

ROOT = Path(__file__).parents[2]
STUDIES = sorted(ROOT.glob("configs/**/study.yaml"))
OUT = Path("out")
RESULTS = ("runs.parquet", "summary.csv", "study.json", "tradeoff.png", "fractions.png")


def table(**settings):
    return Table(**{"path": "table.csv", "label": "outcome", "groups": ["region"]} | settings)


def study(data=None, **settings):
    models = {"logistic_regression": BaseModel(settings={"C": settings.pop("C", 1)})}
    defaults = {"base_models": models, "fractions": [0, 0.4], "seeds": [15, 25], "out": OUT}
    return Study(data or table(), **defaults | settings)


@pytest.fixture
def work(small_data, monkeypatch):
    """Makes studies quick, with two heads and blank figures, and counts the jobs that finish."""
    monkeypatch.setattr(torchmc, "paper_grid", lambda: [torchmc.PlattScaling()])
    for plot in ("plot_tradeoff", "plot_fractions"):
        monkeypatch.setattr(f"{Study.__module__}.{plot}", lambda *_: Figure((1, 1)))
    done, put = [], Store.put

    def counted(store, key, record):
        put(store, key, record)
        done.append(key.get("job", "train").partition("(")[0])

    monkeypatch.setattr(Store, "put", counted)
    return done


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy of torchmc's source, which a study takes for the installed one."""
    source, copy = Path(torchmc.__file__).parent, tmp_path / "library"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(torchmc, "__file__", str(copy / "__init__.py"))
    return copy


def edit(file):
    file.write_bytes(file.read_bytes() + b"# edited")


def test_the_command_writes_every_run_a_summary_and_figures(small_data, capsys):
    config = f"--config={ROOT}/configs/own/study.yaml"
    models = ["--models", "[logistic_regression,mlp]", "--fractions", "[0,0.4,1]"]
    main([config, *models, "--seeds=[15]", "--out=out"])
    assert "GroupSplines" in capsys.readouterr().out
    assert all((OUT / name).stat().st_size for name in RESULTS)
    runs, summary = pd.read_parquet(OUT / "runs.parquet"), pd.read_csv(OUT / "summary.csv")
    assert runs.attrs == {"format_version": 1}
    assert runs.groupby(["model", "fraction"]).size().tolist() == [1, 49, 49] * 2
    assert list(summary)[:7] == ["model", "method", *METRICS[:5]]
    assert sorted(summary["method"]) == sorted(["ERM", *scoring.METHODS.values()] * 2)
    assert summary["noise_floor"].between(0.02, 0.2).all()
    assert summary[summary["method"] == "ERM"]["accuracy"].min() > 0.7
    constant = runs[(runs["fraction"] == 1) & (runs["method"] == "ERM")]
    assert constant["log_loss"].tolist() == pytest.approx([np.log(2)] * 2)

    # One row again, by hand.
    data = table(groups=["sex", "region"])
    x, y, rows = data.features.double().numpy(), data.target, data.splits
    model = LogisticRegression().fit(x[rows.train], y[rows.train])
    logits = torch.tensor(model.decision_function(x))
    head = torchmc.IsotonicRegression().fit(logits[rows.calibration], y[rows.calibration])
    probs = head(logits[rows.test])
    expected = torchmc.functional.smooth_ece(probs, y[rows.test], data.membership[rows.test]).max()
    row = runs.query("model == 'logistic_regression' and fraction == 0.4 and method == 'Isotonic'")
    assert row["max_smece"].item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("rule", ["log_loss", "max_smece"])
def test_settings_are_chosen_on_the_validation_mean_and_never_on_test_rows(rule):
    columns = ["method", "head", "fraction", f"val_{rule}", "max_smece"]
    rows = [
        *[("ERM", "raw", 0.0, 0.5, 0.5), ("ERM", "raw", 0.4, 0.1, 0.1)] * 2,
        *[("HKRR", "lucky once", 0.4, error, 0.0) for error in (0.0, 0.5)],
        *[("HKRR", "steady", 0.2, 0.3, 0.0)] * 2,
        *[("HKRR", "steady", 0.4, 0.2, error) for error in (0.3, 0.5)],
    ]
    runs = pd.DataFrame(rows, columns=columns).assign(model="m")
    summary = summarize(
        runs.reindex(columns=list(dict.fromkeys([*runs, *METRICS, *VALIDATION]))), rule
    )
    assert summary[["head", "fraction"]].to_numpy().tolist() == [["raw", 0], ["steady", 0.4]]
    assert summary.loc[1, ["max_smece", "max_smece_sd"]].tolist() == pytest.approx([0.4, 0.1])


def test_only_the_papers_configs_choose_by_worst_group_smece():
    for config in ROOT.glob("configs/*/study.yaml"):
        rule = yaml.safe_load(config.read_text()).get("select_by")
        assert rule == (None if config.parent.name == "own" else "max_smece")
    assert study().select_by == "log_loss"


def test_a_noise_floor_of_zero_does_not_stretch_the_axis():
    run = {"model": "svm", "method": "ERM", "head": "raw", "fraction": 0.0, "val_max_smece": 0.2}
    runs = pd.DataFrame([run | dict.fromkeys([*METRICS, *VALIDATION], 0.2)])
    figure = figures.plot_tradeoff(runs, summarize(runs, "max_smece").assign(noise_floor=1e-17))
    assert figure.axes[0].get_xlim()[0] > 0.01


@pytest.mark.parametrize("kind", [*ESTIMATORS, "network"])
def test_a_base_model_learns_and_sees_no_calibration_or_test_label(small_data, kind):
    data = table()
    logits = predict_held_out(kind, {}, data)
    assert ((logits["test"] > 0) == data.target[data.splits.test]).float().mean() > 0.6
    assert logits["test"].isinf().all() == (kind in ("svm", "decision_tree"))
    data.target[np.concatenate([data.splits.calibration, data.splits.test])] = 0
    again = predict_held_out(kind, {}, data)
    assert all(torch.equal(logits[split], again[split]) for split in logits)


def test_an_interrupted_study_resumes_to_the_same_result(work, monkeypatch):
    whole = study(out="whole").run()
    jobs, put = len(work), Store.put
    work.clear()

    def interrupted(*args):
        put(*args)
        if len(work) in (3, 6):  # once while training, once while post-processing
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "put", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            study().run()
    pd.testing.assert_frame_equal(study().run(), whole)
    assert len(work) == jobs


@pytest.mark.parametrize(
    ("change", "trained", "scored"),
    [
        ("nothing", 0, 0),
        ("C", 4, 4),
        ("labels", 4, 4),
        ("groups", 0, 4),
        ("code", 0, 4),
        ("seed", 2, 2),
    ],
)
def test_a_change_redoes_exactly_what_depends_on_it(work, library, change, trained, scored):
    study().run()
    work.clear()
    if change == "code":
        edit(max(library.rglob("*.py"), key=lambda file: len(file.parts)))
    changed = {
        "C": {"C": 0.01},
        "labels": {"data": table(classes=["yes", "no"])},
        "groups": {"data": table(groups=["sex"])},
        "seed": {"seeds": [15, 35]},
    }.get(change, {})
    resumed = study(**changed).run()
    assert (work.count("train"), work.count("score")) == (trained, scored)
    pd.testing.assert_frame_equal(resumed, study(out="fresh", **changed).run())


def rename(file):
    file.rename(file.with_suffix(".moved.py"))  # which keeps the files' order


@pytest.mark.parametrize("change", [edit, rename, Path.unlink])
def test_a_change_to_any_file_of_the_library_changes_the_code_version(library, change):
    files, versions = list(library.rglob("*.py")), {scoring.code_version()}
    for file in files:
        change(file)
        versions.add(scoring.code_version())
    assert len(versions) == len(files) + 1


def test_the_code_version_does_not_depend_on_where_the_library_is_installed(request):
    installed = scoring.code_version()
    request.getfixturevalue("library")
    assert scoring.code_version() == installed


def test_editing_your_own_model_trains_it_again(work, monkeypatch):
    source = "from sklearn.naive_bayes import GaussianNB\nclass Mine(GaussianNB): pass\n"
    monkeypatch.syspath_prepend(".")
    for ending in ("", "", "# edited"):
        Path("my_models.py").write_text(source + ending)
        study(base_models={"mine": BaseModel("my_models.Mine")}, fractions=[0], seeds=[15]).run()
    del sys.modules["my_models"]
    assert work.count("train") == 2


def test_a_damaged_record_is_made_again(work):
    first = study().run()
    work.clear()
    record = next((OUT / "predictions").iterdir())
    record.write_bytes(record.read_bytes()[:-9])
    pd.testing.assert_frame_equal(study().run(), first)
    assert work == ["train"]


def test_a_full_disk_leaves_all_the_earlier_results(work, monkeypatch):
    study().run()
    earlier = {name: (OUT / name).read_bytes() for name in RESULTS}

    def full(figure, path, **_):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", full)
    with pytest.raises(OSError, match="No space"):
        study(C=0.01).run()
    assert {path.name: path.read_bytes() for path in OUT.iterdir() if path.is_file()} == earlier


@pytest.mark.parametrize("newer", ["study.json", "predictions/*"])
def test_a_newer_format_is_refused(work, newer):
    study().run()
    path = next(OUT.glob(newer))
    path.write_bytes(re.sub(rb'(format_version\\?": )1', rb"\g<1>2", path.read_bytes()))
    with pytest.raises(ValueError, match="format version 2"):
        study().run()


def test_the_search_takes_the_most_accurate_settings(work):
    grid = {"min_samples_split": [1000, 50]}  # the first cannot split at all
    model = BaseModel("decision_tree", {"min_samples_split": 1000}, search=grid)
    summary = study(base_models={"=tree": model}, search=True).run()
    trials = pd.read_csv(OUT / "search.csv")
    assert trials["chosen"].tolist() == [False, True] * 2
    assert summary["accuracy"].min() > 0.65
    assert work.count("train") == 8  # the winners' predictions are used again
    assert set(pd.read_csv(OUT / "summary.csv")["model"]) == {"'=tree"}  # no formula
    used = json.loads((OUT / "study.json").read_text())["models"]["=tree"]
    assert used["settings"] == used["with_calibration"] == {"min_samples_split": 50}


def test_worker_processes_give_the_same_result(work):
    settings = {"fractions": [0], "seeds": [15, 25]}
    parallel = study(jobs=2, out="parallel", **settings).run()
    pd.testing.assert_frame_equal(parallel, study(**settings).run())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (lambda: {"models": ["forest"]}, "no model 'forest'"),
        (lambda: {"fractions": [0, 40]}, r"must be in \[0, 1\]"),
        (lambda: {"fractions": [0, 0.0001]}, "leaves no calibration rows"),
        (lambda: {"seeds": []}, "at least one"),
        (lambda: {"data": QMNIST()}, "binary labels"),
        (lambda: {"base_models": {"forest": BaseModel()}}, "'forest' is not network"),
        (lambda: {"base_models": {"svm": BaseModel(settings={"C": 1})}}, "no setting 'C'"),
        (
            lambda: {"data": TextFile("sex", path="table.csv", label="outcome", groups=["sex"])},
            "needs a table",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_work(work, settings, cause):
    with pytest.raises(ValueError, match=cause):
        study(**settings()).run()
    assert work == []


@pytest.mark.parametrize("package", ["joblib", "sklearn.pipeline"])
def test_a_missing_extra_is_named(work, monkeypatch, capsys, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=r"^2$"):
        main([f"--config={ROOT}/configs/own/study.yaml"])
    assert re.fullmatch("torchmc-study: error: .*'study' extra.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("config", STUDIES, ids=lambda path: path.parent.name)
def test_every_study_builds_and_agrees_with_its_training_configs(config, small_data):
    command = f"# torchmc-study --config {config.relative_to(ROOT).as_posix()}\n"
    assert config.read_text().startswith(command)
    built = build_study([f"--config={config}", "--fractions=[0,0.4]"])
    built.check()
    for name, model in built.models.items():
        if (twin := config.with_stem(name)).exists():
            alone = yaml.safe_load(twin.read_text())
            sizes = {
                "epochs": alone["trainer"]["max_epochs"],
                "batch_size": alone["data"]["init_args"]["batch_size"],
            }
            in_study = {"backbone": "mlp"} | model.recipe(0.4, 15).settings
            assert in_study == alone["model"] | sizes


def test_predictions_stored_in_format_1_are_still_found():
    key = BaseModel("svm", {"alpha": 0.01}).recipe(0.4, 15).key("simulated")
    record = Store(Path(__file__).parent / "format_1").get(key)
    assert (record.tensors["test"].tolist(), record.seconds) == ([-1.5, 2.0], 3.0)

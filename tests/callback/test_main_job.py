"""Fit, calibrate, test: what reaches the loggers, and what must not."""

import csv
from pathlib import Path
from urllib.parse import unquote

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

import torchmc
from tests.callback.toys import (
    NAMES,
    LoggingModel,
    Model,
    Splits,
    Steps,
    events,
    expected_scalars,
    floats,
    loader,
    raw_scalars,
    rows,
    trainer_for,
)
from torchmc import CalibrationCallback, PlattScaling
from torchmc._integrations.lightning import reporting

pytestmark = pytest.mark.usefixtures("device")


def test_the_event_file_holds_every_scalar_diagram_and_table():
    callback, model = CalibrationCallback(group_names=NAMES), LoggingModel()
    trainer = trainer_for(callback, logger=TensorBoardLogger("runs"), max_epochs=2)
    train, val, holdout, test = rows(), rows(seed=1), rows(16000, 2), rows(4000, 3)
    trainer.fit(model, loader(train), loader(val))
    assert events(trainer.logger).Tags()["images"] == []
    head = callback.calibrate(trainer, model, loader(holdout))
    (result,) = trainer.test(model, loader(test), verbose=False)

    expected = {"calibration/rows": 16000}
    model.eval().requires_grad_(False)
    for stage, (x, y, groups) in {"val": val, "calibration": holdout, "test": test}.items():
        expected |= expected_scalars(stage, model(x)[:, 0].sigmoid(), y, groups)
        if stage != "val":
            expected |= expected_scalars(f"{stage}/calibrated", head(model(x), groups), y, groups)
    written = events(trainer.logger)
    assert {tag: written.Scalars(tag)[-1].value for tag in expected} == pytest.approx(
        expected, abs=1e-5
    )
    assert result == pytest.approx({k: v for k, v in expected.items() if "test" in k}, abs=1e-5)
    # One point an epoch: neither the sanity check nor the calibration rows add any.
    for tag in ("val/loss", "val/smece/max"):
        assert [point.step for point in written.Scalars(tag)] == [4, 9]
    assert set(written.Tags()["images"]) == {"test/before_after"} | {
        f"test/reliability/{group}" for group in ("overall", *(f"group/{name}" for name in NAMES))
    }
    table = written.Tensors("test/audit/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "multicalibrate" in table
    assert f"| rural | {test[2][:, 2].sum():,} |" in table
    assert isinstance(head, torchmc.GroupSplines)
    assert callback.head is head
    assert callback.audits["raw"].verdict == "multicalibrate"
    assert callback.audits["calibrated"].verdict == "leave"


def test_the_head_is_the_one_fitted_directly_and_the_model_is_unchanged():
    given, model = torchmc.HKRR(alpha=0.1), Model()
    x, y, groups = rows()
    callback = CalibrationCallback(given, group_names=NAMES)
    head = callback.calibrate(trainer_for(callback), model, loader((x, y, groups), 37))
    direct = torchmc.HKRR(alpha=0.1).fit(2 * x, y, groups)
    assert torch.equal(head(x, groups), direct(x, groups))  # so dropout was off
    assert not given.is_fitted
    assert model.training
    assert list(model.state_dict()) == ["scale"]
    assert not any(buffer.is_inference() for buffer in head.buffers())


def test_calibration_rows_reach_no_monitor_or_other_callback_s_curve():
    class Plotter(pl.Callback):
        def on_validation_end(self, trainer, module):
            trainer.logger.experiment.add_scalar("val/custom", 1.0)

    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), LoggingModel()
    saver = ModelCheckpoint("saved", monitor="val/smece/max")
    stopper = EarlyStopping("val/ece/group/over 60", min_delta=1.0, patience=1)
    logger = TensorBoardLogger("runs")
    trainer = trainer_for(
        callback, Plotter(), saver, stopper, logger=logger, max_epochs=9, num_sanity_val_steps=0
    )
    trainer.fit(model, loader(rows()), loader(rows(seed=1)))
    assert trainer.current_epoch == 2
    curve = [point.value for point in events(logger).Scalars("val/smece/max")]
    assert saver.best_model_score == pytest.approx(min(curve))

    before = floats(trainer.callback_metrics), saver.state_dict(), stopper.state_dict()
    callback.calibrate(trainer, model, loader(rows(seed=2)))
    kept = {k: v for k, v in floats(trainer.callback_metrics).items() if "calibration" not in k}
    assert (kept, saver.state_dict(), stopper.state_dict()) == before
    assert trainer.progress_bar_metrics["val/loss"] == pytest.approx(kept["val/loss"])
    assert trainer.callback_metrics["calibration/rows"] == 600
    assert trainer.loggers == [logger]
    assert len(events(logger).Scalars("val/custom")) == 2


def test_the_csv_logger_gets_the_scalars():
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer = trainer_for(callback, logger=CSVLogger("runs"))
    trainer.fit(model, datamodule=Splits())
    callback.calibrate(trainer, model, Splits())
    trainer.test(model, datamodule=Splits(), verbose=False)
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        lines = list(csv.DictReader(file))
    for stage in ("val", "calibration", "test", "test/calibrated"):
        assert sum(bool(line[f"{stage}/smece/group/over 60"]) for line in lines) == 1


@pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=lambda package: package.__name__)
def test_both_namespaces_take_the_bare_callback(package, monkeypatch):
    class Native(Steps, package.LightningModule):
        pass

    monkeypatch.setattr(reporting, "MAX_DIAGRAMS", 1)
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Native()
    logger = package.loggers.TensorBoardLogger("runs")
    trainer = package.Trainer(callbacks=callback, logger=logger, max_epochs=1, accelerator="cpu")
    trainer.fit(model, loader(rows()), loader(rows(seed=1)))
    callback.calibrate(trainer, model, loader(rows(seed=2)), "best")
    trainer.test(model, loader(rows(2000, 3)))
    tags = events(logger).Tags()
    assert {"val/ece/max", "calibration/rows", "test/calibrated/ece/max"} <= set(tags["scalars"])
    assert [tag for tag in tags["images"] if "test/reliability/group" in tag] == [
        "test/reliability/group/rural"  # the worst, when only one may be drawn
    ]
    plain = Native.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert torch.equal(plain.scale, model.scale)


def test_several_loaders_are_kept_apart():
    callback, first, second = CalibrationCallback(group_names=NAMES), rows(), rows(200, 1)
    trainer = trainer_for(callback)
    for stage, run in (("val", trainer.validate), ("test", trainer.test)):
        results = run(Model(), [loader(first), loader(second)], verbose=False)
        later = {f"{k}/dataloader_idx_1": v for k, v in raw_scalars(stage, second).items()}
        expected = raw_scalars(stage, first) | later
        assert floats(trainer.callback_metrics) == pytest.approx(expected, abs=1e-5)
        assert results == [{}, {}]  # Lightning would show each loader's scalars as the other's too
    assert list(callback.audits) == ["raw"]
    assert callback.audits["raw"].overall.count == 600
    callback.calibrate(trainer, Model(), [loader(first), loader(second)])
    assert trainer.callback_metrics["calibration/rows"] == 800


def test_two_callbacks_keep_their_own_tags_heads_and_state():
    def make():
        return [
            CalibrationCallback(PlattScaling(), group_names=NAMES),
            CalibrationCallback(torchmc.IsotonicRegression(), group_names=NAMES),
            CalibrationCallback(PlattScaling(), group_names=NAMES, name="task/b"),
        ]

    callbacks, model = make(), Model()
    trainer = trainer_for(*callbacks, logger=CSVLogger("runs"))
    trainer.fit(model, loader(rows()), loader(rows(seed=1)))
    for seed, callback in enumerate(callbacks):
        callback.calibrate(trainer, model, loader(rows(seed=seed)))
    trainer.save_checkpoint("all.ckpt")
    x, y, groups = rows(seed=5)
    (result,) = trainer_for(*make()).test(Model(), loader((x, y, groups)), "all.ckpt", False)
    for prefix, callback in zip(("", "calibration2/", "task%2Fb/"), callbacks, strict=True):
        probs = callback.head(model.eval()(x).detach())
        expected = expected_scalars(f"{prefix}test/calibrated", probs, y, groups)
        assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_awkward_names_get_distinct_tags():
    names = ["a/b", "a%2Fb", "a_b", "<b>$x$</b>", '="1"|', "max", "x/dataloader_idx_1", "a\nb"]
    x, y, _ = rows()
    callback = CalibrationCallback(group_names=names)
    trainer = trainer_for(callback, logger=TensorBoardLogger("runs"))
    trainer.test(Model(), loader((x, y, torch.arange(600) % 8)))
    tags = events(trainer.logger).Tags()
    for kind, start in (("scalars", "test/ece/group/"), ("images", "test/reliability/group/")):
        parts = [tag.removeprefix(start) for tag in tags[kind] if tag.startswith(start)]
        assert sorted(map(unquote, parts)) == sorted(names)
        assert not any("/" in part for part in parts)


def test_lightning_cli_builds_it_from_yaml(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    Path("config.yaml").write_text("""
trainer:
  callbacks:
    class_path: torchmc.CalibrationCallback
    init_args:
      group_names: [women, over 60, rural]
      head:
        - class_path: torchmc.PlattScaling
        - {class_path: torchmc.HKRR, init_args: {alpha: 0.1}}
""")
    cli = LightningCLI(LoggingModel, Splits, args=["--config", "config.yaml"], run=False)
    callback = cli.trainer.callbacks[0]
    callback.calibrate(cli.trainer, cli.model, cli.datamodule)
    assert list(callback.selection["head"]) == ["PlattScaling()", "HKRR(alpha=0.1)"]

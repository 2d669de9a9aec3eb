"""Real MLflow, with a file store: the strictest kind, since each key is also a path."""

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch

from tests.callback.toys import NAMES, Model, Steps, events, loader, rows, trainer_for
from torchmc import CalibrationCallback, PlattScaling
from torchmc._integrations.lightning import mlflow_keys, reporting

ODD = [
    *("age<60", "age>=60", "age60", "age lt 60", "女性", "男性", "Zürich", "Zurich", "a/b", "a2Fb"),
    *(".", "..", "", " ", "a", "a ", "a.", "A", "x" * 300, "x" * 301, "ж" * 300, "over 60"),
]


@pytest.fixture(autouse=True)
def _local_and_silent(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(reporting, "MAX_DIAGRAMS", 0)


def mlflow_logger(folder, package=pl, **options):
    return package.loggers.MLFlowLogger(tracking_uri=(folder / "mlruns").as_uri(), **options)


def stored(logger):
    return logger.experiment.get_run(logger.run_id).data.metrics


@pytest.mark.filterwarnings("error:MLFlow only allows")
def test_every_name_has_its_own_series_and_the_tags_stay(tmp_path):
    def batches(seed):
        return loader((*rows(seed=seed)[:2], torch.arange(600) % len(ODD)))

    callback, model = CalibrationCallback(PlattScaling(), group_names=ODD), Model()
    mlflow, board = mlflow_logger(tmp_path, prefix="p" * 50), pl.loggers.TensorBoardLogger("runs")
    stopper = pl.callbacks.EarlyStopping("val/ece/group/age<60")
    trainer = trainer_for(callback, stopper, logger=[mlflow, board], max_epochs=2)
    trainer.fit(model, batches(0), batches(1))
    tagged = dict(trainer.callback_metrics)
    callback.calibrate(trainer, model, batches(2))
    tagged |= trainer.callback_metrics
    tagged |= trainer.test(model, batches(3), verbose=False)[0]

    keys, written = stored(mlflow), events(board)
    assert set(written.Tags()["scalars"]) - {"hp_metric"} == {*tagged, "epoch"}
    assert len({key.lower().rstrip(" .") for key in keys}) == len(tagged) + 1
    parts = mlflow_keys.key_parts(ODD, mlflow_keys.LONGEST_GROUP)
    assert (parts[0][:10], parts[1][:10], parts[-1]) == ("age lt 60 ", "age ge 60 ", "over 60")
    for stage in ("val", "calibration/calibrated", "test"):
        for name, part in zip(ODD, parts, strict=True):
            tag = f"{stage}/ece/group/{reporting.tag_part(name)}"
            key = f"{'p' * 50}-{stage}/ece/group/{part}"
            history = mlflow.experiment.get_metric_history(mlflow.run_id, key)
            points = [(point.step, point.value) for point in written.Scalars(tag)]
            assert [(point.step, point.value) for point in history] == points
    assert "log_metrics" not in vars(mlflow)


@pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=lambda package: package.__name__)
def test_several_loaders_and_oddly_named_callbacks_are_kept_apart(package, tmp_path):
    class Native(Steps, package.LightningModule):
        pass

    names = [None, "..", "任务", "模型", "n" * 300]
    callbacks = [CalibrationCallback(group_names=NAMES, name=name) for name in names]
    logger = mlflow_logger(tmp_path, package)
    trainer = trainer_for(*callbacks, package=package, logger=logger)
    trainer.validate(Native(), [loader(rows()), loader(rows(seed=1))], None, False)
    keys, monitored = stored(logger), trainer.callback_metrics
    assert len(keys) == len(monitored) + 1 == 181
    assert keys["val/ece/group/rural"] == monitored["val/ece/group/rural"]
    assert keys["dataloader_idx_1/val/ece/max"] == monitored["val/ece/max/dataloader_idx_1"]

"""Where `calibrate` takes its rows from, selection, many classes, precision and prediction."""

import logging

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.utils.data import DataLoader, StackDataset

import torchmc
from tests.callback.toys import (
    NAMES,
    Model,
    Splits,
    class_rows,
    expected_scalars,
    loader,
    rows,
    trainer_for,
)
from torchmc import CalibrationCallback, IsotonicRegression, PlattScaling, TemperatureScaling

X, Y, GROUPS = COLUMNS = rows()
NO_SCALER = torch.amp.GradScaler("cpu", enabled=False)

pytestmark = pytest.mark.usefixtures("device")


def calibrated(head=None, source=None, model=None, trainer_options=None, **options):
    callback = CalibrationCallback(head or PlattScaling(), group_names=NAMES, **options)
    trainer, model = trainer_for(callback, **trainer_options or {}), model or Model()
    callback.calibrate(trainer, model, source or loader(COLUMNS))
    return callback, trainer, model


def test_a_data_module_is_asked_for_its_calibration_rows_and_left_as_it_was():
    data = Splits()
    callback, _, _ = calibrated(source=data)
    x, y, _ = data.splits[1]
    assert torch.equal(callback.head(X), PlattScaling().fit(2 * x, y)(X))
    assert "val_dataloader" not in vars(data)


def test_calibration_dataloader_may_be_the_model_s_and_may_call_val_dataloader():
    class OwnData(Model):
        def val_dataloader(self):
            return loader(COLUMNS)

        def calibration_dataloader(self):
            return self.val_dataloader()

    model = OwnData()
    callback, _, _ = calibrated(source=model, model=model)
    assert torch.equal(callback.head(X), PlattScaling().fit(2 * X, Y)(X))


def test_a_callback_that_the_trainer_lacks_can_calibrate():
    trainer, callback = trainer_for(), CalibrationCallback(PlattScaling(), group_names=NAMES)
    assert callback.calibrate(trainer, Model(), loader(COLUMNS)).is_fitted
    assert callback not in trainer.callbacks


@pytest.mark.parametrize("limit", [0, 2, 0.5])
def test_truncated_calibration_is_refused(limit):
    with pytest.raises(ValueError, match="limit_val_batches"):
        calibrated(trainer_options={"limit_val_batches": limit})


@pytest.mark.parametrize("options", [{"limit_val_batches": 5}, {"fast_dev_run": True}])
def test_a_limit_that_cuts_nothing_and_a_dry_run_pass(options):
    assert calibrated(trainer_options=options)[0].head.is_fitted


def test_a_failed_calibration_keeps_the_head_and_the_loggers():
    callback, trainer, model = calibrated(trainer_options={"logger": True})
    head, loggers = callback.head, trainer.loggers
    for source, error, message in [
        (loader((X.log(), Y, GROUPS)), ValueError, "NaN"),
        (loader((X, Y)), ValueError, "no groups"),
        (loader(rows(0)), ValueError, "no rows"),
        (pl.LightningDataModule(), TypeError, "calibration_dataloader"),
    ]:
        with pytest.raises(error, match=message):
            callback.calibrate(trainer, model, source)
        assert callback.head is head
        assert trainer.loggers == loggers
    assert "val/ece/max" in trainer.validate(model, loader(COLUMNS), verbose=False)[0]


@pytest.mark.parametrize("best", [1.0, 2.0, 4.0])
def test_a_list_of_heads_is_selected_on_the_validation_rows(best):
    callback = CalibrationCallback([TemperatureScaling(t) for t in (1, 2, 4)], group_names=NAMES)
    trainer, validation = trainer_for(callback), (X, (2 * X[:, 0] / best).sigmoid(), GROUPS)
    head = callback.calibrate(trainer, Model(), loader(COLUMNS), validation=loader(validation))
    trainer.test(Model(), loader(rows(seed=1)), verbose=False)
    assert callback.head is head
    assert head.settings["temperature"] == best
    assert len(callback.selection) == 3


def test_selection_uses_a_data_module_s_first_validation_loader_and_no_test_row():
    class NoTest(Splits):
        def val_dataloader(self):
            return [super().val_dataloader(), loader(rows(seed=9))]

        def test_dataloader(self):
            raise AssertionError("test rows must not be read")

    heads, data = [PlattScaling(), IsotonicRegression(), torchmc.HKRR(0.1)], NoTest()
    callback, _, _ = calibrated(heads, data)
    direct = torchmc.sweep(heads, *((2 * x, y, groups) for x, y, groups in data.splits[1:3]))
    assert callback.selection.equals(direct.to_frame())
    assert torch.equal(callback.head(X, GROUPS), direct.best(X, GROUPS))


def test_selection_needs_rows_of_its_own():
    callback = CalibrationCallback([PlattScaling(), IsotonicRegression()], group_names=NAMES)
    holdout = loader(COLUMNS)
    for validation in (None, holdout):
        with pytest.raises(ValueError, match="pass validation="):
            callback.calibrate(trainer_for(callback), Model(), holdout, validation=validation)


@pytest.mark.parametrize(
    ("head", "classes"),
    [
        (None, 4),
        (torchmc.MulticlassTemperatureScaling(), 4),
        (torchmc.MulticlassTemperatureScaling(), 2),
        ([torchmc.MulticlassTemperatureScaling(), torchmc.TopLabel(PlattScaling())], 4),
    ],
)
def test_many_classes_are_scored_by_top_label_and_it_says_so(head, classes, caplog):
    callback = CalibrationCallback(head, group_names=NAMES)
    trainer, model = trainer_for(callback), Model()
    x, y, groups = test = class_rows(2000, 0, classes)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").addHandler(caplog.handler)
    (result,) = trainer.validate(model, loader(test), verbose=False)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").removeHandler(caplog.handler)
    assert "top-label" in caplog.text
    confidence, predicted = (2 * x).softmax(1).max(1)
    raw = (confidence, predicted == y, groups)
    assert result == pytest.approx(expected_scalars("val", *raw), abs=1e-5)

    holdout, validation = (loader(class_rows(2000, seed, classes)) for seed in (1, 2))
    callback.calibrate(trainer, model, holdout, validation=validation)
    (result,) = trainer.test(model, loader(test), verbose=False)
    expected = expected_scalars("test", *raw)
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert result["test/calibrated/smece/overall"] < result["test/smece/overall"] / 2
    assert all(audit.top_label for audit in callback.audits.values())


def test_a_binary_head_refuses_many_classes():
    with pytest.raises(ValueError, match="TopLabel"):
        calibrated(source=loader(class_rows()))


class Linear(Model):
    """Has a matmul, which autocast lowers, and remembers the logits of its own steps."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        return x @ (self.scale * 4.1).reshape(1, 1)

    def test_step(self, batch):
        self.seen.append(self(batch[0]))


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        (lambda: {"precision": "bf16-true"}, torch.bfloat16),
        (lambda: {"precision": "16-true"}, torch.float16),
        (lambda: {"precision": "bf16-mixed"}, torch.bfloat16),
        (lambda: {"precision": "16-mixed"}, torch.bfloat16),  # what Lightning makes of it on a CPU
        (lambda: {"plugins": MixedPrecision("16-mixed", "cpu", NO_SCALER)}, torch.float16),
        (lambda: {"precision": "64-true"}, torch.float64),
        (lambda: {"deterministic": True}, torch.float32),
    ],
    ids=["bf16-true", "16-true", "bf16-mixed", "16-mixed", "float16 autocast", "64", "determinism"],
)
def test_logits_are_those_of_the_step_and_the_rest_is_full_precision(options, dtype):
    callback, model = CalibrationCallback(group_names=NAMES, predict=True), Linear()
    trainer = trainer_for(callback, **options())
    trainer.fit(model, loader(rows()), loader(COLUMNS))
    during_fit = float(trainer.callback_metrics["val/smece/max"])
    head = callback.calibrate(trainer, model, loader(COLUMNS))
    (result,) = trainer.test(model, loader(COLUMNS), verbose=False)
    logits = torch.cat(model.seen)[:, 0]
    assert logits.dtype == dtype
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    direct = torchmc.GroupSplines().fit(logits, Y, GROUPS)(logits, GROUPS)
    torch.testing.assert_close(head(logits, GROUPS), direct)
    torch.testing.assert_close(torch.cat(trainer.predict(model, loader(COLUMNS))), direct)
    expected = expected_scalars("test", logits.sigmoid(), Y, GROUPS)
    assert during_fit == pytest.approx(expected["test/smece/max"], abs=1e-5)
    expected |= expected_scalars("test/calibrated", direct, Y, GROUPS)
    assert result == pytest.approx(expected, abs=1e-5)


def test_a_compiled_model_shares_its_head_with_the_plain_one():
    model = torch.compile(Model(), backend="eager")
    callback = CalibrationCallback(PlattScaling(), group_names=NAMES, predict=True)
    trainer, batches = trainer_for(callback), loader(COLUMNS, 300)
    trainer.fit(model, loader(rows()), batches)
    head = callback.calibrate(trainer, model, batches)
    plain = Model().eval()
    plain.scale.data = model.scale.data
    results = [trainer.test(each, batches, verbose=False) for each in (model, plain)]
    assert results[0] == results[1]
    torch.testing.assert_close(torch.cat(trainer.predict(model, batches)), head(plain(X)))


@pytest.mark.parametrize(
    "batches",
    [
        loader(COLUMNS),
        loader((X, GROUPS)),
        DataLoader(StackDataset(x=X, groups=GROUPS), batch_size=64),
    ],
    ids=["labelled", "pairs", "dicts"],
)
def test_predict_returns_calibrated_probabilities(batches):
    callback, trainer, model = calibrated(torchmc.HKRR(0.1), predict=True)
    probs = torch.cat(trainer.predict(model, batches))
    assert torch.equal(probs, callback.head(2 * X, GROUPS))
    assert "predict_step" not in vars(model)


def test_predict_adds_to_a_step_s_dict_and_only_when_asked():
    class Predicting(Model):
        def predict_step(self, batch):
            return {"logits": self(batch[0]), "note": "kept"}

    x = class_rows()[0]
    batches, head = loader(class_rows(), 600), torchmc.MulticlassTemperatureScaling()
    callback, trainer, model = calibrated(head, batches, Predicting())
    assert list(trainer.predict(model, batches)[0]) == ["logits", "note"]
    callback.predict = True
    (result,) = trainer.predict(model, batches)
    assert list(result) == ["logits", "note", "probs"]
    assert torch.equal(result["probs"], callback.head(2 * x))


def test_predict_refuses_what_would_be_wrong():
    unfitted = CalibrationCallback(group_names=NAMES, predict=True, name="unfitted")
    with pytest.raises(RuntimeError, match="call calibrate"):
        trainer_for(unfitted).predict(Model(), loader(COLUMNS))
    callback, trainer, model = calibrated(predict=True)
    with pytest.raises(ValueError, match="Only one"):
        trainer_for(callback, unfitted).predict(model, loader(COLUMNS))
    with pytest.raises(ValueError, match="found no groups"):
        trainer.predict(model, loader((X, Y)))  # labels are not group ids
    assert "predict_step" not in vars(model)
    model.scale.data += 1
    with pytest.raises(RuntimeError, match="other weights"):
        trainer.predict(model, loader(COLUMNS))

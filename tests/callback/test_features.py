"""A head that reads features: from a key, or from a submodule; and served by Calibrated."""

import onnxruntime
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchmc as mc
from tests.examples import draw, excess_loss
from torchmc.export import to_onnx


class Model(pl.LightningModule):
    """Its logit is the first input. The truth depends on the second too, which `body` passes on."""

    def __init__(self, classes=1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Hardtanh(-1, 1, inplace=True))
        nn.init.eye_(self.body[0].weight)
        self.classes = classes

    def forward(self, x):
        self.body(x)
        return x[:, : self.classes]

    def validation_step(self, batch):
        pass

    test_step = validation_step


def rows(size, seed):
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    truth = (x[:, 0] + x[:, 1]).sigmoid()
    return x, draw(truth, seed), truth


def batches(size, seed, features=None):
    x, y, _ = rows(size, seed)
    extra = [{} if features is None else {"features": features(row)} for row in x]
    return DataLoader([{"x": a, "y": b, **c} for a, b, c in zip(x, y, extra, strict=True)], 250)


def trainer_of(callback, **named):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return pl.Trainer(callbacks=[callback], accelerator="cpu", **quiet, **named)


SOURCES = {
    "a submodule": None,
    "a tensor": lambda x: x[..., 1:],
    "raw columns": lambda x: {"size": x[1], "side": "left" if x[1] < 0 else "right"},
}


@pytest.mark.parametrize("source", SOURCES)
def test_calibrate_test_predict_and_serve(source, tmp_path):
    model, features = Model(), SOURCES[source]
    named = {"head": mc.FeatureCorrection()} if features else {"features": "body.0"}
    callback = mc.CalibrationCallback(**named, predict=True, simulations=99)
    trainer = trainer_of(callback)
    trainer.validate(model, batches(500, 2, features), verbose=False)
    callback.calibrate(trainer, model, batches(3000, 0, features)).save(tmp_path / "head")
    later = batches(1000, 1, features)
    trainer.test(model, later, verbose=False)
    assert (
        callback.audits["calibrated"].gain.log_loss_after
        < callback.audits["calibrated"].gain.log_loss_before - 0.04
    )
    probs = torch.cat(trainer.predict(model, later))
    assert excess_loss(probs, rows(1000, 1)[2]) < 0.005
    served, batch = mc.Calibrated(model, mc.load(tmp_path / "head")), next(iter(later))
    given = {key: batch[key] for key in batch if key != "y"}
    torch.testing.assert_close(served(**given), probs[:250])
    assert not any(part._forward_hooks for part in model.modules())

    if source != "raw columns":
        to_onnx(served, tmp_path / "model.onnx", {"x": batch["x"]})
        feed = {key: value.numpy() for key, value in given.items()}
        (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
        torch.testing.assert_close(torch.from_numpy(exported), probs[:250])


def test_features_that_are_the_models_only_input_go_to_both():
    x, y, truth = rows(3000, 0)
    model, callback = Model(), mc.CalibrationCallback(mc.FeatureCorrection())
    loader = DataLoader([{"features": x, "y": y}], None)
    head = callback.calibrate(trainer_of(callback), model, loader)
    assert excess_loss(mc.Calibrated(model, head)(features=x), truth) < 0.005


def test_many_classes_get_the_top_label_and_a_checkpoint_keeps_the_head():
    x, y, _ = rows(600, 0)
    model, callback = Model(classes=3), mc.CalibrationCallback(features="body")
    head = callback.calibrate(trainer_of(callback), model, DataLoader([(x, y.long())], None))
    assert repr(head) == "TopLabel(head=FeatureCorrection())"
    restored = mc.CalibrationCallback(features="body")
    restored.load_state_dict(callback.state_dict())
    assert torch.equal(mc.Calibrated(model, restored.head)(x), mc.Calibrated(model, head)(x))


def test_two_processes_fit_the_head_of_one():
    heads = []
    for named in {}, {"strategy": "ddp_fork", "devices": 2}:
        callback = mc.CalibrationCallback(mc.FeatureCorrection())
        loader = batches(1001, 0, SOURCES["raw columns"])
        heads.append(callback.calibrate(trainer_of(callback, **named), Model(), loader))
    torch.testing.assert_close(*(head.state_dict() for head in heads))


def test_what_is_missing_is_named():
    model = Model()
    model.unused = nn.Identity()
    for named, error, message in [
        ({"head": mc.FeatureCorrection()}, ValueError, "found none. Put a 'features' key"),
        ({"features": "bodie"}, ValueError, "no submodule 'bodie'; the nearest names are .'body'"),
        ({"features": "unused"}, RuntimeError, "'unused' did not run"),
    ]:
        callback = mc.CalibrationCallback(**named)
        with pytest.raises(error, match=message):
            callback.calibrate(trainer_of(callback), model, batches(100, 0))
        assert not any(part._forward_hooks for part in model.modules())
    with pytest.raises(ValueError, match="reads no features"):
        mc.CalibrationCallback(mc.GroupSplines(), features="body")

"""Batches as Hugging Face's collators make them, with metadata beside the model's inputs."""

import json

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.metrics import log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.data import DataLoader

import torchmc as mc

NAMES = ["device=desk", "device=phone", "device=watch", "age<40", "age>=40"]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, attention_mask):
        return {"logits": (input_ids * attention_mask).sum(1) * self.scale}

    def validation_step(self, batch):
        pass

    test_step = validation_step


class TakesAnyKeyword(Model):
    def forward(self, **inputs):
        return super().forward(**inputs)


def examples(size, seed=0):
    """Only the last rows are from a watch. The model is too low on a phone."""
    rng = np.random.default_rng(seed)
    x, device = (
        rng.normal(size=(size, 1)).astype("f4"),
        rng.choice(["desk", "phone"], size).tolist(),
    )
    device[-20:] = ["watch"] * 20
    truth = 1 / (1 + np.exp(-x[:, 0] - 1.5 * (np.array(device) == "phone")))
    columns = x, device, rng.integers(18, 70, size), rng.random(size) < truth
    return [
        {
            "input_ids": a,
            "attention_mask": np.ones(1, "f4"),
            "device": b,
            "age": c,
            "labels": int(d),
            "id": "x",
        }
        for a, b, c, d in zip(*columns, strict=True)
    ]


def loader(size, seed=0):
    return DataLoader(examples(size, seed), 100)


def trainer_of(callback, **named):
    named = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, **named}
    return pl.Trainer(callbacks=[callback], accelerator="cpu", **named)


def callback_of(**named):
    return mc.CalibrationCallback(
        groups=mc.Groups(["device"], ranges={"age": [40]}), simulations=99, **named
    )


@pytest.mark.parametrize("kind", [Model, TakesAnyKeyword])
def test_groups_come_from_the_batchs_keys(kind, tmp_path, capsys):
    model, callback = kind(), callback_of(threshold=0.5, predict=True)
    trainer = trainer_of(callback, logger=TensorBoardLogger(tmp_path, "", 0))
    (scalars,) = trainer.validate(model, loader(500), verbose=False)
    assert callback.group_names == NAMES
    phones = [row for row in examples(500) if row["device"] == "phone"]
    probs = [torch.tensor(row["input_ids"][0]).sigmoid().item() for row in phones]
    expected = log_loss([row["labels"] for row in phones], probs)
    assert scalars["val/log_loss/group/device=phone"] == pytest.approx(expected, abs=1e-6)

    head = callback.calibrate(trainer, model, loader(2000, 1))
    assert head.groups.names == NAMES
    (scalars,) = trainer.test(model, loader(500))
    assert scalars["test/log_loss/group/device=phone"] == pytest.approx(expected, abs=1e-6)
    ending = " ".join(capsys.readouterr().out.split()).rpartition("test/smece/overall")[2]
    assert f"Raw probabilities. {callback.audits['raw'].summary}" in ending
    assert ending.endswith(callback.comparison.summary)
    assert "device=phone" in (tmp_path / "version_0" / "calibration.html").read_text()

    events = EventAccumulator(str(tmp_path / "version_0")).Reload()
    assert len(events.Tags()["images"]) == len(NAMES) + 2  # and everyone, and all side by side
    layout = Layout.FromString(
        events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0]
    )
    assert [chart.title for chart in layout.category[0].chart] == ["smece", "ece", "log_loss"]

    batch = next(iter(loader(500)))
    served = mc.Calibrated(model, head)(
        input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], groups=batch
    )
    torch.testing.assert_close(trainer.predict(model, loader(500))[0], served)


def test_two_processes_settle_the_same_groups_and_a_checkpoint_keeps_them():
    one, two = callback_of(), callback_of()
    one.calibrate(trainer_of(one), Model(), loader(601))
    two.calibrate(trainer_of(two, strategy="ddp_fork", devices=2), Model(), loader(601))
    assert two.group_names == NAMES
    torch.testing.assert_close(one.head.state_dict(), two.head.state_dict())
    restored = callback_of()
    assert restored.state_key == one.state_key
    restored.load_state_dict(one.state_dict())
    assert restored.group_names == json.loads(restored.head.metadata["group_names"]) == NAMES


def test_a_global_head_brings_the_groups_that_it_was_calibrated_with():
    first = callback_of(head=mc.PlattScaling())
    later = callback_of(head=first.calibrate(trainer_of(first), Model(), loader(600)))
    trainer_of(later).test(Model(), loader(300, 1), verbose=False)
    assert later.audits["calibrated"].names == NAMES


def test_a_missing_key_is_named():
    callback = mc.CalibrationCallback(groups=mc.Groups(["language"]))
    with pytest.raises(ValueError, match="need the key 'language'"):
        trainer_of(callback).validate(Model(), loader(100))
    with pytest.raises(TypeError, match="takes the place of group_names"):
        mc.CalibrationCallback(groups=mc.Groups(["device"]), group_names=["a"])

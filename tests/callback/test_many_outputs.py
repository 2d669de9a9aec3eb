"""Classes, labels and pixels through the callback."""

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torchmc as mc
from tests.callback.toys import (
    NAMES,
    Model,
    class_rows,
    events,
    floats,
    label_rows,
    loader,
    pixel_rows,
    trainer_for,
)
from torchmc._inputs import positions
from torchmc._inputs.batch import Batch
from torchmc._inputs.tasks import MULTICLASS
from torchmc._workflow import collecting

CASES = {
    "classes": ("multiclass", class_rows, mc.GroupSoftmax()),
    "labels": ("multilabel", label_rows, mc.PerLabel(mc.GroupSplines())),
    "pixels": ("multiclass", pixel_rows, mc.GroupSoftmax()),
    "masks": (
        "multilabel",
        lambda n, seed: label_rows(n, seed, (2, 3, 3)),
        mc.PerLabel(mc.GroupSplines()),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_stage_equals_the_calls_on_tensors(case):
    task, make, head = CASES[case]
    (x, y, groups), held = make(400, 0), make(400, 1)
    settings = {"task": task, "ignore_index": 255}
    callback = mc.CalibrationCallback(group_names=NAMES, predict=True, simulations=100, **settings)
    trainer, model = trainer_for(callback), Model()
    raw = (2 * x).softmax(1) if task == "multiclass" else (2 * x).sigmoid()

    (scalars,) = trainer.validate(model, loader((x, y, groups)), verbose=False)
    pairs = mc.GroupSmoothECE(3, "none", **settings)(raw, y, groups)
    expected = {"max": pairs.max(), "mean": pairs.mean(), "group/rural": pairs[:, 2].max()}
    assert {key: scalars[f"val/smece/{key}"] for key in expected} == pytest.approx(
        floats(expected), abs=1e-5
    )

    fitted = callback.calibrate(trainer, model, loader(held))
    head.fit(2 * held[0], held[1].long().masked_fill(held[1] == 255, -100), held[2])
    assert repr(fitted) == repr(head)
    predicted = torch.cat(trainer.predict(model, loader((x, y, groups)))).cpu()
    assert_close(predicted, head(2 * x, groups))

    trainer.test(model, loader((x, y, groups)), verbose=False)
    assert_close(callback.audits["raw"].smece.float().cpu(), pairs, atol=1e-4, rtol=0)
    gain = callback.audits["calibrated"].gain
    assert gain.log_loss_after < gain.log_loss_before


def test_tensorboard_gets_summaries_however_many_labels(tmp_path):
    def tags(labels):
        logger = TensorBoardLogger(tmp_path, str(labels))
        names = [f"tag/{n}" for n in range(labels)]
        callback = mc.CalibrationCallback(
            group_names=NAMES, task="multilabel", output_names=names, simulations=50
        )
        trainer = trainer_for(callback, logger=logger)
        callback.calibrate(trainer, Model(), loader(label_rows(300, 0, (labels,))))
        trainer.test(Model(), loader(label_rows(300, 1, (labels,))), verbose=False)
        assert callback.audits["raw"].output_names == names
        return {kind: set(events(logger).Tags()[kind]) for kind in ("scalars", "images")}

    few = tags(2)
    assert few == tags(12)
    assert {"test/map", "test/calibrated/map", "test/before_after"} < few["images"]


def test_the_head_or_the_task_may_be_left_to_follow_the_other():
    def calibrated(head, columns, **settings):
        callback = mc.CalibrationCallback(head, group_names=NAMES, simulations=50, **settings)
        trainer = trainer_for(callback)
        callback.calibrate(trainer, Model(), loader(columns), validation=loader(columns, 99))
        trainer.test(Model(), loader(columns), verbose=False)
        return type(callback.head), callback.audits["calibrated"].task.name

    temperature, platt = mc.MulticlassTemperatureScaling(), mc.PlattScaling()
    assert calibrated(mc.GroupSoftmax(), class_rows()) == (mc.GroupSoftmax, "multiclass")
    assert calibrated(temperature, class_rows())[1] == "top_label"
    assert calibrated(temperature, class_rows(), task="multiclass")[1] == "multiclass"
    assert calibrated(mc.PerLabel(platt), label_rows())[1] == "multilabel"
    assert calibrated([platt, mc.GroupSplines()], label_rows(), task="multilabel")[0] is mc.PerLabel
    with pytest.raises(ValueError, match='no head for task="multiclass"'):
        mc.CalibrationCallback(platt, group_names=NAMES, task="multiclass")


@pytest.mark.parametrize("labels", [2, 3])
def test_many_labels_without_a_task_are_refused_by_name(labels):
    trainer = trainer_for(mc.CalibrationCallback(group_names=NAMES))
    with pytest.raises(ValueError, match='task="multilabel"'):
        trainer.validate(Model(), loader(label_rows(100, 0, (labels,))), verbose=False)


def test_sequences_may_differ_in_length_between_batches():
    x, y, groups = label_rows(90, 0, (9,))
    batches = [
        (x[n : n + 30, : 3 + n // 10], y[n : n + 30, : 3 + n // 10], groups[n : n + 30])
        for n in (0, 30, 60)
    ]
    callback = mc.CalibrationCallback(group_names=NAMES, task="binary", predict=True)
    trainer = trainer_for(callback)
    callback.calibrate(trainer, Model(), DataLoader(batches, None))
    assert trainer.callback_metrics["calibration/rows"] == sum((b[1] >= 0).sum() for b in batches)
    predicted = trainer.predict(Model(), DataLoader(batches, None))
    assert [probs.shape for probs in predicted] == [batch[0].shape for batch in batches]


def test_pixels_take_bounded_memory_and_any_batching_gives_one_sample(monkeypatch):
    monkeypatch.setattr(positions, "MOST_POSITIONS", 200)
    monkeypatch.setattr(collecting, "CHUNK_BATCHES", 2)
    x, y, groups = pixel_rows(400)
    expected = positions.sampled(Batch(x, y.long().masked_fill(y == 255, -100), groups))[0]
    for size in (3, 50):
        reading = collecting.Reading(3, torch.device("cpu"), MULTICLASS, ignore_index=255)
        collector = collecting.Collector(None, 0, reading)
        for batch in loader((x, y, groups), size):
            collector.add(Batch(*batch))
            assert sum(len(chunk.target) for chunk in collector._chunks) <= 400
        collector.close()
        rows = collector.merge(collector.gather())
        assert torch.equal(rows.logits, expected.logits)
        assert torch.equal(rows.cluster, expected.cluster)

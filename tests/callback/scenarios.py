"""Runs that must come out the same on any number of processes.

python -m tests.callback.scenarios FOLDER STRATEGY:DEVICES:SCENARIO ...
"""

import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset

import torchmc
from tests.callback.toys import (
    NAMES,
    Model,
    Splits,
    class_rows,
    floats,
    label_rows,
    loader,
    pixel_rows,
    rows,
    trainer_for,
)
from torchmc import CalibrationCallback, PlattScaling
from torchmc._inputs import positions

PROBE = rows(50, 9)


def rank_and_world():
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


class Stream(IterableDataset):
    """Rank 0 reads 7 rows, the last rank the rest, and a middle rank none."""

    def __init__(self, columns, how="uneven"):
        self.rows, self.how = TensorDataset(*columns), how

    def indices(self):
        rank, world = rank_and_world()
        everything = range(len(self.rows))
        if world == 1 or self.how == "unsharded":
            return everything
        first = 7 if self.how == "uneven" else 0
        return {0: everything[:first], world - 1: everything[first:]}.get(rank, [])

    def __iter__(self):
        return (self.rows[index] for index in self.indices())


class Shard(Stream):
    def __len__(self):
        return len(self.indices())


def outcome(callback, trainer, model, batches, source=None, probe=PROBE):
    trainer.validate(model, batches, verbose=False)
    validated = floats(trainer.callback_metrics)
    head = callback.calibrate(trainer, model, source or batches)
    fitted_rows = trainer.callback_metrics["calibration/rows"].item()
    trainer.test(model, batches, verbose=False)
    audit = callback.audits["calibrated"]
    tested = {k: v for k, v in floats(trainer.callback_metrics).items() if k.startswith("test/")}
    return {
        "scalars": validated | tested | {"rows": fitted_rows},
        "probs": head(probe[0], probe[2]),
        "count": audit.count,
        "smece": audit.smece,
    }


def run(make, batches, head=None, model=None, extract=None, **options):
    callback = CalibrationCallback(head, group_names=NAMES, extract=extract)
    return outcome(callback, make(callback), model or Model(), batches, **options)


def padded(make):
    return run(make, loader(rows(301), 50))


def five_rows(make):
    logits = torch.tensor([[0.9], [0.5], [0.5], [0.5], [0.5]]).logit() / 2
    columns = (logits, torch.tensor([0, 1, 0, 1, 0]), torch.ones(5, 3))
    return run(make, loader(columns), PlattScaling())


def one_row(make):
    return run(make, loader((torch.ones(1, 1), torch.ones(1), torch.ones(1, 3))), PlattScaling())


def weighted_classes(make):
    x, y, groups = class_rows(301)
    batches = DataLoader(StackDataset(x=x, y=y, groups=groups, weight=1 + x[:, 0].abs()), 64)
    return run(make, batches, probe=class_rows(50, 9))


def _per_pixel(module, batch, outputs):
    x, y, groups = batch
    return module(x).flatten(), y.flatten(), groups.flatten(0, 1)


def rows_within_examples(make):
    columns = [column.unflatten(0, (101, 3)) for column in rows(303)]
    return run(make, loader(columns, 16), PlattScaling(), extract=_per_pixel)


def uneven_stream(make):
    return run(make, DataLoader(Stream(rows(301)), 64))


def idle_first_rank(make):
    return run(make, DataLoader(Stream(rows(301), "last"), 64), torchmc.HKRR(0.1))


def unsharded_stream(make):
    return run(make, DataLoader(Stream(rows(301), "unsharded"), 64), torchmc.IsotonicRegression())


def _allowing_empty_shards():
    model = Model()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    return model


def empty_shard(make):
    batches = DataLoader(Shard(rows(301), "last"), 64)
    return run(make, batches, PlattScaling(), _allowing_empty_shards())


def selection(make):
    heads = [PlattScaling(), torchmc.HKRR(0.1), torchmc.GroupSplines()]
    return run(make, loader(rows(301)), heads, source=Splits())


def best_checkpoint(make):
    """Training differs with the ranks, so this compares with the best file instead."""
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    saver = ModelCheckpoint(monitor="val/smece/max", mode="max")  # so the best is not the last
    trainer = make(callback, saver, max_epochs=2)
    trainer.fit(model, loader(rows(), 20), loader(rows(301, 1)))
    last, (x, y, _) = model.scale.item(), rows(301, 2)
    head = callback.calibrate(trainer, model, loader(rows(301, 2)), "best")
    best = Model.load_from_checkpoint(saver.best_model_path).scale.item()
    return {
        "model is the best": model.scale.item() == best != last,
        "head fits the best": torch.allclose(head(x), PlattScaling().fit(best * x, y)(x)),
    }


class FailsToFit(PlattScaling):
    def fit(self, *columns, weight=None):
        raise ArithmeticError("no solution")


def _fails_on_the_last_rank(module, batch, outputs):
    if rank_and_world()[0] == rank_and_world()[1] - 1:
        raise KeyError("no such column")
    return batch


def _message(work):
    try:
        work()
    except Exception as error:
        return str(error)
    return "no error"


def errors(make):
    """Every rank must return from every call, with the cause in its message."""
    x, y, groups = rows(301)
    batches, spoiled = loader((x, y, groups)), x.index_fill(0, torch.tensor(1), torch.nan)
    reading = CalibrationCallback(group_names=NAMES, extract=_fails_on_the_last_rank)
    plain = CalibrationCallback(group_names=NAMES)
    fitting = CalibrationCallback(FailsToFit(), group_names=NAMES)
    empty = DataLoader(Shard(rows(301), "last"), 64)
    attempts = {
        "no such column": lambda: make(reading).test(Model(), batches),
        "NaN": lambda: make(plain).validate(Model(), loader((spoiled, y, groups))),
        "no solution": lambda: fitting.calibrate(make(fitting), Model(), batches),
        "length 0": lambda: make(plain).fit(_allowing_empty_shards(), batches, empty),
    }
    return {cause: _message(attempt) for cause, attempt in attempts.items()}


class OwnMetrics(pl.LightningModule):
    """Uses the metric classes without the callback."""

    def __init__(self):
        super().__init__()
        self.ece = torchmc.GroupECE(3)
        self.smece = torchmc.GroupSmoothECE(3)
        self.by_hand = torchmc.GroupECE(3)

    def validation_step(self, batch):
        for name in ("ece", "smece"):
            getattr(self, name).update(*batch)
            self.log(name, getattr(self, name))

    def test_step(self, batch):
        self.by_hand.update(*batch)

    def on_test_epoch_end(self):
        self.log("ece", self.by_hand.compute())


def bare_metrics(make):
    x, y, groups = rows(300)
    trainer = make()
    trainer.validate(OwnMetrics(), loader((x[:, 0].sigmoid(), y, groups)), verbose=False)
    logged = floats(trainer.callback_metrics)
    only_row = (torch.tensor([0.2]), torch.tensor([0]), torch.ones(1, 3))
    trainer.test(OwnMetrics(), DataLoader(Stream(only_row)), verbose=False)  # on rank 0
    return {"scalars": logged | {"idle rank": trainer.callback_metrics["ece"].item()}}


def calibrate_only(make):
    """One launch, for strategies where each costs a fresh interpreter per rank."""
    callback = CalibrationCallback(group_names=NAMES)
    head = callback.calibrate(make(callback), Model(), Splits())
    return {"probs": head(PROBE[0], PROBE[2])}


def training_rows(make):
    """A data module builds its rows anew in each worker, so only their values can tell."""
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer = make(callback)
    trainer.fit(model, datamodule=Splits())
    refusal = _message(lambda: callback.calibrate(trainer, model, loader(rows(301))))
    return {"were in the loader given to fit": refusal}


def training_stream(make):
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer, stream = make(callback), DataLoader(Stream(rows(301), "unsharded"), 64)
    trainer.fit(model, stream)
    fresh = DataLoader(Stream(rows(301, 1)), 64)
    return {
        "were in the loader": _message(lambda: callback.calibrate(trainer, model, stream)),
        "no error": _message(lambda: callback.calibrate(trainer, model, fresh)),
    }


def audit_only(make):
    callback = CalibrationCallback(PlattScaling().fit(*rows()), group_names=NAMES)
    make(callback).test(Model(), DataLoader(Stream(rows(301)), 64), verbose=False)
    return {"count": callback.audits["raw"].count, "smece": callback.audits["calibrated"].smece}


def of_task(make, task, batches, probe, **settings):
    callback = CalibrationCallback(group_names=NAMES, task=task, simulations=50, **settings)
    return outcome(callback, make(callback), Model(), batches, probe=probe)


def class_vectors(make):
    return of_task(make, "multiclass", loader(class_rows(301), 50), class_rows(50, 9))


def labels_and_an_idle_rank(make):
    batches = DataLoader(Stream(label_rows(301), "idle"), 64)
    return of_task(make, "multilabel", batches, label_rows(50, 9))


def sampled_pixels(make):
    with patch.object(positions, "MOST_POSITIONS", 300):
        return of_task(
            make, "multiclass", loader(pixel_rows(61), 7), pixel_rows(5), ignore_index=255
        )


def unsharded_pixels(make):
    batches = DataLoader(Stream(pixel_rows(31), "unsharded"), 7)
    return of_task(make, "top_label", batches, pixel_rows(5), ignore_index=255)


COMPARED = [
    *(padded, five_rows, one_row, weighted_classes, rows_within_examples, uneven_stream),
    *(idle_first_rank, unsharded_stream, empty_shard, selection, bare_metrics),
    *(calibrate_only, audit_only),
    *(class_vectors, labels_and_an_idle_rank, sampled_pixels, unsharded_pixels),
]
SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (*COMPARED, best_checkpoint, errors, training_stream)
}
AFTER_SPAWN = {"training_rows": training_rows}


def main(folder, *runs):
    results = {}
    for description in runs:
        strategy, devices, name = description.split(":")
        options = {"strategy": strategy, "devices": int(devices), "default_root_dir": folder}
        results[description] = (SCENARIOS | AFTER_SPAWN)[name](partial(trainer_for, **options))
    torch.save(results, Path(folder, f"rank{os.environ.get('LOCAL_RANK', 0)}.pt"))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])

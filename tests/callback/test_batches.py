"""The forms that a batch can take, and the errors for those that can't be read."""

import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, StackDataset

import torchmc
from tests.callback.toys import (
    NAMES,
    Model,
    expected_scalars,
    loader,
    raw_scalars,
    rows,
    trainer_for,
)
from torchmc import CalibrationCallback, PlattScaling
from torchmc._inputs.batch import Batch
from torchmc._workflow import collecting

X, Y, GROUPS = COLUMNS = rows(257)  # the last batch has one row
WEIGHT = torch.arange(257.0) % 3

pytestmark = pytest.mark.usefixtures("device")


def validate(model, batches, **options):
    callback = CalibrationCallback(**{"group_names": NAMES} | options)
    return trainer_for(callback).validate(model, batches, verbose=False)[0]


def dicts(**columns):
    return DataLoader(StackDataset(**columns), batch_size=128)


def returning(step):
    class Returning(Model):
        def forward(self, x):
            raise AssertionError("the model must not run a second time")

        def validation_step(self, batch):
            return step(*batch)

    return Returning()


class TwoInputs(Model):
    def forward(self, left, right):
        return {"logits": left + right}


def one_buffer(x, y, groups, buffer=torch.empty(128, 1)):  # noqa: B008
    return {"logits": torch.mul(x, 2, out=buffer[: len(x)])}


@pytest.mark.parametrize(
    ("model", "batches", "extract"),
    [
        (Model(), loader(COLUMNS), None),
        (Model(), loader((X, Y[:, None].float(), GROUPS.float())), None),
        (Model(), dicts(features=X, target=Y, groups=GROUPS), None),
        (TwoInputs(), dicts(right=X, left=X, labels=Y, groups=GROUPS), None),
        (
            returning(lambda y, x, g: {"logits": 2 * x, "target": y, "groups": g}),
            loader((Y, X, GROUPS)),
            None,
        ),
        (returning(lambda x, y, g: {"loss": 0, "logits": 2 * x.squeeze()}), loader(COLUMNS), None),
        (
            returning(lambda x, y, g: {"logits": torch.cat([-x, x], 1).squeeze()}),
            loader(COLUMNS),
            None,
        ),
        (returning(one_buffer), loader(COLUMNS), None),
        (
            returning(lambda g, y, x: 2 * x),
            loader((GROUPS, Y, X)),
            lambda module, batch, outputs: (outputs, batch[1], batch[0].numpy()),
        ),
    ],
    ids=[
        *("tuple", "columns of floats", "dict", "dict of inputs", "step's dict", "step's logits"),
        *("two logits", "reused buffer", "extract"),
    ],
)
def test_every_form_gives_the_same_scalars(model, batches, extract):
    result = validate(model, batches, extract=extract)
    assert result == pytest.approx(raw_scalars("val", COLUMNS), abs=1e-5)


def test_group_ids_and_an_empty_group():
    ids = torch.arange(257) % 2
    expected = raw_scalars("val", (X, Y, torch.nn.functional.one_hot(ids, 3)))
    assert math.isnan(expected["val/ece/group/rural"])
    assert not math.isnan(expected["val/ece/max"])
    assert validate(Model(), loader((X, Y, ids))) == pytest.approx(expected, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("names", [[], ["one"]])
def test_no_group_or_one(names):
    callback = CalibrationCallback(group_names=names)
    batches = loader((X, Y, torch.ones(257, 1)) if names else (X, Y))
    trainer = trainer_for(callback)
    expected = torchmc.functional.ece((2 * X[:, 0]).sigmoid(), Y).item()
    assert trainer.validate(Model(), batches)[0]["val/ece/max"] == pytest.approx(expected, abs=1e-6)
    callback.calibrate(trainer, Model(), batches)
    (result,) = trainer.test(Model(), batches)
    assert result["test/calibrated/ece/overall"] < result["test/ece/overall"]


def test_weights_count_in_metrics_fit_and_audit():
    callback = CalibrationCallback(PlattScaling(), group_names=NAMES)
    trainer, batches = trainer_for(callback), dicts(x=X, y=Y, groups=GROUPS, weight=WEIGHT)
    for stage, run in (("val", trainer.validate), ("test", trainer.test)):
        expected = raw_scalars(stage, (*COLUMNS, WEIGHT))
        assert run(Model(), batches, verbose=False)[0] == pytest.approx(expected, abs=1e-5)
    head = callback.calibrate(trainer, Model(), batches)
    assert torch.equal(head(X), PlattScaling().fit(2 * X, Y, weight=WEIGHT)(X))


def test_soft_labels_are_tested_too():
    soft = X[:, 0].sigmoid()
    callback = CalibrationCallback(group_names=NAMES)
    (result,) = trainer_for(callback).test(Model(), loader((X, soft, GROUPS)), verbose=False)
    expected = expected_scalars("test", (2 * X[:, 0]).sigmoid(), soft, GROUPS)
    assert result == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("limit", "value"), [("CHUNK_VALUES", 80), ("CHUNK_BATCHES", 2)])
def test_validation_memory_is_bounded_and_chunks_change_nothing(monkeypatch, limit, value):
    monkeypatch.setattr(collecting, limit, value)
    collector, added = (
        collecting.MetricCollector(None, 0, collecting.Reading(3, torch.device("cpu"))),
        [],
    )
    for x, y, groups in loader(COLUMNS, 10):
        collector.add(batch := Batch(2 * x, y, groups))
        added.append(weakref.ref(batch.logits))
        assert sum(logits() is not None for logits in added) <= 2
    assert collector.gather() == []
    result = validate(Model(), loader(COLUMNS, 10))
    assert result == pytest.approx(raw_scalars("val", COLUMNS), abs=1e-5)


def test_a_batch_costs_three_copies_and_no_wait_for_the_device():
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    class Recorded(CalibrationCallback):
        def on_validation_batch_end(self, *arguments):
            with Recorder():
                super().on_validation_batch_end(*arguments)

    model = returning(lambda x, y, groups: {"logits": x, "target": y, "groups": groups})
    trainer_for(Recorded(group_names=NAMES)).validate(model, loader(COLUMNS, 600), verbose=False)
    assert [name for name in calls if "detach" not in name] == ["clone.default"] * 3


@pytest.mark.parametrize(
    ("batches", "extract", "message"),
    [
        (loader((X, Y)), None, "found no groups.*extract="),
        (loader((X, Y, GROUPS, WEIGHT)), None, "batch of 4 items"),
        (dicts(x=X, groups=GROUPS), None, "found no target"),
        (dicts(z=X, id=Y, y=Y, groups=GROUPS), None, r"could not call the model on \['z', 'id'\]"),
        (loader((X, Y, GROUPS[:, :2])), None, "2 columns, but group_names lists 3"),
        (loader((X, Y, Y + 3)), None, "group"),
        (loader((X, Y + 1, GROUPS)), None, "target"),
        (loader((X.log(), Y, GROUPS)), None, "NaN"),
        (loader(COLUMNS), lambda module, batch, outputs: batch[0], "extract must return"),
        (loader(COLUMNS), lambda _, b, __: (b[0][1:], b[1], b[2]), r"one row per.*\(127, 1\)"),
        (loader(COLUMNS), lambda _, b, __: (b[1], b[1], b[2]), "logits must be floating"),
        (
            loader(COLUMNS),
            lambda _, b, __: (*b, b[1] if len(b[1]) > 1 else None),
            "Some batches have a weight",
        ),
        (
            loader(COLUMNS),
            lambda _, b, __: (b[0], b[1], b[2] if len(b[1]) > 1 else b[2][:, :2]),
            "groups changes shape",
        ),
    ],
)
def test_bad_batches_get_a_clear_error(batches, extract, message):
    with pytest.raises(ValueError, match=message):
        validate(Model(), batches, extract=extract)


def test_the_sanity_check_finds_a_bad_batch_before_training():
    trainer = trainer_for(CalibrationCallback(group_names=NAMES))
    with pytest.raises(ValueError, match="found no groups"):
        trainer.fit(Model(), loader(COLUMNS), loader((X, Y)))
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"group_names": "rural"}, TypeError, "list of names"),
        ({"group_names": ["a", "b", "a"]}, ValueError, "'a' is repeated"),
        ({"group_names": range(10**9)}, ValueError, "the limit is"),
        ({"group_names": NAMES, "head": PlattScaling}, TypeError, "head must be a head"),
        ({"group_names": NAMES, "head": []}, TypeError, "head must be a head"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, error, message):
    with pytest.raises(error, match=message):
        CalibrationCallback(**arguments)

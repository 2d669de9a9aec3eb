"""Checkpoints, head files, and the tie between a head and its weights."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import Callback, ModelCheckpoint, WeightAveraging
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset

import torchmc
from tests.callback.toys import NAMES, Model, floats, loader, rows, trainer_for
from torchmc import CalibrationCallback, PlattScaling

X, Y, GROUPS = COLUMNS = rows()
BATCHES, TRAINING = loader(COLUMNS), loader(rows(seed=3))


def fitted(head=None, *others, **options):
    callback, model = CalibrationCallback(head, group_names=NAMES), Model()
    trainer = trainer_for(callback, *others, **options)
    trainer.fit(model, TRAINING, loader(rows(seed=1)))
    return callback, trainer, model


def test_a_head_fitted_on_the_best_weights_is_refused_on_the_last():
    saver = ModelCheckpoint("saved", monitor="step", mode="min")  # the first epoch is the best
    callback, trainer, model = fitted(PlattScaling(), saver, max_epochs=2)
    trainer.save_checkpoint("last.ckpt", weights_only=True)
    best = Path(saver.best_model_path).read_bytes()
    head = callback.calibrate(trainer, model, BATCHES, ckpt_path="best")
    scale = Model.load_from_checkpoint(saver.best_model_path).scale.detach()
    assert torch.equal(head(X), PlattScaling().fit(scale * X, Y)(X))
    assert Path(saver.best_model_path).read_bytes() == best
    assert "test/calibrated/ece/max" in trainer.test(model, BATCHES, verbose=False)[0]
    with pytest.raises(RuntimeError, match="other weights"):
        trainer.test(model, BATCHES, "last.ckpt")
    assert callback.audits == {}
    assert "test/calibrated/ece/max" in trainer.test(model, BATCHES, "best", verbose=False)[0]


def test_a_checkpoint_restores_the_head_and_loads_without_the_callback():
    callback, trainer, model = fitted()
    callback.calibrate(trainer, model, BATCHES)
    trainer.save_checkpoint("calibrated.ckpt")
    assert callback.state_key in torch.load("calibrated.ckpt", weights_only=True)["callbacks"]
    assert torch.equal(Model.load_from_checkpoint("calibrated.ckpt").scale, model.scale)
    fresh = CalibrationCallback(group_names=NAMES)
    restored = trainer_for(fresh).test(Model(), BATCHES, "calibrated.ckpt", verbose=False)
    assert restored == trainer.test(model, BATCHES, verbose=False)
    assert torch.equal(fresh.head(X, GROUPS), callback.head(X, GROUPS))


def test_resuming_trains_on_and_leaves_the_old_head_out_of_new_checkpoints():
    callback, trainer, model = fitted(PlattScaling())
    callback.calibrate(trainer, model, BATCHES)
    trainer.save_checkpoint("calibrated.ckpt")
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer = trainer_for(callback, ModelCheckpoint("saved"), max_epochs=2)
    trainer.fit(model, TRAINING, BATCHES, ckpt_path="calibrated.ckpt")
    assert trainer.global_step == 10
    during_fit = floats(trainer.callback_metrics)
    assert trainer.validate(model, BATCHES, verbose=False)[0] == pytest.approx(during_fit)
    with pytest.raises(RuntimeError, match="other weights"):
        trainer.test(model, BATCHES)
    head = callback.calibrate(trainer, model, BATCHES, "best")
    trainer.test(model, BATCHES, "best", verbose=False)
    assert callback.head is head


def test_a_head_file_remembers_its_weights_and_groups():
    callback, trainer, model = fitted()
    callback.calibrate(trainer, model, BATCHES).save("head.safetensors")

    def test_with_file(model, names=NAMES):
        reloaded = CalibrationCallback(torchmc.load("head.safetensors"), group_names=names)
        return trainer_for(reloaded).test(model, BATCHES, verbose=False)

    assert test_with_file(model) == trainer.test(model, BATCHES, verbose=False)
    with pytest.raises(RuntimeError, match="other weights"):
        test_with_file(Model())
    with pytest.raises(ValueError, match="fitted on the groups"):
        test_with_file(model, NAMES[::-1])


def test_buffers_count_as_weights_but_a_metric_s_running_state_does_not():
    class Tracking(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.zeros(2, dtype=torch.bfloat16))
            self.seen = torchmetrics.SumMetric()
            self.seen.persistent(True)

        def validation_step(self, batch):
            self.seen.update(1.0)

    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Tracking()
    trainer = trainer_for(callback)
    callback.calibrate(trainer, model, BATCHES)
    assert "test/calibrated/ece/max" in trainer.test(model, BATCHES, verbose=False)[0]
    model.offset[1] = 1
    with pytest.raises(RuntimeError, match="other weights"):
        trainer.test(model, BATCHES)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_has_the_head_and_a_life_of_its_own(duplicate):
    callback, trainer, model = fitted(PlattScaling())
    before = callback.calibrate(trainer, model, BATCHES)(X)
    other = duplicate(callback)
    assert torch.equal(other.head(X), before)
    assert not torch.equal(other.calibrate(trainer_for(other), model, loader(rows(99)))(X), before)
    assert torch.equal(callback.head(X), before)


@pytest.mark.parametrize("ckpt_path", [None, "best"])
@pytest.mark.parametrize("order", [1, -1])
def test_under_weight_averaging_the_head_is_for_the_weights_that_are_left(ckpt_path, order):
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    callbacks = [callback, WeightAveraging(), ModelCheckpoint("saved")][::order]
    trainer = trainer_for(*callbacks, max_epochs=4)
    trainer.fit(model, TRAINING, BATCHES)
    head = callback.calibrate(trainer, model, BATCHES, ckpt_path)
    assert torch.equal(head(X), PlattScaling().fit(model.scale.detach() * X, Y)(X))
    assert set(trainer.callbacks) == set(callbacks)
    assert "test/calibrated/ece/max" in trainer.test(model, BATCHES, ckpt_path, verbose=False)[0]


def test_any_other_swap_of_the_weights_is_refused():
    class Swapping(Callback):
        def on_validation_epoch_start(self, trainer, module):
            module.scale.data.neg_()

        on_validation_epoch_end = on_validation_epoch_start

    callback, trainer, model = fitted(PlattScaling(), Swapping())
    with pytest.raises(RuntimeError, match="scored with other weights"):
        callback.calibrate(trainer, model, BATCHES)


def test_a_changed_model_is_not_served_unless_that_is_meant():
    callback, trainer, model = fitted(PlattScaling())
    head = callback.calibrate(trainer, model, BATCHES)
    expected = torchmc.Calibrated(model, head)(X)
    for changed in (Model(), copy.deepcopy(model).double()):
        with pytest.raises(RuntimeError, match=r"other weights.*check_weights=False"):
            torchmc.Calibrated(changed, head)
    torch.testing.assert_close(torchmc.Calibrated(changed, head, check_weights=False)(X), expected)


WHOLE = TensorDataset(*COLUMNS)


def sampled(first, stop):
    return DataLoader(WHOLE, 64, sampler=SubsetRandomSampler(range(first, stop)))


@pytest.mark.parametrize(
    "split",
    [
        lambda first, stop: loader([column[first:stop] for column in COLUMNS]),
        lambda first, stop: DataLoader(Subset(WHOLE, range(first, stop)), 64, shuffle=True),
        lambda first, stop: DataLoader(
            Subset(ConcatDataset([[0], WHOLE]), range(first + 1, stop + 1)), 64
        ),
        sampled,
    ],
)
def test_rows_that_the_model_was_trained_on_are_refused(split):
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer = trainer_for(callback)
    trainer.fit(model, training := split(0, 300))
    for holdout, shared in ((training, 300), (split(280, 600), 20), (BATCHES, 300)):
        with pytest.raises(ValueError, match=f"^{shared} of these examples were in the loader"):
            callback.calibrate(trainer, model, holdout)
    assert callback.calibrate(trainer, model, split(300, 600)).is_fitted


class Keyed:
    """A dataset with names for keys, which claims to have no end."""

    def __len__(self):
        return 10**12

    def __getitem__(self, key):
        return WHOLE[int(key) % 600]


@pytest.mark.parametrize(
    "training",
    [
        DataLoader(Keyed(), 8),
        DataLoader(Keyed(), 8, sampler=["1", "2"]),
        DataLoader(Keyed(), batch_sampler=[[1, 2], [3]]),
        DataLoader(Subset(Keyed(), ["1", "2"]), 8),
        list(TRAINING),
    ],
)
def test_loaders_whose_examples_cannot_be_listed_still_train(training):
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer = trainer_for(callback, limit_train_batches=1)
    trainer.fit(model, iter(training) if isinstance(training, list) else training)
    assert callback.calibrate(trainer, model, BATCHES).is_fitted


def test_a_head_is_restored_by_a_callback_with_other_arguments():
    callback, trainer, model = fitted()
    head = callback.calibrate(trainer, model, BATCHES)
    trainer.save_checkpoint("calibrated.ckpt")
    for fresh in (
        CalibrationCallback(torchmc.GroupSplines(), group_names=NAMES),
        CalibrationCallback(group_names=NAMES, name="again"),
    ):
        trainer_for(fresh).test(Model(), BATCHES, "calibrated.ckpt", verbose=False)
        assert torch.equal(fresh.head(X, GROUPS), head(X, GROUPS))
        assert "calibrated" in fresh.audits


def test_of_several_heads_none_is_guessed():
    other = CalibrationCallback(PlattScaling(), group_names=NAMES)
    callback, trainer, model = fitted(None, other)
    for each in (callback, other):
        each.calibrate(trainer, model, BATCHES)
    trainer.save_checkpoint("both.ckpt")
    fresh = CalibrationCallback(torchmc.BetaCalibration(), group_names=NAMES)
    with pytest.raises(ValueError, match="several heads"):
        trainer_for(fresh).test(Model(), BATCHES, "both.ckpt")


def test_a_users_head_goes_through_a_checkpoint():
    class Mine(PlattScaling):
        def __init__(self, required):
            super().__init__()

    callback, trainer, model = fitted(Mine(1))
    head = callback.calibrate(trainer, model, BATCHES)
    trainer.save_checkpoint("calibrated.ckpt")
    fresh = CalibrationCallback(Mine(1), group_names=NAMES)
    trainer_for(fresh).test(Model(), BATCHES, "calibrated.ckpt", verbose=False)
    assert type(fresh.head) is Mine
    assert torch.equal(fresh.head(X), head(X))


def test_a_version_1_checkpoint_still_opens():
    """Never write this file again: it pins the state, its key and the weights' fingerprint.

    It is a `Model` of scale 1.5, calibrated on rates of 1/4 at x = -1 and 3/4 at x = 1.
    """
    callback = CalibrationCallback(torchmc.IsotonicRegression(), group_names=NAMES)
    path = Path(__file__).with_name("state_v1.ckpt")
    assert "test/calibrated/ece/max" in trainer_for(callback).test(Model(), BATCHES, path)[0]
    assert callback.head(torch.tensor([-1.5, 0, 1.5])).tolist() == pytest.approx([0.25, 0.5, 0.75])


def test_newer_state_is_refused():
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        CalibrationCallback(group_names=NAMES).load_state_dict({"version": 2})

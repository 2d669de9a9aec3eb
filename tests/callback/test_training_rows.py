"""Streams and samplers: training rows are refused, and rows that may be held out are not."""

import pickle
from functools import partial

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Sampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from tests.callback.toys import NAMES, Model, loader, rows, trainer_for
from torchmc import CalibrationCallback, PlattScaling
from torchmc._workflow.leaks.training_rows import TrainingRows

WHOLE = TensorDataset(*rows())
FIRST, SECOND = range(300), range(300, 600)


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class Draws(Sampler):
    """With replacement, so that no two passes are alike."""

    def __init__(self, pool):
        self.pool = list(pool)

    def __iter__(self):
        return (self.pool[draw] for draw in torch.randint(len(self.pool), (300,)))


class Onward(Sampler):
    def __init__(self):
        self.halves = iter([FIRST, SECOND])

    def __iter__(self):
        yield from next(self.halves)


def shuffled():
    return (WHOLE[index] for index in torch.randperm(600))


def few_values():
    x, y, groups = rows(600, int(torch.randint(1000, ())))
    return TensorDataset(x.round(), y, groups)


def streamed(make, **options):
    return DataLoader(Stream(make), 64, **options)


def sampled(sampler):
    return DataLoader(WHOLE, 64, sampler=sampler)


def weighted(pool):
    return sampled(WeightedRandomSampler([float(row in pool) for row in range(600)], 300))


def twice(source):
    return source, source


def fit_on(training):
    torch.manual_seed(0)
    callback, model = CalibrationCallback(PlattScaling(), group_names=NAMES), Model()
    trainer = trainer_for(callback)
    trainer.fit(model, training)
    return lambda holdout: callback.calibrate(trainer, model, holdout)


SHARED = {
    "stream": lambda: twice(streamed(lambda: WHOLE)),
    "shuffled stream": lambda: (streamed(shuffled), DataLoader(Stream(shuffled), 50)),
    "stream that drops rows": lambda: twice(streamed(shuffled, drop_last=True)),
    "stream of few values": lambda: twice(streamed(partial(iter, few_values()))),
    "no DataLoader": lambda: twice(Stream(lambda: loader(rows()))),
    "weighted": lambda: twice(weighted(FIRST)),
    "weighted, then plain": lambda: (weighted(FIRST), sampled(range(290, 600))),
    "own sampler": lambda: twice(sampled(Draws(FIRST))),
    "own sampler, then all": lambda: (sampled(Draws(FIRST)), sampled(None)),
    "all, then own sampler": lambda: (sampled(None), sampled(Draws(SECOND))),
    "batch sampler": lambda: twice(DataLoader(WHOLE, batch_sampler=[[1, 2], [3]])),
}
HELD_OUT = {
    "stream of fresh rows": lambda: twice(
        streamed(lambda: TensorDataset(torch.randn(600, 1), *rows()[1:]))
    ),
    "fresh rows of few values": lambda: twice(streamed(few_values)),
    "stream that goes on": lambda: twice(streamed(partial(map, WHOLE.__getitem__, Onward()))),
    "weights of zero": lambda: (weighted(FIRST), weighted(SECOND)),
    "two samplers": lambda: (sampled(Draws(FIRST)), sampled(Draws(SECOND))),
    "own sampler, then a part": lambda: (
        sampled(Draws(FIRST)),
        DataLoader(Subset(WHOLE, SECOND), 64),
    ),
    "a part, then own sampler": lambda: (sampled(FIRST), sampled(Draws(SECOND))),
    "sampler that goes on": lambda: twice(sampled(Onward())),
}


@pytest.mark.parametrize("case", SHARED)
def test_training_rows_are_refused(case):
    training, holdout = SHARED[case]()
    calibrate = fit_on(training)
    with pytest.raises(ValueError, match="were in the loader given to fit"):
        calibrate(holdout)
    assert calibrate(loader(rows(seed=2000))).is_fitted


@pytest.mark.parametrize("case", HELD_OUT)
def test_held_out_rows_are_accepted(case):
    training, holdout = HELD_OUT[case]()
    assert fit_on(training)(holdout).is_fitted


def test_a_sampler_that_was_pointed_at_other_rows_is_accepted():
    batches = sampled(Draws(FIRST))
    calibrate = fit_on(batches)
    batches.sampler.pool[:] = SECOND
    assert calibrate(batches).is_fitted


def test_a_worker_s_tensors_are_known_by_their_values():
    noted = pickle.loads(pickle.dumps(TrainingRows.of([weighted(FIRST)], in_worker=True)))
    assert noted.count_in([loader([column[280:] for column in rows()])]) == 20
    assert noted.count_in([loader([column[300:] for column in rows()])]) == 0
    assert noted.count_in([loader((rows()[0], *rows(seed=1)[1:]))]) == 0

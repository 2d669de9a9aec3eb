"""Seeded inputs and the list of heads that the contract tests run over."""

import numpy as np
import pandas as pd
import torch

import torchmc as mc
from torchmc._inputs.arguments import as_tensor

DEVICE = torch.device("cpu")  # the `device` fixture sets it


class WithFeatures(mc.FeatureCorrection):
    """Makes its features from the logits, so that it is called as every other head is."""

    def fit(self, logits, *others, **named):
        return super().fit(logits, *others, **named, features=self.features_of(logits))

    def forward(self, logits, groups=None, features=None):
        return super().forward(logits, groups, features=self.features_of(logits))

    @staticmethod
    def features_of(logits):
        logits = as_tensor(logits, "logits").float()
        if logits.ndim > 1:
            logits = logits.flatten(1)
            logits = logits[:, -1] - logits[:, 0] * (logits.shape[1] > 1)
        return torch.stack([(4 * logits).floor().abs(), logits.floor()], 1)


BINARY_HEADS = [
    mc.TemperatureScaling(),
    mc.PlattScaling(),
    mc.PlattScaling(on_probabilities=True),
    mc.BetaCalibration(),
    mc.IsotonicRegression(),
    mc.HistogramBinning(),
    mc.HKRR(0.05),
    mc.HKRR(0.1, n_bins=7, discretize=False),
    mc.HJZ(),
    mc.HJZ("optimistic_hedge", "optimistic_hedge"),
    mc.HJZ("prod", "hedge"),
    mc.HJZ("gradient_descent"),
    mc.GroupSplines(),
    WithFeatures(),
]
MULTICLASS_HEADS = [
    mc.GroupSoftmax(),
    mc.MulticlassTemperatureScaling(),
    mc.TopLabel(mc.GroupSplines()),
]
MULTILABEL_HEADS = [
    mc.PerLabel(mc.GroupSplines()),
    mc.PerLabel(mc.BetaCalibration()),
    mc.PerLabel(mc.HKRR(0.1)),
]
HEADS = BINARY_HEADS + MULTICLASS_HEADS + MULTILABEL_HEADS


KINDS = {mc.FeatureCorrection if type(head) is WithFeatures else type(head) for head in HEADS}


def draw(truth, seed=0):
    generator = torch.Generator().manual_seed(seed + 10_000)
    return (torch.rand(truth.shape, generator=generator).to(truth.device) < truth).float()


def calibrated(rows=2000, num_groups=4, seed=0, shares=(0.05, 0.6)):
    """Logits, labels drawn from them, and overlapping groups."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, generator=generator) * 1.5 - 0.4
    groups = torch.rand(rows, num_groups, generator=generator) < torch.linspace(*shares, num_groups)
    return logits.to(DEVICE), draw(logits.sigmoid(), seed).to(DEVICE), groups.to(DEVICE)


def miscalibrated(rows=2000, num_groups=4, seed=0):
    """Overconfident logits that are also too low for the second group."""
    logits, _, groups = calibrated(rows, num_groups, seed)
    return logits, draw((logits * 0.6 + groups[:, 1]).sigmoid(), seed), groups


def rows_for(head, rows=1000, num_groups=4, seed=0):
    if head.task.name == "binary":
        return miscalibrated(rows, num_groups, seed)
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, 5, generator=generator) * 3
    if head.task.name == "multilabel":
        groups = calibrated(rows, num_groups, seed)[2]
        logits = logits.to(DEVICE)
        return logits, draw((logits / 2 + groups[:, 1:2] - 0.3).sigmoid(), seed), groups
    target = torch.multinomial((logits / 2).softmax(1), 1, generator=generator)[:, 0]
    return logits.to(DEVICE), target.to(DEVICE), calibrated(rows, num_groups, seed)[2]


def people(rows, seed=0):
    """A simulated table of raw columns, and logits that know only the age."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 90, rows),
            "job": rng.choice(["nurse", "farmer", "retired", "cook", None], rows),
            "balance": rng.lognormal(7, 2, rows).round(2),
            "income": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
            "day": np.datetime64("2024-01-01") + rng.integers(0, 730, rows).astype("m8[D]"),
            "owner": rng.random(rows) < 0.4,
        }
    )
    return torch.tensor(rng.normal(size=rows) + (table["age"].to_numpy() - 54) / 40), table


def where(condition):
    return torch.tensor(np.asarray(condition, dtype=float))


def excess_loss(probs, truth):
    """The expected log loss beyond that of the true probabilities."""
    loss = torch.nn.functional.binary_cross_entropy
    return (loss(probs.double(), truth.double()) - loss(truth.double(), truth.double())).item()


def labelled_rows(rows, labels, num_groups=4, rarest=-5.5, seed=0):
    """``(N, L)`` logits, of labels from rare to common, and overlapping groups."""
    generator = torch.Generator().manual_seed(seed)
    logits = 1.5 * torch.randn(rows, labels, generator=generator) + torch.linspace(
        rarest, 0, labels
    )
    groups = torch.rand(rows, num_groups, generator=generator) < torch.linspace(
        0.1, 0.5, num_groups
    )
    return logits.to(DEVICE), groups.to(DEVICE)


def draw_classes(probs, seed=0):
    """Class numbers for ``(N, K, ...)`` probabilities."""
    generator = torch.Generator().manual_seed(seed + 20_000)
    chance = torch.rand(probs[:, :1].shape, generator=generator).to(probs.device)
    return (probs.cumsum(1)[:, :-1] < chance).sum(1)


def with_gaps(target, share, mark=-100):
    return target.masked_fill(
        draw(torch.full_like(target, share, dtype=torch.float32), 77) > 0, mark
    )

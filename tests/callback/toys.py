"""Simulated rows, and modules that know nothing of the callback."""

import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

from torchmc.functional import ece, smooth_ece

NAMES = ["women", "over 60", "rural"]
ACCELERATOR = "cpu"  # the `device` fixture sets it


def rows(n=600, seed=0):
    """x is the true logit, except in the last group, where the truth is 1.5 higher."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 1, generator=generator)
    groups = torch.rand(n, 3, generator=generator) < torch.tensor([0.5, 0.2, 0.3])
    y = torch.bernoulli((x[:, 0] + 1.5 * groups[:, 2]).sigmoid(), generator=generator)
    return x, y.long(), groups


def class_rows(n=600, seed=0, classes=4):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, classes, generator=generator)
    y = torch.multinomial(x.softmax(1), 1, generator=generator)[:, 0]
    return x, y, torch.rand(n, 3, generator=generator) < 0.4


def label_rows(n=600, seed=0, shape=(3,)):
    """x is each label's true logit, except the last label's in the last group. Some are unknown."""
    generator = torch.Generator().manual_seed(seed)
    x, groups = torch.randn(n, *shape, generator=generator), rows(n, seed)[2]
    truth = x.clone()
    truth[groups[:, 2], -1] += 1.5
    y = torch.bernoulli(truth.sigmoid(), generator=generator)
    return x, y.masked_fill(torch.rand(y.shape, generator=generator) < 0.1, -100), groups


def pixel_rows(n=60, seed=0):
    """Three classes at 4 x 5 positions, with 255 for the first row of each mask."""
    x, y, _ = class_rows(20 * n, seed, classes=3)
    y = y.view(n, 4, 5).byte().index_fill(1, torch.tensor([0]), 255)
    return x.view(n, 4, 5, 3).movedim(-1, 1), y, rows(n, seed)[2]


def loader(columns, batch_size=128):
    return DataLoader(TensorDataset(*columns), batch_size=batch_size)


class Steps:
    """Doubles its input, row by row, so the logits have the same bits under any batching."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))
        self.dropout = torch.nn.Dropout(0.1)

    def forward(self, x):
        return self.dropout(x) * self.scale

    def loss(self, batch):
        logits = self(batch[0])[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch[1].to(logits))

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Steps, pl.LightningModule):
    pass


class LoggingModel(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), prog_bar=True)


class Splits(pl.LightningDataModule):
    def setup(self, stage):
        self.splits = [rows(301, seed) for seed in range(4)]

    def train_dataloader(self):
        return loader(self.splits[0])

    def calibration_dataloader(self):
        return loader(self.splits[1])

    def val_dataloader(self):
        return loader(self.splits[2])

    def test_dataloader(self):
        return loader(self.splits[3])


def trainer_for(*callbacks, package=pl, **options):
    defaults = {
        "accelerator": ACCELERATOR,
        "devices": 1,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "max_epochs": 1,
    }
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))


def log_loss(probs, target, groups=None, weight=None):
    probs = probs.double().clamp(1e-7, 1 - 1e-7)
    each = torch.nn.functional.binary_cross_entropy(probs, target.to(probs), reduction="none")
    weight = torch.ones_like(each) if weight is None else weight.to(each)
    members = torch.ones_like(each) if groups is None else groups.to(each)
    return (each * weight) @ members / (weight @ members)


def expected_scalars(stage, probs, target, groups, weight=None, names=NAMES):
    """The scalars of the design, from the functions on all rows at once."""
    scalars = {}
    for metric, function in (("smece", smooth_ece), ("ece", ece), ("log_loss", log_loss)):
        values = function(probs, target, groups, weight=weight)
        scalars[f"{stage}/{metric}/max"] = values[~values.isnan()].max().item()
        scalars[f"{stage}/{metric}/mean"] = values.nanmean().item()
        scalars[f"{stage}/{metric}/overall"] = function(probs, target, weight=weight).item()
        for name, value in zip(names, values.tolist(), strict=True):
            scalars[f"{stage}/{metric}/group/{name}"] = value
    return scalars


def raw_scalars(stage, columns):
    """Those of an untrained `Model`."""
    x, *rest = columns
    return expected_scalars(stage, (2 * x[:, 0]).sigmoid(), *rest)


def floats(metrics):
    return {key: float(value) for key, value in metrics.items()}


def events(logger):
    return EventAccumulator(logger.log_dir, {"scalars": 0, "images": 0, "tensors": 0}).Reload()

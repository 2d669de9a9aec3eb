"""Many classes, labels and positions, all simulated: each call's time, and the audit's error rates.

python -m benchmarks.many_outputs [speed] [verdicts]
"""

import resource
import sys
import time
from functools import partial
from typing import NamedTuple

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryCalibrationError

import torchmc
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.problems import simulated_outputs
from benchmarks.timing import first_and_median
from lightning_modules.quiet import quiet_lightning

SHAPES = {
    "10 classes, 1,000 rows": ("multiclass", 1000, 10, 20, ()),
    "10 classes, 100,000 rows": ("multiclass", 100_000, 10, 20, ()),
    "1,000 classes, 50,000 rows, 4 groups": ("multiclass", 50_000, 1000, 4, ()),
    "10 labels, 1,000 rows": ("multilabel", 1000, 10, 20, ()),
    "100 labels, 100,000 rows": ("multilabel", 100_000, 100, 20, ()),
    "9 classes, 256 texts of 128 tokens": ("multiclass", 256, 9, 20, (128,)),
    "21 classes, 100 images of 256 x 256": ("multiclass", 100, 21, 20, (256, 256)),
}


def speed() -> None:
    print_heading("Outputs", "Update, a batch", "torchmetrics", "Fit", "Applying it", "Audit")
    for name, (task, *sizes) in SHAPES.items():
        logits, target, groups = simulated_outputs(task, *sizes)
        is_classes = task == "multiclass"
        probs = logits.softmax(1) if is_classes else logits.sigmoid()
        head = torchmc.GroupSoftmax() if is_classes else torchmc.PerLabel(torchmc.GroupSplines())
        batch = [column[: 8 if logits.ndim > 2 else 256] for column in (probs, target, groups)]
        metric = torchmc.GroupECE(groups.shape[1], task=task)
        peers = [[BinaryCalibrationError(10) for _ in groups.T] for _ in range(logits.shape[1])]
        jobs = (
            partial(metric.update, *batch),
            partial(update_each, peers, *batch),
            partial(head.fit, logits, target, groups),
            partial(head, logits, groups),
            partial(torchmc.audit, probs, target, groups, task=task),
        )
        print_row(name, *(duration(first_and_median(job, 1)[1]) for job in jobs))


def update_each(peers: list[list], probs: Tensor, target: Tensor, groups: Tensor) -> None:
    """An object for each pair. They keep every row, which is dropped here so that memory lasts."""
    for output, by_group in enumerate(peers):
        outcome = (target[:, output] if target.ndim == probs.ndim else target == output).long()
        for peer, member in zip(by_group, groups.T, strict=True):
            if member.any():
                peer.update(probs[member, output], outcome[member])
                peer.confidences.clear()
                peer.accuracies.clear()


class Passing(LightningModule):
    def validation_step(self, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return dict(zip(("logits", "target", "groups"), batch, strict=True))


def a_billion_pixels() -> None:
    """One batch of 16 images of 512 x 512, 240 times. Run it first, for its peak memory."""
    batch = simulated_outputs("multiclass", 16, 3, 4, (512, 512))
    callback = torchmc.CalibrationCallback(group_names=list("abcd"), task="multiclass")
    with quiet_lightning():
        trainer = Trainer(callbacks=[callback], logger=False, enable_progress_bar=False)
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        callback.calibrate(trainer, Passing(), DataLoader([batch] * 240, batch_size=None))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6
    print(f"A billion pixels: {duration(time.perf_counter() - start)}, {grown:.2f} GB more\n")


class Design(NamedTuple):
    """``shared`` is how often an output, or a position, has its example's random number."""

    task: str
    rows: int
    outputs: int
    rarest: float = -2.0
    positions: int = 0
    shared: float = 0.0
    missing: float = 0.0


DESIGNS = {
    "3 classes": Design("multiclass", 3000, 3),
    "20 classes, down to 0.1%": Design("multiclass", 10_000, 20, -5),
    "10 classes, top label": Design("top_label", 5000, 10),
    "8 labels": Design("multilabel", 3000, 8),
    "8 labels that go together, 30% missing": Design("multilabel", 3000, 8, 0, 0, 0.8, 0.3),
    "20 labels, down to 0.2%": Design("multilabel", 10_000, 20, -7),
    "Masks of 50 correlated positions": Design("binary", 300, 1, -1, 50, 0.6),
    "4 classes at 50 such positions, 30% ignored": Design("multiclass", 300, 4, -2, 50, 0.6, 0.3),
    "3 labels at 50 such positions": Design("multilabel", 300, 3, -2, 50, 0.6),
}


def drawn(design: Design, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities, and labels from them."""
    is_classes = design.task in ("multiclass", "top_label")
    probs = logits.softmax(1) if is_classes else logits.sigmoid()
    own = torch.rand_like(probs[:, :1] if is_classes else probs)
    of_example = torch.rand(len(own), *[1] * (own.ndim - 1))
    chance = own.where(torch.rand_like(own) >= design.shared, of_example)
    target = (probs.cumsum(1)[:, :-1] < chance).sum(1) if is_classes else (chance < probs).long()
    return probs, target.masked_fill(torch.rand(target.shape) < design.missing, -100)


def verdicts(runs: int = 400) -> None:
    print_heading("Outputs", "Examples", "False alarms", "Found", "Named first")
    for number, (name, design) in enumerate(DESIGNS.items()):
        torch.manual_seed(number)
        shape = design.rows, design.outputs, *[design.positions] * bool(design.positions)
        typical = torch.linspace(design.rarest, 0, design.outputs)
        logits = 1.5 * torch.randn(shape) + typical.view(-1, *[1] * (len(shape) - 2))
        groups = torch.rand(design.rows, 6) < torch.tensor([0.3, 0.02, 0.05, 0.1, 0.2, 0.6])
        probs, off = drawn(design, logits)[0], logits.clone()
        off[groups[:, 0], -1] += 1
        judge = partial(torchmc.audit, task=design.task, tolerance=0, simulations=199)
        alarms = sum(
            judge(probs, drawn(design, logits)[1], groups, seed=seed).verdict.endswith("calibrate")
            for seed in range(runs)
        )
        wrong = [judge(probs, drawn(design, off)[1], groups, seed=n) for n in range(runs // 8)]
        found = sum(each.verdict == "multicalibrate" for each in wrong)
        firsts = [next((c for c in each.culprits if c.named), None) for each in wrong]
        last = getattr(wrong[0], "output_names", [None])[-1]
        named = sum(c is not None and (c.name, c.output) == ("group 0", last) for c in firsts)
        shares = alarms / runs, found / len(wrong), named / len(wrong)
        print_row(name, f"{design.rows:,}", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    if "speed" in (chosen := sys.argv[1:] or ["speed", "verdicts"]):
        a_billion_pixels()
        speed()
    if "verdicts" in chosen:
        verdicts()

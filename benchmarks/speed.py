"""torchmc beside its peers: 100,000 calibration rows, 40,000 validation rows, 20 groups.

python -m benchmarks.speed [--device cuda]

On a GPU the table has the CPU's columns, then the GPU's. The peers run on the CPU.
"""

import contextlib
import io
import logging
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import pytorch_lightning as pl
import relplot
import torch
from sklearn.isotonic import IsotonicRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryCalibrationError

import torchmc as mc
from benchmarks import peers
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.problems import simulated, simulated_problem
from benchmarks.timing import choose_device, first_and_median, once
from torchmc.heads.base import fit_together

CPU = torch.device("cpu")

Call = Callable[[], object]
# A name, our call, and perhaps the peer's name and call.
Job = tuple[str, Call] | tuple[str, Call, str, Call]


def jobs(device: torch.device) -> Iterator[Job]:
    problem = simulated_problem(100_000, 40_000, seed=0)
    calibration, validation = ([x.to(device) for x in split[:3]] for split in problem[:2])
    logits, target, groups = calibration
    rows = logits.sigmoid(), target, groups
    probs, labels, members = on_host = [column.cpu() for column in rows]
    batch = [column[:256] for column in rows]

    objects = [BinaryCalibrationError(n_bins=10).to(device) for _ in range(20)]

    hard_labels = batch[1].long()

    def update_objects() -> None:
        for metric, member in zip(objects, batch[2].T, strict=True):
            metric.update(batch[0][member], hard_labels[member])

    for kind in (mc.GroupSmoothECE, mc.GroupECE):
        update = partial(kind(20).to(device).update, *batch)
        yield (
            f"`{kind.__name__}` update, 256 rows",
            update,
            "20 torchmetrics objects",
            update_objects,
        )
    piles = ("", rows[0]), (", scores near 0", (logits * 3 - 12).sigmoid())
    for times, (name, scores) in product([100, 1000] if device.type == "cuda" else [100], piles):
        many = scores.repeat(times), target.repeat(times), groups.repeat(times, 1)
        update = partial(mc.GroupSmoothECE(20).to(device).update, *many)
        yield f"`GroupSmoothECE` update, {times // 10} million rows{name}", update
    del many, update

    p, y, masks = probs.double().numpy(), labels.double().numpy(), members.T.contiguous().numpy()
    yield (
        "smECE of all groups",
        partial(mc.functional.smooth_ece, *rows),
        "relplot",
        lambda: [relplot.smECE(p[mask], y[mask]) for mask in masks],
    )
    yield (
        "Isotonic fit",
        partial(mc.IsotonicRegression().fit, logits, target),
        "scikit-learn",
        partial(IsotonicRegression().fit, p, y),
    )
    for name, head in (
        ("HKRR fit, alpha 0.025", mc.HKRR(0.025, include_all=False)),
        ("HJZ fit", mc.HJZ(include_all=False)),
    ):
        peer = peers.fit_multicalibration(type(head).__name__, *on_host)
        yield name, partial(head.fit, *calibration), "multicalibration", peer
    games = [head for head in mc.paper_grid() if isinstance(head, mc.HJZ)]
    yield "HJZ fit, 20 settings", partial(fit_together, games, *calibration)
    yield (
        "`GroupSplines` fit",
        partial(mc.GroupSplines().fit, *calibration),
        "MCGrad",
        partial(peers.fit_mcgrad, probs, labels, peers.as_frame(members)),
    )
    if device.type == "cuda":
        many = [column.to(device) for column in simulated(10_000_000)[:3]]
        yield "`GroupSplines` fit, 10 million rows", partial(mc.GroupSplines().fit, *many)
        del many
    yield "The 47-head sweep", partial(mc.sweep, mc.paper_grid(), calibration, validation)
    yield "Audit, 1,000 simulations", partial(mc.audit, *rows)
    for head in (
        mc.TemperatureScaling(),
        mc.IsotonicRegression(),
        mc.GroupSplines(),
        mc.HJZ(),
        mc.HJZ("optimistic_hedge"),
        mc.HKRR(0.1),
        mc.HKRR(0.025),
    ):
        apply = partial(head.fit(*calibration), logits[:256], batch[2])
        yield f"Applying `{head!r}`, 256 rows", apply
        if device.type == "cuda":
            yield f"Applying `{head!r}`, 256 rows, in a CUDA graph", in_a_graph(apply)


def in_a_graph(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


class Classifier(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def validation_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        logits = self.network(batch[0])
        self.log("loss", nn.functional.cross_entropy(logits, batch[1]))
        return {"logits": logits, "target": batch[1], "groups": batch[2]}


def callback_share(network: nn.Module, inputs: Tensor, device: torch.device) -> float:
    """The callback's share of a validation epoch in batches of 256, already in memory."""
    rows = len(inputs)
    dataset = TensorDataset(inputs, torch.randint(2, (rows,)), torch.rand(rows, 20) < 0.2)
    loader = DataLoader(list(DataLoader(dataset, 256)), batch_size=None)
    callback = mc.CalibrationCallback(group_names=[f"group {g}" for g in range(20)])
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "accelerator": device.type,
        "devices": 1,
    }
    epochs = [
        partial(
            pl.Trainer(callbacks=used, **quiet).validate, Classifier(network), loader, None, False
        )
        for used in ([], [callback])
    ]
    pairs = [[once(epoch) for epoch in epochs] for _ in range(15)]
    return statistics.median(1 - without / with_it for without, with_it in pairs)


def on_cpu() -> Iterator[tuple[str, list[str]]]:
    for name, ours, *peer in jobs(CPU):
        first, median = first_and_median(ours)
        beside = ["", "", ""]
        if peer:
            with contextlib.redirect_stderr(io.StringIO()):  # the peers draw progress bars
                theirs = first_and_median(peer[1])[1]
            beside = [peer[0], duration(theirs), f"{theirs / median:,.1f}x"]
        yield name, [duration(median), duration(first), *beside]
    for name, share in callback_shares(CPU):
        yield name, [share, "", "", "", ""]


def on_gpu(device: torch.device) -> Iterator[tuple[str, list[str]]]:
    for name, ours, *_ in jobs(device):
        first, median = first_and_median(ours)
        yield name, [duration(median), duration(first)]
    for name, share in callback_shares(device):
        yield name, [share, ""]


def callback_shares(device: torch.device) -> Iterator[tuple[str, str]]:
    layers = [nn.Linear(118, 128), nn.Linear(128, 256), nn.Linear(256, 128), nn.Linear(128, 2)]
    mlp = nn.Sequential(*(step for layer in layers for step in (layer, nn.ReLU())))[:-1]
    networks = {"MLP": (mlp, torch.randn(40_000, 118))}
    if device.type == "cuda":
        from torchvision.models import resnet50

        networks["ResNet-50"] = resnet50(num_classes=2), torch.randn(4096, 3, 224, 224)
    for name, (network, inputs) in networks.items():
        share = callback_share(network, inputs, device)
        yield f"Callback's share of a validation epoch, {name}", f"{share:.1%}"


def main() -> None:
    device = choose_device(__doc__)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gpu = {} if device == CPU else dict(on_gpu(device))
    headings = ["CPU", "First call", "Peer", "Peer's time", "Speed-up"]
    print_heading("Job", *headings, *(["GPU", "First call"] if gpu else []))
    for name, cells in on_cpu():
        print_row(name, *cells, *gpu.pop(name, []))
    for name, cells in gpu.items():
        print_row(name, *[""] * len(headings), *cells)


if __name__ == "__main__":
    main()

"""Post-process one base model's predictions with every head, and score the results."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import torchmc
from lightning_modules.models.classifier import default_device
from torchmc.functional import noise_floor

ERM = "ERM"  # the paper's name for the raw model
METHODS = {
    "HKRR": "HKRR",
    "HJZ": "HJZ",
    "PlattScaling": "Platt",
    "TemperatureScaling": "Temp",
    "IsotonicRegression": "Isotonic",
    "GroupSplines": "GroupSplines",
}
LabelledLogits = tuple[Tensor, Tensor, Tensor]  # logits, target, groups
HeldOut = dict[str, LabelledLogits]  # by the name of the split


def candidates(platt_on_probabilities: bool) -> list[tuple[str, torchmc.Head]]:
    """The raw model, the paper's 47 heads and ours, each after the name of its method."""
    platt = torchmc.PlattScaling(on_probabilities=platt_on_probabilities)
    heads = [platt if type(head) is type(platt) else head for head in torchmc.paper_grid()]
    named = [(METHODS[type(head).__name__], head) for head in (*heads, torchmc.GroupSplines())]
    return [(ERM, torchmc.TemperatureScaling(1.0)), *named]


def code_version() -> str:
    """A hash of this file and of torchmc's, with their places, so that versions never mix."""
    library = Path(torchmc.__file__).parent
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted(library.rglob("*.py")):
        digest.update(f"\0{path.relative_to(library).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _sweep(heads: list[torchmc.Head], rows: HeldOut) -> tuple[torchmc.Sweep, LabelledLogits]:
    device = default_device()
    calibration, validation, test = (
        (logits.to(device), target.to(device), groups.to(device))
        for logits, target, groups in (rows["calibration"], rows["validation"], rows["test"])
    )
    # Without calibration rows there is only the raw model, which learns nothing from any.
    fitted_on = calibration if len(calibration[0]) else validation
    return torchmc.sweep(heads, fitted_on, validation), test


def score(heads: list[torchmc.Head], rows: HeldOut) -> dict[str, Tensor]:
    """Each metric as an ``(H,)`` tensor: on test rows, and as ``val_...``."""
    sweep, test = _sweep(heads, rows)
    scores = sweep.score(test) | {f"val_{name}": values for name, values in sweep.scores.items()}
    return {name: values.cpu() for name, values in scores.items()}


def worst_group_floor(head: torchmc.Head, rows: HeldOut) -> dict[str, Tensor]:
    """The worst-group test smECE that ``head`` would score if it were perfectly calibrated."""
    sweep, (logits, _, groups) = _sweep([head], rows)
    simulated = noise_floor(sweep.heads[0](logits, groups), groups).numpy(force=True)
    return {"noise_floor": torch.from_numpy(np.nanmax(simulated, 1)).mean()}  # NaN: an empty group

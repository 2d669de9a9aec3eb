"""Post-process one base model's predictions with every head, and score the results."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

import torchmc
from lightning_modules.models.classifier import default_device
from lightning_modules.study.base_models import hash_files
from torchmc._errors.tally import worst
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


class Candidate(NamedTuple):
    method: str
    head: torchmc.Head


def candidates(platt_on_probabilities: bool) -> list[Candidate]:
    """The raw model, the paper's 47 heads and ours."""
    platt = torchmc.PlattScaling(on_probabilities=platt_on_probabilities)
    heads = [platt if type(head) is type(platt) else head for head in torchmc.paper_grid()]
    named = [Candidate(METHODS[type(h).__name__], h) for h in (*heads, torchmc.GroupSplines())]
    return [Candidate(ERM, torchmc.TemperatureScaling(1.0)), *named]


def code_version() -> str:
    """A hash of the code behind the scores, so that results of two versions never mix."""
    return hash_files([Path(__file__), *Path(torchmc.__file__).parent.rglob("*.py")])


def _sweep(
    heads: list[torchmc.Head], rows: dict[str, LabelledLogits]
) -> tuple[torchmc.Sweep, LabelledLogits]:
    device = default_device()
    calibration, validation, test = (
        (logits.to(device), target.to(device), groups.to(device))
        for logits, target, groups in (rows["calibration"], rows["validation"], rows["test"])
    )
    # Without calibration rows there is only the raw model, which learns nothing from any.
    return torchmc.sweep(
        heads, calibration if len(calibration[0]) else validation, validation
    ), test


def score(heads: list[torchmc.Head], rows: dict[str, LabelledLogits]) -> dict[str, Tensor]:
    """Each metric as an ``(H,)`` tensor: on test rows, and as ``val_...``."""
    sweep, test = _sweep(heads, rows)
    scores = sweep.score(test) | {f"val_{name}": values for name, values in sweep.scores.items()}
    return {name: values.cpu() for name, values in scores.items()}


def worst_group_floor(head: torchmc.Head, rows: dict[str, LabelledLogits]) -> dict[str, Tensor]:
    """The worst-group test smECE that ``head`` would score if it were perfectly calibrated."""
    sweep, (logits, _, groups) = _sweep([head], rows)
    simulated = noise_floor(sweep.heads[0](logits, groups), groups)
    return {"noise_floor": worst(simulated).mean().cpu()}

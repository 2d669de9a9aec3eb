"""Which base models a study trains."""

import hashlib
import inspect
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from lightning_modules.models.classifier import is_image_backbone
from lightning_modules.study.training import CONSTANT, ESTIMATORS, NETWORK, resolve


@dataclass
class BaseModel:
    """How to build one base model.

    Args:
        kind: ``network``, one of the paper's five scikit-learn models, or the import path of any
            class with scikit-learn's interface. Defaults to the model's name.
        settings: Its constructor's arguments. A network takes those of ``Classifier``, and
            ``epochs`` and ``batch_size``.
        with_calibration: Settings that differ when rows are held out for calibration.
        search: The values that ``--search`` tries for each setting.
    """

    kind: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    with_calibration: dict[str, Any] = field(default_factory=dict)
    search: dict[str, list[Any]] = field(default_factory=dict)

    def recipe(self, fraction: float, seed: int, **overrides: Any) -> "Recipe":
        if fraction == 1:  # no rows are left to train on, so every model is the same
            return Recipe(CONSTANT, {}, 1.0, seed)
        settings = self.settings | (self.with_calibration if fraction > 0 else {}) | overrides
        return Recipe(str(self.kind), settings, float(fraction), seed)

    def search_grid(self) -> list[dict[str, Any]]:
        """Every combination of the values in ``search``.

        >>> BaseModel(search={"C": [1, 2], "tol": [0.1]}).search_grid()
        [{'C': 1, 'tol': 0.1}, {'C': 2, 'tol': 0.1}]
        """
        combinations = product(*self.search.values())
        return [dict(zip(self.search, values, strict=True)) for values in combinations]


class Recipe(NamedTuple):
    """One base model on one split of the rows."""

    kind: str
    settings: dict[str, Any]
    fraction: float
    seed: int

    def key(self, fingerprint: str) -> dict[str, Any]:
        """All that its predictions depend on, given its data's fingerprint."""
        key = {"data": fingerprint, **self._asdict()}
        backbone = self.settings.get("backbone", "mlp")
        if self.kind not in (CONSTANT, NETWORK, *ESTIMATORS):
            key["code"] = _defining_code(self.kind)
        elif self.kind == NETWORK and ":" in backbone:
            key["code"] = _defining_code(backbone)
        elif self.kind == NETWORK and is_image_backbone(backbone):
            # Stored predictions whose key has no such setting were made with ImageNet's.
            settings = {"preprocessing": "own"} | self.settings
            if settings["preprocessing"] == "imagenet":
                del settings["preprocessing"]
            key["settings"] = settings
        return key


def _defining_code(import_path: str) -> str:
    """A hash of the file that defines a user's model, so that editing it counts as a change."""
    return hashlib.sha256(Path(inspect.getfile(resolve(import_path))).read_bytes()).hexdigest()

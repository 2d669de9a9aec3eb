"""Find the logits, labels and groups of one batch, without touching their values."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor

from torchmc._inputs.arguments import as_tensor
from torchmc._inputs.batch import Batch
from torchmc._inputs.clusters import cluster_keys
from torchmc.groups import Groups
from torchmc.groups.frames import is_table
from torchmc.groups.table import Table
from torchmc.heads.provenance import gathered
from torchmc.heads.tapping import Tap, for_the_model

Extract = Callable[[Any, Any, Any], Any]

_LABEL_KEYS = ("target", "y", "label", "labels")
_FORMS = (
    "Return {'logits', 'target', 'groups'} from the step, use batches (x, y, groups) or "
    "{'x', 'target', 'groups'}, or pass extract=lambda module, batch, outputs: "
    "(logits, target, groups) to CalibrationCallback."
)


class Reader:
    """Turns ``(module, batch, outputs)`` into a :class:`Batch` of detached copies.

    Attributes:
        has_features: The head reads some, so that a ``"features"`` key is meant for it.
        wants_features: They are needed in this pass.
        groups: Reads the batch's own columns. Until it is fitted, those are passed on as they are.
        tap: Where they come from, if not from that key.
    """

    def __init__(self, extract: Extract | None, num_groups: int) -> None:
        self.extract = extract
        self.num_groups = num_groups
        self.has_features = self.wants_features = False
        self.tap: Tap | None = None
        self.groups: Groups | None = None

    def __call__(
        self, module: LightningModule, batch: Any, outputs: Any, *, labelled: bool = True
    ) -> Batch:
        found = dict(self._find(module, batch, outputs, labelled))
        raw = self._columns(found, batch) if self.groups else None
        found["groups"] = found.get("groups") if raw is None else None
        needed = {"logits": True, "target": labelled, "groups": self.num_groups > 0 and raw is None}
        fields = {"features": self._features(found, batch)} if self.wants_features else {}
        for name in Batch._fields[:-1]:
            value = found.get(name)
            if value is None and needed.get(name):
                raise ValueError(f"CalibrationCallback found no {name} for this batch. {_FORMS}")
            if value is not None and needed.get(name, True):
                value = cluster_keys(value) if name == "cluster" else gathered(value)
                # A copy, because loaders and CUDA graphs reuse their buffers.
                is_plain = isinstance(value, Tensor) and not value.requires_grad
                fields[name] = (value if is_plain else as_tensor(value, name)).clone()
        if self.groups and raw is not None:
            fields["groups"] = self.groups(raw) if self.groups.is_fitted else Table(raw)
        return Batch(**_aligned(fields))

    def _columns(self, found: Mapping[str, Any], batch: Any) -> Any:
        """Keys of the step's result or of the batch, or a table in the place of its groups."""
        assert self.groups is not None
        if is_table(found.get("groups")):
            return found["groups"]
        keys = {**(batch if isinstance(batch, Mapping) else {}), **found}
        if missing := [name for name in self.groups.columns if name not in keys]:
            if found.get("groups") is not None and self.groups.is_fitted:
                return None  # membership already
            raise ValueError(
                f"The groups need the key {missing[0]!r} in a dict batch, or in what the step "
                f"returns; there are {[name for name, x in keys.items() if x is not None]}."
            )
        return {name: keys[name] for name in self.groups.columns}

    def _features(self, found: Mapping[str, Any], batch: Any) -> Any:
        if self.tap is not None:
            return gathered(self.tap.take())
        features = found.get(
            "features", batch.get("features") if isinstance(batch, Mapping) else None
        )
        if features is None:
            raise ValueError(
                "The head reads features, and CalibrationCallback found none. Put a 'features' key "
                "in the batch or in what the step returns, or pass features='a submodule's name'."
            )
        if is_table(features):
            return Table(features)
        return as_tensor(gathered(features), "features").clone()

    def _find(
        self, module: LightningModule, batch: Any, outputs: Any, labelled: bool
    ) -> Mapping[str, Any]:
        if self.extract is not None:
            with module.trainer.precision_plugin.forward_context():
                return _named(self.extract(module, batch, outputs))
        given = outputs if isinstance(outputs, Mapping) else {}
        has_labels = "target" in given or not labelled
        has_groups = "groups" in given or not (self.num_groups or self.groups)
        if "logits" in given and has_labels and has_groups:
            of_batch = batch if isinstance(batch, Mapping) else {}
            return {"count": of_batch.get("count"), "cluster": of_batch.get("cluster"), **given}
        inputs, found = self._split(batch, labelled)
        found.update(given)
        if "logits" not in found:
            inputs = for_the_model(module, inputs) if self.has_features else inputs
            found["logits"] = _run(module, inputs, self.groups.columns if self.groups else [])
        return found

    def _split(self, batch: Any, labelled: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's inputs by name, and the batch's other fields."""
        if isinstance(batch, Mapping):
            inputs = dict(batch)
            labels = [inputs.pop(key) for key in _LABEL_KEYS if key in inputs]
            found = {name: inputs.pop(name, None) for name in Batch._fields[2:-1]}
            return inputs, {**found, "target": labels[0] if labels else None}
        x, *rest = batch if isinstance(batch, list | tuple) else [batch]
        if len(rest) > 2:
            raise ValueError(f"CalibrationCallback got a batch of {len(batch)} items. {_FORMS}")
        # In a pair, a vector is more likely labels than group ids, so it is never read as groups.
        if not labelled and len(rest) == 1 and getattr(rest[0], "ndim", 0) == 2:
            return {"x": x}, {"groups": rest[0]}
        return {"x": x}, dict(zip(("target", "groups"), rest, strict=False))


def _named(extracted: Any) -> Mapping[str, Any]:
    if isinstance(extracted, Mapping):
        return extracted
    if not isinstance(extracted, list | tuple) or len(extracted) not in (3, 4):
        raise ValueError(
            "extract must return (logits, target, groups), (logits, target, groups, weight) "
            "or a dict with those keys, and perhaps count, cluster and features."
        )
    return dict(zip(Batch._fields, extracted, strict=False))


def _without_metadata(
    module: LightningModule, inputs: dict[str, Any], grouped: list[str]
) -> dict[str, Any]:
    """What ``forward`` names and, if it takes any keyword, the tensors that are no group's."""
    takes = inspect.signature(module.forward).parameters
    is_open = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    named = {key: value for key, value in inputs.items() if key in takes}
    rest = {key: x for key, x in inputs.items() if isinstance(x, Tensor) and key not in grouped}
    return named if named and not is_open else (named | rest or inputs)


def _run(module: LightningModule, inputs: dict[str, Any], grouped: list[str]) -> Any:
    inputs = _without_metadata(module, inputs, grouped) if len(inputs) > 1 else inputs
    try:
        # Batch hooks run outside autocast.
        with module.trainer.precision_plugin.forward_context():
            by_name = len(inputs) > 1 or _needs_name(module, next(iter(inputs), ""))
            result = module(**inputs) if by_name else module(*inputs.values())
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"CalibrationCallback could not call the model on {list(inputs)}: {error}. {_FORMS}"
        ) from error
    logits = result.get("logits") if isinstance(result, Mapping) else result
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor):
        raise ValueError(f"The model returned a {type(result).__name__}, not logits. {_FORMS}")
    return logits


def _needs_name(module: LightningModule, key: str) -> bool:
    takes = list(inspect.signature(module.forward).parameters.values())
    return bool(takes) and (
        takes[0].kind is takes[0].VAR_KEYWORD or key in [x.name for x in takes[1:]]
    )


def _aligned(fields: dict[str, Any]) -> dict[str, Any]:
    """Check that all fields have the same rows, which joining batches would hide."""
    lengths = {name: value.shape[0] if value.ndim else 1 for name, value in fields.items()}
    rows = lengths.get("target", lengths.get("groups", lengths["logits"]))
    for name, value in fields.items():
        if rows == 1 and (value.ndim == 0 or (value.ndim == 1 and len(value) > 1)):
            fields[name] = value[None]  # `.squeeze()` met a last batch of one row
        elif lengths[name] != rows:
            shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in fields.items())
            raise ValueError(f"A batch needs one row per example in each tensor; got {shapes}.")
    return fields

"""Find the logits, labels and groups of one batch, without touching their values."""

from collections.abc import Callable, Mapping
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor

from torchmc._inputs.arguments import as_tensor
from torchmc._inputs.batch import Batch
from torchmc._inputs.clusters import cluster_keys
from torchmc.groups.encoding import is_table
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
        tap: Where they come from, if not from that key.
    """

    def __init__(self, extract: Extract | None, num_groups: int) -> None:
        self.extract = extract
        self.num_groups = num_groups
        self.has_features = self.wants_features = False
        self.tap: Tap | None = None

    def __call__(
        self, module: LightningModule, batch: Any, outputs: Any, *, labelled: bool = True
    ) -> Batch:
        found = self._find(module, batch, outputs, labelled)
        needed = {"logits": True, "target": labelled, "groups": self.num_groups > 0}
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
        return Batch(**_aligned(fields))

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
        if "logits" in given and has_labels and ("groups" in given or not self.num_groups):
            of_batch = batch if isinstance(batch, Mapping) else {}
            return {"count": of_batch.get("count"), "cluster": of_batch.get("cluster"), **given}
        inputs, found = self._split(batch, labelled)
        found.update(given)
        if "logits" not in found:
            inputs = for_the_model(module, inputs) if self.has_features else inputs
            found["logits"] = _run(module, inputs)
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


def _run(module: LightningModule, inputs: dict[str, Any]) -> Any:
    try:
        # Batch hooks run outside autocast.
        with module.trainer.precision_plugin.forward_context():
            result = module(*inputs.values()) if len(inputs) == 1 else module(**inputs)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"CalibrationCallback could not call the model on {list(inputs)}: {error}. {_FORMS}"
        ) from error
    logits = result.get("logits") if isinstance(result, Mapping) else result
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor):
        raise ValueError(f"The model returned a {type(result).__name__}, not logits. {_FORMS}")
    return logits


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

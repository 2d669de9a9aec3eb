"""Write a head, or a model with its head, as an ONNX file with a dynamic batch."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchmc import __version__
from torchmc.atomic import replacing
from torchmc.extras import require
from torchmc.heads import Calibrated, Head

FORMAT_VERSION = 1
_ROWS = 2  # the exporter takes a size of 0 or 1 for a constant


def to_onnx(
    module: Head | Calibrated,
    path: str | os.PathLike[str],
    example: Tensor | Sequence[Tensor] | dict[str, Tensor] | None = None,
) -> str:
    """Write ``module`` as one ONNX file, atomically. Needs the ``onnx`` extra.

    The file takes ``logits``, or the model's inputs, and then boolean ``groups (N, G)`` if the
    head reads groups. It gives ``probs``. Its metadata holds the head's ``Groups``, as JSON under
    ``torchmc.groups`` and ``torchmc.group_names``.

    Args:
        module: A fitted head, or ``Calibrated(model, head)``.
        path: The file to write.
        example: A batch, which fixes dtypes and every size but the first. A model needs one: a
            tensor, a sequence of them, or a dict of keyword arguments. For a head it defaults to
            float32 logits, ``(N,)`` or, for a multiclass head, ``(N, K)`` with any K.

    Returns:
        The inputs and the output, in a line of text.

    >>> import tempfile, torchmc
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     to_onnx(torchmc.TemperatureScaling(2.0), f"{folder}/head.onnx")
    'logits float32 (N) -> probs float32 (N)'
    """
    onnx, _ = require("onnx", "onnx"), require("onnxscript", "onnx")
    head = module.head if isinstance(module, Calibrated) else module
    if not isinstance(head, Head):
        raise TypeError(f"to_onnx takes a head or Calibrated(model, head), not {type(head)}")
    if not head.is_fitted:
        raise RuntimeError(f"{head!r} is not fitted, so there is nothing to export")
    inputs = _inputs(module, example)
    shapes = {name: {0: "N"} for name in inputs}
    if example is None and head.multiclass:
        shapes["logits"][1] = "K"
    keywords = list(inputs) if isinstance(example, dict) and module is not head else []
    if head.num_groups:
        inputs["groups"] = torch.zeros(_ROWS, head.num_groups, dtype=torch.bool)
        shapes["groups"] = {0: "N"}
        keywords.append("groups")
    with _quiet():
        program = torch.onnx.export(
            _Positional(copy.deepcopy(module).cpu(), keywords).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["probs"],
            dynamic_shapes=(tuple(shapes.values()),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(_metadata(head))
    graph: Any = program.model.graph
    for node in graph:  # these hold stack traces, with the paths of this machine
        node.metadata_props.clear()
    content = program.model_proto.SerializeToString()
    try:
        onnx.checker.check_model(content)
    except onnx.checker.ValidationError as error:
        raise RuntimeError(f"torch.onnx made an invalid graph: {error}") from error
    with replacing(path) as draft:
        draft.write_bytes(content)
    return " -> ".join(
        ", ".join(f"{v.name} {v.dtype.numpy()} ({', '.join(map(str, v.shape))})" for v in values)
        for values in (graph.inputs, graph.outputs)
    )


class _Positional(nn.Module):
    """ONNX inputs are a flat list, so pass the last of them on as keywords."""

    def __init__(self, module: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.module, self.keywords = module, keywords

    def forward(self, *inputs: Tensor) -> Tensor:
        split = len(inputs) - len(self.keywords)
        return self.module(*inputs[:split], **dict(zip(self.keywords, inputs[split:], strict=True)))


def _inputs(
    module: Head | Calibrated, example: Tensor | Sequence[Tensor] | dict[str, Tensor] | None
) -> dict[str, Tensor]:
    if example is None:
        if isinstance(module, Calibrated):
            raise ValueError("a model is exported from an example; pass example=one_batch")
        example = torch.zeros(_ROWS, 3) if module.multiclass else torch.zeros(_ROWS)
    if isinstance(example, Tensor):
        example = {"logits" if isinstance(module, Head) else "input": example}
    elif not isinstance(example, dict):
        example = {f"input_{index}": batch for index, batch in enumerate(example)}
    if "groups" in example or (isinstance(module, Head) and len(example) != 1):
        raise ValueError("leave groups out of the example; the head knows how many it reads")
    return {name: batch.detach().cpu()[[0] * _ROWS] for name, batch in example.items()}


def _metadata(head: Head) -> dict[str, str]:
    notes = {
        **head.metadata,
        "format_version": str(FORMAT_VERSION),
        "version": __version__,
        "head": repr(head),
    }
    if head.groups and head.num_groups:
        notes["groups"] = json.dumps(head.groups.to_dict())
        notes["group_names"] = json.dumps(head.groups.names)
    return {f"torchmc.{key}": value for key, value in notes.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own workings, about which a user can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*axis name")
            yield
    finally:
        logger.setLevel(level)

"""Write a head, or a model with its head, as an ONNX file with dynamic sizes."""

import copy
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchmc._inputs.positions import is_dense
from torchmc._version import __version__
from torchmc.extras import require
from torchmc.files import replacing
from torchmc.groups.encoding import Encoded
from torchmc.groups.onnx_columns import take_columns
from torchmc.heads import Calibrated, Head

FORMAT_VERSION = 1
_ROWS = 2  # the exporter takes a size of 0 or 1 for a constant
# The most axes that an input with free sizes has. Tracing free image sizes can take many minutes.
_MOST_AXES = {"batch": 0, "sequences": 3, "all": math.inf}
_LONGEST = 2049  # of the sizes that are tried because a model treats them differently

_Shapes = dict[str, dict[int, Any]]
_Sizes = dict[tuple[str, int], int]  # by input and axis


def to_onnx(
    module: Head | Calibrated,
    path: str | os.PathLike[str],
    example: Tensor | Sequence[Tensor] | dict[str, Tensor] | None = None,
    *,
    dynamic: Literal["batch", "sequences", "all"] = "sequences",
) -> str:
    """Write ``module`` as one ONNX file, atomically. Needs the ``onnx`` extra.

    The file takes ``logits``, or the model's inputs, and then boolean ``groups (N, G)`` if the
    head reads groups. A head that reads features takes float32 ``features (N, D)`` last or, for a
    table, ``features.<column> (N,)`` for each column.

    It gives ``probs``. Its metadata holds the head's ``Groups``, as JSON under
    ``torchmc.groups`` and ``torchmc.group_names``.

    Args:
        module: A fitted head, or ``Calibrated(model, head)``.
        path: The file to write.
        example: A batch, which fixes the dtypes. A model needs one: a tensor, a sequence of them,
            or a dict of keyword arguments. For a head it defaults to float32 logits, ``(N,)`` or,
            for a multiclass head, ``(N, K)`` with any K that it takes. A dense one,
            ``(N, C, d1, ...)``, makes a head's file take any trailing sizes.
        dynamic: Which sizes are free in the file, if the model leaves them free. ``sequences`` is
            those of inputs with up to three axes, and ``all`` adds those of images.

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
    if dynamic not in _MOST_AXES:
        raise ValueError(f"dynamic must be one of {', '.join(_MOST_AXES)}, not {dynamic!r}")
    inputs = _inputs(module, example)
    varying = [name for name, batch in inputs.items() if 1 < batch.ndim <= _MOST_AXES[dynamic]]
    keywords = list(inputs) if isinstance(example, dict) and module is not head else []
    if head.num_groups:
        inputs["groups"] = torch.zeros(_ROWS, head.num_groups, dtype=torch.bool)
        keywords.append("groups")
    encoding = None if getattr(module, "tapped", None) else head.encoding
    if encoding is not None:
        dtype = torch.float32 if encoding.width else head.columns.dtype
        width = encoding.width or len(encoding.features)
        if not encoding.width and "features" in inputs:
            raise ValueError("leave features out of the example; the file takes each column")
        if "features" not in inputs:
            inputs["features"] = torch.zeros(_ROWS, width, dtype=dtype)
            keywords.append("features")
    of_table = encoding is not None and not encoding.width
    served = _Positional(copy.deepcopy(module).cpu(), keywords, of_table).eval()
    shapes: _Shapes = {name: {0: "N"} for name in inputs}
    program = None
    first = next(iter(inputs))
    if module is head and is_dense(inputs[first]):
        sides = range(2, inputs[first].ndim) if dynamic != "batch" else ()
        shapes[first] |= {axis: f"D{axis - 1}" for axis in sides}
    elif module is head and head.task.example_shape and not head.num_classes:
        shapes[first] |= {1: "K"} if varying or example is None else {}
    elif module is not head and varying:
        program = _with_free_sizes(served, inputs, varying)
    program = program or _export(served, inputs, shapes)
    program.model.metadata_props.update(_metadata(head))
    graph: Any = program.model.graph
    for node in graph:  # these hold stack traces, with the exporting machine's paths
        node.metadata_props.clear()
    model = program.model_proto
    if encoding is not None and of_table:
        take_columns(model, encoding)
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(content)
    except onnx.checker.ValidationError as error:
        raise RuntimeError(f"torch.onnx made an invalid graph: {error}") from error
    with replacing(path) as draft:
        draft.write_bytes(content)
    return " -> ".join(
        ", ".join(map(_spelled, ends)) for ends in (model.graph.input, model.graph.output)
    )


def _spelled(value: Any) -> str:
    kind = value.type.tensor_type
    dtype = require("onnx", "onnx").helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    sizes = ", ".join(size.dim_param or str(size.dim_value) for size in kind.shape.dim)
    return f"{value.name} {'string' if dtype == 'object' else dtype} ({sizes})"


class _Positional(nn.Module):
    """ONNX inputs are a flat list, so pass the last of them on as keywords."""

    def __init__(self, module: nn.Module, keywords: list[str], of_table: bool) -> None:
        super().__init__()
        self.module, self.keywords, self.of_table = module, keywords, of_table

    def forward(self, *inputs: Tensor) -> Tensor:
        split = len(inputs) - len(self.keywords)
        named: dict[str, Any] = dict(zip(self.keywords, inputs[split:], strict=True))
        if self.of_table:
            named["features"] = Encoded(named["features"])
        return self.module(*inputs[:split], **named)


def _export(served: nn.Module, inputs: dict[str, Tensor], shapes: _Shapes) -> Any:
    with _quiet():
        return torch.onnx.export(
            served,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["probs"],
            dynamic_shapes=(tuple(shapes.values()),),
            dynamo=True,
            verbose=False,
        )


def _with_free_sizes(served: nn.Module, inputs: dict[str, Tensor], varying: list[str]) -> Any:
    """A program that takes ``varying`` at any size that the model does, if there is one."""
    shapes: _Shapes = {name: {0: "N"} for name in inputs}
    for name in varying:
        shapes[name] |= dict.fromkeys(range(1, inputs[name].ndim), torch.export.Dim.AUTO)
    try:
        program = _export(served, inputs, shapes)
        trials = _name_free_sizes(program, inputs)
        if not trials or _agrees(program, served, _resized(inputs, trials)):
            return program
        cause = "the model takes other steps at other sizes"
    except torch.onnx.OnnxExporterError:
        cause = "torch.onnx cannot export the model for other sizes"
    warnings.warn(f"The file takes only the example's sizes: {cause}", stacklevel=3)
    return None


def _name_free_sizes(program: Any, inputs: dict[str, Tensor]) -> list[_Sizes]:
    """Call them D1, D2, ... in the graph, and return other values at which to try them."""
    ranges = {str(size): r for size, r in program.exported_program.range_constraints.items()}
    graph = program.model.graph
    names: dict[str, str] = {}
    free: _Sizes = {}
    edges: set[int] = set()
    for value in graph.inputs:
        value.shape = value.shape.copy()
        for axis, size in list(enumerate(inputs[value.name].shape))[1:]:
            symbol = str(value.shape[axis])
            if (bounds := ranges.get(symbol)) is None:
                continue
            if bounds.lower == bounds.upper:
                value.shape[axis] = size
                continue
            value.shape[axis] = names.setdefault(symbol, f"D{len(names) + 1}")
            free[value.name, axis] = size
            edges |= {int(n) for n in (bounds.lower - 1, bounds.upper + 1) if 0 < n <= _LONGEST}
    trials = [dict.fromkeys(free, edge) for edge in edges]
    trials += [{axis: size + 1 for axis, size in free.items()}]
    trials += [{axis: size * 2 for axis, size in free.items()}]
    return trials if free else []


def _resized(inputs: dict[str, Tensor], trials: list[_Sizes]) -> Iterator[dict[str, Tensor]]:
    for sizes in trials:
        batch = dict(inputs)
        for (name, axis), size in sizes.items():
            places = torch.arange(size) % batch[name].shape[axis]
            batch[name] = batch[name].index_select(axis, places)
        yield batch


def _agrees(program: Any, served: nn.Module, batches: Iterator[dict[str, Tensor]]) -> bool:
    """ONNX keeps the branch that the example took, and drops the condition on its size."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    content = program.model_proto.SerializeToString()
    for batch in batches:
        try:
            with torch.no_grad():
                expected = served(*batch.values())
        except (AssertionError, IndexError, RuntimeError, ValueError):
            continue  # the model does not take this size either
        try:
            session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
            (probs,) = session.run(None, {name: rows.numpy() for name, rows in batch.items()})
            torch.testing.assert_close(torch.from_numpy(probs), expected, atol=1e-3, rtol=0)
        except Exception:  # ONNX Runtime's errors share no other base
            return False
    return True


def _inputs(
    module: Head | Calibrated, example: Tensor | Sequence[Tensor] | dict[str, Tensor] | None
) -> dict[str, Tensor]:
    if example is None:
        if isinstance(module, Calibrated):
            raise ValueError("a model is exported from an example; pass example=one_batch")
        example = torch.zeros(_ROWS, *(module.num_classes or k for k in module.task.example_shape))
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
    if head.encoding:
        notes["encoding"] = head.encoding.to_json()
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

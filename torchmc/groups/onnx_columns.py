"""An :class:`Encoding` as ONNX nodes, so that a file takes a table's raw columns."""

from typing import Any

import numpy as np

from torchmc._inputs.features import Feature
from torchmc.extras import require
from torchmc.groups.encoding import Encoding

_DOMAIN, _VERSION = "ai.onnx.ml", 4  # the first whose keys may be float64


def take_columns(model: Any, encoding: Encoding) -> None:
    """Replace the input ``features`` by an ``(N,)`` one for each column, ``features.<name>``.

    A column with any text among its levels is strings, in which a gap is empty. Any other is
    numbers, in which a gap is NaN; a date is its seconds since 1970.
    """
    onnx = require("onnx", "onnx")
    make, graph = onnx.helper, model.graph
    (matrix,) = (value for value in graph.input if value.name == "features")
    kind = matrix.type.tensor_type.elem_type
    dtype = make.tensor_dtype_to_np_dtype(kind)
    inputs, parts = {}, []
    nodes = [make.make_node("Constant", [], ["encoding.axis"], value_ints=[1])]
    for place, feature in enumerate(encoding.features):
        name, keys = f"features.{feature.name}", _keys(feature, dtype)
        given = onnx.TensorProto.STRING if keys.dtype == object else kind
        inputs[name] = make.make_tensor_value_info(name, given, ["N"])
        if feature.has_levels:
            tables = {
                "keys_tensor": keys,
                "values_tensor": np.arange(len(keys), dtype=np.int64),
                "default_tensor": np.array([-1]),
            }
            tables = {key: onnx.numpy_helper.from_array(table) for key, table in tables.items()}
            level, number = f"encoding.level{place}", f"encoding.number{place}"
            nodes.append(make.make_node("LabelEncoder", [name], [level], domain=_DOMAIN, **tables))
            nodes.append(make.make_node("Cast", [level], [name := number], to=kind))
        parts.append(f"encoding.column{place}")
        nodes.append(make.make_node("Unsqueeze", [name, "encoding.axis"], parts[-1:]))
    nodes += [make.make_node("Concat", parts, ["features"], axis=1), *graph.node]
    graph.input.remove(matrix)
    graph.input.extend(inputs.values())
    del graph.node[:]
    graph.node.extend(nodes)
    model.opset_import.append(make.make_opsetid(_DOMAIN, _VERSION))


def _keys(feature: Feature, dtype: np.dtype) -> np.ndarray:
    if any(isinstance(level, str) for level in feature.levels):
        return np.array(["" if level is None else str(level) for level in feature.levels], object)
    return np.array([np.nan if level is None else level for level in feature.levels], dtype)

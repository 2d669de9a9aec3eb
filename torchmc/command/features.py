"""Features as the command line names them, and their columns as a file holds them."""

from argparse import Namespace
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from torchmc.command.grouping import located, raw_column
from torchmc.groups.encoding import Encoded, Encoding
from torchmc.groups.table import Table
from torchmc.tables import FileColumns
from torchmc.tables.header import loose

_LEVELS = ":levels"


def feature_names(options: Namespace) -> list[str] | None:
    """The columns that were named; an empty list for all, and None if features are not wanted."""
    if options.features is None:
        if options.keep:
            raise ValueError("--keep goes with --features or --discover")
        return None
    return [name.removesuffix(_LEVELS) for name in options.features]


def read_features(
    table: FileColumns, options: Namespace, every: Sequence[str], taken: Sequence[str]
) -> Table:
    """Those that were named, or else ``every`` column but the ``taken``, which have other uses."""
    names, used = feature_names(options), set(map(loose, taken))
    if not names:
        plain = (name for name in every if not pa.types.is_nested(table.cells[name].type))
        names = [name for name in plain if loose(name) not in used]
    if not names:
        raise ValueError("the file has no other column to use as a feature")
    columns = {name: raw_column(table, name) for name in names}
    for name in (name for name in names if name + _LEVELS in options.features):
        columns[name] = columns[name].astype("category")
    return Table(pd.DataFrame(columns, copy=False))


def read_encoded(table: FileColumns, encoding: Encoding) -> Encoded:
    """The columns that a fitted head reads, as the kinds that they were then."""
    textual = {
        feature.name
        for feature in encoding.features
        if feature.kind == "date" or any(isinstance(level, str) for level in feature.levels)
    }
    columns = {name: raw_column(table, name, name not in textual) for name in encoding.columns}
    with located(table):
        return encoding(columns)

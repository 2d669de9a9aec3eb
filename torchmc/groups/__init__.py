"""Named, overlapping groups from the columns of a table."""

from torchmc.groups.columns import CellError
from torchmc.groups.definition import Groups

__all__ = ["CellError", "Groups"]

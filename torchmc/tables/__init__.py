"""Tables as people save them: read the columns that are needed, and add one without harm."""

from torchmc.tables.classes import read_labelled
from torchmc.tables.formats import open_table, read_table
from torchmc.tables.results import write_results
from torchmc.tables.table import Table, TableError

__all__ = ["Table", "TableError", "open_table", "read_labelled", "read_table", "write_results"]

"""Tables as people save them: read the columns that are needed, and add one without harm."""

from torchmc.tables.classes import read_labelled
from torchmc.tables.file_columns import FileColumns, TableError
from torchmc.tables.formats import open_table, read_table
from torchmc.tables.results import write_results

__all__ = [
    "FileColumns",
    "TableError",
    "open_table",
    "read_labelled",
    "read_table",
    "write_results",
]

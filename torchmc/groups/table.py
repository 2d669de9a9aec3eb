"""Raw columns that go through a workflow beside tensors, and are taken by row as those are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from torchmc.groups.columns import as_array
from torchmc.groups.frames import as_columns


class Table:
    """A data frame. A name gives a column, and any other index gives rows."""

    ndim = 2

    def __init__(self, columns: Any) -> None:
        import pandas as pd

        if isinstance(columns := as_columns(columns), Mapping):
            columns = {str(name): _plain(column) for name, column in columns.items()}
        self.frame = pd.DataFrame(columns, copy=False).rename(columns=str)
        self.shape = self.frame.shape

    @classmethod
    def joined(cls, parts: Sequence["Table"]) -> Self:
        import pandas as pd

        if len({frozenset(part) for part in parts}) > 1:
            raise ValueError("The features have other columns in some batches than in others.")
        return cls(pd.concat([part.frame for part in parts], ignore_index=True))

    def __contains__(self, name: object) -> bool:
        return name in self.frame

    def keys(self) -> list[str]:
        return list(self.frame)

    def __iter__(self) -> Iterator[str]:
        return iter(self.frame)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.frame[index]
        return type(self)(self.frame.iloc[_plain(index)])

    def to(self, device: object) -> Self:
        return self


def _plain(values: Any) -> Any:
    return as_array(values).copy() if isinstance(values, Tensor) else values

"""Data modules for your own table, text file or image folder."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_modules.data.base import MIN_GROUP_SHARE, GroupedDataModule, hash_rows
from lightning_modules.data.encoding import Encoder, fit_one_hot, fit_standardized, holds_numbers
from lightning_modules.data.images import ImageDataModule
from lightning_modules.data.tabular import TabularDataModule
from lightning_modules.data.texts import TextDataModule
from torchmc import Groups
from torchmc.tables import TableError, read_labelled

MAX_LEVELS = 1000  # of one feature


class FileDataModule(GroupedDataModule):
    """Rows from a file in any format that ``torchmc.tables.read_table`` reads.

    Args:
        path: The file.
        label: The column to predict or, for a multilabel model, a list of 0/1 columns.
        groups: Columns to form groups from, or the arguments of ``torchmc.Groups`` as a mapping.
            ``min_size`` is 0.5% of the rows unless given.
        classes: The label's values, in the order of their class numbers. Sorted by default, which
            makes 1, TRUE and yes the positive class.
    """

    def __init__(
        self,
        path: str,
        label: str | list[str],
        groups: list[str] | dict[str, Any],
        classes: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.label, self.classes = Path(path), label, classes
        self.grouping: dict[str, Any] = groups if isinstance(groups, dict) else {"columns": groups}

    def read_columns(self, names: Iterable[str] = (), *, others: bool = False) -> Any:
        """``read_labelled`` for the group columns, ``names`` and perhaps all others."""
        named = [*Groups(**self.grouping).columns, *names]
        rows = read_labelled(self.path, self.label, named, others=others, classes=self.classes)
        self.classes = None if self.multilabel else rows.classes
        return rows

    @property
    def num_classes(self) -> int:
        return len(self.output_names)

    @property
    def output_names(self) -> list[str]:
        _ = self.frame  # reading the file settles the classes
        return [str(name) for name in self.classes or self.label_columns]

    @cached_property
    def groups(self) -> Groups:
        """The groups, with levels and quantiles found without the test rows."""
        arguments: dict[str, Any] = {"min_size": MIN_GROUP_SHARE} | self.grouping
        return Groups(**arguments).fit(self.frame.drop(index=self.splits.test))


class Table(FileDataModule, TabularDataModule):
    """Your own table. Numbers are standardised and categories one-hot, by the training rows.

    Args:
        features: The columns that the model sees. All but the label by default.
    """

    _split_dependent = ("splits", "features", "_encoders")

    def __init__(self, features: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.named_features = features

    def read(self) -> pd.DataFrame:
        return self.read_columns(self.named_features or (), others=not self.named_features).frame

    @property
    def feature_columns(self) -> list[str]:
        return self.named_features or [
            name for name in self.frame if name not in self.label_columns
        ]

    @cached_property
    def _encoders(self) -> list[Encoder]:
        train = self.frame.iloc[self.splits.train]
        return [self._fit_encoder(train, name) for name in self.feature_columns]

    def _fit_encoder(self, train: pd.DataFrame, name: str) -> Encoder:
        if holds_numbers(self.frame[name]):
            return fit_standardized(train, name)
        levels = train[name].dropna().astype(str).nunique()
        if levels > min(MAX_LEVELS, len(train) / 2):
            problem = (
                f"{levels:,} different values are too many for a category. "
                "Leave it out by listing the columns to use as `features`"
            )
            raise TableError(self.path, problem, column=name)
        return fit_one_hot(train, name)

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The model's inputs for ``frame``, which may hold new rows."""
        return pd.concat([encode(frame) for encode in self._encoders], axis=1).astype(np.float32)

    def describe_inputs(self) -> bytes:
        return hash_rows(self.frame[self.feature_columns])


class TextFile(FileDataModule, TextDataModule):
    """Your own texts, one to a row.

    Args:
        text: The column that holds them. An empty cell is an empty text.
    """

    def __init__(self, text: str = "text", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.text = text

    def read(self) -> pd.DataFrame:
        frame = self.read_columns([self.text]).frame
        return frame.assign(**{self.text: frame[self.text].astype("string").fillna("")})


class ImageFolder(FileDataModule, ImageDataModule):
    """Your own images, listed with their labels and group columns in the file ``path``.

    Args:
        image: The column of file names.
        folder: What the names are relative to. The file's own folder by default.
        size: Each image is cropped to its central square and resized to this many pixels.
    """

    def __init__(
        self, image: str = "image", folder: str | None = None, size: int = 224, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.image, self.size = image, size
        self.folder = Path(folder or self.path.parent)

    def read(self) -> pd.DataFrame:
        rows = self.read_columns([self.image])
        paths = [self.folder / str(name).replace("\\", "/") for name in rows.frame[self.image]]
        present = np.array([path.is_file() for path in paths])
        rows.require(self.image, present, f"the name of a file in {self.folder}")
        return rows.frame.assign(**{self.image: [str(path.resolve()) for path in paths]})

"""Data modules for your own table, text file or image folder."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_modules.data.base import MIN_GROUP_SHARE, GroupedDataModule, hash_rows
from lightning_modules.data.images import ImageDataModule
from lightning_modules.data.tabular import TabularDataModule
from lightning_modules.data.texts import TextDataModule
from torchmc import Groups
from torchmc.groups.columns import Column, Level, as_level
from torchmc.tables import TableError, open_table, read_table
from torchmc.tables.header import locate, loose

MAX_LEVELS = 1000  # of one feature


class FileDataModule(GroupedDataModule):
    """Rows from a CSV, TSV, Parquet, JSON Lines or Excel file.

    Args:
        path: The file.
        label: The column to predict.
        groups: Columns to form groups from, or the arguments of ``torchmc.Groups`` as a mapping.
            ``min_size`` is 0.5% of the rows unless given.
        classes: The label's values, in the order of their class numbers. Sorted by default, which
            makes 1, TRUE and yes the positive class.
    """

    def __init__(
        self,
        path: str,
        label: str,
        groups: list[str] | dict[str, Any],
        classes: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.label, self.classes = Path(path), label, classes
        self.grouping: dict[str, Any] = groups if isinstance(groups, dict) else {"columns": groups}

    def read_columns(self, names: Iterable[str] = (), *, others: bool = False) -> pd.DataFrame:
        """The label, the group columns, ``names`` and perhaps all others, spelled as asked for."""
        named: list[str] = []
        for argument in ("columns", "levels", "ranges", "quantiles"):
            named += self.grouping.get(argument, ())
        if conditions := self.grouping.get("conditions"):
            named += Groups(conditions=conditions).columns
        if loose(self.label) in map(loose, named):
            raise ValueError(
                f"The label {self.label!r} cannot define a group: a head would see it."
            )
        named += [self.label, *names]
        if others:
            spelling = {loose(name): name for name in named}
            header = locate(self.path, open_table(self.path, [self.label]).header, ())
            # A column without a name is the row numbers that pandas wrote.
            named = [
                spelling.get(loose(c), c) for c in header if not c.startswith("Unnamed: ")
            ] + named
        frame = read_table(self.path, list(dict.fromkeys(named)))
        return frame.assign(**{self.label: self._class_numbers(frame)})

    def _class_numbers(self, frame: pd.DataFrame) -> np.ndarray:
        column = Column({self.label: frame[self.label].astype(object)}, self.label)
        levels = [_class_name(level) for level in column.levels]
        found = {level for level in levels if isinstance(level, int | str)}
        self.classes = self.classes or sorted(found, key=lambda name: (isinstance(name, str), name))
        numbers = {_class_name(as_level(name)): number for number, name in enumerate(self.classes)}
        target = np.array([numbers.get(level, -1) for level in levels])[column.data]
        if (target < 0).any():
            expected = f"a class, such as {', '.join(map(repr, self.classes[:5])) or '0 or 1'}"
            open_table(self.path, [self.label]).require(self.label, target >= 0, expected)
        if not 2 <= len(found) <= len(frame) / 2:
            problem = f"a label cannot have {len(found):,} classes in {len(frame):,} rows"
            raise TableError(self.path, problem, column=self.label)
        return target

    @property
    def num_classes(self) -> int:
        _ = self.frame  # reading the file settles the classes
        return len(self.classes or ())

    @cached_property
    def groups(self) -> Groups:
        """The groups, with levels and quantiles found without the test rows."""
        arguments: dict[str, Any] = {"min_size": MIN_GROUP_SHARE} | self.grouping
        return Groups(**arguments).fit(self.frame.drop(index=self.splits.test))


def _class_name(level: Level) -> Level:
    return level.casefold() if isinstance(level, str) else level


class Table(FileDataModule, TabularDataModule):
    """Your own table. Numbers are standardised and categories one-hot, by the training rows.

    Args:
        features: The columns that the model sees. All but the label by default.
    """

    _split_dependent = ("splits", "features", "_encoders")

    def __init__(self, features: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if loose(self.label) in map(loose, features or ()):
            raise ValueError(f"The label {self.label!r} cannot be one of the features.")
        self.named_features = features

    def read(self) -> pd.DataFrame:
        return self.read_columns(self.named_features or (), others=not self.named_features)

    @property
    def feature_columns(self) -> list[str]:
        return self.named_features or [c for c in self.frame if loose(c) != loose(self.label)]

    @cached_property
    def _encoders(self) -> dict[str, Groups | tuple[float, float, bool]]:
        """For each feature its levels, or else its mean, its deviation and whether it has gaps."""
        train = self.frame.iloc[self.splits.train]
        encoders: dict[str, Groups | tuple[float, float, bool]] = {}
        for name in self.feature_columns:
            if Column(self.frame, name).is_numeric():
                values = _finite_numbers(train, name)
                encoders[name] = values.mean(), values.std(ddof=0) or 1.0, values.hasnans
            elif train[name].nunique() > min(MAX_LEVELS, len(train) / 2):
                problem = (
                    f"{train[name].nunique():,} different values are too many for a category. "
                    "Leave it out by listing the columns to use as `features`"
                )
                raise TableError(self.path, problem, column=name)
            else:
                encoders[name] = Groups(levels=[name]).fit(train)
        return encoders

    def encode(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The model's inputs for ``frame``, which may hold new rows."""
        parts = []
        for name, encoder in self._encoders.items():
            if isinstance(encoder, Groups):
                parts.append(pd.DataFrame(encoder(frame).numpy(), columns=encoder.names))
                continue
            mean, deviation, has_gaps = encoder
            values = _finite_numbers(frame, name)
            parts.append(((values - mean) / deviation).fillna(0))
            if has_gaps:
                parts.append(values.isna().rename(f"{name} is missing"))
        return pd.concat(parts, axis=1).astype(np.float32)

    def describe_inputs(self) -> bytes:
        return hash_rows(self.frame[self.feature_columns])


def _finite_numbers(frame: pd.DataFrame, name: str) -> pd.Series:
    values = pd.Series(Column(frame, name).as_numbers(), dtype=float, name=name)
    return values.where(np.isfinite(values))


class TextFile(FileDataModule, TextDataModule):
    """Your own texts, one to a row.

    Args:
        text: The column that holds them. An empty cell is an empty text.
    """

    def __init__(self, text: str = "text", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.text = text

    def read(self) -> pd.DataFrame:
        frame = self.read_columns([self.text])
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
        frame = self.read_columns([self.image])
        paths = [self.folder / str(name).replace("\\", "/") for name in frame[self.image]]
        present = np.array([path.is_file() for path in paths])
        if not present.all():
            expected = f"the name of a file in {self.folder}"
            open_table(self.path, [self.image]).require(self.image, present, expected)
        return frame.assign(**{self.image: [str(path.resolve()) for path in paths]})

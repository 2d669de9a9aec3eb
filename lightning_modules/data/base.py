"""What every data module shares: groups, the four splits and their loaders."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from importlib.resources import files
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import yaml
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_modules.data.splits import Splits, draw, four_way_split
from torchmc import Groups

MIN_GROUP_SHARE = 0.005
TABLE_SCORING_BATCH = 4096

GroupedBatch = tuple[Tensor | list[str], Tensor, Tensor]
InputReader = Callable[[np.ndarray], Tensor | list[str]]


def hash_rows(frame: pd.DataFrame) -> bytes:
    return pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes()


class GroupedDataModule(LightningDataModule, ABC):
    """Labelled rows in overlapping groups, served as batches ``(inputs, target, groups)``.

    Args:
        batch_size: Rows in a batch. A table's held-out rows come 4,096 at a time.
        calibration_fraction: The share of training rows kept from the model to fit a head.
        split_seed: Picks the validation rows. The test rows never change.
        max_rows: Use a random subset of this size, for a quick run.
        num_workers: Processes that load batches.
    """

    name: str  # the dataset's folder, and its entry in groups.yaml
    label: str | list[str] = "label"  # a list makes it multilabel
    is_table = False
    num_features: int | None = None
    vocabulary: list[str] | None = None
    _split_dependent: tuple[str, ...] = ("splits",)

    def __init__(
        self,
        batch_size: int = 64,
        calibration_fraction: float = 0.4,
        split_seed: int = 15,
        max_rows: int | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.calibration_fraction = calibration_fraction
        self.split_seed = split_seed
        self.max_rows = max_rows
        self.num_workers = num_workers

    @abstractmethod
    def read(self) -> pd.DataFrame:
        """All rows, with class numbers in the column ``self.label``, or 0/1 in each of several."""

    @property
    @abstractmethod
    def inputs(self) -> InputReader:
        """``inputs(rows)`` is what the model sees of these rows.

        Loader workers are sent this function, so it should hold arrays and not the module.
        """

    @abstractmethod
    def describe_inputs(self) -> bytes:
        """Bytes that change whenever the inputs do."""

    @cached_property
    def frame(self) -> pd.DataFrame:
        frame = self.read()
        if self.max_rows is not None and self.max_rows < len(frame):
            frame = frame.iloc[draw(np.arange(len(frame)), self.max_rows, seed=0)[0]]
        return frame.reset_index(drop=True)

    @cached_property
    def target(self) -> Tensor:
        return torch.tensor(self.frame[self.label].to_numpy(np.int64))

    @cached_property
    def groups(self) -> Groups:
        """The dataset's groups that hold more than 0.5% of its rows."""
        declared = yaml.safe_load((files(__package__) / "groups.yaml").read_bytes())[self.name]
        sizes = Groups(conditions=declared)(self.frame).sum(0).tolist()
        least = MIN_GROUP_SHARE * len(self.frame)
        kept = [name for name, size in zip(declared, sizes, strict=True) if size > least]
        return Groups(conditions={name: declared[name] for name in kept})

    @cached_property
    def membership(self) -> Tensor:
        """``(N, G)`` booleans."""
        return self.groups(self.frame)

    @property
    def multilabel(self) -> bool:
        return not isinstance(self.label, str)

    @property
    def label_columns(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label

    @property
    def output_names(self) -> list[str] | None:
        """Of the labels or classes, if they have any but their numbers."""
        return self.label_columns if self.multilabel else None

    @property
    def num_classes(self) -> int:
        return len(self.label) if self.multilabel else max(int(self.target.max()) + 1, 2)

    @cached_property
    def splits(self) -> Splits:
        return four_way_split(len(self.frame), self.calibration_fraction, self.split_seed)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the inputs and labels, which is all that a base model depends on."""
        return hashlib.sha256(self.describe_inputs() + self.target.numpy().tobytes()).hexdigest()

    def resplit(self, calibration_fraction: float, split_seed: int) -> Self:
        """The same rows, not read again, divided another way."""
        _ = self.target, self.membership  # computed first, so that the copies share them
        other = copy.copy(self)
        other.calibration_fraction, other.split_seed = calibration_fraction, split_seed
        for name in self._split_dependent:
            vars(other).pop(name, None)
        return other

    def __getstate__(self) -> dict[str, Any]:
        # A subclass's `inputs` may be a method, which takes the module along to a worker.
        return vars(self) | {"trainer": None}

    def train_dataloader(self) -> DataLoader[GroupedBatch]:
        return self.loader("train")

    def calibration_dataloader(self) -> DataLoader[GroupedBatch]:
        return self.loader("calibration")

    def val_dataloader(self) -> DataLoader[GroupedBatch]:
        return self.loader("validation")

    def test_dataloader(self) -> DataLoader[GroupedBatch]:
        return self.loader("test")

    def rows_of(self, split: str) -> np.ndarray:
        """The ``train``, ``calibration``, ``validation`` or ``test`` rows; an error if none."""
        rows = getattr(self.splits, split)
        if len(rows) == 0:
            raise ValueError(
                f"calibration_fraction={self.calibration_fraction} leaves no {split} rows."
            )
        return rows

    def loader(self, split: str) -> DataLoader[GroupedBatch]:
        """Batches of one split."""
        rows = self.rows_of(split)
        # A table's rows are small, so many can be scored at once.
        size = TABLE_SCORING_BATCH if self.is_table and split != "train" else self.batch_size
        return DataLoader(
            _SplitDataset(self.inputs, self.target, self.membership, rows),
            batch_size=min(size, len(rows)),
            shuffle=split == "train",
            drop_last=split == "train",
            collate_fn=tuple,
            num_workers=self.num_workers,
        )


class _SplitDataset(Dataset[Any]):
    """Indexes a whole batch at once; row by row, loading would cost more than an MLP's step."""

    def __init__(
        self, inputs: InputReader, target: Tensor, groups: Tensor, rows: np.ndarray
    ) -> None:
        self.inputs, self.target, self.groups, self.rows = inputs, target, groups, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> tuple[Any, ...]:
        return tuple(part[0] for part in self.__getitems__([position]))

    def __getitems__(self, positions: list[int]) -> GroupedBatch:
        rows = self.rows[positions]
        return self.inputs(rows), self.target[rows], self.groups[rows]

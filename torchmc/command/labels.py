"""What the label column of a file means."""

import re
from argparse import Namespace
from itertools import chain, takewhile

import numpy as np
import torch
from torch import Tensor

from torchmc.groups.columns import NO_NUMBER, Level
from torchmc.tables import FileColumns, TableError
from torchmc.tables.classes import class_name, class_numbers, distinct_labels
from torchmc.tables.numbers import numbers

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n"), 0.0),
}


def read_target(table: FileColumns, options: Namespace) -> Tensor:
    """Read the labels ``(N,)``: in [0, 1] for one score column, and else the class's index."""
    name = options.label
    if len(options.score) > 1:
        if options.positive is not None:
            raise ValueError("--positive goes with one score column; with several, use --classes")
        return torch.from_numpy(_class_indices(table, name, options.score, options.classes))
    if options.classes:
        raise ValueError("--classes goes with several score columns; with one, use --positive")
    if options.positive is not None:
        return torch.from_numpy(_is_positive(table, name, options.positive))
    target = numbers(table, name)
    if np.isnan(target).any():
        levels, codes = _levels(table, name)
        words = np.array([_WORDS.get(str(level).lower(), np.nan) for level in levels])
        target = np.where(np.isnan(target), words[codes], target)
    expected = "0/1, TRUE/FALSE, yes/no or a share; name any other positive label with --positive"
    table.require(name, (target >= 0) & (target <= 1), expected)
    return torch.from_numpy(target)


def missing_labels(table: FileColumns, options: Namespace) -> np.ndarray:
    """``(N,)`` which labels are blank, or a mark such as NA that names no class."""
    if not np.isnan(numbers(table, options.label)).any():
        return np.zeros(len(table.rows), bool)
    levels, codes = _levels(table, options.label)
    named = [options.positive, *options.classes, *chain(*_namings(options.score))]
    # Beside --positive, a word such as "none" or "-" may well be the other label.
    marks = {class_name(mark) for mark in NO_NUMBER} - set(map(class_name, named))
    others = {class_name(level) for level in levels} - {None, class_name(options.positive)}
    if options.positive is not None and len(others) == 1:
        marks &= {"na", "n/a", "#n/a", "nan", "null", "\\n"}
    return np.array([level is None or class_name(level) in marks for level in levels])[codes]


def _levels(table: FileColumns, name: str) -> tuple[list[Level], np.ndarray]:
    return distinct_labels(table.path, name, table.cells[name])


def _is_positive(table: FileColumns, name: str, positive: str) -> np.ndarray:
    levels, codes = _levels(table, name)
    spelled = [class_name(level) for level in levels]
    if class_name(positive) not in spelled:
        problem = f"no label is {positive!r}; the first few are {levels[:5]}"
        raise TableError(table.path, problem, column=name)
    is_positive = np.array([label == class_name(positive) for label in spelled])
    # The commonest other label is the negative one. A third is a slip, or a missing label.
    sizes = np.bincount(codes) * ~is_positive * [level is not None for level in levels]
    negative = spelled[sizes.argmax()] if sizes.any() else class_name(positive)
    known = is_positive | [label == negative for label in spelled]
    table.require(name, known[codes], f"{positive!r} or one other label, here {negative!r}")
    return is_positive[codes].astype(float)


def _class_indices(
    table: FileColumns, name: str, scores: list[str], classes: list[str]
) -> np.ndarray:
    if classes and len(classes) != len(scores):
        raise ValueError(f"--classes names {len(classes)} labels for {len(scores)} score columns")
    levels, codes = _levels(table, name)
    spelled = [class_name(level) for level in levels]
    namings = [classes] if classes else _namings(scores)
    labels = max(namings, key=lambda naming: len(set(map(class_name, naming)) & set(spelled)))
    if len(set(map(class_name, labels))) < len(scores):
        raise ValueError(f"two score columns stand for the same class: {labels}")
    indices = class_numbers(levels, labels)[codes]
    expected = f"one of the classes {', '.join(labels):.200}; name others with --classes"
    table.require(name, indices >= 0, expected)
    return indices


def _namings(scores: list[str]) -> list[list[str]]:
    """The classes that columns may stand for: their names, with or without a shared prefix."""
    start = "".join(c[0] for c in takewhile(lambda c: len(set(c)) == 1, zip(*scores, strict=False)))
    # In p_cat and p_cow the prefix is "p_"; in p0 and p1 it is "p".
    prefixes = ("", re.sub(r"[^\W_]*$", "", start), start.rstrip("0123456789"))
    return [[score.removeprefix(prefix) for score in scores] for prefix in prefixes]

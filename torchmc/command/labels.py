"""What the label columns of a file mean."""

import re
from argparse import Namespace
from itertools import chain, product, takewhile

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.batch import IGNORED
from torchmc.groups.columns import NO_NUMBER, Level
from torchmc.tables import FileColumns, TableError
from torchmc.tables.classes import class_name, class_numbers, distinct_labels, numbers_or_words
from torchmc.tables.header import loose
from torchmc.tables.numbers import numbers


def read_target(table: FileColumns, options: Namespace) -> tuple[Tensor, list[str] | None]:
    """``(N,)`` labels: in [0, 1] for one score column, or else class numbers, with their names."""
    (name,) = options.label
    if len(options.score) == 1:
        return binary_labels(table, name, options), None
    if options.positive is not None:
        raise ValueError("--positive goes with one score column; with several, use --classes")
    indices, classes = _class_indices(table, name, options.score, options.classes)
    return torch.from_numpy(indices), classes


def in_order_of_scores(labels: list[str], scores: list[str]) -> list[str]:
    """Labels are paired with scores by name, as in p_cat and cat, or else in order."""
    if len(labels) != len(scores):
        raise ValueError(f"--label names {len(labels)} columns for {len(scores)} score columns")
    if len(set(map(loose, labels))) < len(labels):
        raise ValueError("--label names a column twice")
    for of_scores, of_labels in product(_namings(scores), _namings(labels)):
        by_name = dict(zip(map(loose, of_labels), labels, strict=True))
        if sorted(by_name) == sorted(map(loose, of_scores)):
            return [by_name[loose(name)] for name in of_scores]
    return labels


def binary_labels(table: FileColumns, name: str, options: Namespace) -> Tensor:
    if options.classes:
        raise ValueError("--classes goes with several score columns; with one, use --positive")
    if options.positive is not None:
        return torch.from_numpy(_is_positive(table, name, options.positive))
    target = numbers_or_words(table, name)
    expected = "0/1, TRUE/FALSE, yes/no or a share; name any other positive label with --positive"
    table.require(name, (target >= 0) & (target <= 1), expected)
    return torch.from_numpy(target)


def ignored_labels(table: FileColumns, name: str, options: Namespace) -> np.ndarray:
    """``(N,)`` which labels are -100 or ``--ignore-index``. A class may be called -100."""
    named = map(class_name, [options.positive, *options.classes])
    return np.isin(
        numbers(table, name), list({IGNORED} - {*named} | {options.ignore_index} - {None})
    )


def missing_labels(table: FileColumns, name: str, options: Namespace) -> np.ndarray:
    """``(N,)`` which labels are blank, or a mark such as NA that names no class."""
    if not np.isnan(numbers(table, name)).any():
        return np.zeros(len(table.rows), bool)
    levels, codes = _levels(table, name)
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
) -> tuple[np.ndarray, list[str]]:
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
    return indices, list(labels)


def _namings(scores: list[str]) -> list[list[str]]:
    """The classes that columns may stand for: their names, with or without a shared prefix."""
    start = "".join(c[0] for c in takewhile(lambda c: len(set(c)) == 1, zip(*scores, strict=False)))
    # In p_cat and p_cow the prefix is "p_"; in p0 and p1 it is "p".
    prefixes = ("", re.sub(r"[^\W_]*$", "", start), start.rstrip("0123456789"))
    return [[score.removeprefix(prefix) for score in scores] for prefix in prefixes]

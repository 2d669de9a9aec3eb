"""Recognise training rows by their values, where a loader cannot say which examples it gives."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmc._workflow import ranks

_MOST_ROWS, _MOST_BYTES = 4096, 2**28
_FEWEST_DISTINCT = 20


class Witnesses:
    """Hashes of the first rows of a fit. Later batches cost nothing."""

    def __init__(self) -> None:
        self.rows: list[bytes] = []
        self.complete = False
        self._bytes = 0

    def add(self, batch: Any) -> None:
        if not self.complete:
            rows = _rows(batch)
            self.rows += map(_hashed, rows)
            self._bytes += sum(map(len, rows))
            self.complete = not rows or len(self.rows) >= _MOST_ROWS or self._bytes >= _MOST_BYTES


class Lookout:
    """Watches one pass for the witnesses of all ranks. Every rank must make one and ask it."""

    def __init__(self, witnesses: list[bytes], drops_rows: bool) -> None:
        self._lists = [
            rows for rows in ranks.share(witnesses) if len(set(rows)) >= _FEWEST_DISTINCT
        ]
        self._wanted = {row for rows in self._lists for row in rows}
        self._drops_rows = drops_rows
        self._first: list[bytes] = []
        self._met: Counter[bytes] = Counter()

    def add(self, batch: Any) -> None:
        if self._wanted:
            rows = list(map(_hashed, _rows(batch)))
            self._met.update(row for row in rows if row in self._wanted)
            if len(self._first) < max(map(len, self._lists)):
                self._first += rows

    def saw_training_rows(self) -> bool:
        """Whether the witnesses came back in their order, or else all of them, most just once.

        Held-out rows can equal training rows, as they do where features take few values. But in
        a fresh sample no value has a chance above about 1/e of turning up exactly once.
        """
        in_order = any(self._first[: len(rows)] == rows for rows in self._lists)
        met: Counter[bytes] = Counter()
        for replayed, counts in ranks.share((in_order, self._met)):
            in_order |= replayed
            met |= counts  # the largest count, since every rank may have read the whole stream
        all_met = len(met) == len(self._wanted) or self._drops_rows
        once = sum(times == 1 for times in met.values())
        return in_order or (all_met and once > 0.9 * len(self._wanted))


def _hashed(row: bytes) -> bytes:
    return hashlib.sha256(row).digest()[:16]


def _rows(batch: Any) -> list[bytes]:
    """Each row's values, or nothing if a part of the batch cannot be read row by row."""
    try:
        return [b"".join(cells) for cells in zip(*_columns(batch), strict=True)]
    except (TypeError, ValueError):
        return []


def _columns(part: Any) -> Iterator[list[bytes]]:
    if isinstance(part, Mapping):
        part = list(part.values())
    if type(part) is Tensor and part.layout == torch.strided and not part.is_nested:
        if part.ndim and part.numel():
            flat = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part.detach())
            yield [row.tobytes() for row in flat.view(len(part), -1).view(torch.uint8).numpy()]
    elif not isinstance(part, list | tuple):
        raise TypeError(type(part))
    elif part and all(isinstance(cell, str) for cell in part):
        yield [repr(cell).encode() for cell in part]
    else:
        for each in part:
            yield from _columns(each)

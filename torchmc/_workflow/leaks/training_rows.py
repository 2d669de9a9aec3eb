"""Remember what a model was trained on, and know those examples again."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch

from torchmc._workflow.leaks import listing
from torchmc._workflow.leaks.witnesses import Witnesses

_MOST_BYTES_TO_HASH = 2**30


@dataclass
class _Part:
    """The examples that one training loader took from one home."""

    home: Callable[[], object]
    places: np.ndarray
    exact: bool  # otherwise its sampler took some of these places, and does not say which
    contents: str | None  # stands for the home in another process


@dataclass
class TrainingRows:
    """The examples of one fit. Nothing here keeps its data alive."""

    parts: list[_Part] = field(default_factory=list)
    samplers: list[tuple[Callable[[], object], Callable[[], object], object]] = field(
        default_factory=list
    )
    witnesses: Witnesses = field(default_factory=Witnesses)

    @classmethod
    def of(cls, loaders: list[Any], *, in_worker: bool) -> "TrainingRows":
        noted, all_listed = cls(), True
        for loader in loaders:
            examples, exact = listing.examples_of(loader)
            all_listed &= exact
            for home, places, holder in examples:
                contents = _contents(holder) if in_worker else None
                noted.parts.append(_Part(_weakly(home, loader), places, exact, contents))
            if not exact and (sampler := listing.sampler_of(loader)) is not None:
                with suppress(TypeError):  # not every object can be referred to weakly
                    settings = listing.settings_of(sampler, loader.dataset)
                    noted.samplers.append((ref(sampler), _weakly(loader.dataset, loader), settings))
        noted.witnesses.complete = all_listed and not in_worker
        return noted

    def __getstate__(self) -> dict[str, Any]:
        """Only what is known by its values means anything in another process."""
        parts = [_Part(_gone, p.places, p.exact, p.contents) for p in self.parts if p.contents]
        return {"parts": parts, "samplers": [], "witnesses": self.witnesses}

    def count_in(self, loaders: list[Any]) -> int:
        """How many examples that ``loaders`` are known to give were in the fit's loaders."""
        count = 0
        for loader in loaders:
            examples, exact = listing.examples_of(loader)
            count += sum(int(self._has(each).sum()) for each in examples) if exact else 0
        return count

    def surely_meet(self, loaders: list[Any]) -> bool:
        """Whether examples are shared even though a sampler does not say which it takes."""
        offered: list[listing.Examples] = []
        for loader in loaders:
            examples, exact = listing.examples_of(loader)
            if exact:
                offered += examples
            elif self._has_sampler(loader) or (
                examples and all(self._has(each).all() for each in examples)
            ):
                return True
        unsure = [part for part in self.parts if not part.exact]
        return bool(unsure) and all(
            _among(part.places, [each.places for each in offered if _is_in(each, part)]).all()
            for part in unsure
        )

    def _has(self, examples: listing.Examples) -> np.ndarray:
        seen = [part.places for part in self.parts if part.exact and _is_in(examples, part)]
        return _among(examples.places, seen)

    def _has_sampler(self, loader: Any) -> bool:
        now = listing.sampler_of(loader)
        return now is not None and any(
            sampler() is now
            and dataset() is loader.dataset
            and settings == listing.settings_of(now, loader.dataset)
            for sampler, dataset, settings in self.samplers
        )


last_fit: WeakKeyDictionary[object, TrainingRows] = WeakKeyDictionary()  # by model


def _among(places: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
    return np.isin(places, np.concatenate(others) if others else [])


def _is_in(examples: listing.Examples, part: _Part) -> bool:
    return part.home() is examples.home or (
        part.contents is not None and part.contents == _contents(examples.holder)
    )


def _contents(dataset: Any) -> str | None:
    """A hash of all the memory behind a ``TensorDataset``, which its slices share."""
    if type(dataset) is not torch.utils.data.TensorDataset:
        return None
    if any(tensor.layout != torch.strided for tensor in dataset.tensors):
        return None
    storages = [tensor.untyped_storage() for tensor in dataset.tensors]
    if sum(storage.nbytes() for storage in storages) > _MOST_BYTES_TO_HASH:
        return None
    digest = hashlib.sha256()
    for storage in storages:
        digest.update(torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy().data)
    return digest.hexdigest()


def _gone() -> None:
    return None


def _weakly(home: object, loader: Any) -> Callable[[], object]:
    try:
        return ref(home)
    except TypeError:  # a list, which can be found only if it is the loader's own dataset
        through = ref(loader) if loader.dataset is home else _gone
        return lambda: getattr(through(), "dataset", None)

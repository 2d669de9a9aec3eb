"""List a loader's examples without reading them or running its sampler."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
from torch import Generator, Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

_MOST_EXAMPLES = 50_000_000
_GENERATORS = (Generator, np.random.Generator, np.random.RandomState, random.Random)


class Examples(NamedTuple):
    """Places in a home, which is a dataset or a tensor's memory, and the dataset that reads it."""

    home: object
    places: np.ndarray
    holder: object


def sampler_of(loader: Any) -> Any:
    """What chooses the loader's examples. A stream, or another kind of loader, has None."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    if type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's, around the user's
        return next(
            (held for held in vars(sampler.dataset).values() if isinstance(held, Iterable)), None
        )
    return sampler


def examples_of(loader: Any) -> tuple[list[Examples], bool]:
    """The loader's examples and True; or those its sampler has to choose from, and False."""
    if (sampler := sampler_of(loader)) is None:
        return [], False
    places = _as_places(_indices(sampler))
    exact = places is not None
    if not exact:
        places = _as_places(range(length_hint(loader.dataset)))
    examples = [] if places is None else list(_of_dataset(loader.dataset, places))
    # A part that could not be followed may hold whatever the sampler takes.
    if places is None or sum(len(each.places) for each in examples) < len(places):
        return (examples if exact else []), False
    return examples, exact


def settings_of(sampler: Any, dataset: Any) -> object:
    """Equal at two times only if nothing but chance has changed what the sampler draws."""

    def frozen(value: Any, depth: int) -> object:
        if value is None or isinstance(value, int | float | str | range | np.generic):
            return value
        if value is dataset or isinstance(value, _GENERATORS):
            return id(value)
        if depth < 6:  # a sampler may refer to itself
            if isinstance(value, Tensor) and not value.is_sparse:
                value = value.cpu().double().numpy(force=True)
            if isinstance(value, np.ndarray):
                return hash(value.tobytes())
            if isinstance(value, Mapping):
                return frozen(list(value.items()), depth)
            if isinstance(value, list | tuple | set):
                return [frozen(each, depth + 1) for each in value]
            if value is sampler or isinstance(value, Sampler):
                return frozen(getattr(value, "__dict__", object()), depth + 1)
        return object()  # an iterator, a Trainer or the like may have moved on unseen

    return frozen(sampler, 0)


def _indices(sampler: Any) -> Any:
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0]
    if type(sampler) is list and all(type(batch) is list for batch in sampler):
        return [index for batch in sampler for index in batch]
    return sampler.indices if type(sampler) is SubsetRandomSampler else sampler


def _as_places(indices: Any) -> np.ndarray | None:
    """A list of whole numbers as an array. A dataset may also have other keys, or no end."""
    indices = indices.numpy(force=True) if isinstance(indices, Tensor) else indices
    if not isinstance(indices, Sequence | np.ndarray) or not 0 < len(indices) <= _MOST_EXAMPLES:
        return None
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.array(indices, np.int64) if isinstance(indices[0], Integral) else None


def _of_dataset(dataset: Any, places: np.ndarray) -> Iterator[Examples]:
    if isinstance(dataset, Subset):
        if (indices := _as_places(dataset.indices)) is not None:
            yield from _of_dataset(dataset.dataset, indices[places])
    elif isinstance(dataset, ConcatDataset):
        for part, stop in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = stop - len(part)  # type: ignore[arg-type]
            yield from _of_dataset(part, places[(places >= start) & (places < stop)] - start)
    elif type(dataset) is TensorDataset and dataset.tensors[0].stride(0):
        inputs = dataset.tensors[0]
        offsets = int(inputs.storage_offset()) + places * inputs.stride(0)
        yield Examples(inputs.untyped_storage(), offsets, dataset)
    else:
        yield Examples(dataset, places, dataset)

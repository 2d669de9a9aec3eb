"""Recognise, without reading them, a loader's examples as ones that the model was trained on."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from torchmc._integrations.lightning.epoch import flattened

_MOST_EXAMPLES = 50_000_000

# What holds some examples, and their places in it.
_Examples = tuple[object, np.ndarray]

# For each model, the examples of its last fit. Nothing here keeps a model or its data alive.
_trained: WeakKeyDictionary[object, list[tuple[Callable[[], object], np.ndarray]]]
_trained = WeakKeyDictionary()


def note_training(model: object, loaders: Any) -> None:
    _trained[model] = [
        (_weakly(home, loader), places)
        for loader in flattened(loaders)
        for home, places in _of_loader(loader)
    ]


def count_trained_on(model: object, loaders: Any) -> int:
    """How many examples of ``loaders`` were surely in the model's last fit in this process.

    Splits of one dataset are told apart by their indices, and tensors by their memory.
    """
    count = 0
    for home, places in (part for loader in flattened(loaders) for part in _of_loader(loader)):
        seen = [others for other_home, others in _trained.get(model, ()) if other_home() is home]
        count += int(np.isin(places, np.concatenate(seen)).sum()) if seen else 0
    return count


def _weakly(home: object, loader: Any) -> Callable[[], object]:
    try:
        return ref(home)
    except TypeError:  # a list, which can be found only if it is the loader's own dataset
        through = ref(loader) if loader.dataset is home else lambda: None
        return lambda: getattr(through(), "dataset", None)


def _of_loader(loader: Any) -> Iterator[_Examples]:
    # Of a stream, or of another kind of loader or sampler, nothing is sure.
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    if type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's, around the user's
        sampler = getattr(sampler.dataset, "_sampler", None)
    if type(sampler) in (SequentialSampler, RandomSampler):
        sampler = range(len(sampler.data_source))
    elif type(sampler) is DistributedSampler:
        sampler = range(len(sampler.dataset))  # type: ignore[arg-type]
    places = _as_places(sampler.indices if type(sampler) is SubsetRandomSampler else sampler)
    if places is not None:
        yield from _of_dataset(loader.dataset, places)


def _as_places(indices: Any) -> np.ndarray | None:
    """A list of whole numbers as an array. A dataset may also have other keys, or no end."""
    indices = indices.numpy(force=True) if isinstance(indices, Tensor) else indices
    if not isinstance(indices, Sequence | np.ndarray) or not 0 < len(indices) <= _MOST_EXAMPLES:
        return None
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.array(indices, np.int64) if isinstance(indices[0], Integral) else None


def _of_dataset(dataset: Any, places: np.ndarray) -> Iterator[_Examples]:
    if isinstance(dataset, Subset):
        if (indices := _as_places(dataset.indices)) is not None:
            yield from _of_dataset(dataset.dataset, indices[places])
    elif isinstance(dataset, ConcatDataset):
        for part, stop in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = stop - len(part)  # type: ignore[arg-type]
            yield from _of_dataset(part, places[(places >= start) & (places < stop)] - start)
    elif type(dataset) is TensorDataset and dataset.tensors[0].stride(0):
        inputs = dataset.tensors[0]
        yield inputs.untyped_storage(), int(inputs.storage_offset()) + places * inputs.stride(0)
    else:
        yield dataset, places

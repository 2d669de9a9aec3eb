"""Recognise, without reading them, a loader's examples as ones that the model was trained on."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from torch.utils.data import (
    ConcatDataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from torchmc._integrations.lightning.epoch import flattened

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
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return  # a stream may give new examples on every pass
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler or loader.sampler)
    if type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's, around the user's
        sampler = getattr(sampler.dataset, "_sampler", None)
    if isinstance(sampler, SubsetRandomSampler):
        sampler = sampler.indices
    if isinstance(sampler, Sequence | np.ndarray) and np.ndim(sampler) == 1:
        yield from _of_dataset(dataset, np.asarray(sampler, dtype=np.int64))
    elif type(sampler).__name__ in ("SequentialSampler", "RandomSampler", "DistributedSampler"):
        yield from _of_dataset(dataset, np.arange(len(dataset)))  # type: ignore[arg-type]


def _of_dataset(dataset: Any, places: np.ndarray) -> Iterator[_Examples]:
    if isinstance(dataset, Subset):
        yield from _of_dataset(dataset.dataset, np.asarray(dataset.indices, dtype=np.int64)[places])
    elif isinstance(dataset, ConcatDataset):
        for part, stop in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = stop - len(part)  # type: ignore[arg-type]
            yield from _of_dataset(part, places[(places >= start) & (places < stop)] - start)
    elif type(dataset) is TensorDataset and dataset.tensors[0].stride(0):
        inputs = dataset.tensors[0]
        yield inputs.untyped_storage(), int(inputs.storage_offset()) + places * inputs.stride(0)
    else:
        yield dataset, places

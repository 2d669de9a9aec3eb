"""What a loader's workers are sent, and what a batch costs."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from lightning_modules import data as datasets

MODULES = sorted(set(datasets.__all__) - {"GroupedDataModule"})
SETTINGS = {
    "Simulated": {"calibration_fraction": 0.4},
    "Table": {"path": "table.csv", "label": "outcome", "groups": ["sex"]},
    "TextFile": {"path": "table.csv", "text": "region", "label": "outcome", "groups": ["sex"]},
    "ImageFolder": {
        "path": "images/metadata.csv",
        "image": "file",
        "label": "outcome",
        "groups": ["camera"],
    },
}


class Doubled(datasets.BankMarketing):
    def inputs(self, rows):
        return 2 * super().inputs(rows)


def build(name):
    return getattr(datasets, name)(batch_size=4, max_rows=40, **SETTINGS.get(name, {}))


def pickled_with(value, *kinds):
    """The objects of these kinds that would be sent along with ``value``."""
    found = []

    class Watcher(pickle.Pickler):
        def persistent_id(self, part):
            found.extend([part] if isinstance(part, kinds) else [])

    Watcher(io.BytesIO()).dump(value)
    return found


@pytest.mark.parametrize("name", MODULES)
def test_a_worker_gets_no_trainer_no_module_and_no_frame(small_data, name):
    """Without a frame, no batch can take rows from an Arrow column, which costs the whole of it."""
    data = build(name)
    data.trainer = Trainer(logger=False)
    dataset = data.train_dataloader().dataset
    unwanted = Trainer, LightningDataModule, pd.DataFrame, pd.Series
    assert pickled_with(dataset, *unwanted, pd.api.extensions.ExtensionArray) == []
    sent = pickle.loads(pickle.dumps(dataset))
    np.testing.assert_array_equal(sent[3][0], data.inputs(data.splits.train[3:4])[0])


def test_a_spawned_worker_serves_the_same_batches(small_data):
    data = build("ImageFolder")
    data.unpicklable = lambda: None
    here = data.test_dataloader()
    there = DataLoader(
        here.dataset, 4, collate_fn=tuple, num_workers=1, multiprocessing_context="spawn"
    )
    torch.testing.assert_close(list(there), list(here), rtol=0, atol=0)


def test_a_subclass_may_define_inputs_as_a_method(small_data):
    data = Doubled()
    data.trainer = trainer = Trainer(logger=False)
    loader = data.test_dataloader()
    assert torch.equal(next(iter(loader))[0], 2 * data.features[data.splits.test])
    assert pickled_with(loader.dataset, Trainer) == []
    assert data.trainer is trainer


@pytest.mark.parametrize("name", ["TextFile", "ImageFolder", "Table"])
def test_inputs_do_not_go_back_to_the_frame(small_data, name):
    data, rows = build(name), np.arange(4)
    first = data.inputs(rows)
    data.frame = None
    np.testing.assert_array_equal(data.inputs(rows), first)


def test_encoding_new_rows_does_not_go_back_to_the_frame(small_data):
    data = build("Table")
    features, new = data.features, data.frame[:2]
    data.frame = None
    np.testing.assert_array_equal(data.encode(new), features[:2])

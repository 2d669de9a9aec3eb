"""Each solver's step gives the same fit when it is recorded once and then only replayed."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchmc as mc
from tests.conftest import NEEDS_CUDA
from tests.devices import WAITING, Operations
from tests.examples import WithFeatures, rows_for
from torchmc._ops import policy, replay

STEPPED = pytest.mark.parametrize(
    "head",
    [
        mc.PlattScaling(),
        mc.MulticlassTemperatureScaling(),
        mc.HKRR(0.05),
        mc.HJZ("optimistic_hedge", "hedge"),
        mc.HJZ("gradient_descent"),
        mc.GroupSplines(),
        WithFeatures(),
    ],
    ids=repr,
)


class Graph(Operations):
    """As a CUDA graph: capturing leaves every tensor as it was, and a wait is an error."""

    replays = 0

    def capture_begin(self, *_, **__):
        self.before = []
        self.__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in WAITING
        if operation._schema.is_mutable:
            written = tree_leaves((kwargs or {}).get("out", args[0]))
            self.before += [(tensor, tensor.clone()) for tensor in written]
        return super().__torch_dispatch__(operation, types, args, kwargs)

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, values in reversed(self.before):
            tensor.copy_(values)

    def replay(self):
        Graph.replays += 1
        super().replay()


def outputs(head, rows):
    return copy.deepcopy(head).fit(*rows)(rows[0].double(), rows[2])


@STEPPED
def test_a_simulated_graph_gives_the_same_fit(head, monkeypatch):
    rows = rows_for(head, 3000)
    monkeypatch.setattr(policy, "_CPU", policy._ACCELERATOR)
    expected = outputs(head, rows)
    monkeypatch.setattr(replay, "wants_graphs", lambda device: True)
    monkeypatch.setattr(replay, "_workspace", lambda device: (None, SimpleNamespace(id=None)))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(Graph, "replays", 0)
    assert torch.equal(outputs(head, rows), expected)
    assert Graph.replays > 2


@NEEDS_CUDA
@STEPPED
def test_a_cuda_graph_gives_the_same_fit(head, monkeypatch):
    rows = [column.cuda() for column in rows_for(head, 3000)]
    expected = outputs(head, rows)
    monkeypatch.setattr(policy, "GRAPHS", "1")
    for _ in range(2):  # the second reuses the first one's memory
        torch.testing.assert_close(outputs(head, rows), expected)

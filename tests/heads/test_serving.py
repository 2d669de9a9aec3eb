"""Heads on other devices than their own, in float32, in a CUDA graph and under Inductor."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import torchmc as mc
from tests.conftest import NEEDS_CUDA
from tests.devices import REMOTE, StandIn
from tests.examples import HEADS, rows_for
from torchmc._ops import policy


def fitted(head):
    """A copy that is fitted on the CPU, and rows for it there."""
    logits, target, groups = (column.cpu() for column in rows_for(head))
    return copy.deepcopy(head).fit(logits, target, groups), logits, groups


every_head = pytest.mark.parametrize("head", HEADS, ids=repr)
smooth_heads = pytest.mark.parametrize("head", [h for h in HEADS if h.smooth], ids=repr)


@every_head
def test_a_head_follows_its_input_and_stays_where_it_is(head, device):
    head, logits, groups = fitted(head)
    for _ in range(2):  # a refit must reach the copy on the device too
        probs = head(logits.to(device), groups)
        assert probs.device == device
        assert_close(probs.cpu(), head(logits, groups))
        assert all(table.is_cpu for table in head.buffers())
        head.fit(*(column.cpu() for column in rows_for(head, seed=1)))


@every_head
def test_off_the_cpu_a_bad_row_gives_nan_and_spoils_no_other(head, device):
    head, logits, groups = fitted(head)
    expected, groups = head(logits, groups), groups.float()
    logits[3], groups[5, 0] = math.nan, 0.5
    if device.type == "cpu":
        with pytest.raises(ValueError, match="NaN"):
            head(logits, groups)
        return
    expected[[3, 5] if head.uses_groups else 3] = math.nan
    assert_close(head(logits.to(device), groups).cpu(), expected, equal_nan=True)


@every_head
@pytest.mark.parametrize("rows", [50, 70_000])
def test_gradients_flow_through_a_head(head, rows):
    head, (logits, _, groups) = fitted(head)[0], rows_for(head, rows, seed=2)
    logits, step = logits.double().requires_grad_(), 1e-9
    direction = torch.randn(logits.shape, generator=torch.manual_seed(0)).double()
    probs = head.confidence(logits, groups)
    change = (head.confidence(logits.detach() + step * direction, groups) - probs.detach()) / step
    found = torch.autograd.grad(probs.sum(), logits)[0] if probs.requires_grad else 0 * logits
    assert_close(
        (found * direction).view(rows, -1).sum(1),
        change.view(rows, -1).sum(1),
        atol=1e-4,
        rtol=1e-3,
    )


@smooth_heads
def test_float32_is_close_even_under_autocast(head, accelerator):
    head, logits, groups = fitted(head)
    logits.view(len(logits), -1)[:3, 0] = torch.tensor([-math.inf, -1e30, 1e30])
    narrow = head.in_float32()
    assert {table.dtype for table in narrow.buffers()} <= {torch.float32, torch.int64}
    with torch.autocast(accelerator, torch.bfloat16):
        probs = narrow(logits.to(accelerator), groups)
    assert_close(probs.cpu(), head(logits, groups), atol=2e-6, rtol=0)


@pytest.mark.parametrize("head", [h for h in HEADS if not h.smooth], ids=repr)
def test_a_head_with_steps_refuses_float32(head):
    with pytest.raises(ValueError, match="has steps"):
        fitted(head)[0].in_float32()


@every_head
def test_a_device_without_float64_fits_and_serves(head, monkeypatch):
    logits, target, groups = rows_for(head)
    expected = copy.deepcopy(head).fit(logits, target, groups)(logits, groups)
    monkeypatch.setattr(policy, "_WITHOUT_FLOAT64", REMOTE.type)
    with StandIn(dtypes_it_lacks=[torch.float64]) as device:
        logits, target, groups = (column.to(REMOTE) for column in (logits, target, groups))
        served = mc.Calibrated(torch.nn.Identity(), copy.deepcopy(head).fit(logits, target, groups))
        served.to(REMOTE)(logits, groups=groups)
        device.waits.clear()
        probs = served(logits, groups=groups)
        assert (probs.device, device.waits.total() == 0) == (REMOTE, head.smooth)
        assert_close(probs.cpu(), expected)


@pytest.mark.parametrize(
    "head",
    [mc.HKRR(0.2), mc.HJZ(rounds=3), mc.TopLabel(mc.GroupSplines())],
    ids=repr,
)
def test_inductor(head, accelerator):
    head, logits, groups = fitted(head)
    logits, groups = logits.to(accelerator), groups.to(accelerator)
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True)
    assert_close(compiled(logits, groups), head(logits, groups))
    assert compiled(logits * math.nan, groups).isnan().all()


@every_head
def test_a_compiled_head_follows_its_input(head):
    head, logits, groups = fitted(head)
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, backend="eager")
    assert compiled(logits.to("meta"), groups.to("meta")).is_meta


@NEEDS_CUDA
@every_head
def test_a_users_cuda_graph(head):
    head, logits, groups = fitted(head)
    inputs, graph = (logits.cuda(), groups.cuda()), torch.cuda.CUDAGraph()
    head(*inputs)
    with torch.cuda.graph(graph):
        probs = head(*inputs)
    inputs[0].mul_(2)
    graph.replay()
    assert_close(probs.cpu(), head(2 * logits, groups))

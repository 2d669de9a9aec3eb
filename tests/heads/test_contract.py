"""What every head promises."""

import copy
import math
import re
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchmc as mc
from tests.examples import BINARY_HEADS, HEADS, KINDS, rows_for
from torchmc._ops import policy


@pytest.fixture(params=HEADS, ids=repr)
def head(request, device):
    is_slow = request.param.uses_features and device.type not in ("cpu", "cuda")
    if is_slow and not re.search("device|modes|lowers|zero|files", request.node.originalname):
        pytest.skip("thousands of steps are slow on the stand-in")
    return copy.deepcopy(request.param)


@pytest.fixture(params=BINARY_HEADS, ids=repr)
def binary_head(request, device):
    return copy.deepcopy(request.param)


def outputs(head):
    logits, _, groups = rows_for(head, 300, seed=9)
    return head(logits, groups)


def test_every_public_head_is_covered():
    classes = {getattr(mc, name) for name in mc.__all__}
    heads = {kind for kind in classes if isinstance(kind, type) and issubclass(kind, mc.Head)}
    assert heads - {mc.Head} == KINDS


def test_fit_returns_the_head_and_leaves_its_inputs_alone(head):
    logits, target, groups = rows_for(head)
    inputs = logits.double().requires_grad_(), target, groups, torch.ones(len(target)).double()
    before = copy.deepcopy(inputs)
    assert head.fit(*inputs[:3], weight=inputs[3]) is head
    head(inputs[0], groups)
    assert all(map(torch.equal, inputs, before))
    assert not any(table.requires_grad for table in head.buffers())


def test_fitting_lowers_the_error(head):
    logits, target, groups = rows_for(head, 6000)
    head.fit(logits, target, groups)
    before, outcome = head.task.probs(logits), head.task.outcome(logits, target)
    after = head(logits, groups) if head.task.output else head.confidence(logits, groups)
    errors = [mc.functional.smooth_ece(x.flatten(), outcome.flatten()) for x in (after, before)]
    assert errors[0] < errors[1]


def test_an_unfitted_head_raises(head, tmp_path):
    with pytest.raises(RuntimeError, match="not fitted"):
        outputs(head)
    with pytest.raises(RuntimeError, match="not fitted"):
        head.save(tmp_path / "head")


def test_a_refit_forgets(head):
    fresh = copy.deepcopy(head).fit(*rows_for(head))
    head.fit(*rows_for(head, 500, num_groups=6, seed=1)).metadata["model"] = "the old one"
    assert torch.equal(outputs(head.fit(*rows_for(head))), outputs(fresh))
    assert head.metadata == {}


def test_files_and_state_dicts_round_trip(head, tmp_path):
    fresh = nn.Sequential(copy.deepcopy(head))
    head.fit(*rows_for(head)).save(tmp_path / "head.safetensors")
    loaded = mc.load(tmp_path / "head.safetensors")
    fresh.load_state_dict(nn.Sequential(head).state_dict())
    assert repr(loaded) == repr(head)
    assert torch.equal(outputs(loaded), outputs(head))
    assert torch.equal(outputs(fresh[0]), outputs(head))


def test_casting_the_parent_keeps_the_numbers(head):
    expected = outputs(head.fit(*rows_for(head)))
    nn.Sequential(head).half().to(torch.bfloat16).float()
    assert torch.equal(outputs(head), expected)
    moved = copy.deepcopy(head).to("meta", torch.float16)
    assert all(table.is_meta for table in moved.buffers())


def test_modes_change_nothing(head, device):
    rows = rows_for(head)
    torch.use_deterministic_algorithms(True)
    try:
        expected = outputs(copy.deepcopy(head).fit(*rows))
        autocast = torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16)
        with torch.inference_mode(), autocast:
            rows = [column.clone() for column in rows]
            torch.set_default_dtype(torch.bfloat16)
            head.fit(*rows)
            torch.set_default_dtype(torch.float32)
            assert torch.equal(outputs(head), expected)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    assert not any(table.is_inference() for table in head.buffers())


@pytest.mark.parametrize("seed", range(2))
def test_row_order_dtype_and_arrays_change_nothing(head, seed):
    logits, target, groups = rows_for(head, seed=seed)
    expected = outputs(head.fit(logits, target, groups))
    order = torch.randperm(len(target), generator=torch.Generator().manual_seed(seed))
    logits, target, groups = (column.cpu()[order] for column in (logits, target, groups))
    head.fit(logits.double().numpy(), target.long().numpy(), groups.float())
    assert_close(outputs(head), expected)


def test_weight_zero_leaves_a_row_out(head):
    logits, target, groups = rows_for(head)
    kept = torch.arange(len(target)) % 3 > 0
    expected = outputs(head.fit(logits[kept], target[kept], groups[kept]))
    assert_close(outputs(head.fit(logits, target, groups, weight=kept)), expected)


def test_weight_two_repeats_a_row(head, device):
    rows, times = rows_for(head), 1 + torch.arange(1000, device=device) % 2
    expected = outputs(head.fit(*(column.repeat_interleave(times, 0) for column in rows)))
    # Shrinkage still counts the row once.
    shrinks = "Group" in repr(head) or head.uses_features
    tolerance = 1e-5 if not shrinks else 0.1 if head.task.output else 0.05
    assert_close(outputs(head.fit(*rows, weight=times)), expected, atol=tolerance, rtol=0)


def test_tiny_weights_are_as_good_as_ones(head):
    expected = outputs(head.fit(*rows_for(head)))
    assert_close(outputs(head.fit(*rows_for(head), weight=torch.full((1000,), 1e-20))), expected)


def test_a_rows_output_does_not_depend_on_its_batch(head):
    head.fit(*rows_for(head))
    logits, _, groups = rows_for(head, 40_000)
    whole = head(logits, groups)
    for rows in (slice(0), slice(1), slice(39_000, None)):
        assert_close(head(logits[rows], groups[rows]), whole[rows])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_outputs_are_float32_or_wider(head, dtype):
    logits, target, groups = rows_for(head)
    probs = head.fit(logits.to(dtype), target, groups)(logits.to(dtype), groups)
    assert probs.dtype == torch.promote_types(dtype, torch.float32)


def test_an_error_leaves_the_fit_as_it_was(head):
    logits, target, groups = rows_for(head)
    expected = outputs(head.fit(logits, target, groups))
    for arguments, message in [
        ((logits * math.nan, target, groups), "logits contains NaN"),
        ((logits, target + 9, groups), "target must"),
        ((logits, target * math.nan, groups), "target contains NaN"),
        ((logits, target[1:], groups), "target must have shape"),
        ((logits[None, None], target, groups), "logits must have shape"),
        ((logits[:0], target[:0], groups[:0]), "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            head.fit(*arguments)
    with pytest.raises(ValueError, match="logits contains NaN"):
        head(logits.cpu() * math.nan, groups)
    assert torch.equal(outputs(head), expected)


def test_groups_must_match_the_fit_unless_the_head_is_global(head):
    logits, target, groups = rows_for(head)
    head.fit(logits, target, groups)
    for changed, message in [(groups[:, :3], "3 columns, but 4"), (None, "groups is missing")]:
        if head.uses_groups:
            with pytest.raises(ValueError, match=message):
                head(logits, changed)
        else:
            assert torch.equal(head(logits, changed), head(logits, groups))


def test_the_three_binary_shapes_agree_and_more_classes_are_refused(binary_head):
    logits, target, groups = rows_for(binary_head)
    expected = binary_head.fit(logits, target, groups)(logits, groups)
    for shaped in (logits[:, None], torch.stack([-logits / 2, logits / 2], 1)):
        assert torch.equal(binary_head.fit(shaped, target, groups)(shaped, groups), expected)
    with pytest.raises(ValueError, match=r"MulticlassTemperatureScaling.*TopLabel"):
        binary_head.fit(logits[:, None].repeat(1, 3), target, groups)


@pytest.mark.parametrize("seed", range(24))
def test_awkward_rows_give_probabilities(binary_head, seed, device):
    if binary_head.uses_features and device.type not in ("cpu", "cuda") and seed % 5:
        pytest.skip("thousands of steps are slow on the stand-in")
    torch.manual_seed(seed)
    rows = [1, 2, 7, 300][seed % 4]
    normal = torch.randn(rows)
    logits = [
        normal,
        normal * 0,
        normal.sign() * math.inf,
        normal * 1e4,
        normal.round().clamp(min=-1).add(1).log(),
        normal * 1e-9 + 30,
    ][seed // 4]
    choices = [torch.zeros(rows), torch.ones(rows), logits > 0, logits < 0, torch.rand(rows)]
    groups = torch.rand(rows, 5) < torch.tensor([0, 0.01, 0.5, 0.5, 1])
    weight = (torch.randn(rows) * 6).exp() if seed % 3 == 0 else None
    logits = logits.to(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the scores rank")
        binary_head.fit(logits, choices[seed % 5], groups, weight=weight)
    unseen = torch.tensor([-math.inf, -1e30, -50, 0, 50, 1e30, math.inf]).to(device)
    for probs in (binary_head(logits, groups), binary_head(unseen, torch.rand(7, 5) < 0.5)):
        assert ((probs >= 0) & (probs <= 1)).all()


def test_every_device_equals_the_cpu_and_repeats_its_bits(head, device):
    rows = rows_for(head)
    on_cpu = [column.cpu() for column in rows]
    expected = head.fit(*on_cpu)(on_cpu[0], on_cpu[2])
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (head.fit(*rows)(rows[0], rows[2]) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert first.device == device
    assert torch.equal(first, second)
    assert_close(first.cpu(), expected)


@pytest.mark.parametrize("soft", [False, True])
def test_the_size_of_a_block_changes_nothing(head, soft, monkeypatch):
    logits, target, groups = rows_for(head, 3000)
    weight = 1 + torch.arange(3000) % 3 if soft else None
    target = 0.1 + 0.8 * target if soft and head.task.name == "binary" else target
    expected = outputs(head.fit(logits, target, groups, weight=weight))
    for name in ("_CPU", "_ACCELERATOR"):
        monkeypatch.setattr(policy, name, getattr(policy, name)._replace(block=2**12))
    assert_close(outputs(head.fit(logits, target, groups, weight=weight)), expected)


def test_the_default_device_changes_nothing(head):
    rows = [column.cpu() for column in rows_for(head)]
    expected = head.fit(*rows)(rows[0], rows[2])
    with torch.device("meta"):
        assert torch.equal(head.fit(*rows)(rows[0], rows[2]), expected)


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_settings_are_attributes(head):
    assert {name: getattr(head, name) for name in head.settings} == head.settings

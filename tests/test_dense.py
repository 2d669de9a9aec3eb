"""Outputs at many positions: each is a row, and its example is its cluster."""

import copy

import pytest
import torch
from torch.testing import assert_close

import torchmc as mc
from tests import examples
from tests.examples import draw, draw_classes, with_gaps
from torchmc._inputs import positions
from torchmc._inputs.batch import Batch

HEADS = {
    "binary": mc.GroupSplines(),
    "top_label": mc.TopLabel(mc.GroupSplines()),
    "multiclass": mc.GroupSoftmax(),
    "multilabel": mc.PerLabel(mc.GroupSplines()),
}
each_task = pytest.mark.parametrize("task", HEADS)


def images(task, size=60, sides=(6, 5), seed=0):
    """Logits, their probabilities, labels with gaps, and each image's groups."""
    generator = torch.manual_seed(seed)
    logits = 2 * torch.randn(size, 1 if task == "binary" else 3, *sides, generator=generator)
    groups = torch.rand(size, 2, generator=generator) < 0.5
    logits, groups = logits.to(examples.DEVICE), groups.to(examples.DEVICE)
    if task in ("binary", "multilabel"):
        probs, target = logits.sigmoid(), draw((logits / 2).sigmoid(), seed).squeeze(1)
    else:
        probs, target = logits.softmax(1), draw_classes((logits / 2).softmax(1), seed)
    return logits, probs, with_gaps(target, 0.1), groups


def as_rows(values):
    return values.flatten() if values.ndim == 3 else values.permute(0, 2, 3, 1).flatten(0, 2)


def example_of_rows():
    return torch.arange(60, device=examples.DEVICE).repeat_interleave(30)


@each_task
def test_a_metric_takes_every_position(task, device):
    _, probs, target, groups = images(task)
    example, weight = example_of_rows(), 1 + torch.arange(60, device=device) % 2
    dense, flat = (mc.GroupSmoothECE(2, "none", task=task).to(device) for _ in range(2))
    found = dense(probs, target, groups, weight=weight)
    assert torch.equal(
        found, flat(as_rows(probs), as_rows(target), groups[example], weight=weight[example])
    )


@each_task
def test_an_audit_takes_each_example_as_a_cluster(task, device):
    _, probs, target, groups = images(task)
    example, settings = example_of_rows(), {"task": task, "simulations": 100}
    flat = mc.audit(as_rows(probs), as_rows(target), groups[example], cluster=example, **settings)
    assert mc.audit(probs, target, groups, **settings).to_dict() == flat.to_dict()


@each_task
def test_so_does_a_head_which_gives_the_shape_back(task, device):
    logits, _, target, groups = images(task)
    example, (dense, flat) = example_of_rows(), (copy.deepcopy(HEADS[task]) for _ in range(2))
    flat.fit(as_rows(logits), as_rows(target), groups[example], cluster=example)
    probs = dense.fit(logits, target, groups)(logits, groups)
    assert probs.shape == (logits.shape if task.startswith("multi") else (60, 6, 5))
    assert_close(as_rows(probs), flat(as_rows(logits), groups[example]))
    confidence = dense.confidence(logits, groups)
    assert_close(as_rows(confidence), flat.confidence(as_rows(logits), groups[example]))
    assert dense(logits[:2, :, 0], groups[:2, 0].long()).shape == probs[:2, ..., 0, :].shape


def test_a_large_batch_is_applied_in_parts():
    logits, _, target, groups = images("multiclass", 5, (300, 300))
    head = mc.GroupSoftmax().fit(logits[..., :9], target[..., :9], groups)
    assert_close(head(logits, groups)[3:4], head(logits[3:4], groups[3:4]))


def test_binary_masks_need_no_class_axis_if_the_task_is_named():
    _, probs, target, groups = images("binary")
    expected = mc.GroupECE(2)(probs, target[:, None], groups)
    assert mc.GroupECE(2, task="binary")(probs[:, 0], target, groups) == expected
    assert mc.GroupECE(2, task="binary")(probs.flatten(1), target.flatten(1), groups) == expected
    with pytest.raises(ValueError, match='task="binary"'):
        mc.audit(probs[:, 0], target, groups)


def test_classes_on_the_last_axis_are_refused_with_the_remedy():
    _, probs, target, _ = images("multiclass", sides=(7,))
    with pytest.raises(ValueError, match=r"movedim\(-1, 1\)"):
        mc.audit(probs.mT, target, task="multiclass")


def test_a_mask_of_bytes_with_255_and_a_weight_for_each_position():
    _, probs, target, groups = images("multiclass")
    expected = mc.GroupECE(2, task="multiclass")(probs, target, groups)
    masked = mc.GroupECE(2, task="multiclass", ignore_index=255)
    assert masked(probs, target.where(target >= 0, 255).byte(), groups) == expected
    assert_close(masked(probs, target.clamp(min=0), groups, weight=target >= 0), expected)


def test_pixels_that_share_their_images_luck_raise_no_false_alarms():
    def is_alarm(seed, dense):
        generator = torch.manual_seed(seed)
        probs = torch.rand(80, 1, 40, generator=generator)
        target = torch.rand(80, 1, 1, generator=generator) < probs
        rows = (probs, target) if dense else (probs.flatten(), target.flatten())
        return mc.audit(*rows, tolerance=0, simulations=99).verdict.endswith("calibrate")

    alarms = [sum(is_alarm(seed, dense) for seed in range(60)) for dense in (True, False)]
    assert alarms[0] <= 7 < 30 < alarms[1]


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(positions, "MOST_POSITIONS", 2000)


@pytest.mark.usefixtures("small_sample")
def test_the_sample_is_bounded_seeded_and_even(device):
    place = torch.arange(40 * 50_000, device=device).view(40, 1, 50_000)
    batch = Batch(place.double(), (place[:, 0] % 2 - 1) * 100)
    (rows, keys), again, other = (positions.sampled(batch, seed) for seed in (0, 0, 1))
    assert torch.equal(rows.logits, again[0].logits)
    taken = rows.logits[:, 0].long().cpu()
    assert len(taken.unique()) == 2000
    assert torch.isin(taken, other[0].logits.long().cpu()).sum() < 20
    assert (taken % 2 == 1).all()
    assert torch.equal(rows.cluster.cpu(), taken // 50_000)
    for cell in (taken // 50_000, taken % 50_000 // 1250, taken // 2 % 40):
        assert ((cell.bincount(minlength=40) - 50) ** 2 / 50).sum() < 80  # chi-square, 39 degrees
    assert positions.sampled_share(keys, rows.logits) == pytest.approx(0.002, rel=0.1)


@pytest.mark.usefixtures("small_sample")
def test_an_audit_says_that_it_sampled():
    _, probs, target, groups = images("multiclass", 100, (20, 20))
    found = mc.audit(probs, target, groups, task="multiclass", simulations=100)
    assert found.overall.count.tolist() == [2000] * 3
    assert found.sampled == pytest.approx(2000 / (target >= 0).sum().item(), rel=0.1)
    assert "a random sample of about 5." in found.summary

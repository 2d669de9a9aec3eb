"""What each job costs an accelerator, counted on the stand-in: 100,000 rows and 20 groups."""

import copy
from functools import partial

import pytest
import torch

import torchmc as mc
from tests.devices import REMOTE, StandIn
from tests.examples import HEADS, rows_for


@pytest.fixture(scope="module")
def splits():
    """The counts of HKRR, and so of the sweep, grow with its sweeps: these rows take 17."""
    torch.manual_seed(0)
    groups = torch.rand(140_000, 20) < torch.logspace(-2, -0.2, 20)
    logits = 1.5 * torch.randn(140_000)
    truth = (0.7 * logits + groups.float() @ (0.3 * torch.randn(20))).sigmoid()
    columns = logits, truth.bernoulli(), groups
    with torch.inference_mode(), StandIn():
        parts = slice(100_000), slice(100_000, None)
        return [[column[part].to(REMOTE) for column in columns] for part in parts]


def cost(job):
    with torch.inference_mode(), StandIn() as device:
        job()
    return device.operations.total(), device.waits.total()


def scoring(function):
    return lambda rows, _: function(rows[0].sigmoid(), *rows[1:])


def fitting(head):
    return lambda rows, _: copy.deepcopy(head).fit(*rows)


@pytest.mark.parametrize(
    ("job", "operations", "waits"),
    [
        pytest.param(scoring(mc.functional.smooth_ece), 150, 1, id="smECE"),
        pytest.param(scoring(mc.functional.ece), 60, 1, id="ECE"),
        pytest.param(fitting(mc.IsotonicRegression()), 400, 10, id="isotonic"),
        pytest.param(fitting(mc.PlattScaling()), 500, 4, id="Platt"),
        pytest.param(fitting(mc.HJZ()), 2000, 3, id="HJZ"),
        pytest.param(fitting(mc.GroupSplines()), 2500, 20, id="GroupSplines"),
        pytest.param(lambda *both: mc.sweep(mc.paper_grid(), *both), 9000, 40, id="sweep"),
        pytest.param(scoring(mc.audit), 4000, 30, id="audit"),
    ],
)
def test_a_job_stays_within_its_counts(job, operations, waits, splits):
    counted = cost(lambda: job(*splits))
    assert 0 < counted[0] <= operations
    assert 0 < counted[1] <= waits


def many_labels(labels):
    torch.manual_seed(0)
    logits, groups = torch.randn(5000, labels), torch.rand(5000, 20) < 0.2
    with torch.inference_mode(), StandIn():
        return [x.to(REMOTE) for x in (logits, (logits / 2).sigmoid().bernoulli(), groups)]


@pytest.mark.parametrize("head", [mc.GroupSplines(), mc.PlattScaling()], ids=repr)
@pytest.mark.parametrize("clustered", [False, True])
def test_the_counts_of_per_label_hardly_grow_with_the_labels(head, clustered):
    cluster = torch.arange(5000) // 2 if clustered else None
    few, many = (
        cost(partial(mc.PerLabel(head).fit, *many_labels(labels), cluster=cluster))
        for labels in (2, 100)
    )
    assert many[0] <= min(1.5 * few[0], 4000)
    assert many[1] <= few[1] + 3


@pytest.mark.parametrize("task", ["top_label", "multiclass", "multilabel"])
def test_an_update_of_many_outputs_at_many_positions_never_waits(task):
    with torch.inference_mode(), StandIn():
        logits, target, groups = many_labels(100)
        probs, target = logits.view(-1, 25, 4).softmax(1), target.view(-1, 25, 4)
        target = target if task == "multilabel" else target.argmax(1)
        metric = mc.GroupSmoothECE(20, task=task, ignore_index=255).to(REMOTE)
    operations, waits = cost(lambda: metric.update(probs, target, groups))
    assert (operations < 150, waits) == (True, 0)


def test_hkrr_waits_once_a_sweep(splits):
    head = mc.HKRR(0.025)
    _, waits = cost(lambda: head.fit(*splits[0]))
    # A sweep goes through the groups in order, and the last one finds nothing.
    sweeps = 2 + (head.group.cpu().diff() <= 0).sum().item()
    assert sweeps <= waits <= sweeps + 4


@pytest.mark.parametrize("kind", [mc.GroupECE, mc.GroupSmoothECE])
@pytest.mark.parametrize("rows", [256, 100_000])
def test_an_update_never_waits(kind, rows, splits):
    with torch.inference_mode(), StandIn():
        metric = kind(20).to(REMOTE)
        logits, target, groups = (column[:rows] for column in splits[0])
    for members in (groups, groups.float(), target.long()):
        assert (
            cost(lambda m=members: metric.update(logits.sigmoid(), target, m, weight=target))[1]
            == 0
        )


@pytest.mark.parametrize("head", HEADS, ids=repr)
def test_applying_a_head_never_waits(head):
    logits, target, groups = rows_for(head)
    head = copy.deepcopy(head).fit(logits, target, groups)
    with StandIn():
        logits, groups = logits.to(REMOTE), groups.to(REMOTE)
        head(logits, groups)  # the first call on a device copies the tables there
    for members in (groups, groups.float(), groups[:, 0].long()):
        operations, waits = cost(lambda members=members: head(logits, members))
        assert (operations > 0, waits) == (True, 0)

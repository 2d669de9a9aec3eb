"""All rows are simulated."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

import torchmc as mc
from torchmc._inputs.batch import Batch
from torchmc._inputs.checking import class_rows
from torchmc._solvers.softmax.linear import _Posterior, corrected


def model(rows, classes=5, num_groups=4, seed=0):
    generator = torch.manual_seed(seed)
    logits = 2 * torch.randn(rows, classes, generator=generator).double()
    return logits, torch.rand(rows, num_groups, generator=generator) < 0.3


def drawn(logits, seed=0):
    return torch.multinomial(logits.softmax(1), 1, generator=torch.manual_seed(seed + 99))[:, 0]


def excess_loss(probs, true_logits):
    truth = true_logits.softmax(1)
    return (truth.xlogy(truth) - truth.xlogy(probs)).sum(1).mean().item()


@pytest.mark.parametrize("soft", [False, True])
def test_derivatives_equal_autograd_on_the_served_formula(soft):
    logits, groups = model(300, 4, 2)
    logits, weight = logits.log_softmax(1), torch.rand(300).double()
    target = model(300, 4, seed=1)[0].softmax(1) if soft else drawn(logits)
    posterior = _Posterior(
        class_rows(Batch(logits, target, groups, weight)), torch.ones(2).double()
    )
    point, direction = 0.2 * torch.randn(2, *posterior.shape).double()

    def loss(point):
        served = corrected(logits, groups.double(), posterior.uncentred(point))
        return cross_entropy(served, target, reduction="none") @ weight

    found, gradient, blocks = posterior(point)
    hessian = torch.autograd.functional.hessian(loss, point)
    torch.testing.assert_close((found[0], gradient), (loss(point), torch.func.grad(loss)(point)))
    torch.testing.assert_close(blocks, hessian.diagonal(0, 0, 2).permute(2, 0, 1))
    product = posterior._times_hessian(point, direction) - posterior.precision * direction
    torch.testing.assert_close(product, torch.tensordot(hessian, direction))


FAULTS = {
    "a biased class": lambda z, g: z + torch.tensor([1.5, 0, 0, 0, 0]),
    "a scale for each class": lambda z, g: z.log_softmax(1) * torch.tensor([0.4, 1, 1, 1.5, 1]),
    "two classes confused": lambda z, g: z + 0.6 * (z - z.mean(1, True))[:, [1, 0, 2, 3, 4]],
    "a class shifted in a group": lambda z, g: z + g[:, :1] * torch.tensor([0, 0, 2, 0, 0]),
    "overconfident in a group": lambda z, g: z / (1 + 2 * g[:, 1:2]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_mends_what_a_temperature_cannot(fault):
    (logits, groups), new = model(20_000), model(5000, seed=1)
    target, truth = drawn(FAULTS[fault](logits, groups)), FAULTS[fault](*new)
    ours, temperature = (
        excess_loss(head.fit(logits, target, groups)(*new), truth)
        for head in (mc.GroupSoftmax(), mc.MulticlassTemperatureScaling())
    )
    assert ours < temperature / 8


@pytest.mark.parametrize(("rows", "classes"), [(500, 3), (500, 10), (500, 120), (5000, 10)])
def test_it_is_hardly_worse_than_a_temperature_that_is_right(rows, classes):
    rises, new = [], model(4000, classes, 10, seed=99)
    for seed in range(8):
        logits, groups = model(rows, classes, 10, seed)
        ours, temperature = (
            excess_loss(head.fit(logits, drawn(logits / 2, seed), groups)(*new), new[0] / 2)
            for head in (mc.GroupSoftmax(), mc.MulticlassTemperatureScaling())
        )
        rises.append(ours - temperature)
    assert sum(rises) / 8 < 0.005


def test_it_mends_the_predicted_classes_that_an_audit_flags():
    truth = model(30_000, 3)[0]
    logits, target = truth + torch.tensor([1.5, 0, 0]), drawn(truth)
    head, new = mc.GroupSoftmax().fit(logits[5000:], target[5000:]), logits[:5000]
    verdicts = [
        mc.audit(probs, new.argmax(1) == target[:5000], predicted=new.argmax(1)).verdict
        for probs in (new.softmax(1).amax(1), head.confidence(new))
    ]
    assert verdicts == ["multicalibrate", "leave"]


@pytest.mark.parametrize("seed", range(15))
def test_awkward_rows_give_probabilities(seed, device):
    rows = [1, 7, 400][seed % 3]
    normal, groups = model(rows, seed=seed)
    hard = one_hot(normal.argmax(1), 5).double().log()
    logits = [normal, normal * 0, hard, normal * 1e4, normal.where(normal > -1, -math.inf)][
        seed // 3
    ]
    logits[:, 4] = logits[:, 4].nan_to_num(neginf=-3) if seed >= 12 else logits[:, 4]
    target = [normal.argmax(1), normal.argmin(1) % 2, drawn(normal)][seed % 3]
    weight = (6 * torch.randn(rows)).exp() if seed % 2 else None
    head = mc.GroupSoftmax().fit(logits.to(device), target, groups, weight=weight)
    unseen = torch.tensor([[0, -math.inf, -1e30, -50, 50], [1e30, 0, 0, 0, 0]]).double()
    for probs in (head(logits, groups), head(unseen, groups[:1].repeat(2, 1))):
        torch.testing.assert_close(probs.sum(1), torch.ones(len(probs)).double())


def test_a_class_that_never_occurs_keeps_a_chance():
    logits, groups = model(3000)
    probs = mc.GroupSoftmax().fit(logits, drawn(logits[:, :4]), groups)(logits, groups)
    assert 0 < probs[:, 4].mean() < 0.005


def test_repeated_people_are_not_more_evidence():
    logits, branch = model(600)[0], one_hot(torch.arange(600) % 30).bool()
    person = torch.arange(600).repeat_interleave(12)
    rows = logits[person], drawn(logits)[person], branch[person]
    losses = [
        excess_loss(mc.GroupSoftmax().fit(*rows, cluster=cluster)(logits, branch), logits)
        for cluster in (person, None)
    ]
    assert losses[0] < 0.015 < 0.1 < losses[1]


def test_limits_are_stated():
    logits, groups = model(50)
    with pytest.raises(ValueError, match="up to 256 groups"):
        mc.GroupSoftmax().fit(logits, drawn(logits), groups.repeat(1, 65))
    with pytest.raises(ValueError, match="4 classes, but the fit had 5"):
        mc.GroupSoftmax().fit(logits, drawn(logits))(logits[:, :4])

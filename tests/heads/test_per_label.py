"""PerLabel: each label as if alone, or better, and labels that are not known."""

import copy
import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import torchmc as mc
from tests.examples import BINARY_HEADS, draw, labelled_rows, with_gaps
from torchmc._solvers.labels.curves import Entries
from torchmc._solvers.labels.likelihood import LabelLoss, Lines


def splines():
    return mc.PerLabel(mc.GroupSplines())


def regret(truth, probs):
    """``(L,)`` the expected log loss beyond that of the true probabilities."""
    truth, probs = truth.double(), probs.double().clamp(1e-9, 1 - 1e-9)
    return (truth * (truth / probs).log() + (1 - truth) * ((1 - truth) / (1 - probs)).log()).mean(0)


def apart(head, logits, target, groups, new_logits, new_groups, **keywords):
    columns = []
    for label in range(logits.shape[1]):
        fitted = copy.deepcopy(head).fit(logits[:, label], target[:, label], groups, **keywords)
        columns.append(fitted(new_logits[:, label], new_groups))
    return torch.stack(columns, 1)


@pytest.mark.parametrize("head", BINARY_HEADS[:-2], ids=repr)
def test_a_label_gets_what_its_own_fit_to_its_known_rows_gives(head, device):
    logits, groups = labelled_rows(1500, 3, rarest=-1)
    target = with_gaps(draw((logits / 2 + groups[:, :1]).sigmoid()), 0.2)
    weight = 1 + torch.arange(1500, device=device) % 3
    found = mc.PerLabel(head).fit(logits, target, groups, weight=weight)(logits, groups)
    assert_close(found, apart(head, logits, target, groups, logits, groups, weight=weight))
    assert not head.is_fitted


def test_beta_drops_a_negative_term_only_for_the_label_that_has_one():
    logits = labelled_rows(4000, 2, rarest=0)[0]
    target = draw(torch.stack([logits[:, 0].abs() - 1, logits[:, 1]], 1).sigmoid())
    head = mc.PerLabel(mc.BetaCalibration()).fit(logits, target)
    assert (head.all_coefficients[:2] == 0).sum(0).tolist() == [1, 0]
    assert_close(head(logits), apart(mc.BetaCalibration(), logits, target, None, logits, None))


def test_one_label_is_the_binary_head():
    logits, groups = labelled_rows(2000, 1)
    rows = logits, draw((logits / 2).sigmoid()), groups
    assert_close(
        splines().fit(*rows)(logits, groups), apart(mc.GroupSplines(), *rows, logits, groups)
    )


def shifted(logits, groups, shared):
    effects = 0.4 * torch.randn(groups.shape[1], 12, generator=torch.manual_seed(1))
    return (logits / 1.5 + groups.float() @ (effects[:, :1] if shared else effects)).sigmoid()


@pytest.mark.parametrize(("shared", "all_ratio", "rare_ratio"), [(True, 0.5, 0.3), (False, 1.1, 1)])
def test_rare_labels_borrow_strength(shared, all_ratio, rare_ratio):
    ours = separate = 0
    for seed in range(3):
        (logits, groups), new = labelled_rows(2000, 12, seed=seed), labelled_rows(5000, 12, seed=9)
        rows, truth = (
            (logits, draw(shifted(logits, groups, shared), seed), groups),
            shifted(*new, shared),
        )
        ours += regret(truth, splines().fit(*rows)(*new))
        separate += regret(truth, apart(mc.GroupSplines(), *rows, *new))
    assert ours.sum() < all_ratio * separate.sum()
    assert ours[:4].sum() < rare_ratio * separate[:4].sum()


def test_one_pair_that_is_off_is_mended_and_the_others_are_left_alone():
    (logits, groups), (new, members) = labelled_rows(8000, 20), labelled_rows(8000, 20, seed=1)
    is_last = torch.arange(20) == 19
    head = splines().fit(logits, draw((logits + groups[:, 2:3] * is_last).sigmoid()), groups)
    truth = (new + members[:, 2:3] * is_last).sigmoid()
    before, after = regret(truth, new.sigmoid()), regret(truth, head(new, members))
    assert after[19] < 0.1 * before[19]
    assert after[:19].max() < 0.001


@pytest.mark.parametrize("design", ["plain", "clusters", "weights"])
def test_a_calibrated_model_comes_to_no_harm(design):
    harm = []
    for seed in range(5):
        logits, groups = labelled_rows(1500, 8, seed=seed)
        rows, keywords = (logits, draw(logits.sigmoid(), seed), groups), {}
        if design == "clusters":  # copies, which say nothing more
            keywords["cluster"] = torch.arange(1500).repeat(8)
            rows = [column[keywords["cluster"]] for column in rows]
        if design == "weights":
            keywords["weight"] = torch.randn(1500, generator=torch.manual_seed(seed)).exp()
        harm.append(regret(logits.sigmoid(), splines().fit(*rows, **keywords)(logits, groups)))
    assert torch.stack(harm).mean() < (0.001 if design == "weights" else 0.0005)


def test_the_score_of_an_unknown_label_plays_no_part(device):
    logits, groups = labelled_rows(2000, 4)
    target = with_gaps(draw((logits / 2).sigmoid()), 0.3)
    expected = splines().fit(logits, target, groups)(logits, groups)
    for other in (math.nan, 50.0):
        head = splines().fit(logits.masked_fill(target < 0, other), target, groups)
        assert torch.equal(head(logits, groups), expected)


def test_a_label_that_is_never_known_gets_what_the_others_share():
    logits, groups = labelled_rows(4000, 6, rarest=0)
    truth = (logits / 2 + groups[:, 3:]).sigmoid()
    target = draw(truth).index_fill(1, torch.tensor([2]), -100)
    probs = splines().fit(logits, target, groups)(logits, groups)
    assert regret(truth, probs)[2] < 0.1 * regret(truth, logits.sigmoid())[2]
    with pytest.raises(ValueError, match="label 2 is known for no row"):
        mc.PerLabel(mc.PlattScaling()).fit(logits, target)
    with pytest.raises(ValueError, match="no rows"):
        splines().fit(logits, target * 0 - 100)


def test_more_groups_than_are_fitted_jointly():
    logits, groups = labelled_rows(12_000, 3, num_groups=70, rarest=0)
    truth = (logits + groups[:, [10, 40, 69]] * 1.0).sigmoid()
    probs = splines().fit(logits, draw(truth), groups)(logits, groups)
    assert (regret(truth, probs) < 0.2 * regret(truth, logits.sigmoid())).all()


def test_no_probability_falls_with_the_score():
    logits, groups = labelled_rows(6000, 3, rarest=0)
    head = splines().fit(logits, draw((logits * (1 - 1.8 * groups[:, 2:3])).sigmoid()), groups)
    scores = torch.linspace(-12, 12, 400).double()[:, None].expand(-1, 3)
    for member in groups.unique(dim=0):
        assert head(scores, member.expand(400, -1)).diff(dim=0).min() > 0


@pytest.mark.parametrize("seed", range(15))
def test_awkward_rows_give_probabilities(seed, device):
    rows = [1, 7, 300][seed % 3]
    normal, groups = labelled_rows(rows, 3, seed=seed)
    logits = [normal, normal * 0, normal.sign() * math.inf, normal * 1e4, normal * 1e-9 + 30]
    target = [normal * 0, normal * 0 + 1, draw(normal.sigmoid()), normal.sigmoid()][seed % 4]
    weight = (3 * normal[:, 0]).exp() if seed % 2 else None
    head = splines().fit(logits[seed // 3], target, groups, weight=weight)
    unseen = torch.tensor([-math.inf, -1e30, 0, 50, math.inf]).to(device)[:, None].expand(-1, 3)
    for probs in (head(logits[seed // 3], groups), head(unseen, groups[:1].expand(5, -1))):
        assert ((probs >= 0) & (probs <= 1)).all()


def test_the_loss_has_the_derivatives_that_autograd_finds():
    logits, groups = labelled_rows(700, 2, num_groups=3)
    generator = torch.manual_seed(0)
    weight, basis, point = (
        torch.rand(*s, generator=generator).double() for s in [(700, 2), (4, 4), (2, 16)]
    )
    entries = Entries(logits.double(), draw(logits.sigmoid()).double(), weight)
    standard, knots = (
        torch.tensor([[-3, 0], [1.5, 2]]).double(),
        torch.tensor([-3, -1, 1, 3.0]).double(),
    )
    shares = groups.double().mean(0)

    def by_hand(point, label):
        score = (entries.position[:, label] - standard[0, label]) / standard[1, label]
        under = [((score - a) / (b - a)).clamp(0, 1) for a, b in pairwise(knots)]
        functions = torch.stack([torch.ones_like(score), *under], 1) @ basis
        terms = torch.cat([groups.double() - shares, torch.ones(700, 1)], 1)
        moved = entries.position[:, label] + ((terms @ point.view(4, 4)) * functions).sum(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(
            moved, entries.target[:, label], weight[:, label], reduction="sum"
        )

    found = LabelLoss(entries, entries.position, Lines(standard, knots, basis), groups.T, shares)(
        point
    )
    for label in range(2):
        assert_close(found[0][label], by_hand(point[label], label))
        assert_close(found[1][label], torch.func.grad(by_hand)(point[label], label))
        hessian = torch.autograd.functional.hessian(lambda x, n=label: by_hand(x, n), point[label])
        assert_close(found[2][label, 0], hessian)


def test_wrong_shapes_and_heads_are_refused():
    logits, groups = labelled_rows(200, 3)
    head = splines().fit(logits, draw(logits.sigmoid()), groups)
    with pytest.raises(ValueError, match="2 labels, but the fit had 3"):
        head(logits[:, :2], groups)
    with pytest.raises(TypeError, match="wraps a binary head"):
        mc.PerLabel(mc.GroupSoftmax())
    with pytest.raises(ValueError, match="the limit is 32,768"):
        splines().fit(torch.zeros(1, 4000), torch.zeros(1, 4000), torch.ones(1, 20))
    for other in (mc.GroupSplines(), mc.GroupSoftmax(), mc.TopLabel(mc.PlattScaling())):
        with pytest.raises(ValueError, match='task="multilabel"'):
            other.fit(logits, draw(logits.sigmoid()), groups)

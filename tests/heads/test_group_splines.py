import math

import numpy as np
import pytest
import torch
from sklearn.isotonic import isotonic_regression
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

from tests.examples import calibrated, draw, miscalibrated
from torchmc import Groups, GroupSplines
from torchmc._solvers.splines.knots import along, locate
from torchmc._solvers.splines.likelihood import Apart, Placed, Together, find_cells, on_intervals
from torchmc._solvers.splines.rising import made_rising
from torchmc.functional import smooth_ece


def excess_loss(probs, truth):
    return (binary_cross_entropy(probs, truth) - binary_cross_entropy(truth, truth)).item()


@pytest.mark.parametrize("overlapping", [True, False])
def test_derivatives_by_cell_equal_autograd_on_the_dense_model(overlapping):
    torch.manual_seed(0)
    knots, at_knots = torch.tensor([-2, -0.5, 0.1, 2]).double(), torch.randn(4, 4).double()
    position, offset, target, weight = torch.rand(4, 200).double()
    position, point = position * 5 - 2.5, torch.randn(12).double()
    (interval, reach), basis = locate(position, knots), on_intervals(at_knots[None])
    code = torch.randint(4, (200,))
    if overlapping:
        member = torch.stack([code & 1, code >> 1, code * 0 + 1], 1).double()
        cell, blocks = find_cells(code, interval, 2, 3)
        rows, mass = Placed(cell, reach, offset, target, weight), weight @ member
        likelihood = Together(rows, blocks, basis, mass)
        member[:, :2] -= mass[:2] / mass[2]
    else:
        member = (code[:, None] == torch.arange(3)).double()
        likelihood = Apart(Placed(3 * code + interval, reach, offset, target, weight), basis)
        weight = weight * (code < 3)

    def loss(point):
        own = member @ point.view(3, 4) @ at_knots.T
        logits = offset + own[:, 0] + (own.diff() * along(position, knots)).sum(1)
        return binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")

    (found,), (gradient,), (hessian,) = likelihood(point[None])
    torch.testing.assert_close(
        (found, gradient, torch.block_diag(*hessian)),
        (
            loss(point),
            torch.func.grad(loss)(point),
            torch.func.jacrev(torch.func.grad(loss))(point),
        ),
    )


@pytest.mark.parametrize(("rows", "limit"), [(1500, 0.002), (15_000, 0.0003)])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_does_no_harm(rows, limit, weighted):
    rises = []
    for seed in range(8):
        weight = 3000 + 1000 * torch.rand(rows, generator=torch.manual_seed(seed))
        head = GroupSplines().fit(*calibrated(rows, 20, seed), weight=weight if weighted else None)
        logits, _, groups = calibrated(5000, 20, seed + 100)
        rises.append(excess_loss(head(logits, groups), logits.sigmoid()))
    assert np.mean(rises) < limit


@pytest.mark.parametrize("slope", [1, 0.3, 0, -1])
def test_without_groups_it_keeps_the_ranking(slope):
    logits = calibrated()[0].double() * 3
    head = GroupSplines().fit(logits, draw((slope * logits + logits.sin()).sigmoid()))
    ordered = torch.cat([logits, torch.tensor([-math.inf, -300, -40, 40, 300, math.inf])]).unique()
    assert (head(ordered).diff() > 0).all()


def shifted(kind):
    logits, _, groups = calibrated(20_000, 6)
    if kind == "hard":
        truth = (logits.sign() + groups[:, 1]).sigmoid()
        return logits.sign() * math.inf, draw(truth), groups, truth
    if kind == "rare":
        truth = (logits / 2 - 5 + 1.5 * groups[:, 1]).sigmoid()
        return logits - 3, draw(truth), groups, truth
    truth = (logits + groups[:, 1]).sigmoid()
    if kind == "votes":
        return logits, sum(draw(truth, seed) for seed in range(5)) / 5, groups, truth
    tiny, empty = torch.arange(20_000) < 2, torch.zeros(20_000, dtype=torch.bool)
    odd = torch.stack([groups[:, 1], ~groups[:, 1], tiny, empty, ~empty], 1)
    return logits, draw(truth), torch.cat([groups, odd], 1), truth


@pytest.mark.parametrize("kind", ["hard", "rare", "votes", "odd groups"])
def test_it_corrects_a_shifted_group(kind):
    logits, target, groups, truth = shifted(kind)
    probs = GroupSplines().fit(logits, target, groups)(logits, groups)
    before, after = (smooth_ece(p, truth, groups[:, :6]).max() for p in (logits.sigmoid(), probs))
    assert after < before / 5
    assert excess_loss(probs, truth) < 0.001


def test_a_hundred_rows_that_are_far_off_are_corrected():
    errors = []
    for seed in range(6):
        logits, _, groups = calibrated(5000, 10, seed)
        groups[:, 0] = small = torch.arange(5000) < 100
        probs = logits.sigmoid() * 0.6
        truth = probs + 0.35 * small
        fitted = GroupSplines().fit(probs.logit(), draw(truth, seed), groups)(probs.logit(), groups)
        errors.append((fitted - truth)[small].mean().abs())
    assert np.mean(errors) < 0.07


def test_a_few_heavy_rows_do_not_fake_certainty():
    logits, target, groups = calibrated(5000)
    groups[:, 0] = heavy = torch.arange(5000) < 4
    target[heavy], logits[heavy] = 1, 0
    head = GroupSplines().fit(logits, target, groups, weight=1 + 60 * heavy)
    assert head(logits, groups)[heavy].max() < 0.7


def test_it_finds_an_effect_that_only_an_intersection_has():
    logits, _, groups = calibrated(20_000, 6, shares=(0.5, 0.5))
    truth = (logits + (groups[:, 2] ^ groups[:, 4])).sigmoid()
    head = GroupSplines().fit(logits, draw(truth), groups)
    assert excess_loss(head(logits, groups), truth) < 0.001


def test_more_groups_than_are_fitted_at_once():
    logits, _, _ = calibrated(30_000)
    groups = torch.arange(30_000)[:, None] % 150 == torch.arange(150)
    truth = (logits + torch.arange(30_000) % 3 - 1).sigmoid()
    head = GroupSplines().fit(logits, draw(truth), groups)
    assert excess_loss(head(logits, groups), truth) < excess_loss(logits.sigmoid(), truth) / 10


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("count", [59, 64])
def test_the_most_groups_that_are_fitted_jointly(count):
    logits, _, groups = calibrated(5000, count, shares=(0.3, 0.1))
    truth = (logits + groups[:, -1].float() - groups[:, 0].float()).sigmoid()
    assert excess_loss(GroupSplines().fit(logits, truth, groups)(logits, groups), truth) < 0.0005


@pytest.mark.usefixtures("device")
def test_many_overlapping_groups_and_two_long_columns_of_levels():
    logits, _, overlapping = calibrated(30_000, 70, shares=(0.01, 0.03))
    row = torch.arange(30_000, device=logits.device)
    levels = [(row % count)[:, None] == row[:count] for count in (401, 300)]
    groups = torch.cat([levels[0], overlapping, levels[1]], 1)
    truth = (logits + row % 401 % 2 - row % 300 % 2 + overlapping[:, ::7].sum(1)).sigmoid()
    head = GroupSplines().fit(logits, truth, groups)
    assert sorted(head.pairs[head.pairs.diff()[:, 0] == 0, 0].tolist()) == list(range(772))
    assert excess_loss(head(logits, groups), truth) < excess_loss(logits.sigmoid(), truth) / 20


@pytest.mark.parametrize(("rows", "levels", "spread"), [(30_000, 1000, 0), (3000, 500, 1)])
def test_many_levels_of_a_few_rows_never_do_harm(rows, levels, spread):
    code = torch.arange(rows) % levels
    groups = code[:, None] == torch.arange(levels)
    for seed in range(8):
        logits = calibrated(rows, seed=seed)[0]
        shift = spread * torch.randn(levels, generator=torch.manual_seed(seed + 7))
        truth = (logits + shift[code]).sigmoid()
        probs = GroupSplines().fit(logits, draw(truth, seed), groups)(logits, groups)
        assert excess_loss(probs, truth) < 0.0005 + 0.7 * excess_loss(logits.sigmoid(), truth)


def test_the_explanation_is_the_move_beyond_the_global_curve():
    logits, target, groups = miscalibrated()
    head = GroupSplines().fit(logits, target, groups)
    move = head(logits, groups) - GroupSplines().fit(logits, target)(logits)
    table = head.explain(list("abcd")).to_frame()
    for (_, part), member in zip(table.groupby("group"), groups.T, strict=True):
        assert part["rows"].sum() == member.sum()
        mean = np.average(part["shift"], weights=part["rows"])
        assert mean == pytest.approx(move[member].mean().item(), abs=1e-6)


def falls(head, groups):
    """The most by which any of these memberships' probability falls as the score rises."""
    patterns, scores = groups.unique(dim=0), torch.linspace(-6, 6, 60).double().to(groups.device)
    probs = head(scores.repeat(len(patterns)), patterns.repeat_interleave(len(scores), 0))
    return -probs.view(len(patterns), -1).diff().min().item()


def test_it_never_falls_with_the_score_in_any_groups(device):
    logits, _, groups = calibrated(30_000, 6, shares=(0.3, 0.5))
    slope = 1 - 0.6 * groups[:, :3].sum(1)
    head = GroupSplines().fit(logits, draw((slope * logits).sigmoid()), groups)
    assert falls(head, groups.cpu()) < 0
    on_host = head(logits.cpu(), groups.cpu())
    torch.testing.assert_close(head(logits, groups).cpu(), on_host)
    head.knot_mass = head.knot_mass[:0]
    assert falls(head, groups.cpu()) > 0.001
    unchanged = groups[:, :3].sum(1).cpu() == 0
    torch.testing.assert_close(head(logits.cpu(), groups.cpu())[unchanged], on_host[unchanged])


def test_a_falling_curve_becomes_its_isotonic_regression():
    torch.manual_seed(0)
    curves, knots, mass = (
        torch.randn(50, 7).double(),
        torch.rand(7).double().cumsum(0),
        torch.rand(7).double(),
    )
    for found, given in zip(made_rising(curves, knots, mass), curves, strict=True):
        expected = isotonic_regression(given.cumsum(0) + 0.99 * knots, sample_weight=mass)
        np.testing.assert_allclose(found.cumsum(0) + 0.99 * knots, expected)


def test_an_unknown_level_gets_its_columns_average_correction(device):
    logits, _, others = (column.cpu() for column in calibrated(40_000))
    place = torch.arange(40_000)
    table = {"region": place % 3, "age": torch.where(place % 10 == 0, 70.0, 20 + place % 20)}
    truth = (logits + 2 * (table["age"] > 60) - 0.3 * table["region"]).sigmoid()
    groups = Groups(["region"], ranges={"age": [30, 60]}).fit(table)
    members = torch.cat([others, groups(table)], 1)
    head = GroupSplines().fit(logits.to(device), draw(truth), members)
    assert head.partitions.tolist() == [[4, 7], [7, 10]]
    with pytest.warns(UserWarning, match="'age': 40,000 of the rows are in none of its groups"):
        unknown = torch.cat([others, groups({**table, "age": table["age"] * math.nan})], 1)
    known, found = (
        head(logits.double().to(device), m.to(device)).cpu() for m in (members, unknown)
    )
    assert (found.logit() - known.logit()).mean().abs() < 0.01
    assert (found - truth).mean().abs() < 0.01
    mixed = torch.where(place[:, None] % 2 == 0, members, unknown)
    torch.testing.assert_close(head(logits.double(), mixed), known.where(place % 2 == 0, found))

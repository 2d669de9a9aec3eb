"""The prior of GroupSplines, against a sum over every combination of its three tiers."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import norm

from torchmc._solvers.splines.shrinkage import Belief, Shrinkage, on_a_grid

BELIEF = Belief((0.1, 0.05, 0.04), overall=1.0, between_kinds=0.5, between_groups=0.5)
SPREADS = np.geomspace(0.003, 20, 30)


def about(centre, deviation):
    gap = np.log(SPREADS / centre)
    density = np.exp(-0.5 * (gap / deviation) ** 2) + 0.001 * np.exp(-0.5 * (gap / 3) ** 2)
    return density / density.sum()


def posterior_means(estimates, errors):
    """For (groups, kinds) independent estimates with those standard errors."""
    variance = SPREADS**2 + errors[..., None] ** 2
    likelihood = norm.pdf(estimates[..., None], scale=np.sqrt(variance))
    given_kind = np.stack([about(spread, BELIEF.between_groups) for spread in SPREADS])

    def integral(terms):
        total = 0
        for top, chance in zip(SPREADS, about(0.1, BELIEF.overall), strict=True):
            for kind, usual in enumerate(BELIEF.spreads):
                of_groups = (terms[:, kind] @ given_kind.T).prod(0)
                chance = chance * (about(top * usual / 0.1, BELIEF.between_kinds) @ of_groups)
            total += chance
        return total

    means = np.zeros_like(estimates)
    for place in product(*map(range, estimates.shape)):
        terms = likelihood.copy()
        terms[place] *= estimates[place] * SPREADS**2 / variance[place]
        means[place] = integral(terms) / integral(likelihood)
    return means


@pytest.mark.parametrize("noise", [1, 4])
def test_coefficients_get_their_posterior_means(noise):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.05, 0.4, (4, 3))
    estimates = errors * rng.normal(size=(4, 3)) + np.array([[1.5], [0], [0], [0.3]]) * [1, 0, 0]
    information = torch.tensor(noise / errors**2)[None]
    tiers = on_a_grid(BELIEF, torch.ones(1, 3).double())
    prior = Shrinkage(tiers, torch.full((1, 4), noise).double(), ends_with_everyone=False)
    pull = (information * torch.tensor(estimates))[..., None]
    for _ in range(10):
        found = prior.solve(information.diag_embed(), pull, torch.tensor([True]))
    expected = posterior_means(estimates, errors)
    np.testing.assert_allclose(found.view(4, 3), expected, atol=1e-6)
    assert (np.abs(expected) < np.abs(estimates))[:, 1:].all()

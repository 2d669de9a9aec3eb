"""Is a group's error more than noise, and more than the tolerance?

There is one test, adjusted across groups by their joint maximum.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._audit.null import CalibratedLabels
from torchmc._errors.noise.model import Noise
from torchmc._errors.scale import Scale
from torchmc._errors.smooth import smooth_error
from torchmc._inputs.rows import ProbRows

NODES = 65
_COMMON_TOLERANCE = 0.01
_FOUR_IN_FIVE = 0.84  # standard errors
_MARGIN = 2  # standard errors, by which noise might carry a harmless error over the tolerance


class Settings(NamedTuple):
    alpha: float
    tolerance: float | None  # None: by the outcome's own scale
    simulations: int
    seed: int
    outputs: int = 1  # that share the work of simulating

    def null(self, rows: ProbRows, noise: Noise) -> CalibratedLabels:
        return CalibratedLabels(rows, noise, self.simulations, self.seed, self.outputs)


def default_tolerance(scale: Scale) -> float:
    return _COMMON_TOLERANCE * scale.zoom


def residual_range(residuals: Tensor) -> Tensor:
    """The largest residual sum over any interval of scores (Kuiper's statistic).

    Residuals are ``(G, nodes, S)``. They are summed by mesh node first, so the order of tied rows
    cannot matter.
    """
    running = residuals.cumsum_(1)
    return running.amax(1).clamp(min=0) - running.amin(1).clamp(max=0)


def error_on_own_scale(residuals: Tensor, scale: Scale) -> Tensor:
    """smECE of ``(G, nodes)`` mean residuals by rank, as if magnified to a common outcome's."""
    unit = residuals.abs().sum(1, keepdim=True).clamp(min=scale.zoom)
    return smooth_error(residuals / unit, tolerance=1e-3) * unit[:, 0]


class Test:
    """Compares groups' residuals with those of calibrated scores that have this noise.

    Args:
        null: Simulates them.

    Attributes:
        maxima: ``(S,)`` the largest statistic of any group in each simulation.
    """

    def __init__(
        self, null: CalibratedLabels, noise: Noise, scale: Scale, settings: Settings
    ) -> None:
        nothing = noise.total.new_empty(0)  # a test may outlive its rows
        self.noise, self.settings = noise._replace(of_rows=nothing, lean=nothing), settings
        given = settings.tolerance
        self.tolerance = default_tolerance(scale) if given is None else given
        # One more event's worth of spread keeps a single one in a tiny group from setting the bar.
        self.unit = (noise.variance + noise.jump.square()).sqrt() / noise.total
        node, every = scale.at_rank(null.probs, NODES), list(range(self.unit.shape[0]))
        draws = null.residuals(settings.simulations, node, NODES, every)
        self.maxima = torch.cat(
            [(residual_range(r) / self.unit[:, None]).nan_to_num().amax(0) for r in draws]
        )

    def means(self, rows: ProbRows, node: Tensor, of: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """``(G, nodes)`` sums ``of(score, target)``, over each group's weight."""

        def spread(block: slice) -> tuple[Tensor, Tensor]:
            part = rows.take(block)
            return node[block], part.weighted(of(part.probs, part.target))

        sums = self.unit.new_zeros(self.unit.shape[0], NODES)
        return rows.groups.add_sums(sums, spread).div_(self.noise.total[:, None])

    def surprise(self, residuals: Tensor) -> Tensor:
        """``(G,)`` the statistic, in standard deviations.

        Where those are estimates with f degrees of freedom, a ratio t is as rare as a normal
        ``sqrt(f log(1 + t**2 / f))`` (Wallace, 1959).
        """
        ratio = residual_range(residuals[..., None].clone())[:, 0] / self.unit
        doubt = self.noise.doubt.clamp(min=1e-15)
        return ((ratio.square() * doubt).log1p() / doubt).sqrt()

    def p_value(self, surprise: Tensor) -> Tensor:
        as_large = (self.maxima[:, None] >= surprise * (1 - 1e-4) - 1e-7).sum(0)  # ties count
        p_value = (as_large.double() + 1) / (self.settings.simulations + 1)
        return p_value.masked_fill(surprise.isnan(), torch.nan)

    def is_off(self, p_value: Tensor, error: Tensor) -> Tensor:
        is_large = error - _MARGIN * self.noise.standard_error > self.tolerance
        return (p_value <= self.settings.alpha) & is_large

    def detectable(self, mean_score: Tensor) -> Tensor:
        """``(G,)`` the shift in rate that four tests in five would flag."""
        noise, doubt = self.noise, self.noise.doubt.clamp(min=1e-15)
        bar = self.maxima.quantile(1 - self.settings.alpha).double()
        significant = ((bar.square() * doubt).expm1() / doubt).sqrt() * self.unit
        needed = significant.maximum(self.tolerance + _MARGIN * noise.standard_error)
        # More of a rare outcome is also more noise; and there must be an event to see.
        rarer = mean_score.minimum(1 - mean_score)
        growth = (1 + needed * (1 - 2 * rarer) / (rarer * (1 - rarer))).nan_to_num(1, 1).sqrt()
        shift = needed + _FOUR_IN_FIVE * noise.standard_error * growth
        return shift.maximum(2 * noise.jump / noise.total)

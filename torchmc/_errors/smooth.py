"""Smooth ECE (Błasiok and Nakkiran, arXiv 2309.12236) and the reliability curve under it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc._inputs.rows import ArrayLike, Rows, result_dtype, scored_rows
from torchmc._ops.cells import group_cell_sums, row_blocks
from torchmc._ops.tally import mean_residuals, tally

NODES = 1025
_NARROWEST = 1e-3
_DRAWN_WIDTHS = 0.01, 0.05  # narrower is jagged, and wider bends the diagonal itself


def locate(probs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The mesh node at or below each score, and the share that goes to the next one."""
    position = probs * (nodes - 1)
    left = position.long().clamp_(0, nodes - 2)
    return left, position.sub_(left)


def node_tally(rows: Rows, nodes: int = NODES) -> Tensor:
    def spread(probs: Tensor, residual: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        left, share = locate(probs, nodes)
        right = share.mul_(residual)
        return [left, left + 1], [residual - right, right]

    return tally(rows, spread, nodes)


def _cosine_spectrum(masses: Tensor) -> Tensor:
    return torch.fft.rfft(masses, 2 * (masses.shape[-1] - 1)).real.contiguous()


def _blur(spectrum: Tensor, width: Tensor) -> Tensor:
    """Node masses under the reflected Gaussian, on [0, 1] and then on its mirror image."""
    frequency = torch.arange(spectrum.shape[-1], dtype=width.dtype, device=width.device)
    exponent = (-0.5 * (math.pi * width[..., None]) ** 2) * frequency.square()
    return torch.fft.irfft(exponent.clamp_(min=-40).exp_() * spectrum)


def _fixed_point(residuals: Tensor, tolerance: float) -> Tensor:
    """Solve E(s) = s for each row by secant steps on log E - log s, kept within a bracket."""
    spectrum = _cosine_spectrum(residuals)
    floor = math.log(_NARROWEST)
    low = torch.full_like(residuals[:, 0], floor)
    high = torch.zeros_like(low)
    at = (residuals.square().sum(1).sqrt() * 2).clamp(_NARROWEST, 1).log()  # as for pure noise
    slope = torch.full_like(at, -1.3)
    answer = torch.full_like(at, math.nan)
    before = None
    for attempt in range(60):
        log_error = _blur(spectrum, at.exp()).abs_().sum(1).clamp_(min=1e-30).log_()
        gap = log_error - at
        # E never rises with s, so the fixed point lies between s and E(s).
        low = torch.maximum(low, torch.minimum(at, log_error))
        high = torch.minimum(high, torch.maximum(at, log_error).clamp(min=floor))
        if before is not None:
            slope = ((gap - before[1]) / (at - before[0])).nan_to_num(-1, -1, -1).clamp(max=-1)
        settled = (gap.abs() <= tolerance) | ((at <= floor) & (gap <= 0))
        ahead = (at - gap / slope).clamp(low, high)
        answer = torch.where(settled & answer.isnan(), ahead.where(at > floor, log_error), answer)
        if not answer.isnan().any():
            break
        before = at, gap
        stalling = attempt >= 7 and attempt % 2
        at = (low + high) / 2 if stalling else ahead
    return torch.where(answer.isnan(), at, answer).exp()


def smooth_error(residuals: Tensor, tolerance: float = 1e-4) -> Tensor:
    """smECE, to a relative ``tolerance``, from ``(..., nodes)`` mean residuals."""
    flat = residuals.flatten(0, -2)
    error = flat.new_zeros(flat.shape[0])
    for block in row_blocks(flat.shape[0], flat.shape[1], flat.device) if flat.numel() else ():
        error[block] = _fixed_point(flat[block].nan_to_num(), tolerance)
    error = error.masked_fill(error < 1e-20, 0).masked_fill(flat[:, 0].isnan(), math.nan)
    return error.view(residuals.shape[:-1])


def smooth_ece(
    probs: ArrayLike, target: ArrayLike, groups: ArrayLike = None, *, weight: ArrayLike = None
) -> Tensor:
    """The width s at which E(s) = s, or E(0.001) if that is smaller.

    E(s) integrates ``|mean(K(t, probs) * (probs - target))|`` over t in [0, 1], where K is the
    Gaussian of width s reflected at 0 and 1.

    Args:
        probs: ``(N,)`` probabilities of label 1.
        target: ``(N,)`` labels, 0/1 or soft.
        groups: ``(N, G)`` membership.
        weight: ``(N,)`` non-negative row weights.

    Returns:
        ``(G,)``, NaN for an empty group; a scalar without ``groups``.

    >>> round(smooth_ece([0.3, 0.3, 0.3, 0.3], [0, 0, 1, 1]).item(), 3)
    0.2
    """
    rows = scored_rows(probs, target, groups, weight)
    error = smooth_error(mean_residuals(node_tally(rows)))
    return (error[0] if groups is None else error).to(result_dtype(rows.score))


class Reliability(NamedTuple):
    """Each group's smoothed outcome rate, ``(G, T)`` over a ``(T,)`` mesh of scores.

    A calibrated model's ``rate`` lies between ``lower`` and ``upper`` at 95% of the points.
    All three are NaN far from any score. ``density`` integrates to 1; ``smece`` is ``(G,)``.
    """

    mesh: Tensor
    rate: Tensor
    density: Tensor
    lower: Tensor
    upper: Tensor
    smece: Tensor


def reliability_curves(rows: Rows, residuals: Tensor, smece: Tensor) -> Reliability:
    """Curves for checked rows whose mean residuals and smECE are known."""
    masses = residuals.new_zeros(2, *residuals.shape)
    for block in row_blocks(rows.score.shape[0], 2, residuals.device):
        part = rows.take(block).in_float64()
        left, share = locate(part.score, NODES)
        cell, shares = torch.stack([left, left + 1]), part.weighted(torch.stack([1 - share, share]))
        variance = part.weighted(part.score * (1 - part.score))
        masses[0] += group_cell_sums(part.groups, cell, shares, NODES)
        masses[1] += group_cell_sums(part.groups, cell, shares * variance, NODES)
    total = masses[0].sum(1, keepdim=True)
    nodes = torch.linspace(0, 1, NODES, dtype=total.dtype, device=total.device)
    width, mesh = smece.clamp(*_DRAWN_WIDTHS), nodes[::4]

    def smoothed(mass: Tensor, width: Tensor) -> Tensor:
        return _blur(_cosine_spectrum(mass), width)[:, :NODES:4] * 2 * (NODES - 1)

    density = smoothed(masses[0] / total, width).clamp(min=0)
    support = density.masked_fill(density < 1e-3, math.nan)
    expected = smoothed(masses[0] / total * nodes, width) / support
    rate = expected - smoothed(residuals, width) / support
    # The kernel's square is a narrower Gaussian, twice as heavy where it meets its reflection.
    overlap = 1 + (-((torch.minimum(mesh, 1 - mesh) / width[:, None]) ** 2)).exp()
    squared = smoothed(masses[1] / total**2, width / math.sqrt(2)).clamp(min=0)
    margin = 1.96 * (squared * overlap / (2 * math.sqrt(math.pi) * width[:, None])).sqrt() / support
    rate, lower, upper = (x.clamp(0, 1) for x in (rate, expected - margin, expected + margin))
    return Reliability(mesh, rate, density, lower, upper, smece)


def reliability(
    probs: ArrayLike, target: ArrayLike, groups: ArrayLike = None, *, weight: ArrayLike = None
) -> Reliability:
    """The curves of a reliability diagram, smoothed at each group's smECE, kept in [0.01, 0.05].

    Arguments are those of :func:`smooth_ece`; without ``groups`` there is one curve.

    >>> curves = reliability([0.5, 0.5, 0.5, 0.5], [0, 1, 1, 1])
    >>> round(curves.rate[0, 128].item(), 2)
    0.75
    """
    rows = scored_rows(probs, target, groups, weight)
    residuals = mean_residuals(node_tally(rows))
    return reliability_curves(rows, residuals, smooth_error(residuals))

"""Smooth ECE (Błasiok and Nakkiran, arXiv 2309.12236)."""

import math

import torch
from torch import Tensor

from torchmc._errors.tally import Cells, tallied
from torchmc._inputs.arguments import ArrayLike, result_dtype
from torchmc._inputs.checking import labelled_rows
from torchmc._ops.policy import in_blocks, policy

NODES = 1025
MESH = Cells(NODES, smooth=True)
_LOG_NARROWEST = math.log(1e-3)
_MOST_ROUNDS, _WIDE_ROUNDS = 60, 2
_ROUGH = 0.01  # a tolerance that a quarter of the widths can meet


def cosine_spectrum(masses: Tensor) -> Tensor:
    return torch.fft.rfft(masses, 2 * (masses.shape[-1] - 1)).real.contiguous()


def blur(spectrum: Tensor, width: Tensor) -> Tensor:
    """Node masses under the reflected Gaussian, on [0, 1] and then on its mirror image."""
    frequency = torch.arange(spectrum.shape[-1], dtype=width.dtype, device=width.device)
    exponent = width[..., None].square() * frequency.square_().mul_(-0.5 * math.pi**2)
    return torch.fft.irfft(exponent.clamp_(min=-40).exp_().mul_(spectrum))


def _fixed_point(residuals: Tensor, tolerance: float, widths: int) -> Tensor:
    """Solve E(s) = s for each of ``(R, nodes)`` rows, as the root of log E - log s in log s.

    E never rises with s, so the root lies between s and E(s) for every s that is tried. A round
    tries some widths, narrows that bracket, and draws a secant through two of them. One width a
    round is the secant method, which has to look whether it has settled. Many are spread over the
    bracket and cut it to a 31st, so two rounds and their secant need no look.
    """
    spectrum = cosine_spectrum(residuals)[:, None]
    high = torch.zeros_like(residuals[:, :1])
    low, slope = high + _LOG_NARROWEST, high - 1.3
    if widths == 1:  # start from the error of pure noise, or of the mean residual if that is more
        noise, bias = 2 * residuals.norm(dim=1, keepdim=True), spectrum[:, :, 0].abs()
        guess = noise.maximum(bias).log_().clamp_(low, high)
        slope.masked_fill_(bias > noise, -1.1)
        answer, before = high + math.nan, None
    else:
        spread = torch.linspace(0, 1, widths, dtype=low.dtype, device=low.device)
    for attempt in range(_MOST_ROUNDS if widths == 1 else _WIDE_ROUNDS):
        at = guess if widths == 1 else torch.lerp(low, high, spread)
        log_error = blur(spectrum, at.exp()).abs_().sum(2).clamp_(min=1e-30).log_()
        gap = log_error - at
        low = low.maximum(at.minimum(log_error).amax(1, keepdim=True))
        high = high.minimum(at.maximum(log_error).amin(1, keepdim=True))
        if widths > 1:
            nearest = gap.abs().topk(2, largest=False).indices
            (at, gap), before = torch.stack([at, gap]).take_along_dim(nearest[None], 2).split(1, 2)
        if before is not None:
            slope = ((gap - before[1]) / (at - before[0])).nan_to_num_(-1, -1, -1).clamp_(max=-1)
        root = torch.addcdiv(at, gap, slope, value=-1).clamp_(low, high)
        # Under the narrowest width, the answer is the error at that width.
        floored = (at <= _LOG_NARROWEST) & (gap <= 0)
        found = torch.where(floored, at + gap, root)
        if widths > 1:
            answer = found
            continue
        settled = (gap.abs() <= tolerance) | floored
        answer = torch.where(settled & answer.isnan(), found, answer)
        if not answer.isnan().any():
            break
        stalling = attempt >= 7 and attempt % 2
        before, guess = (at, gap), (low + high) / 2 if stalling else root
    return torch.where(answer.isnan(), found, answer).exp_()[:, 0]


def smooth_error(residuals: Tensor, tolerance: float = 1e-4) -> Tensor:
    """smECE, to a relative ``tolerance``, from ``(..., nodes)`` mean residuals."""
    flat, widths = residuals.flatten(0, -2), policy(residuals.device).widths_a_round
    if flat.numel() == 0:
        return residuals.sum(-1)
    widths = -(-widths // 4) if tolerance >= _ROUGH else widths
    error = in_blocks(
        lambda some: _fixed_point(some.nan_to_num(), tolerance, widths),
        flat,
        width=flat.shape[1] * widths,
    )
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
    rows = labelled_rows(probs, target, groups, weight)
    error = smooth_error(tallied(rows, MESH))
    return (error[0] if groups is None else error).to(result_dtype(rows.score))

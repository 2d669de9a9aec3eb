"""One logistic regression with a broken-line correction for each of several sets of rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc.functional.cells import row_blocks
from torchmc.functional.evidence import Belief, Shrinkage
from torchmc.functional.logistic import Quadratic, log_loss, newton_step

TUNE = dict(length=0.5, start=1, mix=0.5)


class Mesh(NamedTuple):
    """``(K,)`` increasing knots, and the share of the rows' weight that each carries."""

    knots: Tensor
    mass: Tensor


def along(position: Tensor, knots: Tensor) -> Tensor:
    """``(N, K - 1)`` how much of each interval between knots lies under each position."""
    return ((position[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0, 1)


def place_knots(position: Tensor, weight: Tensor, count: int) -> Mesh:
    """Knots that span the rows, spaced by a blend of their quantiles and of even steps."""
    low, high = position.aminmax()
    span, cells = (high - low).clamp(min=1e-6), 2048
    cell = ((position - low) * (cells / span)).long().clamp_(max=cells - 1)
    mass = weight.new_zeros(cells).scatter_add_(0, cell, weight / weight.sum())
    edges = low + span * torch.linspace(0, 1, cells + 1, dtype=low.dtype, device=low.device)
    # The root of the density is the blend; a tie, or a gap without rows, then takes few knots.
    coarse = (
        mass.view(64, -1).sum(1, keepdim=True).pow(TUNE["mix"]).expand(-1, cells // 64).flatten()
    )
    progress = pad((coarse / coarse.sum() + 0.1 / cells).cumsum(0), (1, 0)) / 1.1
    goals = torch.linspace(0, 1, count, dtype=low.dtype, device=low.device)
    right = torch.searchsorted(progress, goals).clamp(1, cells)
    beyond = (progress[right] - goals) / (progress[right] - progress[right - 1])
    knots = edges[right] - beyond * span / cells
    above = mass @ along((edges[1:] + edges[:-1]) / 2, knots)
    return Mesh(knots, -pad(pad(above, (1, 0), value=1), (0, 1)).diff())


def smooth_basis(mesh: Mesh) -> tuple[Tensor, Tensor, Tensor]:
    """``(K, B)`` level, slope and bends at the knots, of unit size over the rows; their kinds;
    and each one's share of its kind's spread, which is smaller for rougher bends."""
    knots, count = mesh.knots, mesh.knots.shape[0]
    root = (0.98 * mesh.mass.clamp(min=0) + 0.02 / count).sqrt()[:, None]
    line = torch.linalg.qr(root * torch.stack([torch.ones_like(knots), knots - knots[0]], 1)).Q
    step = torch.linspace(0, 1, count, dtype=knots.dtype, device=knots.device)
    distance = (step - step[:, None]).abs() / TUNE["length"]
    kernel = root * (1 + distance) * (-distance).exp() * root.T
    beside_line = torch.eye(count, dtype=knots.dtype, device=knots.device) - line @ line.T
    power, bends = torch.linalg.eigh(beside_line @ kernel @ beside_line)
    share = pad((power[2:] / power[2:].sum()).clamp(min=1e-12).sqrt(), (2, 0), value=1)
    kind = torch.arange(count, device=knots.device).clamp(max=2)
    return torch.cat([line, bends[:, 2:]], 1) / root, kind, share


class _Likelihood:
    """Log loss in the ``(T, K)`` values of T curves at K knots.

    A row touches two knots. So with rows sorted by interval the Hessian is three T x T products an
    interval, taken a block of rows at a time: no rows-by-parameters matrix is ever built.
    """

    def __init__(
        self, member: Tensor, position: Tensor, knots: Tensor, offset: Tensor, *labels: Tensor
    ) -> None:
        interval = torch.bucketize(position, knots[1:-1], out_int32=True)
        interval, self.order = interval.sort(stable=True)
        sizes = torch.bincount(interval, minlength=knots.shape[0] - 1).tolist()
        position = position.index_select(0, self.order)
        columns = [member, offset, *labels]
        parts = [column.index_select(0, self.order).split(sizes) for column in columns]
        self.blocks = []
        for k, (place, inside, *rest) in enumerate(zip(position.split(sizes), *parts, strict=True)):
            right = ((place - knots[k]) / (knots[k + 1] - knots[k])).clamp_(0, 1)
            for block in row_blocks(place.shape[0], 4 * member.shape[1], place.device):
                shares = torch.stack([1 - right[block], right[block]])
                self.blocks.append(
                    (k, inside[block].T.contiguous(), shares, *(part[block] for part in rest))
                )

    def __call__(self, values: Tensor) -> Quadratic:
        terms, count = values.shape
        loss, gradient = values.new_zeros(()), torch.zeros_like(values)
        grams = values.new_zeros(count - 1, 3 * terms, terms)
        self.logits = []
        for k, inside, shares, offset, target, weight in self.blocks:
            member = inside.view(torch.uint8).to(values.dtype)
            logits = (values[:, k : k + 2].T @ member).mul_(shares).sum(0).add_(offset)
            probs = logits.sigmoid()
            loss += log_loss(logits, target) @ weight
            gradient[:, k : k + 2] += member @ (shares * ((probs - target) * weight)).T
            curved = shares * (probs * (1 - probs) * weight)
            products = torch.cat([curved * shares[0], curved[1:] * shares[1]])
            grams[k].addmm_((products[:, None] * member).flatten(0, 1), member.T)
            self.logits.append(logits)
        left, both, right = grams.view(count - 1, 3, terms, terms).permute(1, 2, 3, 0)
        same = pad(left, (0, 1)) + pad(right, (1, 0))
        hessian = same.diag_embed() + both.diag_embed(1) + both.diag_embed(-1)
        return loss, gradient, hessian


class Terms(NamedTuple):
    """T sets of rows. The last is everyone; the others act through centred membership."""

    member: Tensor  # (N, T)
    share: Tensor  # (T,) of the total weight
    noise: Tensor  # (T,) variance of a term's residual sum over what the log loss implies
    scale: Tensor  # (T,) prior spread relative to the belief's


def fit_curves(
    terms: Terms,
    position: Tensor,
    mesh: Mesh,
    offset: Tensor,
    target: Tensor,
    weight: Tensor,
    belief: Belief,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """``(T, K)`` curves of ``position`` to add to ``offset`` for each term's rows, and that sum.

    Newton's method on the posterior, with the prior re-estimated at every step. ``start`` is a
    first guess at the curves.
    """
    count = terms.member.shape[1]
    basis, kind, share = smooth_basis(mesh)
    centring = torch.eye(count, dtype=basis.dtype, device=basis.device)
    centring[-1, :-1] = -terms.share[:-1]
    votes = torch.arange(count, device=basis.device) < max(count - 1, 1)
    prior = Shrinkage(belief, kind, terms.scale[:, None] * share, terms.noise, votes)
    likelihood = _Likelihood(terms.member, position, mesh.knots, offset, target, weight)

    def data(point: Tensor) -> Quadratic:
        loss, gradient, hessian = likelihood(centring @ point @ basis.T)
        hessian = (basis.T @ hessian @ basis).permute(2, 3, 0, 1)
        hessian = (centring.T @ hessian @ centring).permute(2, 0, 3, 1)
        gradient = (centring.T @ gradient @ basis).flatten()
        return loss, gradient, hessian.reshape(point.numel(), -1)

    def penalty(point: Tensor) -> Tensor:
        return (point.square() / prior.variance).sum() / 2

    def posterior(point: Tensor) -> Quadratic:
        loss, gradient, hessian = data(point)
        return loss + penalty(point), gradient, hessian

    point = torch.zeros_like(prior.variance)
    if start is not None:
        point = torch.linalg.solve(basis, start.T).T
    loss, gradient, hessian = data(point)
    for _ in range(30):
        step = prior.solve(hessian, hessian @ point.flatten() - gradient, rounds=3) - point
        size = step.flatten() @ hessian @ step.flatten()  # in squared standard errors
        here = loss + penalty(point), gradient, hessian
        point, (loss, gradient, hessian) = newton_step(posterior, point, here, step)
        loss = loss - penalty(point)
        if size < 0.05:
            break
    fitted = torch.empty_like(offset).scatter_(0, likelihood.order, torch.cat(likelihood.logits))
    return centring @ point @ basis.T, fitted

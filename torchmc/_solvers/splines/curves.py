"""One logistic regression with a broken-line correction for each of several sets of rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._inputs.rows import Rows
from torchmc._ops.cells import row_blocks
from torchmc._solvers.logistic import Quadratic, log_loss, newton_step
from torchmc._solvers.splines.knots import Mesh, smooth_basis
from torchmc._solvers.splines.shrinkage import Belief, Shrinkage


class Likelihood:
    """Log loss in the ``(T, K)`` values, at K knots of ``position``, of a curve for each group.

    A row touches two knots. So with rows sorted by interval the Hessian is three T x T products an
    interval, taken a block of rows at a time: no rows-by-parameters matrix is ever built.
    """

    def __init__(self, rows: Rows, position: Tensor, knots: Tensor) -> None:
        interval = torch.bucketize(position, knots[1:-1], out_int32=True)
        sizes = torch.bincount(interval, minlength=knots.shape[0] - 1).tolist()
        self.blocks = []
        for k, order in enumerate(interval.argsort(stable=True).split(sizes)):
            for block in row_blocks(sizes[k], 2 * rows.groups.shape[1], position.device):
                if block.stop:
                    offset, target, member, _ = part = rows.take(order[block])
                    right = ((position[order[block]] - knots[k]) / knots.diff()[k]).clamp_(0, 1)
                    shares = torch.stack([1 - right, right])
                    member = member.T.contiguous().view(torch.uint8)  # converts faster than bool
                    self.blocks.append((k, member, shares, offset, target, part.weight_or_ones()))

    def __call__(self, values: Tensor) -> Quadratic:
        terms, count = values.shape
        loss, gradient = values.new_zeros(()), torch.zeros_like(values)
        grams = values.new_zeros(count - 1, 3 * terms, terms)
        for k, inside, shares, offset, target, weight in self.blocks:
            member = inside.to(values.dtype)
            logits = (values[:, k : k + 2].T @ member).mul_(shares).sum(0).add_(offset)
            probs = logits.sigmoid()
            loss += log_loss(logits, target) @ weight
            gradient[:, k : k + 2] += member @ (shares * ((probs - target) * weight)).T
            curved = shares * (probs * (1 - probs) * weight)
            products = torch.cat([curved * shares[0], curved[1:] * shares[1]])
            grams[k].addmm_((products[:, None] * member).flatten(0, 1), member.T)
        left, both, right = grams.view(count - 1, 3, terms, terms).permute(1, 2, 3, 0)
        same = pad(left, (0, 1)) + pad(right, (1, 0))
        return loss, gradient, same.diag_embed() + both.diag_embed(1) + both.diag_embed(-1)


class Curves(NamedTuple):
    values: Tensor  # (T, K) at the knots
    covariance: Tensor  # (K, K) of everyone's curve, given the others


def fit_curves(
    rows: Rows,
    position: Tensor,
    mesh: Mesh,
    belief: Belief,
    mass: Tensor,
    noise: Tensor,
    start: Tensor,
) -> Curves:
    """For each group, the curve of ``position`` to add to its rows' logits.

    Newton's method on the posterior, with the prior estimated anew at every step.

    Args:
        rows: Their last group is everyone. The others act through centred membership, so that
            moving a group leaves the mean alone.
        mass: ``(T,)`` each group's total weight.
        noise: ``(T,)`` the variance of each group's residual sum over what the log loss implies.
        start: ``(T, K)`` a first guess.
    """
    basis, kind, scale = smooth_basis(mesh)
    centring = torch.ones_like(mass).diag()
    centring[-1, :-1] = -mass[:-1] / mass[-1]
    prior, likelihood = (
        Shrinkage(belief, kind, scale, noise),
        Likelihood(rows, position, mesh.knots),
    )

    def penalty(point: Tensor) -> Tensor:
        return (point.square() / prior.variance).sum() / 2

    def objective(point: Tensor) -> Quadratic:
        """The penalised loss, with the derivatives of the likelihood alone."""
        loss, gradient, hessian = likelihood(centring @ point @ basis.T)
        hessian = (basis.T @ hessian @ basis).permute(2, 3, 0, 1)
        hessian = (centring.T @ hessian @ centring).permute(2, 0, 3, 1)
        gradient = (centring.T @ gradient @ basis).flatten()
        return loss + penalty(point), gradient, hessian.reshape(point.numel(), -1)

    point = centring.inverse() @ start @ basis.inverse().T
    loss, gradient, hessian = objective(point)
    for _ in range(30):
        unpenalised = loss - penalty(point)
        step = prior.solve(hessian, hessian @ point.flatten() - gradient, rounds=4) - point
        # A step within one standard error, and short in logits, leaves a negligible one after it.
        if step.flatten() @ hessian @ step.flatten() < 1 and step.abs().max() < 0.2:
            point = point + step
            break
        here = unpenalised + penalty(point), gradient, hessian
        point, (loss, gradient, hessian) = newton_step(objective, point, here, step)
    own = slice(-basis.shape[1], None)
    precision = hessian[own, own] + prior.variance[-1].reciprocal().diag()
    return Curves(centring @ point @ basis.T, basis @ precision.inverse() @ basis.T)

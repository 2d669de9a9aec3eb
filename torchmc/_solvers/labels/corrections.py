"""The second stage: a shrunken curve for each pair of a label and a group."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmc._ops.membership import Membership
from torchmc._ops.policy import HOST, moved
from torchmc._solvers.labels.borrowing import Borrowing
from torchmc._solvers.labels.curves import Entries
from torchmc._solvers.labels.likelihood import LabelLoss, Lines, features_of
from torchmc._solvers.newton import minimise
from torchmc._solvers.splines.corrections import BELIEF
from torchmc._solvers.splines.knots import Mesh, knot_count, place_knots, smooth_basis
from torchmc._solvers.splines.posterior import Posterior
from torchmc._solvers.splines.rising import made_rising
from torchmc._solvers.splines.shrinkage import Tiers, on_a_grid

_MOST_JOINT = 32  # groups: the Hessian's cost grows with their square
_FARTHEST = 3.0  # deviations of a label's logit, beyond which its curves are level
_LONGEST_MOVE = 2.0  # one event where next to none is expected would throw Newton's method far


class LabelCorrections(NamedTuple):
    """``curves`` is ``(G + 1, K, L)``, everyone last: for each label a level, and then the rise to
    each next of the ``(K,)`` ``knots``. ``knot_mass`` is as in :class:`Corrections`."""

    knots: Tensor
    curves: Tensor
    knot_mass: Tensor


def corrected_label_logits(
    logits: Tensor, member: Tensor, standard: Tensor, corrections: LabelCorrections
) -> Tensor:
    """``member`` is ``(N, G)`` membership as numbers."""
    knots, curves, knot_mass = corrections
    count, labels = curves.shape[1:]
    # In deviations of the logit, in which a curve may fall as far as the knots rise.
    own = pad(member, (0, 1), value=1) @ (curves / standard[1]).mT.flatten(1)
    own = made_rising(own.reshape(-1, count), knots, knot_mass).reshape(-1, labels, count).mT
    change = own[:, 0] + (own[:, 1:] * features_of(logits, standard, knots)).sum(1)
    return logits + standard[1] * change


def fit_label_corrections(
    entries: Entries, standard: Tensor, groups: Membership, shares: Tensor, noise: Tensor
) -> LabelCorrections:
    """Each set of groups is fitted to what the earlier ones leave.

    Args:
        entries: Their position is the calibrated logit.
        shares: ``(G,)`` of the rows' weight.
        noise: ``(G + 1,)`` how much noisier each group is than the weights say.
    """
    at_knots, scale = smooth_basis(mesh := _mesh(entries))
    as_rises, tiers = pad(at_knots, (0, 0, 1, 0)).diff(dim=0), on_a_grid(BELIEF, scale[None])
    knots, mass, basis, *on_device = moved(groups.device, *mesh, as_rises, *tiers)
    labels, offset, lines = standard.shape[1], entries.position, Lines(standard, knots, basis)
    curves = knots.new_zeros(groups.num_groups + 1, len(knots), labels)
    every = torch.arange(groups.num_groups, device=groups.device)
    sets = every.tensor_split(-(-len(every) // _MOST_JOINT)) if len(every) else ()
    for some in sets:
        loss = LabelLoss(entries, offset, lines, groups.columns(some), shares[some])
        of_terms = torch.cat([noise[some], noise[-1:]]).expand(labels, -1)
        prior = Borrowing(Tiers(*on_device), of_terms, ends_with_everyone=True)
        point = minimise(Posterior(loss, prior, _LONGEST_MOVE), torch.zeros_like(prior.shared))
        found = loss.curves(point)
        curves[some] = found[:-1]
        curves[-1] += found[-1] - torch.tensordot(shares[some], found[:-1], 1)
        offset = offset if some is sets[-1] else loss.logits(point)
    return LabelCorrections(knots, curves, mass)


def _mesh(entries: Entries) -> Mesh:
    """For a standardised logit that is about normal, with more knots for more observations."""
    rows, labels = entries.position.shape
    edges = torch.linspace(-_FARTHEST, _FARTHEST, 65, dtype=torch.float64, device=HOST)
    size = edges.new_full((), rows) if entries.weight is None else entries.weight.sum() / labels
    return place_knots(torch.special.ndtr(edges).diff(), edges, knot_count(size, 3, 0.15, most=8))

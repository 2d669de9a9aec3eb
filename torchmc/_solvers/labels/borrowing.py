"""A prior under which labels borrow strength from one another.

Label l's coefficients are ``b[l] = m + d[l]``. The part m that all share has the prior of one
outcome's. The spread of a term's ``d[l]`` has one more tier: it lies about that term's own spread
over all labels. So a label with few events gets nearly m, and one with many gets its own.
"""

import torch
from torch import Tensor

from torchmc._solvers.splines.shrinkage import Shrinkage, Tiers


class Borrowing(Shrinkage):
    """:class:`Shrinkage` for B labels, each with one block, whose terms and bases are alike."""

    rounds = 2  # the tiers rest on every label, and so settle sooner

    def __init__(self, tiers: Tiers, noise: Tensor, ends_with_everyone: bool) -> None:
        super().__init__(tiers, noise, ends_with_everyone)
        candidates, typical = (x.mean(0, keepdim=True) for x in (tiers.candidates, tiers.typical))
        tiers = tiers._replace(candidates=candidates, typical=typical)
        self.of_shared = Shrinkage(tiers, noise.mean(0, keepdim=True), ends_with_everyone)
        # As each label last saw it, so that its penalty stays put while it tries shorter moves.
        self.shared = torch.zeros_like(self.precision).flatten(1)
        self.pull = torch.zeros_like(self.shared)[:, None, :, None]
        self.hessian = self.pull @ self.pull.mT

    def penalty(self, point: Tensor) -> Tensor:
        return super().penalty(point - self.shared)

    def solve(
        self, hessian: Tensor, pull: Tensor, taken: Tensor, root: Tensor | None = None
    ) -> Tensor:
        """First m, and then each d given m.

        With d integrated out under its prior precision D, and ``S = (H + D)**-1``, a label gives m
        the information ``D - D S D`` and the pull ``D S pull``.
        """
        # A label's move that was turned down must not sway the others.
        hessian = torch.where(taken[:, None, None, None], hessian, self.hessian, out=self.hessian)
        pull = torch.where(taken[:, None, None, None], pull, self.pull, out=self.pull)
        precision = self.precision.view_as(pull)
        root = self.covariance_root(hessian, self.precision)
        scaled = (root * precision.mT).flatten(0, 2)
        information = precision.sum((0, 1, 3)).diag() - scaled.T @ scaled
        shared = self.of_shared.solve(
            information[None, None],
            (scaled.T @ (root @ pull).flatten(0, 2))[None, None],
            torch.ones_like(taken[:1]),
        )
        torch.where(taken[:, None], shared, self.shared, out=self.shared)
        return shared + super().solve(hessian, pull - hessian @ shared.T, taken, root)

    def _given_all_groups(self, own: Tensor) -> Tensor:
        link = self.tiers.group_given_kind
        up_from_label = own @ link.T
        term = super()._given_all_groups(up_from_label.log().sum(0, keepdim=True).softmax(-1))
        return own * ((term / up_from_label) @ link)

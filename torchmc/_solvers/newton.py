"""Damped Newton's method for a batch of problems, as one step that never waits for the device."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchmc._ops.policy import policy
from torchmc._ops.replay import repeatable

_MOST_STEPS = 150

# ``(B,)`` losses, and their gradients and Hessians.
Quadratic = tuple[Tensor, Tensor, Tensor]


class Problem(ABC):
    """B convex losses, each of P parameters."""

    cheap_steps = True  # then a spare step costs less than a wait

    @abstractmethod
    def __call__(self, point: Tensor) -> Quadratic:
        """The losses at ``(B, P)`` points, with their derivatives."""

    def penalised(self, loss: Tensor, point: Tensor) -> Tensor:
        """What a move has to lower."""
        return loss

    def propose(self, point: Tensor, here: Quadratic, taken: Tensor) -> tuple[Tensor, Tensor]:
        """The next ``(B, P)`` moves, and whether each is the last that is needed.

        It is ``H (H + r)**-2`` times the gradient, for a tiny ridge r: the Newton move, but none
        along a direction in which the loss is flat. Only problems with ``taken`` will use theirs.
        """
        _, gradient, hessian = here
        ridged = hessian.clone()
        diagonal = ridged.diagonal(0, 1, 2)
        diagonal.add_(diagonal.sum(1, keepdim=True).clamp_(min=1e-100), alpha=1e-13)
        inverse = torch.linalg.inv_ex(ridged).inverse
        move = (inverse @ (hessian @ (inverse @ gradient[..., None])))[..., 0].neg_()
        return move, torch.linalg.vecdot(gradient, move) > -1e-11


def minimise(problem: Problem, start: Tensor) -> Tensor:
    """The ``(B, P)`` minima. Where there is none, a point at which the loss is flat.

    A step tries a move. If that lowers the loss it is taken, and the next is proposed from there;
    otherwise it is halved. A problem that has settled stays as it is, however many steps follow.
    """
    point, move = start.clone(), torch.zeros_like(start)
    least = start.new_full(start.shape[:1], torch.inf)
    moving = torch.ones_like(least, dtype=torch.bool)

    def step() -> None:
        trial = point + move
        here = problem(trial)
        taken = moving & (problem.penalised(here[0], trial) <= least.add(least.abs(), alpha=1e-12))
        proposed, is_last = problem.propose(trial, here, taken)
        torch.where(taken, problem.penalised(here[0], trial), least, out=least)
        torch.where(taken[:, None], trial, point, out=point)
        torch.where(moving[:, None], move / 2, move, out=move)
        torch.where(taken[:, None], proposed, move, out=move)
        moving.logical_xor_(taken & is_last)

    run = repeatable(step, start.device)
    steps_a_check = policy(start.device).steps_a_check if problem.cheap_steps else 1
    for count in range(1, _MOST_STEPS + 1):
        run()
        if count % steps_a_check == 0 and not moving.any():
            return point + move
    return torch.where(moving[:, None], point, point + move)

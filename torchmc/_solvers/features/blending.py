"""The last stage: how much of the score, and how much of the correction, held-out rows bear out."""

import torch
from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import HOST

_PRIOR = (0.5, 0.2, 0.25), (1, 1, 0)  # the factors' spreads, and their centre
_STEPS = 3


def fit_blend(rows: LogitRows, held_out: Tensor) -> Tensor:
    """``(3,)`` the factors of the rows' logits, of their correction to ``held_out``, and of 1.

    Features often repeat what the score knew, and then less of the score is needed. The prior is
    centred on (1, 1, 0), and lets each part change by a share of the correction's own spread. So
    where there is next to no correction, nothing is fitted here either.
    """
    weight, correction = rows.weight_or_ones(), held_out - rows.logits
    parts = torch.stack([rows.logits, correction, torch.ones_like(correction)])
    sizes = (parts.square() @ weight / weight.sum()).sqrt().clamp(min=1e-9)
    spreads, centre = torch.tensor(_PRIOR, dtype=torch.float64, device=HOST).to(sizes.device)
    scale = sizes[1].clamp(max=1) / sizes * spreads
    parts, change = parts * scale[:, None], torch.zeros_like(scale)
    for _ in range(_STEPS):
        probs = (held_out + change @ parts).sigmoid()
        hessian = parts * (weight * probs * (1 - probs)) @ parts.T + torch.ones_like(scale).diag()
        pull = parts @ (weight * (rows.target - probs)) - change
        change += torch.linalg.solve_ex(hessian, pull).result.clamp(-1, 1)
    return change * scale + centre

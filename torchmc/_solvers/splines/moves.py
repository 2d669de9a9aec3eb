"""How far the corrections moved each group's calibration rows, by score."""

import torch
from torch import Tensor

from torchmc._errors.scale import Scale
from torchmc._inputs.rows import ProbRows
from torchmc._ops.cells import nearest_node

_EXPLAINED_SCORES = 11


def tally_moves(rows: ProbRows, corrected: Tensor) -> dict[str, Tensor]:
    """What ``explain`` shows, from globally calibrated probabilities and the final logits."""
    scale = Scale(rows)
    scores = scale.mesh(_EXPLAINED_SCORES)

    def spread(block: slice) -> tuple[Tensor, Tensor]:
        part = rows.take(block)
        node, probs = nearest_node(scale.drawn(part.probs), _EXPLAINED_SCORES), part.probs
        moved = corrected[block]
        if scale.is_rare:  # the rows at a node differ severalfold, so each move is taken to it
            probs = scores.take(node)
            moved = moved - part.probs.logit() + probs.logit()
        change = part.weighted(moved.sigmoid() - probs)
        return node, torch.stack([part.count_or_ones(), part.weight_or_ones(), change])

    sums = corrected.new_zeros(3, rows.groups.num_groups, _EXPLAINED_SCORES)
    counts, mass, change = rows.groups.add_sums(sums, spread)
    return {
        "moved_rows": counts.round().long(),
        "moved_by": torch.where(counts > 0, change / mass, 0),
        "moved_at": scores,
    }

"""The errors of many outputs by group, as the grid that the plot and the page both draw."""

from typing import NamedTuple

import numpy as np
import torch

from torchmc._audit.results import EVERYONE, JudgedByOutput

SATURATION = 2.0  # detectable errors, at which a cell has its full colour


class ErrorMap(NamedTuple):
    """``(outputs, groups)`` grids, NaN where there are no rows. Everyone is the first group.

    ``strength`` is the bias over the error that could have gone unseen there, from -1 to 1. So
    noise stays pale in a small group, and a rare output is shown on its own scale.
    """

    outputs: list[str]
    groups: list[str]
    bias: np.ndarray
    strength: np.ndarray
    flagged: np.ndarray
    scope: str  # what is left out, if anything is


def error_map(audit: JudgedByOutput, max_outputs: int, max_groups: int) -> ErrorMap:
    """Of the worst outputs and groups, in their own order."""

    def grid(field: str) -> np.ndarray:
        both = getattr(audit.overall, field)[:, None], getattr(audit, field)
        return torch.cat(both, 1).cpu().numpy()

    worst = set(audit.worst[:max_outputs])
    outputs = [index for index, name in enumerate(audit.output_names) if name in worst]
    bias, flagged = (grid("mean_score") - grid("observed_rate"))[outputs], grid("flagged")[outputs]
    strength = (bias / grid("detectable")[outputs] / SATURATION).clip(-1, 1)
    concern = (np.nan_to_num(np.abs(strength)) + flagged).max(0)[1:]
    groups = [0, *sorted(1 + np.argsort(-concern, kind="stable")[:max_groups])]
    cuts = [
        f"{shown:,} worst of {total:,} {noun}"
        for shown, total, noun in (
            (len(outputs), len(audit.outputs), audit.task.outputs),
            (len(groups) - 1, len(audit.names), "groups"),
        )
        if shown < total
    ]
    return ErrorMap(
        [audit.output_names[index] for index in outputs],
        [[EVERYONE, *audit.names][index] for index in groups],
        bias[:, groups],
        strength[:, groups],
        flagged[:, groups],
        f"The {', and the '.join(cuts)}." if cuts else "",
    )

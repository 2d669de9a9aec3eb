"""The errors of many outputs by group, as the grid that the plot and the page both draw."""

from typing import NamedTuple

import numpy as np
import torch

from torchmc._audit.results import EVERYONE, JudgedByOutput

# By the sign of the error, which is 0 where it changes with the score.
KINDS = {1: "Too high", -1: "Too low", 0: "Too high at some scores, too low at others"}
COLOURS = {1: (209, 64, 31), -1: (31, 111, 178), 0: (140, 90, 190)}
_SATURATION = 1.5  # detectable errors
_DARKEST = 0.7


class ErrorMap(NamedTuple):
    """``(outputs, groups)`` grids. Everyone is the first group.

    Attributes:
        error: NaN where there are no rows.
        colour: With a last axis of red, green and blue. Its depth is the error over the one that
            could have gone unseen there. So noise stays pale in a small group, and a rare output
            is shown on its own scale.
        scope: What is left out, if anything is.
    """

    outputs: list[str]
    groups: list[str]
    error: np.ndarray
    sign: np.ndarray
    colour: np.ndarray
    flagged: np.ndarray
    scope: str


def error_map(audit: JudgedByOutput, max_outputs: int, max_groups: int) -> ErrorMap:
    """Of the worst outputs and groups, in their own order."""
    worst = set(audit.worst[:max_outputs])
    outputs = [index for index, name in enumerate(audit.output_names) if name in worst]

    def grid(field: str) -> np.ndarray:
        both = getattr(audit.overall, field)[:, None], getattr(audit, field)
        return torch.cat(both, 1).cpu().numpy()[outputs]

    error, flagged = grid("error"), grid("flagged")
    bias = grid("mean_score") - grid("observed_rate")
    sign = np.where(np.abs(bias) >= error / 2, np.sign(bias), 0).astype(int)
    depth = np.nan_to_num(error / grid("detectable") / _SATURATION).clip(max=1) ** 2
    full = np.array([COLOURS[0], COLOURS[1], COLOURS[-1]])[sign]
    colour = np.rint(255 + (full - 255) * _DARKEST * depth[..., None]).astype(np.uint8)
    concern = (depth + flagged).max(0)[1:]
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
        outputs=[audit.output_names[index] for index in outputs],
        groups=[[EVERYONE, *audit.names][index] for index in groups],
        error=error[:, groups],
        sign=sign[:, groups],
        colour=colour[:, groups],
        flagged=flagged[:, groups],
        scope=f"The {', and the '.join(cuts)}." if cuts else "",
    )

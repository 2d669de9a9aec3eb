"""Colours, style, and the small parts that figures share."""

from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from torch import Tensor

from torchmc._errors.scale import marked_scores

INK, MUTED, BAND, FINE, OFF = "#1f2933", "#66737f", "#dde3e9", "#1f6fb2", "#d1401f"

_STYLE: list[Any] = [
    "default",
    {
        "figure.constrained_layout.use": True,
        "figure.constrained_layout.h_pad": 0.1,
        "figure.constrained_layout.w_pad": 0.12,
        "font.size": 10,
        "text.color": INK,
        "axes.labelcolor": MUTED,
        "axes.edgecolor": "#b8c2cc",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.axisbelow": True,
        "xtick.color": MUTED,
        "ytick.color": MUTED,
        "grid.color": "#eef1f4",
        "legend.frameon": False,
        "text.parse_math": False,  # a `$` in a group's name is a dollar sign
    },
]
styled = matplotlib.style.context(_STYLE)


def use_log_odds(axis: Axis, scores: np.ndarray, most: int = 5) -> None:
    name, marked = axis.axis_name, marked_scores(scores[0], scores[-1], most)  # type: ignore[attr-defined]
    axis.axes.set(**{f"{name}scale": "logit"})
    axis.axes.set(**{f"{name}lim": (scores[0], scores[-1])})
    axis.set_ticks(list(marked), list(marked.values()))
    axis.set_ticks([], minor=True)


def caption(axes: Axes, text: str, colour: str) -> None:
    axes.annotate(
        text, (0, 1), (0, 7), xycoords="axes fraction", textcoords="offset points", color=colour
    )


def as_array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def shortened(name: str, width: int) -> str:
    """One line. The middle goes, since names that share a start differ at the end."""
    name = " ".join(name.split())
    return name if len(name) <= width else f"{name[: width // 2]}…{name[1 - width // 2 :]}"

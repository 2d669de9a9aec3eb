"""The figure of what ``GroupSplines`` does to each group."""

import math
from typing import Protocol

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from torchmc._figures.style import FINE, MUTED, as_array, caption, shortened, styled, use_log_odds


class Moves(Protocol):
    """What is drawn of the result of ``GroupSplines.explain``."""

    names: list[str]
    rows: Tensor
    scores: Tensor
    shift: Tensor


@styled
def plot_adjustments(adjustments: Moves, *, max_groups: int = 24) -> Figure:
    """How far ``GroupSplines`` moves each group at each score, the most moved groups first.

    >>> import torch, torchmc
    >>> logits = torch.linspace(-3, 3, 200)
    >>> head = torchmc.GroupSplines().fit(logits, torch.arange(200) % 2, logits[:, None] > 0)
    >>> plot_adjustments(head.explain(["high"])).axes[0].get_title("left")
    'high'
    """
    scores, shift = as_array(adjustments.scores), as_array(adjustments.shift)
    if not len(shift):
        raise ValueError("The head was fitted without groups, so it has no adjustments to draw.")
    if in_log_odds := scores[0] > 0:  # where a change in probability would show only at one end
        moved = (adjustments.scores + adjustments.shift).logit(1e-12)
        shift = as_array(moved - adjustments.scores.logit())
    reach = np.abs(np.nan_to_num(shift)).max(1)
    shown = np.argsort(-reach, kind="stable")[:max_groups]
    columns = min(4, len(shown))
    lines = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(max(5, 0.8 + 2.4 * columns), 1 + 2 * lines))
    limit = max(0.1 if in_log_odds else 0.02, 1.1 * reach.max())
    for place, index in enumerate(shown, start=1):
        axes = figure.add_subplot(lines, columns, place, xlim=(0, 1), ylim=(-limit, limit))
        axes.axhline(0, color=MUTED, linewidth=0.8)
        axes.fill_between(scores, shift[index], color=FINE, alpha=0.15, linewidth=0)
        axes.plot(scores, shift[index], color=FINE, linewidth=2, marker=".", clip_on=False)
        if in_log_odds:
            use_log_odds(axes.xaxis, scores, most=3)
        else:
            axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        axes.tick_params(labelleft=(place - 1) % columns == 0)
        axes.set_title(shortened(adjustments.names[index], 26), fontsize=10, pad=20)
        caption(axes, f"{int(adjustments.rows[index]):,} rows", MUTED)
    if len(shown) < len(shift):
        figure.suptitle(f"The {len(shown)} most moved of {len(shift):,} groups")
    figure.supxlabel("Globally calibrated probability", color=MUTED, fontsize=10)
    figure.supylabel(
        f"Change in {'log odds' if in_log_odds else 'probability'}", color=MUTED, fontsize=10
    )
    return figure

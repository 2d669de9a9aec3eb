"""Figures of audits and of a head's adjustments.

They are plain ``Figure`` objects that pyplot does not track, and drawing one leaves the user's
style and backend as they were. Save one with ``figure.savefig(path)``.
"""

import math
from typing import TYPE_CHECKING, Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchmc._audit.findings import (
    Finding,
    axis_labels,
    decimals_of,
    findings,
    marked_scores,
    sparse_density,
    worst_groups,
)

if TYPE_CHECKING:
    from torchmc._audit.results import Audit
    from torchmc.heads.group_splines import Adjustments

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


@matplotlib.style.context(_STYLE)
def plot_reliability(audit: "Audit", group: int | str | None = None) -> Figure:
    """The smoothed reliability diagram of one group, by index or name, or of everyone.

    The curve is thick where the rows are. A calibrated model's would keep to the grey band.

    >>> import torch, torchmc
    >>> probs = torch.linspace(0, 1, 500)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, None] > 0.3, group_names=["high"])
    >>> plot_reliability(audit, "high").axes[0].get_title("left")
    'high (350 rows)'
    """
    names = audit.names + audit.class_names
    if isinstance(group, str) and group not in names:
        raise ValueError(f"The audit has no group {group!r}.")
    index = -1 if group is None else names.index(group) if isinstance(group, str) else group
    finding, curves = findings(audit)[index], audit.reliability
    if math.isnan(finding.smece):
        raise ValueError(f"The group {finding.name!r} has no rows to draw.")
    mesh = _array(curves.mesh)
    rate, density, lower, upper = (
        _array(values[index])
        for values in (curves.rate, curves.density, curves.lower, curves.upper)
    )
    figure = Figure(figsize=(4.2, 4.4))
    axes = figure.add_subplot()
    colour, decimals = OFF if finding.flagged else FINE, decimals_of(audit)
    is_drawn = density > sparse_density(audit)
    lower, upper = (values.clip(mesh[0], mesh[-1]) for values in (lower, upper))
    axes.fill_between(mesh, lower, upper, where=is_drawn, color=BAND, linewidth=1.5)
    if curves.in_log_odds:
        _in_log_odds(axes.xaxis, mesh)
        _in_log_odds(axes.yaxis, mesh)
        rate = rate.clip(mesh[0], mesh[-1])
        axes.plot(mesh, mesh, color=MUTED, linestyle="--", linewidth=1)
        widths = 4 + 50 * density[is_drawn] / density.max()
        axes.scatter(mesh[is_drawn], rate[is_drawn], widths, colour, linewidths=0, zorder=3)
        note = f"error: {finding.error:.{decimals}f}"
        axes.text(0.05, 0.9, note, transform=axes.transAxes, zorder=1000)
    else:
        _draw_with_relplot(axes, mesh, rate, density, finding.smece, colour)
        note = f"noise floor: {finding.noise_floor:.{decimals}f}"
        axes.text(0.05, 0.84, note, color=MUTED, zorder=1000)
    across, up = axis_labels(audit)
    axes.set(xlabel=across, ylabel=up)
    axes.set_title(f"{_short(finding.name, 28)} ({finding.rows:,} rows)", fontsize=11, pad=10)
    return figure


@matplotlib.style.context(_STYLE)
def plot_before_after(before: "Audit", after: "Audit", *, max_groups: int = 30) -> Figure:
    """Each group's smECE against its noise band, in two audits of the same groups.

    Past ``max_groups``, it shows those that are furthest beyond their noise in either audit.

    >>> import torch, torchmc
    >>> probs = torch.linspace(0, 1, 500)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, None] > 0.3, group_names=["high"])
    >>> len(plot_before_after(audit, audit).axes)
    2
    """
    names = before.names + before.class_names
    if names != after.names + after.class_names:
        raise ValueError("The two audits must have the same groups, in the same order.")
    found = [findings(before), findings(after)]
    shown = worst_groups([before, after], max_groups)
    shown.sort(key=lambda index: found[0][index].smece, reverse=True)
    panels = [[each[index] for index in (-1, *shown)] for each in found]
    heights = np.array([-0.4, *range(1, len(shown) + 1)])  # a gap sets everyone apart
    widest = np.nanmax([(f.smece, f.noise_ceiling) for panel in panels for f in panel])

    figure = Figure(figsize=(10, 2.1 + 0.32 * len(heights)))
    pair = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, panel, audit, title in zip(
        pair, panels, (before, after), ("Before", "After"), strict=True
    ):
        _draw_errors(axes, panel, heights, decimals_of(audit))
        axes.set_title(title, fontsize=13, fontweight="bold", pad=24)
        colour = FINE if audit.verdict == "leave" else OFF
        _caption(axes, f"Verdict: {audit.verdict}", colour)
        axes.set_xlabel(f"{'Top-label c' if audit.top_label else 'C'}alibration error (smECE)")
    pair[0].set(xlim=(0, 1.16 * widest), ylim=(heights[-1] + 0.7, -1.1))
    pair[0].set_yticks(heights, [f"{_short(f.name, 36)}  ({f.rows:,})" for f in panels[0]])
    pair[0].get_yticklabels()[0].set_fontweight("bold")
    scope = f"The {len(shown)} worst of {len(names):,} groups"
    pair[0].annotate(
        f"{scope if len(shown) < len(names) else 'Group'}  (rows)",
        (0, 1),
        (-7, 7),
        xycoords="axes fraction",
        textcoords="offset points",
        color=MUTED,
        ha="right",
    )
    legend = [
        Patch(color=BAND, label="Sampling noise: where a calibrated model lands 95% of the time"),
        Line2D([], [], color=OFF, marker="o", linestyle="", label="Miscalibrated"),
        Line2D([], [], color=FINE, marker="o", linestyle="", label="Not flagged"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, handletextpad=0.5)
    return figure


@matplotlib.style.context(_STYLE)
def plot_adjustments(adjustments: "Adjustments", *, max_groups: int = 24) -> Figure:
    """How far ``GroupSplines`` moves each group at each score, the most moved groups first.

    >>> import torch, torchmc
    >>> logits = torch.linspace(-3, 3, 200)
    >>> head = torchmc.GroupSplines().fit(logits, torch.arange(200) % 2, logits[:, None] > 0)
    >>> plot_adjustments(head.explain(["high"])).axes[0].get_title("left")
    'high'
    """
    scores, shift = _array(adjustments.scores), _array(adjustments.shift)
    if not len(shift):
        raise ValueError("The head was fitted without groups, so it has no adjustments to draw.")
    if in_log_odds := scores[0] > 0:  # where a change in probability would show only at one end
        moved = (adjustments.scores + adjustments.shift).logit(1e-12)
        shift = _array(moved - adjustments.scores.logit())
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
            _in_log_odds(axes.xaxis, scores, most=3)
        else:
            axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        axes.tick_params(labelleft=(place - 1) % columns == 0)
        axes.set_title(_short(adjustments.names[index], 26), fontsize=10, pad=20)
        _caption(axes, f"{int(adjustments.rows[index]):,} rows", MUTED)
    if len(shown) < len(shift):
        figure.suptitle(f"The {len(shown)} most moved of {len(shift):,} groups")
    figure.supxlabel("Globally calibrated probability", color=MUTED, fontsize=10)
    figure.supylabel(
        f"Change in {'log odds' if in_log_odds else 'probability'}", color=MUTED, fontsize=10
    )
    return figure


def _draw_with_relplot(
    axes: Axes, mesh: np.ndarray, rate: np.ndarray, density: np.ndarray, smece: float, colour: str
) -> None:
    import relplot  # takes seconds, as it brings seaborn and scikit-learn

    known = np.isfinite(rate)
    diagram = {
        "mesh": mesh,
        "mu": np.where(known, rate, mesh),
        "density": np.where(known, density, 0).clip(0, 4),  # a spike would blot out the curve
        "ce": smece,
        "bags": [],
    }
    relplot.plot_rel_diagram(
        diagram,
        axes.figure,
        axes,
        use_default_style=False,  # it would reset the user's rcParams for good
        plot_density_ticks=False,
        plot_labels=False,
        color=colour,
    )


def _in_log_odds(axis: Axis, scores: np.ndarray, most: int = 5) -> None:
    name, marked = axis.axis_name, marked_scores(scores[0], scores[-1], most)  # type: ignore[attr-defined]
    axis.axes.set(**{f"{name}scale": "logit"})
    axis.axes.set(**{f"{name}lim": (scores[0], scores[-1])})
    axis.set_ticks(list(marked), list(marked.values()))
    axis.set_ticks([], minor=True)


def _draw_errors(axes: Axes, panel: list[Finding], heights: np.ndarray, decimals: int) -> None:
    errors = [finding.smece for finding in panel]
    noise = np.nan_to_num([finding.noise_ceiling for finding in panel])
    colours = [OFF if finding.flagged else FINE for finding in panel]
    axes.barh(heights, noise, height=0.66, color=BAND)
    axes.hlines(heights, 0, errors, colors=colours, linewidth=1.6)
    axes.scatter(errors, heights, c=colours, s=46, zorder=3, clip_on=False)
    for error, band, height, colour in zip(errors, noise, heights, colours, strict=True):
        axes.annotate(
            f"{error:.{decimals}f}",
            (max(error, band), height),
            (7, 0),
            textcoords="offset points",
            va="center_baseline",
            color=colour,
            fontsize=8.5,
        )
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="x")
    axes.tick_params(axis="y", length=0, labelcolor=INK, pad=7)


def _caption(axes: Axes, text: str, colour: str) -> None:
    axes.annotate(
        text, (0, 1), (0, 7), xycoords="axes fraction", textcoords="offset points", color=colour
    )


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _short(name: str, width: int) -> str:
    """One line. The middle goes, since names that share a start differ at the end."""
    name = " ".join(name.split())
    return name if len(name) <= width else f"{name[: width // 2]}…{name[1 - width // 2 :]}"

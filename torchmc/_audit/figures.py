"""An audit as matplotlib figures."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from torchmc._audit.lines import (
    Line,
    decimals_of,
    lines_of,
    sparse_density,
    worst_groups,
)
from torchmc._audit.results import Judged
from torchmc._figures.style import (
    BAND,
    FINE,
    INK,
    MUTED,
    OFF,
    as_array,
    caption,
    shortened,
    styled,
    use_log_odds,
)


@styled
def plot_reliability(audit: Judged, group: int | str | None = None) -> Figure:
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
    line, curves = lines_of(audit)[index], audit.reliability
    if math.isnan(line.smece):
        raise ValueError(f"The group {line.name!r} has no rows to draw.")
    mesh = as_array(curves.mesh)
    rate, density, lower, upper = (
        as_array(values[index])
        for values in (curves.rate, curves.density, curves.lower, curves.upper)
    )
    figure = Figure(figsize=(4.2, 4.4))
    axes = figure.add_subplot()
    colour, decimals = OFF if line.flagged else FINE, decimals_of(audit)
    is_drawn = density > sparse_density(audit)
    lower, upper = (values.clip(mesh[0], mesh[-1]) for values in (lower, upper))
    axes.fill_between(mesh, lower, upper, where=is_drawn, color=BAND, linewidth=1.5)
    if curves.in_log_odds:
        use_log_odds(axes.xaxis, mesh)
        use_log_odds(axes.yaxis, mesh)
        rate = rate.clip(mesh[0], mesh[-1])
        axes.plot(mesh, mesh, color=MUTED, linestyle="--", linewidth=1)
        widths = 4 + 50 * density[is_drawn] / density.max()
        axes.scatter(mesh[is_drawn], rate[is_drawn], widths, colour, linewidths=0, zorder=3)
        note = f"error: {line.error:.{decimals}f}"
        axes.text(0.05, 0.9, note, transform=axes.transAxes, zorder=1000)
    else:
        _draw_with_relplot(axes, mesh, rate, density, line.smece, colour)
        note = f"noise floor: {line.noise_floor:.{decimals}f}"
        axes.text(0.05, 0.84, note, color=MUTED, zorder=1000)
    across, up = audit.task.axes
    axes.set(xlabel=across, ylabel=up)
    axes.set_title(f"{shortened(line.name, 28)} ({line.rows:,} rows)", fontsize=11, pad=10)
    return figure


@styled
def plot_before_after(before: Judged, after: Judged, *, max_groups: int = 30) -> Figure:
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
    found = [lines_of(before), lines_of(after)]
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
        caption(axes, f"Verdict: {audit.verdict}", colour)
        axes.set_xlabel(f"{audit.task.error} (smECE)")
    pair[0].set(xlim=(0, 1.16 * widest), ylim=(heights[-1] + 0.7, -1.1))
    pair[0].set_yticks(heights, [f"{shortened(f.name, 36)}  ({f.rows:,})" for f in panels[0]])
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


def _draw_errors(axes: Axes, panel: list[Line], heights: np.ndarray, decimals: int) -> None:
    errors = [line.smece for line in panel]
    noise = np.nan_to_num([line.noise_ceiling for line in panel])
    colours = [OFF if line.flagged else FINE for line in panel]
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

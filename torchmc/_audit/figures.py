"""An audit as matplotlib figures."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from torchmc._audit.error_map import COLOURS, KINDS, error_map
from torchmc._audit.lines import (
    Line,
    decimals_of,
    kind_of_line,
    lines_of,
    sparse_density,
    worst_groups,
)
from torchmc._audit.results import Judged, JudgedByOutput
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
def plot_reliability(
    audit: Judged,
    group: int | str | None = None,
    *,
    output: int | str | None = None,
    after: Judged | None = None,
) -> Figure:
    """The smoothed reliability diagram of one group, by index or name, or of everyone.

    The curve is thick where the rows are. A calibrated model's would keep to the grey band. Of
    many classes or labels it shows ``output``, or else the worst. The curve of a second audit of
    the same groups, ``after``, is drawn over it.

    >>> import torch, torchmc
    >>> probs = torch.linspace(0, 1, 500)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, None] > 0.3, group_names=["high"])
    >>> plot_reliability(audit, "high").axes[0].get_title("left")
    'high (350 rows)'
    """
    of_output = ""
    if isinstance(audit, JudgedByOutput):
        output = audit.output_names[output] if isinstance(output, int) else output
        if (output := audit.worst[0] if output is None else output) not in audit.outputs:
            raise ValueError(f"The audit has no labels of {output!r}.")
        audit, of_output = audit.outputs[output], f"{output}: "
        after = after.outputs[output] if isinstance(after, JudgedByOutput) else after
    elif output is not None:
        raise ValueError('output goes with an audit whose task is "multiclass" or "multilabel".')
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
    is_drawn = (density > sparse_density(audit)) & np.isfinite(rate)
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
    if after is not None:
        later, ends = after.reliability, mesh[[0, -1]]
        is_dense = as_array(later.density[index]) > sparse_density(after)
        curve = np.where(is_dense, as_array(later.rate[index]).clip(*ends), np.nan)
        axes.plot(
            as_array(later.mesh),
            curve,
            color=INK,
            linewidth=1.8,
            zorder=1001,
            scalex=False,
            scaley=False,
        )
        labels = "before", f"after, smECE {lines_of(after)[index].smece:.{decimals}f}"
        lines = [Line2D([], [], color=each, linewidth=2.5) for each in (colour, INK)]
        axes.legend(lines, labels, loc="lower right")
    across, up = audit.task.axes
    axes.set(xlabel=across, ylabel=up)
    axes.set_title(
        f"{shortened(of_output + line.name, 28)} ({line.rows:,} rows)", fontsize=11, pad=10
    )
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
    found = [lines_of(before), lines_of(after)]
    if (names := [line.name for line in found[0][:-1]]) != [line.name for line in found[1][:-1]]:
        raise ValueError("The two audits must have the same groups, in the same order.")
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
    scope = f"The {len(shown)} worst of {len(names):,} {kind_of_line(before).split()[0]}"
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


@styled
def plot_error_map(audit: Judged, *, max_outputs: int = 40, max_groups: int = 30) -> Figure:
    """Where each class or label is too high or too low, by group. Past the limits, the worst.

    A colour is pale where noise could explain the error, and grey where there are no rows.

    >>> import torch, torchmc
    >>> probs = torch.linspace(0, 1, 1000).view(500, 2)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, :1] > 0.3, task="multilabel")
    >>> plot_error_map(audit).axes[0].images[0].get_array().shape
    (2, 2, 3)
    """
    if not isinstance(audit, JudgedByOutput):
        raise ValueError('A map needs an audit whose task is "multiclass" or "multilabel".')
    grid = error_map(audit, max_outputs, max_groups)
    outputs, groups = ([shortened(name, 28) for name in names] for names in grid[:2])
    width = max(1.5 + 0.08 * max(map(len, outputs)) + 0.36 * len(groups), 7.5)
    height = max(1.8 + 0.06 * max(map(len, groups)) + 0.28 * len(outputs), 3)
    figure = Figure(figsize=(width, height))
    axes = figure.add_subplot()
    axes.imshow(np.where(np.isnan(grid.error)[..., None], 200, grid.colour), aspect="auto")
    down, across = np.nonzero(grid.flagged)
    axes.scatter(across, down, s=16, color=INK)
    axes.axvline(0.5, color=MUTED, linewidth=1)
    axes.set_xticks(range(len(groups)), groups, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(outputs)), outputs)
    axes.tick_params(length=0, labelcolor=INK)
    axes.set_title(f"Verdict: {audit.verdict}", fontsize=13, fontweight="bold", pad=24)
    caption(axes, f"The paler, the more it could be noise. {grid.scope}", MUTED)
    legend = [Patch(color="#" + bytes(COLOURS[sign]).hex(), label=KINDS[sign]) for sign in KINDS]
    dot = Line2D([], [], color=INK, marker="o", markersize=4, linestyle="", label="Flagged")
    figure.legend(handles=[*legend, dot], loc="outside lower center", ncols=4, handletextpad=0.4)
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

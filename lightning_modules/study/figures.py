"""The paper's two figures, with a panel for each base model."""

import math
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from lightning_modules.study.scoring import ERM
from lightning_modules.study.summary import average, best

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = {
    "HJZ": "#009E73",
    "Temp": "#999999",
    "HKRR": "#0072B2",
    "Platt": "#CC79A7",
    "Isotonic": "#E69F00",
    "GroupSplines": "#D55E00",
    ERM: "black",
}
ERROR = "worst-group smECE"
PANELS_IN_A_ROW = 3


def plot_tradeoff(runs: pd.DataFrame, summary: pd.DataFrame) -> Figure:
    """Test accuracy against worst-group smECE: a point for each head and calibration fraction."""
    models = average(runs).groupby("model", sort=False)
    columns = min(len(models), PANELS_IN_A_ROW)
    rows = math.ceil(len(models) / columns)
    figure = Figure(figsize=(max(3.8 * columns, 6), 3 * rows + 0.6), layout="constrained")
    for number, (model, averages) in enumerate(models, 1):
        axes = figure.add_subplot(rows, columns, number)
        raw = summary[(summary["model"] == model) & (summary["method"] == ERM)].iloc[0]
        for method, colour in COLOURS.items():
            points = averages[averages["method"] == method]
            if method != ERM and len(points):
                style: dict[str, Any] = {"s": 9, "alpha": 0.5} if len(points) > 9 else {"s": 22}
                axes.scatter(
                    "max_smece", "accuracy", data=points, c=colour, lw=0, label=method, **style
                )
        axes.scatter(raw["max_smece"], raw["accuracy"], s=110, c="black", marker="*", label=ERM)
        # Hard predictions have a floor of 0, which a log axis cannot show.
        floor = raw["noise_floor"] if raw["noise_floor"] > 0.001 else math.nan
        axes.axvline(floor, c="black", ls=":", lw=1, label="ERM's noise floor")
        axes.set(xlabel=ERROR, ylabel="accuracy", xscale="log")
        _plain_ticks(axes.xaxis)
        axes.set_title(str(model), parse_math=False)
    return _with_legend(figure)


def plot_fractions(runs: pd.DataFrame, rule: str) -> Figure:
    """Worst-group smECE and accuracy against the calibration fraction, at each best setting."""
    models = best(average(runs), ["model", "method", "fraction"], rule).groupby("model", sort=False)
    figure = Figure(figsize=(max(2.6 * len(models), 6), 5.6), layout="constrained")
    grid = figure.subplots(2, len(models), sharex=True, squeeze=False)
    for (errors, accuracies), (model, averages) in zip(grid.T, models, strict=True):
        for method, colour in COLOURS.items():
            line = averages[averages["method"] == method].sort_values("fraction")
            if len(line):
                errors.plot(line["fraction"], line["max_smece"], ".-", c=colour, label=method)
                accuracies.plot(line["fraction"], line["accuracy"], ".-", c=colour)
        errors.set_yscale("log")
        _plain_ticks(errors.yaxis)
        errors.set_title(str(model), parse_math=False)
        accuracies.set_xlabel("calibration fraction")
    grid[0, 0].set_ylabel(ERROR)
    grid[1, 0].set_ylabel("accuracy")
    return _with_legend(figure)


def _plain_ticks(axis: Any) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FormatStrFormatter("%g"))
    axis.set_minor_formatter(NullFormatter())


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = 8 if figure.get_figwidth() > 10 else 4
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure

"""Audits as one self-contained HTML page, or as Markdown."""

import datetime
import math
import os
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from torchmc._audit.changes import VERDICTS, Records, changes
from torchmc._audit.error_map import error_map
from torchmc._audit.lines import (
    cells,
    columns_of,
    decimals_of,
    hidden,
    lines_of,
    located,
    rounded,
    sparse_density,
    worst_groups,
)
from torchmc._audit.results import Judged, JudgedByOutput
from torchmc._audit.summary import summary
from torchmc._audit.validation import validation_tables
from torchmc._errors.scale import marked_scores
from torchmc._version import __version__
from torchmc.files import replacing

MAX_DIAGRAMS = 256
_MOST_PAIRS, _MOST_IN_MARKDOWN = 60, 20  # of an output and a group, in a table
_MAP_OUTPUTS, _MAP_GROUPS = 100, 40
_UNFOLDED = 30  # rows of a table, or diagrams
_SIDE = 200  # of a diagram, in the SVG's integer units
_POINTS = 51
_PLAIN_MARKS = {0: "0", 0.25: "0.25", 0.5: "0.5", 0.75: "0.75", 1: "1"}


def write_html(
    audits: Mapping[str, Judged],
    path: str | os.PathLike[str],
    about: Mapping[str, str] | None = None,
    figures: Mapping[str, Records] | None = None,
    threshold: float | None = None,
) -> None:
    """Write each model's verdict, errors against their noise, and diagrams; and any figures.

    The page has no script and loads nothing. Its tables list every group, worst first, and fold
    all but the first away. Many outputs get a map by group, and their worst pairs.

    >>> import pathlib, tempfile, torch, torchmc
    >>> probs = torch.linspace(0, 1, 500)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, None] > 0.3, group_names=["<b>"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     audit.to_html(page := pathlib.Path(folder, "audit.html"))
    ...     "&lt;b&gt;" in page.read_text("utf-8")
    True
    """
    template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    first, *_ = every = list(audits.values())
    most = MAX_DIAGRAMS // len(audits)
    page = template.render(
        models={name: _section(audit, most) for name, audit in audits.items()},
        last=every[-1],
        verdicts=VERDICTS,
        changes=list(changes(figures, threshold)) if figures else [],
        tables=validation_tables(figures, threshold, decimals_of(first)) if figures else [],
        facts={**_facts(first, threshold), **(about or {})},
        unfolded=_UNFOLDED,
        points=lambda error, sign: "±+-"[sign] + rounded(100 * error, 1, digits=1),
        isnan=math.isnan,
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _facts(audit: Judged, threshold: float | None) -> dict[str, str]:
    groups = len(audit.names) + len(audit.class_names)
    outputs = (
        f", {len(audit.outputs):,} {audit.task.outputs}"
        if isinstance(audit, JudgedByOutput)
        else ""
    )
    tolerance = rounded(100 * audit.tolerance, 0, digits=1 if audit.tolerance == 0.01 else 2)
    settings = [
        f"false alarms at most {100 * audit.alpha:g}% of the time",
        f"errors under {tolerance} in 100 are accepted",
        *([] if threshold is None else [f"a score of {threshold:g} or more is selected"]),
    ]
    size = f"{lines_of(audit)[-1].rows:,} rows, {groups:,} group{'s' * (groups != 1)}{outputs}"
    return {
        "Written": f"{datetime.date.today()} by torchmc {__version__}",
        "Size": size,
        "Settings": "; ".join(settings),
    }


def _section(audit: Judged, most_diagrams: int) -> dict[str, Any]:
    found, order = lines_of(audit), _order(audit, _MOST_PAIRS)
    many = isinstance(audit, JudgedByOutput)
    drawn = [index for index in order[many:] if not math.isnan(found[index].smece)]
    sources = {index: located(audit, index) for index in drawn[: most_diagrams + 1]}
    frames = list(dict.fromkeys(source for source, _ in sources.values()))
    widest = np.nan_to_num([(found[n].smece, found[n].noise_ceiling) for n in order]).max()
    columns, decimals = columns_of(audit), decimals_of(audit)
    return {
        "audit": audit,
        "summary": summary(audit, plain=True),
        "headers": _headers(audit),
        "rows": [(index, found[index], cells(found[index], columns, decimals)) for index in order],
        "scale": 1.05 * widest,
        "decimals": decimals,
        "frames": [_ticks(source) for source in frames],
        "in_log_odds": any(source.reliability.in_log_odds for source in frames),
        "diagrams": {
            index: {**_diagram(source, group), "frame": frames.index(source)}
            for index, (source, group) in sources.items()
        },
        "grid": error_map(audit, _MAP_OUTPUTS, _MAP_GROUPS)
        if isinstance(audit, JudgedByOutput)
        else None,
        "hidden": hidden(audit, len(order) - 1),
        "undrawn": max(0, len(drawn) - most_diagrams - 1),
    }


def to_markdown(audit: Judged) -> str:
    """The verdict and the table, as TensorBoard's text tab shows them. Names stay text."""
    found, columns, decimals = lines_of(audit), columns_of(audit), decimals_of(audit)
    table = [("Group", *_headers(audit), "Flagged"), (":--", *["--:"] * len(columns), ":--")]
    for index in (order := _order(audit, _MOST_IN_MARKDOWN)):
        line = found[index]
        name = _plain(line.name) if index >= 0 else f"**{line.name}**"
        figures = map(_plain, cells(line, columns, decimals))
        table.append((name, *figures, "**yes**" if line.flagged else "no"))
    lines = "\n".join(f"| {' | '.join(row)} |" for row in table)
    rest = f"\n{note}\n" if (note := hidden(audit, len(order) - 1)) else ""
    return f"### Verdict: {audit.verdict}\n\n{_plain(summary(audit))}\n\n{lines}\n{rest}"


def _plain(text: str) -> str:
    return re.sub(r"[&<>|\\`*_~\[\]\x00-\x1f]", lambda m: f"&#{max(32, ord(m[0]))};", text)


def _order(audit: Judged, most_pairs: int) -> list[int]:
    """Everyone (-1), then the groups from worst to best, then the empty ones."""
    worst = worst_groups([audit])
    if audit.task.output:
        return [-1, *worst[:most_pairs]]
    return [-1, *worst, *sorted(set(range(len(audit.names) + len(audit.class_names))) - set(worst))]


def _headers(audit: Judged) -> list[str]:
    return [
        heading if heading in ("smECE", "p-value") else heading[0].upper() + heading[1:]
        for heading in columns_of(audit).values()
    ]


def _ticks(audit: Judged) -> list[tuple[int, str]]:
    """Where along a diagram's side its labels go."""
    mesh = audit.reliability.mesh.cpu().numpy()
    marked = marked_scores(mesh[0], mesh[-1], most=4) if mesh[0] > 0 else _PLAIN_MARKS
    return [(round(_SIDE * _along(mesh, np.array(x)).item()), text) for x, text in marked.items()]


def _along(mesh: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """How far along a diagram's side, whose equal steps are those of the mesh."""
    return np.interp(scores, mesh, np.linspace(0, 1, len(mesh)))


def _diagram(audit: Judged, group: int) -> dict[str, str]:
    """SVG paths of a group's curve, noise band and distribution of scores."""
    curves = audit.reliability
    scores, density = curves.mesh.cpu().numpy(), curves.density[group].cpu().numpy()
    rate, lower, upper = (
        _along(scores, values[group].cpu().numpy())
        for values in (curves.rate, curves.lower, curves.upper)
    )
    mesh, curve, band, rows = _along(scores, scores), "", "", ""
    for run in _runs((density > sparse_density(audit)) & np.isfinite(rate)):
        x, there_and_back = mesh[run], np.r_[mesh[run], mesh[run][::-1]]
        curve += _path(x, rate[run])
        height = 0.15 * density[run] / np.nanmax(density)
        rows += _path(np.r_[x[0], x, x[-1]], np.r_[0, height, 0])
        if np.isfinite(edges := np.r_[lower[run], upper[run][::-1]]).all():
            band += _path(there_and_back, edges)
    return {"curve": curve, "band": band, "rows": rows}


def _runs(mask: np.ndarray) -> list[np.ndarray]:
    """Indices along each stretch where ``mask`` holds, thinned to keep the page small."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False])).reshape(-1, 2)
    step = max(1, len(mask) // _POINTS)
    return [np.r_[start : stop - 1 : step, stop - 1, stop - 1] for start, stop in edges]


def _path(x: np.ndarray, y: np.ndarray) -> str:
    points = np.rint(np.c_[x, 1 - y.clip(0, 1)] * _SIDE).astype(int)
    steps = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
    return f"M{points[0, 0]} {points[0, 1]}l{steps}"

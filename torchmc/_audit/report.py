"""An audit as one self-contained HTML page, or as Markdown."""

import math
import os
import re
from importlib.resources import files

import jinja2
import numpy as np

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
from torchmc._errors.scale import marked_scores
from torchmc.files import replacing

MAX_DIAGRAMS = 256
_MOST_PAIRS, _MOST_IN_MARKDOWN = 60, 20  # of an output and a group, in a table
_MAP_OUTPUTS, _MAP_GROUPS = 100, 40
_SIDE = 200  # of a diagram, in the SVG's integer units
_POINTS = 51


def write_html(audit: Judged, path: str | os.PathLike[str]) -> None:
    """Write the verdict, each group's error against its noise band, and reliability diagrams.

    The page has no script and loads nothing. The table lists every group, worst first; the 256
    worst get a diagram. Many outputs get a map by group, and their worst pairs.

    >>> import pathlib, tempfile, torch, torchmc
    >>> probs = torch.linspace(0, 1, 500)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, None] > 0.3, group_names=["<b>"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_html(audit, page := pathlib.Path(folder, "audit.html"))
    ...     "&lt;b&gt;" in page.read_text("utf-8")
    True
    """
    found, order = lines_of(audit), _order(audit, _MOST_PAIRS)
    many = isinstance(audit, JudgedByOutput)
    drawn = [index for index in order[many:] if not math.isnan(found[index].smece)]
    sources = {index: located(audit, index) for index in drawn[: MAX_DIAGRAMS + 1]}
    frames = list(dict.fromkeys(source for source, _ in sources.values()))
    template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    widest = np.nan_to_num(
        [(f.smece, f.noise_ceiling) for f in map(found.__getitem__, order)]
    ).max()
    columns, decimals = columns_of(audit), decimals_of(audit)
    page = template.render(
        audit=audit,
        summary=summary(audit),
        headers=_headers(audit),
        rows=[(index, found[index], cells(found[index], columns, decimals)) for index in order],
        scale=1.05 * widest,
        decimals=decimals,
        tolerance=rounded(audit.tolerance, 2, digits=1 if audit.tolerance == 0.01 else 2),
        frames=[_ticks(source) for source in frames],
        diagrams={
            index: {**_diagram(source, group), "frame": frames.index(source)}
            for index, (source, group) in sources.items()
        },
        grid=error_map(audit, _MAP_OUTPUTS, _MAP_GROUPS)
        if isinstance(audit, JudgedByOutput)
        else None,
        hidden=hidden(audit, len(order) - 1),
        points=lambda error, sign: "±+-"[sign] + rounded(100 * error, 1, digits=1),
        undrawn=max(0, len(drawn) - MAX_DIAGRAMS - 1),
        axes=audit.task.axes,
        isnan=math.isnan,
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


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
    marked = marked_scores(mesh[0], mesh[-1], most=4) if mesh[0] > 0 else {0: "0", 1: "1"}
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

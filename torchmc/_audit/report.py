"""An audit as one self-contained HTML page, or as Markdown."""

import math
import os
import re
from importlib.resources import files

import jinja2
import numpy as np

from torchmc._audit.lines import (
    cells,
    columns_of,
    decimals_of,
    lines_of,
    rounded,
    sparse_density,
    worst_groups,
)
from torchmc._audit.results import Judged
from torchmc._audit.summary import summary
from torchmc._errors.scale import marked_scores
from torchmc.files import replacing

MAX_DIAGRAMS = 256
_SIDE = 200  # of a diagram, in the SVG's integer units
_POINTS = 51


def write_html(audit: Judged, path: str | os.PathLike[str]) -> None:
    """Write the verdict, each group's error against its noise band, and reliability diagrams.

    The page has no script and loads nothing. The table lists every group, worst first; the 256
    worst get a diagram.

    >>> import pathlib, tempfile, torch, torchmc
    >>> probs = torch.linspace(0, 1, 500)
    >>> audit = torchmc.audit(probs, probs.round(), probs[:, None] > 0.3, group_names=["<b>"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_html(audit, page := pathlib.Path(folder, "audit.html"))
    ...     "&lt;b&gt;" in page.read_text("utf-8")
    True
    """
    found, order = lines_of(audit), _order(audit)
    drawn = [index for index in order if not math.isnan(found[index].smece)]
    template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    widest = np.nan_to_num([(f.smece, f.noise_ceiling) for f in found]).max()
    columns, decimals = columns_of(audit), decimals_of(audit)
    page = template.render(
        audit=audit,
        summary=summary(audit),
        headers=_headers(audit),
        rows=[(index, found[index], cells(found[index], columns, decimals)) for index in order],
        scale=1.05 * widest,
        decimals=decimals,
        tolerance=rounded(audit.tolerance, 2, digits=1 if audit.tolerance == 0.01 else 2),
        ticks=_ticks(audit),
        diagrams=_diagrams(audit, drawn[: MAX_DIAGRAMS + 1]),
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
    for index in _order(audit):
        line = found[index]
        name = _plain(line.name) if index >= 0 else f"**{line.name}**"
        figures = map(_plain, cells(line, columns, decimals))
        table.append((name, *figures, "**yes**" if line.flagged else "no"))
    lines = "\n".join(f"| {' | '.join(row)} |" for row in table)
    return f"### Verdict: {audit.verdict}\n\n{_plain(summary(audit))}\n\n{lines}\n"


def _plain(text: str) -> str:
    return re.sub(r"[&<>|\\`*_~\[\]\x00-\x1f]", lambda m: f"&#{max(32, ord(m[0]))};", text)


def _order(audit: Judged) -> list[int]:
    """Everyone (-1), then the groups from worst to best, then the empty ones."""
    worst = worst_groups([audit])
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


def _diagrams(audit: Judged, groups: list[int]) -> dict[int, dict[str, str]]:
    """SVG paths of each group's curve, noise band and distribution of scores."""
    curves = audit.reliability
    scores, density = curves.mesh.cpu().numpy(), curves.density[groups].cpu().numpy()
    rate, lower, upper = (
        _along(scores, values[groups].cpu().numpy())
        for values in (curves.rate, curves.lower, curves.upper)
    )
    mesh, sparse = _along(scores, scores), sparse_density(audit)
    diagrams = {}
    for row, group in enumerate(groups):
        curve = band = rows = ""
        for run in _runs((density[row] > sparse) & np.isfinite(rate[row])):
            x, there_and_back = mesh[run], np.r_[mesh[run], mesh[run][::-1]]
            curve += _path(x, rate[row, run])
            height = 0.15 * density[row, run] / np.nanmax(density[row])
            rows += _path(np.r_[x[0], x, x[-1]], np.r_[0, height, 0])
            if np.isfinite(edges := np.r_[lower[row, run], upper[row, run][::-1]]).all():
                band += _path(there_and_back, edges)
        diagrams[group] = {"curve": curve, "band": band, "rows": rows}
    return diagrams


def _runs(mask: np.ndarray) -> list[np.ndarray]:
    """Indices along each stretch where ``mask`` holds, thinned to keep the page small."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False])).reshape(-1, 2)
    step = max(1, len(mask) // _POINTS)
    return [np.r_[start : stop - 1 : step, stop - 1, stop - 1] for start, stop in edges]


def _path(x: np.ndarray, y: np.ndarray) -> str:
    points = np.rint(np.c_[x, 1 - y.clip(0, 1)] * _SIDE).astype(int)
    steps = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
    return f"M{points[0, 0]} {points[0, 1]}l{steps}"

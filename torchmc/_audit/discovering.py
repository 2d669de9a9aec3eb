"""Where is the model wrong? Groups are found on half of the rows, and audited on the other half."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torchmc._audit.auditing import audit_scored, check_settings
from torchmc._audit.presenting import Audit
from torchmc._audit.significance import Settings
from torchmc._inputs.arguments import ArrayLike, as_column, as_tensor
from torchmc._inputs.batch import IGNORED, Batch
from torchmc._inputs.checking import counted_rows, scored_rows
from torchmc._inputs.rows import LogitRows, ProbRows
from torchmc._inputs.scoring import as_scored, in_standard_form
from torchmc._inputs.tasks import Task, TaskName, task_named, task_of
from torchmc._ops.policy import HOST, working_device
from torchmc._solvers.features.directions import centred, find_directions
from torchmc._solvers.features.ordering import in_random_folds, shuffled
from torchmc._solvers.features.segments import Search, moments, search_rows, surprise
from torchmc._solvers.splines.overall import fit_global_curves, global_logits
from torchmc.groups import Groups
from torchmc.groups.encoding import Encoding, as_matrix_of
from torchmc.groups.regions import Regions, located, named_coordinates
from torchmc.groups.segments import Readable
from torchmc.heads.features import WIDEST_PLAIN_TENSOR, as_names, with_features

_EXAMPLES, _MOST_COMPARED = 5, 4096


@dataclass(frozen=True, repr=False, eq=False)
class Discovery(Audit):
    """The result of :func:`torchmc.discover`: an audit of the rows that were not searched.

    Attributes:
        groups: The groups, as :class:`~torchmc.Groups`; for embeddings, called on those instead.
        examples: By name, the positions of a few rows in each: the most typical for embeddings, and
            otherwise the worst predicted.
        left_out: Why each column that was not searched was left out.
    """

    groups: Groups | Regions
    examples: dict[str, list[int]]
    left_out: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """Also the groups' ``conditions``, as ``Groups`` and ``--conditions`` take them."""
        found = {"conditions": self.groups.conditions, "examples": self.examples}
        return {**super().to_dict(), **found, "searched": self.searched, "left_out": self.left_out}


def discover(
    probs: ArrayLike,
    target: ArrayLike,
    features: Any,
    *,
    task: TaskName | None = None,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
    keep: Iterable[str] = (),
    alpha: float = 0.05,
    tolerance: float | None = None,
    seed: int = 0,
    simulations: int = 1000,
    ignore_index: int = IGNORED,
) -> Discovery:
    """Find up to ten readable groups in which the model is wrong, the one that matters most first.

    They are found on a random half of the rows, or of the clusters, and tested on the other, so the
    p-values hold. There is always one at least, and only one that is ``flagged`` is a finding.

    Args:
        features: A table of N rows, or ``(N, D)`` embeddings. The label, identifiers and columns
            that give the label away are left out, with a warning.
        task: ``"binary"`` or ``"top_label"``.
        keep: Columns to search even if they look like one of those.
        seed: Seeds the halves, and the simulated labels.
        probs, target, weight, count, cluster, alpha, tolerance, simulations, ignore_index: As in
            :func:`torchmc.audit`.

    >>> people = {"job": ["nurse", "farmer", "cook"] * 3000, "age": 20 + torch.arange(9000) % 49}
    >>> is_off = (torch.arange(9000) % 3 == 1) & (people["age"] >= 50)
    >>> target = torch.arange(9000) % 10 < torch.where(is_off, 9, 5)
    >>> discover(torch.full((9000,), 0.5), target, people).names[0]
    'job=farmer & age>=50'
    """
    check_settings(alpha, tolerance, simulations)
    named, probs = task_named(task), as_tensor(probs, "probs")
    given = Batch(
        probs.to(working_device(probs.device)), target, None, weight, count, cluster, features
    )
    settings = Settings(alpha, tolerance, simulations, seed)
    return discover_in(
        task_of(probs, named), in_standard_form(given, named, ignore_index), keep, settings
    )


def discover_in(task: Task, batch: Batch, keep: Iterable[str], settings: Settings) -> Discovery:
    """For a batch of probabilities, with features."""
    if task.output:
        raise ValueError(
            f"groups are discovered for one outcome at a time: pass one {task.output}'s "
            "probabilities and labels"
        )

    def read(batch: Batch) -> LogitRows:
        scored = as_scored(batch, task, check=True)
        given = scored_rows(*scored[:4], strict=True)
        given = given._replace(groups=given.groups[:, :0])
        rows = counted_rows(ProbRows, given, batch.count, batch.cluster, batch.features)
        return rows.with_logits(rows.probs.logit())

    with torch.inference_mode():
        rows, encoding = with_features(read, batch, as_names(keep))
        rows, half = in_random_folds(shuffled(rows, settings.seed), 2, settings.seed)
        searched, tested = (rows.take((half == n).nonzero()[:, 0]).renumbered() for n in range(2))
        if not (len(searched.logits) and len(tested.logits)):
            raise ValueError("there are too few rows, or clusters, to search some and test others")
        conditions, wrap = _search(searched, encoding, batch.features)
        assert tested.features is not None
        row = tested.features.row
        members = wrap(Groups(conditions=conditions))(batch.features).to(row.device)[row]
        order = _importance(tested, members).argsort(descending=True, stable=True)
        names = [list(conditions)[place] for place in order.tolist()]
        groups, members = (
            wrap(Groups(conditions={n: conditions[n] for n in names})),
            members[:, order],
        )
        examples = [_examples(tested, member, encoding.width is not None) for member in members.T]

        weight = (
            None
            if batch.weight is None
            else as_column(batch.weight, "weight", None, row.device)[row]
        )
        held = tested.logits.sigmoid(), tested.target, members, weight, tested.count, tested.cluster
        found = audit_scored(task, Batch(*held), None, settings, names, None)
        found = replace(found, searched=int(searched.count_or_ones().sum()))
    return Discovery(
        **{field.name: getattr(found, field.name) for field in fields(found)},
        groups=groups,
        examples=dict(zip(names, examples, strict=True)),
        left_out=encoding.left_out,
    )


def _search(rows: LogitRows, encoding: Encoding, features: Any) -> tuple[dict[str, Any], Any]:
    """Named conditions, and what makes their ``Groups`` callable on the features."""
    rows, raw = search_rows(rows)
    assert rows.features is not None
    if encoding.width is None:
        readable, wrap = Readable(encoding.features, rows.features.of(slice(None))), lambda x: x
    else:
        read = [int(name) for name in encoding.columns]
        own = read if encoding.width <= WIDEST_PLAIN_TENSOR else []
        directions, left_out = find_directions(rows)
        directions = directions.widened(read, encoding.width)
        embeddings = as_matrix_of(features).to(raw.device)[rows.features.row]
        values = located(embeddings, directions, own)
        if not own:  # in few dimensions the fit cannot flatter its own rows
            values[: len(left_out), 1] = left_out
        readable = Readable(named_coordinates(directions, own), values)
        wrap = lambda groups: Regions(directions, own, groups)  # noqa: E731
    segments = Search(rows, raw, readable.cells, readable.cell).segments()
    if not segments:
        raise ValueError("the features do not tell the rows apart, so there is no group to find")
    return dict(map(readable.condition, segments)), wrap


def _importance(rows: LogitRows, members: Tensor) -> Tensor:
    """``(G,)`` about how much log loss mending each group would save, beyond mending everyone."""
    weight = rows.weight_or_ones()
    rows = replace(rows, weight=weight * (rows.count_or_ones().sum() / weight.sum()))
    (knots,), (values,) = fit_global_curves(rows)
    amounts = moments(rows.with_logits(global_logits(rows.logits, knots, values)))
    sums = amounts @ members.double()
    # Recalibrating everyone has taken over a large group's share of its own error.
    return surprise(sums) / (1 - sums[2] / amounts[2].sum()).clamp(min=0.05)


def _examples(rows: LogitRows, member: Tensor, of_embeddings: bool) -> list[int]:
    rows = rows.take(member.nonzero()[:_MOST_COMPARED, 0])
    assert rows.features is not None
    if of_embeddings:
        values = rows.features.of(slice(None))
        fit = -centred(values, values.nanmean(0)).square().sum(1)
    else:
        residual = rows.target - rows.logits.sigmoid()
        fit = residual * rows.weighted(residual).sum().sign()
    best = rows.features.row[fit.argsort(descending=True, stable=True)].to(HOST).tolist()
    return list(dict.fromkeys(best))[:_EXAMPLES]

"""The head that needs no groups: it finds what to correct in raw features, or in embeddings."""

from collections.abc import Iterable

from torch import Tensor

from torchmc._errors.noise.model import traits_of
from torchmc._inputs.rows import LogitRows
from torchmc._ops.policy import in_blocks, without_autocast
from torchmc._solvers.features.additive import Additive
from torchmc._solvers.features.correction import (
    FOLDS,
    Blend,
    Correction,
    feature_logits,
    fit_correction,
)
from torchmc._solvers.features.effects import Effects, measure_effects, sample_of
from torchmc._solvers.features.inputs import Reading
from torchmc._solvers.features.network import Network
from torchmc._solvers.features.ordering import in_training_folds, shuffled
from torchmc._solvers.features.terms import Terms
from torchmc._solvers.splines.corrections import Corrections, corrected_logits, fit_corrections
from torchmc._solvers.splines.overall import fit_global_curves, global_logits
from torchmc._solvers.splines.reweighting import reweighted
from torchmc._solvers.splines.unknown_levels import (
    Partitions,
    find_partitions,
    with_unknown_as_average,
)
from torchmc.heads.base import Head, Tables
from torchmc.heads.feature_effects import FeatureEffects
from torchmc.heads.features import as_names

_STAGES = Reading, Terms, Additive, Network, Blend


class FeatureCorrection(Head):
    """A rising curve for everyone, then a correction by the features, as far as held-out rows bear
    it out, and last one for each named group, if there are any. There is nothing to tune.

    ``features`` is a table of numbers, categories, dates and gaps, or ``(N, D)`` embeddings. The
    label, identifiers and columns that give the label away are left out, with a warning.

    Args:
        keep: Columns to read even if they look like one of those.

    >>> import torch
    >>> people = {"job": ["nurse", "farmer"] * 1000, "age": 20 + torch.arange(2000) % 7}
    >>> target = torch.arange(2000) % 10 < torch.tensor([8, 3]).repeat(1000)
    >>> head = FeatureCorrection().fit(torch.zeros(2000), target, features=people)
    >>> later = {"job": ["farmer", "nurse"], "age": [22, 25]}
    >>> head(torch.zeros(2), features=later).round(decimals=1)
    tensor([0.2000, 0.8000])
    """

    uses_groups = uses_features = smooth = True
    table_names = (
        *("global_knots", "global_values"),
        *(name for kind in (*_STAGES, Corrections, Partitions, Effects) for name in kind._fields),
    )
    global_knots: Tensor
    global_values: Tensor

    def __init__(self, keep: Iterable[str] = ()) -> None:
        super().__init__(keep=as_names(keep))

    def explain(self) -> FeatureEffects:
        """Which features it used, and how far it moved which rows."""
        self._check_ready()
        assert self.encoding is not None
        return FeatureEffects.of(self.encoding, Effects(*(x.cpu() for x in self._tables(Effects))))

    def _solve(self, rows: LogitRows) -> Tables:
        rows, fold = in_training_folds(shuffled(rows), FOLDS)
        evidence, noise = reweighted(rows, traits_of(rows))
        (knots,), (values,) = fit_global_curves(evidence)
        logits = global_logits(rows.logits, knots, values)
        with without_autocast(logits[:0].float()):
            correction, held_out = fit_correction(evidence.with_logits(logits), fold)
        # Groups come last, so that nothing moves them afterwards.
        by_group = Corrections(*[knots[:0]] * len(Corrections._fields))
        if held_out is not None:
            by_group, _ = fit_corrections(evidence.with_logits(held_out), noise)
        tables = {"global_knots": knots, "global_values": values}
        for stage in (*correction, by_group, find_partitions(rows)):
            tables |= stage._asdict()

        sample, fitted = sample_of(rows.with_logits(logits)), self._with_tables(tables)
        assert sample.features is not None
        every = sample.logits.new_ones(rows.groups.num_groups).cumsum(0).long() - 1
        given = sample.logits, sample.groups.columns(every).T, sample.features.of(slice(None))
        moved = in_blocks(fitted._corrected, *given, width=fitted._numbers_a_row(logits)).sigmoid()
        return (
            tables | measure_effects(sample, moved - sample.logits.sigmoid(), correction)._asdict()
        )

    def _predict(self, logits: Tensor, groups: Tensor, *values: Tensor) -> Tensor:
        logits = global_logits(logits, self.global_knots, self.global_values)
        return self._corrected(logits, groups, *values).sigmoid()

    def _corrected(self, logits: Tensor, groups: Tensor, values: Tensor) -> Tensor:
        member = with_unknown_as_average(groups, self._tables(Partitions))
        logits = feature_logits(
            logits, values, member, Correction._make(map(self._tables, _STAGES))
        )
        by_group = self._tables(Corrections)
        return corrected_logits(logits, member, by_group) if by_group.knots.shape[0] else logits

    def _numbers_a_row(self, logits: Tensor) -> int:
        return sum(self._tables(kind)[0].shape[0] for kind in (Terms, Network)) + 32

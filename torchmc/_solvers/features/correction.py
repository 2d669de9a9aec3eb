"""The stages of the correction by features, fitted in turn and applied as their sum."""

from typing import NamedTuple

from torch import Tensor

from torchmc._inputs.rows import LogitRows
from torchmc._solvers.features.additive import MOST_STEPS, Additive, AdditiveFit
from torchmc._solvers.features.blending import fit_blend
from torchmc._solvers.features.inputs import Reading, inputs_of, read_rows
from torchmc._solvers.features.network import MOST_CHECKS, Network, Training, hidden_units
from torchmc._solvers.features.terms import Terms, choose_terms, design

FOLDS = 5
_BLENDED_ROWS = 2**16
_QUIET_SECONDS = 5


class Blend(NamedTuple):
    score_share: Tensor  # (1,); the correction's own factors are in its tables


class Correction(NamedTuple):
    reading: Reading
    terms: Terms
    additive: Additive
    network: Network
    blend: Blend


def feature_logits(
    logits: Tensor, values: Tensor, member: Tensor, correction: Correction
) -> Tensor:
    """For ``(N,)`` globally calibrated logits, ``(N, C)`` values and ``(N, G)`` membership."""
    reading, terms, (coefficients, level_effect), network, (score_share,) = correction
    inputs, levels = inputs_of(logits, values, member.index_select(1, reading.read_groups), reading)
    columns = design(inputs, terms)
    logits = score_share * logits + coefficients[:-1] @ columns + coefficients[-1]
    if levels.shape[0]:
        logits = logits + level_effect[levels].sum(0)
    if network.outer.shape[0]:
        logits = logits + network.outer @ hidden_units(columns, network)
    return logits


def fit_correction(rows: LogitRows, fold: Tensor) -> tuple[Correction, Tensor | None]:
    """For shuffled, reweighted rows of globally calibrated logits.

    If they have groups, also each one's logit by the fit that left out its ``fold``.
    """
    from tqdm import tqdm

    assert rows.features is not None
    most = MOST_STEPS + MOST_CHECKS
    shape = "{desc}: round {n} of at most {total} [{elapsed}]"
    with tqdm(desc="FeatureCorrection", total=most, bar_format=shape, delay=_QUIET_SECONDS) as bar:
        reading, inputs = read_rows(rows)
        terms, sets = choose_terms(inputs, reading, rows.features.columns)
        fit = AdditiveFit(rows, fold, FOLDS, inputs, reading, terms, sets)
        additive = fit.solve(bar.update)
        training = Training(rows, fold, inputs, terms, fit.without_each_fold())
        network = training.run(bar.update)
    terms = Terms(terms.source, *(table.double() for table in terms[1:]))
    some = rows if rows.groups.num_groups else rows.take(slice(_BLENDED_ROWS))
    held_out = training.held_out_logits(len(some.logits))
    of_score, own, shift = fit_blend(some, held_out).split(1)
    coefficients = own * additive.coefficients
    coefficients[-1:] += shift
    additive = Additive(coefficients, own * additive.level_effect)
    correction = Correction(
        reading, terms, additive, network._replace(outer=own * network.outer), Blend(of_score)
    )
    if not rows.groups.num_groups:
        return correction, None
    return correction, of_score * rows.logits + own * (held_out - rows.logits) + shift

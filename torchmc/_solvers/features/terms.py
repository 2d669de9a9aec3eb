"""The terms that the additive model and the networks read: ramps of amounts, and common levels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.features import Feature
from torchmc._ops.policy import HOST, moved
from torchmc._solvers.features.inputs import Reading

MOST_IN_A_SET = 32
STRAIGHT_SPAN = 12.0  # units, over which an embedding's one ramp rises
_SAMPLE = 2**14
_FEW_VALUES = 12
# Up to so many amounts, the shares at which each has a knot.
_KNOTS = {
    32: (0.002, 0.02, *np.arange(1, 8) / 8, 0.98, 0.998),
    64: (0.005, *np.arange(1, 6) / 6, 0.995),
    256: (0.01, 0.25, 0.5, 0.75, 0.99),
}
_MOST_WELL_BENT = 64
_MOST_INDICATORS = 512
_RAREST_INDICATOR = 0.002


class Terms(NamedTuple):
    """P functions of the inputs ``source``, each less its mean, ``centre``.

    The first R are ramps, which rise from 0 at ``start`` to 1 with a ``slope``. Each of the others
    is 1 for the level ``start``.
    """

    source: Tensor
    start: Tensor
    slope: Tensor
    centre: Tensor


class Sets(NamedTuple):
    """Runs of terms: the ramps of one amount, or the levels of one column.

    The first ``straight`` terms are one set: a ramp for each coordinate of an embedding, or for
    each of more amounts than can be bent finely. The next ``of_score`` are the score's ramps.
    """

    sizes: list[int]
    straight: int
    of_score: int


def design(inputs: Tensor, terms: Terms) -> Tensor:
    """``(P, N)`` for ``(I, N)`` inputs."""
    ramps = terms.slope.shape[0]
    rise = inputs.index_select(0, terms.source).sub_(terms.start[:, None])
    rise[:ramps].mul_(terms.slope[:, None]).clamp_(0, 1)
    if ramps < terms.source.shape[0]:
        rise[ramps:].abs_().neg_().add_(1).clamp_(min=0)
    return rise.sub_(terms.centre[:, None])


def choose_terms(
    inputs: Tensor, reading: Reading, columns: tuple[Feature, ...]
) -> tuple[Terms, Sets]:
    """Float32 terms, chosen on the host from the first of the shuffled inputs."""
    amounts = len(reading.origin) + len(reading.with_gaps)
    sample = inputs[:, :_SAMPLE].to(HOST)
    ends = torch.stack(inputs[:amounts].aminmax(dim=1), 1).to(HOST).numpy()
    values = sample.numpy()
    numbers = range(1, 1 + len(reading.read_numbers))
    is_varied = ((values[:amounts] != ends[:, :1]) & (values[:amounts] != ends[:, 1:])).any(1)
    is_tensor = any(column.kind == "embedding" for column in columns)
    varied = int(is_varied[numbers].sum())
    straight = [n for n in numbers if is_varied[n]] if is_tensor or varied > _MOST_WELL_BENT else []
    most = next((most for most in _KNOTS if varied <= most), None)
    unbent = set(straight if not most or (is_tensor and varied > _MOST_WELL_BENT) else ())

    half = np.full(len(straight), STRAIGHT_SPAN / 2)
    sets = [(np.array(straight), -half, 2 * half)]
    for place in (place for place in range(amounts) if place not in unbent):
        knots = _knots(values[place], ends[place], _KNOTS[most or max(_KNOTS)])
        sets.append((np.full(len(knots) - 1, place), knots[:-1], np.diff(knots)))
    kept = min(MOST_IN_A_SET, _MOST_INDICATORS // max(len(reading.read_levels), 1) + 1)
    for place, column in enumerate((x for x in columns if x.has_levels), amounts):
        if column.kind == "code":  # its ramps and its levels' own effects do better alone
            continue
        levels, sizes = np.unique(values[place], return_counts=True)
        common = np.argsort(-sizes, kind="stable")[:kept]
        common = common[sizes[common] >= max(3, _RAREST_INDICATOR * sample.shape[1])]
        sets.append((np.full(len(common), place), levels[common], np.empty(0)))

    source, start, width = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*sets, strict=True)
    )
    terms = Terms(source.long(), start.float(), 1 / width.float(), torch.zeros_like(start).float())
    terms = terms._replace(centre=design(sample[:, :2048], terms).mean(1))
    lengths = [len(each[0]) for each in sets if len(each[0])]
    return Terms(*moved(inputs.device, *terms)), Sets(lengths, len(straight), len(sets[1][0]))


def _knots(sample: np.ndarray, ends: np.ndarray, shares: tuple[float, ...]) -> np.ndarray:
    """Every value, if they are few. Otherwise quantiles in which a tie counts as its size's root,
    so that an amount that is mostly zero has knots among the rest.
    """
    values, sizes = np.unique(sample, return_counts=True)
    if len(values) <= min(_FEW_VALUES, len(shares) + 1):
        knots = values if len(values) > 1 else np.unique(ends)
    else:
        progress = np.sqrt(sizes).cumsum()
        knots = np.unique(values[np.searchsorted(progress / progress[-1], shares)])
    return knots[np.diff(knots, prepend=-np.inf) > 1e-30]

"""Rows of many labels as entries, whose weights say how much each can tell a fit.

It is :func:`~torchmc._solvers.splines.reweighting.reweighted` for a batch: the noise is measured
for each label over all groups, and for each group over all labels.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchmc._errors.noise.model import traits_of
from torchmc._inputs.batch import is_labelled
from torchmc._inputs.rows import LogitRows, ProbRows
from torchmc._inputs.splitting import as_outcomes
from torchmc._ops.membership import Lists
from torchmc._ops.policy import in_blocks, product_dtype
from torchmc._solvers.labels.curves import Entries, LabelCurves, fit_label_curves, label_logits
from torchmc._solvers.splines.overall import squash
from torchmc._solvers.splines.reweighting import cautious_weights, noise_ratios

_MOST_ENTRIES = 2**22  # whose noise is measured at once


def weighed_entries(rows: LogitRows) -> tuple[Entries, Tensor]:
    """The entries, and the ``(G + 1,)`` noise of the groups, everyone last."""
    dtype, labels = product_dtype(rows.logits.device), rows.logits.shape[1]
    logits, target, known = rows.logits, rows.target, is_labelled(rows.target)
    if is_complete := bool(known.all()):
        weight = None
    else:  # an unknown label takes the score of a known one, so that it widens no range
        usable = logits.gather(0, known.byte().argmax(0, keepdim=True)).nan_to_num(0)
        logits, target, weight = logits.where(known, usable), target * known, known.to(dtype)
    position = in_blocks(lambda some: squash(some.to(dtype)), logits, width=2 * labels)
    entries = Entries(position, target.to(dtype), weight)

    def times(of_rows: Tensor) -> Tensor:
        spread = of_rows.to(dtype)[:, None].expand_as(position)
        return spread if is_complete else spread * known

    # Rows are down-sampled by whether they have any label, and a share in any is a soft label.
    softest = in_blocks(lambda some: some.frac().amax(1), entries.target, width=labels)
    traits = traits_of(replace(rows, target=softest))
    if not any(traits):
        noise = position.new_ones(rows.groups.num_groups + 1, dtype=torch.float64)
        return entries if rows.count is None else entries._replace(weight=times(rows.count)), noise
    of_any = replace(rows, target=entries.target.amax(1).double(), logits=position.amax(1).double())
    cautious = cautious_weights(of_any, traits)
    entries = entries._replace(weight=times(cautious))
    probs = calibrated(entries, fit_label_curves(entries)).position.sigmoid_()
    of_labels, of_groups = _noise(replace(rows, weight=cautious).with_probs(probs))
    return entries._replace(weight=times(cautious) / of_labels.to(dtype)), of_groups


def calibrated(entries: Entries, curves: LabelCurves) -> Entries:
    """With calibrated logits for positions."""
    grid, values = (table.to(entries.position.dtype) for table in curves[:2])
    width = 4 * len(values)
    logits = in_blocks(lambda some: label_logits(some, grid, values), entries.position, width=width)
    return entries._replace(position=logits)


def _noise(rows: ProbRows) -> tuple[Tensor, Tensor]:
    """``(L,)`` that of each label, and ``(G + 1,)`` that of each group over everyone's."""
    size, labels = rows.probs.shape
    step, of_labels, of_groups = max(_MOST_ENTRIES // size, 1), [], []
    for first in range(0, labels, step):
        entries, label = rows.outputs(slice(first, first + step)).entries()
        by_label = replace(entries, groups=Lists(label[None], min(step, labels - first)))
        if len(label) == 0:
            of_labels.append(entries.probs.new_ones(by_label.groups.num_groups))
            continue
        entries, by_label = as_outcomes(entries), as_outcomes(by_label)
        traits = traits_of(entries)
        of_labels.append(noise_ratios(by_label, traits)[:-1])
        of_groups.append((ratios := noise_ratios(entries, traits)) / ratios[-1])
    return torch.cat(of_labels), torch.stack(of_groups).mean(0)

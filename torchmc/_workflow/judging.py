"""Audit the same rows before and after a head."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from torchmc._audit.auditing import audit
from torchmc._audit.results import Audit, Gain
from torchmc._errors.loss import mean_log_loss
from torchmc._inputs.checking import mass_of
from torchmc.heads import Head


def audit_head(
    head: Head, raw: Tensor, calibrated: Tensor, target: Tensor, groups: Any, **options: Any
) -> tuple[Audit, Audit]:
    """Audits of ``(N,)`` probabilities without and with ``head``. The second knows its gain."""
    before, after = (audit(probs, target, groups, **options) for probs in (raw, calibrated))
    mass = mass_of(options.get("weight"), options.get("count"))
    losses = (mean_log_loss(probs, target, mass).item() for probs in (raw, calibrated))
    gain = Gain(next(losses), next(losses), head.uses_groups)
    # A head turns backwards scores into a constant, which is calibrated and of no use.
    return before, replace(after, gain=gain, backwards=before.backwards)

"""Make ``trainer.predict`` return calibrated probabilities."""

import functools
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import LightningModule

from torchmc._inputs.batch import IGNORED, Batch
from torchmc._inputs.scoring import in_standard_form
from torchmc._inputs.tasks import Task
from torchmc._integrations.lightning.overriding import Override
from torchmc._integrations.lightning.reading import Reader
from torchmc._ops.policy import working_device
from torchmc._workflow.outputs import membership
from torchmc.heads import Head


def calibrate_predictions(
    module: LightningModule, head: Head, read: Reader, task: Task | None
) -> Override:
    """Wrap ``predict_step`` until the override is removed: no hook can replace a step's result."""
    step = module.predict_step
    # Lightning's own step would hand the whole batch, groups and all, to `forward`.
    has_own_step = step.__qualname__ != "LightningModule.predict_step"
    device = working_device(module.device)

    @functools.wraps(step)
    def calibrated_step(batch: Any, *indices: int) -> Any:
        outputs = step(batch, *indices) if has_own_step else None
        logits, _, groups, *_, features = read(module, batch, outputs, labelled=False)
        logits = in_standard_form(Batch(logits.to(device)), task, IGNORED).logits
        probs = head(logits, membership(groups, logits, read.num_groups), **head._given(features))
        return {**outputs, "probs": probs} if isinstance(outputs, Mapping) else probs

    return Override(module, "predict_step", calibrated_step)

"""A model and its head as one module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchmc.heads.base import Head


class Calibrated(nn.Module):
    """``served(*inputs, groups=groups)`` is ``head(model(*inputs), groups)``.

    The model returns logits, or a mapping with ``"logits"`` as transformers models do. It is put
    in eval mode, in which the head was fitted.

    >>> import torch
    >>> from torchmc import TemperatureScaling
    >>> Calibrated(nn.Identity(), TemperatureScaling(2.0))(torch.tensor([0.0, 4.0]))
    tensor([0.5000, 0.8808])
    """

    def __init__(self, model: nn.Module, head: Head) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.eval()

    def forward(self, *inputs: Any, groups: Tensor | None = None, **named_inputs: Any) -> Tensor:
        output = self.model(*inputs, **named_inputs)
        return self.head(output["logits"] if isinstance(output, Mapping) else output, groups)

"""A model and its head as one module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchmc.heads.base import Head
from torchmc.heads.provenance import has_other_weights, with_wrapper


class Calibrated(nn.Module):
    """``served(*inputs, groups=groups)`` is ``head(model(*inputs), groups)``.

    The model returns logits, or a mapping with ``"logits"`` as transformers models do. It is put
    in eval mode, in which the head was fitted.

    A head from the callback knows the weights that it was fitted on, and refuses a model with
    others unless ``check_weights`` is false. Around a sharded model, build it on every rank.

    >>> import torch
    >>> from torchmc import TemperatureScaling
    >>> Calibrated(nn.Identity(), TemperatureScaling(2.0))(torch.tensor([0.0, 4.0]))
    tensor([0.5000, 0.8808])
    """

    def __init__(self, model: nn.Module, head: Head, *, check_weights: bool = True) -> None:
        super().__init__()
        if check_weights and isinstance(head, Head) and has_other_weights(head, model):
            raise RuntimeError(
                "The head was fitted on other weights than this model has. Call calibrate() again "
                "or, if this is a cast, a quantised copy or a part of that model, pass "
                "check_weights=False."
            )
        self.model = with_wrapper(model)
        self.head = head
        self.eval()

    def forward(self, *inputs: Any, groups: Tensor | None = None, **named_inputs: Any) -> Tensor:
        output = self.model(*inputs, **named_inputs)
        return self.head(output["logits"] if isinstance(output, Mapping) else output, groups)

"""A model and its head as one module."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchmc.heads.base import Head
from torchmc.heads.provenance import has_other_weights, with_wrapper
from torchmc.heads.tapping import FEATURES_FROM, Tap, for_the_model


class Calibrated(nn.Module):
    """``served(*inputs, groups=groups)`` is ``head(model(*inputs), groups)``.

    The model returns logits, or a mapping with ``"logits"`` as transformers models do. It is put
    in eval mode, in which the head was fitted.

    A head that reads features gets ``features=``, or else the output of the submodule ``features``,
    whose name a head from the callback knows.

    A head from the callback knows the weights that it was fitted on, and refuses a model with
    others unless ``check_weights`` is false. Around a sharded model, build it on every rank.

    >>> import torch
    >>> from torchmc import TemperatureScaling
    >>> Calibrated(nn.Identity(), TemperatureScaling(2.0))(torch.tensor([0.0, 4.0]))
    tensor([0.5000, 0.8808])
    """

    def __init__(
        self,
        model: nn.Module,
        head: Head,
        *,
        check_weights: bool = True,
        features: str | None = None,
    ) -> None:
        super().__init__()
        if check_weights and isinstance(head, Head) and has_other_weights(head, model):
            raise RuntimeError(
                "The head was fitted on other weights than this model has. Call calibrate() again "
                "or, if this is a cast, a quantised copy or a part of that model, pass "
                "check_weights=False."
            )
        self.model = with_wrapper(model)
        self.head = head
        self.uses_features = getattr(head, "uses_features", False)
        self.tapped = features or (head.metadata.get(FEATURES_FROM) if self.uses_features else None)
        if self.tapped:
            if not self.uses_features:
                raise ValueError(f"{head!r} reads no features; FeatureCorrection() does")
            Tap(self.model, self.tapped).close()  # which refuses an unknown name
        self.eval()

    def forward(self, *inputs: Any, groups: Tensor | None = None, **named_inputs: Any) -> Tensor:
        if not self.uses_features:
            return self.head(_logits(self.model(*inputs, **named_inputs)), groups)
        if self.tapped:
            with Tap(self.model, self.tapped) as tap:
                output = self.model(*inputs, **named_inputs)
            return self.head(_logits(output), groups, features=tap.take())
        own = for_the_model(self.model, named_inputs, len(inputs))
        is_alone = not inputs and list(own) == ["features"]
        output = self.model(*own.values()) if is_alone else self.model(*inputs, **own)
        return self.head(_logits(output), groups, features=named_inputs.get("features"))


def _logits(output: Any) -> Tensor:
    return output["logits"] if isinstance(output, Mapping) else output

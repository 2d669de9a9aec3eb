"""Give images the colours and the size that a backbone's own config asks for."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_modules.data.images import IMAGENET_MEAN, IMAGENET_STD
from torchmc.extras import require

BLACK_RED_GREEN_BLUE = ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1))


class Preprocessing(nn.Module):
    """Convert ``(N, 3, H, W)`` images from ImageNet's normalisation, as data modules serve them.

    Args:
        colours: ``(4, 3)``: what the network expects for black, red, green and blue. None keeps
            ImageNet's.
        size: Smaller images are enlarged to this height and width.
        exact: Larger ones are reduced to it as well.
    """

    mixing: Tensor | None
    shift: Tensor | None

    def __init__(
        self, colours: Tensor | None = None, size: Any = None, exact: bool = False
    ) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else tuple(size or ())
        self.exact = exact
        mixing = shift = None
        served = _normalized(IMAGENET_MEAN, IMAGENET_STD)
        if colours is not None and not torch.allclose(colours, served, atol=1e-5):
            affine = torch.linalg.solve(nn.functional.pad(served, (0, 1), value=1), colours)
            mixing, shift = affine[:3].T[:, :, None, None].contiguous(), affine[3].clone()
        # They follow from the config, so checkpoints and a head's hash of the weights omit them.
        self.register_buffer("mixing", mixing, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.mixing is not None:
            images = nn.functional.conv2d(images, self.mixing, self.shift)
        if not self.size:
            return images
        pairs = zip(images.shape[-2:], self.size, strict=True)
        if any(given != wanted if self.exact else given < wanted for given, wanted in pairs):
            images = nn.functional.interpolate(images, self.size, mode="bilinear")
        return images


def _normalized(mean: Any, std: Any) -> Tensor:
    return torch.tensor((np.array(BLACK_RED_GREEN_BLUE) - mean) / std, dtype=torch.float32)


def for_timm(config: dict[str, Any], pretrained: bool, own: bool) -> Preprocessing:
    """From a timm model's ``pretrained_cfg``."""
    exact = bool(config.get("fixed_input_size"))
    # From scratch, a convolutional network has no size that it is used to.
    size = config.get("input_size" if exact or (own and pretrained) else "min_input_size")
    colours = _normalized(config["mean"], config["std"]) if own else None
    return Preprocessing(colours, size and size[-2:], exact)


def for_transformers(pretrained: str, config: Any, own: bool) -> Preprocessing:
    """From the image processor saved with a Hugging Face model, whose config is ``config``."""
    size = getattr(config, "image_size", None)
    if not own:
        return Preprocessing(size=size, exact=True)
    try:
        processor = require("transformers", "vision").AutoImageProcessor.from_pretrained(pretrained)
    except OSError:
        warnings.warn(
            f"{pretrained} has no readable preprocessor_config.json, so its images get ImageNet's "
            "mean and deviation. If that is right, set `preprocessing: imagenet`.",
            stacklevel=2,
        )
        return Preprocessing(size=size, exact=True)
    # Processors spell their crops, scales and channel orders in many ways, so see what one does.
    plain = [np.full((224, 224, 3), colour, np.uint8) * 255 for colour in BLACK_RED_GREEN_BLUE]
    pixels = processor(plain, return_tensors="pt")["pixel_values"].float()
    height, width = pixels.shape[-2:]
    return Preprocessing(pixels[..., height // 2, width // 2], (height, width), size is not None)

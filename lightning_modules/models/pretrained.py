"""Architectures taken from transformers and timm."""

from typing import Any

from torch import Tensor, nn

from torchmc.extras import require


def _classifier(auto_class: Any, pretrained: str, num_classes: int) -> Any:
    model = auto_class.from_pretrained(
        pretrained, num_labels=num_classes, ignore_mismatched_sizes=True
    )
    model.float()  # weights load in their stored dtype, and Adam cannot train 16-bit ones
    # transformers hands models over in eval mode, and Lightning trains in the mode it finds.
    return model.train()


class TextTransformer(nn.Module):
    """A pretrained encoder such as DistilBERT: ``N`` texts to ``(N, num_classes)`` logits."""

    def __init__(self, pretrained: str, num_classes: int, max_tokens: int) -> None:
        super().__init__()
        library = require("transformers", "text")
        self.tokenizer = library.AutoTokenizer.from_pretrained(pretrained)
        self.model = _classifier(
            library.AutoModelForSequenceClassification, pretrained, num_classes
        )
        self.max_tokens = max_tokens

    def forward(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        ).to(self.model.device)
        return self.model(tokens["input_ids"], attention_mask=tokens["attention_mask"]).logits


class ImageTransformer(nn.Module):
    """A Hugging Face image model: ``(N, 3, H, W)`` images to ``(N, num_classes)`` logits."""

    def __init__(self, pretrained: str, num_classes: int) -> None:
        super().__init__()
        library = require("transformers", "vision")
        self.model = _classifier(library.AutoModelForImageClassification, pretrained, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images).logits


def timm_model(name: str, pretrained: str | None, num_classes: int) -> nn.Module:
    """The timm architecture ``name``, from scratch or with the weights tagged ``pretrained``."""
    timm = require("timm", "vision")
    if not timm.is_model(name):
        raise ValueError(
            f"backbone {name!r} is not mlp, text_resnet, text_transformer, image_transformer, "
            "a timm architecture such as resnet50, or 'package.module:function'."
        )
    tagged = f"{name}.{pretrained}" if pretrained else name
    return timm.create_model(tagged, pretrained=bool(pretrained), num_classes=num_classes)

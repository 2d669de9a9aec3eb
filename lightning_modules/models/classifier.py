"""The one LightningModule behind every network."""

import pkgutil
from collections.abc import Sequence
from typing import Any, Literal

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor, nn

from lightning_modules.data.base import GroupedBatch
from lightning_modules.models.mlp import mlp
from lightning_modules.models.preprocessing import Preprocessing, for_timm, for_transformers
from lightning_modules.models.pretrained import ImageTransformer, TextTransformer, timm_model
from lightning_modules.models.text_resnet import TextResNet

# What a Classifier takes from its data module.
FROM_DATA = ("num_classes", "multilabel", "num_features", "vocabulary")
_UNKNOWN = -100  # a label


class Classifier(LightningModule):
    """Train a network with cross-entropy; ``forward`` returns ``(N, num_classes)`` logits.

    Args:
        backbone: ``mlp``, ``text_resnet``, ``text_transformer``, ``image_transformer``, a timm
            architecture such as ``resnet50``, or ``package.module:function``, which is called
            with ``num_classes``.
        pretrained: Where the first weights come from: a Hugging Face name or folder for the
            transformers, ``glove.840B.300d`` or a file like it for ``text_resnet``, a timm tag.
        layers: The MLP's hidden widths, with ``BN`` for batch normalisation.
        max_tokens: Where ``text_transformer`` cuts a text.
        optimizer: Adam, or SGD with ``momentum``.
        learning_rate: One rate, or one for each epoch; the last holds from then on.
        weight_decay: The optimizer's L2 penalty.
        momentum: For SGD only.
        num_classes: The number of logits.
        num_features: The MLP's input width.
        vocabulary: The words that ``text_resnet`` knows.
        multilabel: Each logit is that of a label of its own, 0 or 1, or -100 if not known.
        preprocessing: For images. ``own`` is the mean, deviation and size in the backbone's config.
            ``imagenet`` is the paper's: ImageNet's mean and deviation, at the data's size where
            the network takes it.

    >>> Classifier(num_features=5, num_classes=3)(torch.zeros(4, 5)).shape
    torch.Size([4, 3])
    """

    def __init__(
        self,
        backbone: str = "mlp",
        pretrained: str | None = None,
        layers: Sequence[int | str] = (100,),
        max_tokens: int = 300,
        optimizer: Literal["adam", "sgd"] = "adam",
        learning_rate: float | list[float] = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        num_classes: int = 2,
        num_features: int | None = None,
        vocabulary: list[str] | None = None,
        preprocessing: Literal["own", "imagenet"] = "own",
        multilabel: bool = False,
    ) -> None:
        super().__init__()
        if preprocessing not in ("own", "imagenet"):
            raise ValueError(f"preprocessing must be own or imagenet, not {preprocessing!r}.")
        self.save_hyperparameters(logger=False)
        self.rates = learning_rate if isinstance(learning_rate, list) else [learning_rate]
        self.network: nn.Module
        match backbone:
            case _ if ":" in backbone:
                self.network = pkgutil.resolve_name(backbone)(num_classes=num_classes)
            case _ if num_features and backbone != "mlp":
                raise ValueError(f"A table needs the mlp backbone, not {backbone}.")
            case _ if vocabulary and not backbone.startswith("text_"):
                raise ValueError(f"Texts need text_transformer or text_resnet, not {backbone}.")
            case "mlp" if num_features:
                self.network = mlp(num_features, layers, num_classes)
            case "text_resnet" if vocabulary:
                self.network = TextResNet(vocabulary, num_classes, pretrained)
            case "text_transformer" if pretrained:
                self.network = TextTransformer(pretrained, num_classes, max_tokens)
            case "image_transformer" if pretrained:
                self.network = ImageTransformer(pretrained, num_classes)
            case "mlp":
                raise ValueError("The mlp backbone needs num_features, which a table provides.")
            case "text_resnet":
                raise ValueError("The text_resnet backbone needs a text dataset's vocabulary.")
            case "text_transformer" | "image_transformer":
                raise ValueError(f"The {backbone} backbone needs `pretrained`: a name or a folder.")
            case _:
                self.network = timm_model(backbone, pretrained, num_classes)
        self.preprocess = self._preprocessing()

    def _preprocessing(self) -> Preprocessing:
        backbone, pretrained = self.hparams["backbone"], self.hparams["pretrained"]
        own = self.hparams["preprocessing"] == "own"
        network: Any = self.network
        if backbone == "image_transformer":
            return for_transformers(pretrained, network.model.config, own)
        if is_image_backbone(backbone):
            return for_timm(network.pretrained_cfg, bool(pretrained), own)
        return Preprocessing()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Weights keep the preprocessing that trained them. Before the setting, that was ImageNet's.
        trained_with = checkpoint.get("hyper_parameters", {}).get("preprocessing", "imagenet")
        if trained_with != self.hparams["preprocessing"]:
            self.hparams["preprocessing"] = trained_with
            self.preprocess = self._preprocessing().to(self.device)

    def forward(self, inputs: Tensor | list[str]) -> Tensor:
        return self.network(self.preprocess(inputs))

    def training_step(self, batch: GroupedBatch, batch_idx: int) -> Tensor:
        inputs, target, _ = batch
        loss = self._loss(self(inputs), target)
        # Logging costs a third of an MLP's step, so do it only when a logger will write it.
        if self.logger and (self.global_step + 1) % self.trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self.log("train/loss", loss, batch_size=len(target))
        return loss

    def validation_step(self, batch: GroupedBatch, batch_idx: int) -> dict[str, Tensor]:
        return self._evaluate(batch, "val")

    def test_step(self, batch: GroupedBatch, batch_idx: int) -> dict[str, Tensor]:
        return self._evaluate(batch, "test")

    def predict_step(self, batch: GroupedBatch, batch_idx: int) -> Tensor:
        return self(batch[0])

    def _evaluate(self, batch: GroupedBatch, stage: str) -> dict[str, Tensor]:
        inputs, target, groups = batch
        logits = self(inputs)
        is_right = (logits > 0 if self.hparams["multilabel"] else logits.argmax(1)) == target
        scores = {
            f"{stage}/loss": self._loss(logits, target),
            f"{stage}/accuracy": is_right.sum() / (target != _UNKNOWN).sum().clamp(min=1),
        }
        self.log_dict(scores, batch_size=len(target), sync_dist=True)
        return {"logits": logits, "target": target, "groups": groups}

    def _loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if not self.hparams["multilabel"]:
            return nn.functional.cross_entropy(logits, target)
        known = target != _UNKNOWN
        losses = nn.functional.binary_cross_entropy_with_logits(
            logits, (target * known).to(logits.dtype), reduction="none"
        )
        return (losses * known).sum() / known.sum().clamp(min=1)

    def on_train_epoch_start(self) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.rates[min(self.current_epoch, len(self.rates) - 1)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = {"lr": self.rates[0], "weight_decay": self.hparams["weight_decay"]}
        if self.hparams["optimizer"] == "sgd":
            return torch.optim.SGD(self.parameters(), momentum=self.hparams["momentum"], **settings)
        # Fusing halves a small network's step on a CPU; elsewhere it rules out gradient clipping.
        fused = self.device.type == "cpu" and not self.trainer.gradient_clip_val
        return torch.optim.Adam(self.parameters(), fused=fused or None, **settings)


def is_image_backbone(backbone: str) -> bool:
    return ":" not in backbone and backbone not in ("mlp", "text_resnet", "text_transformer")


def default_device() -> str:
    """CUDA, or else the CPU. Lightning would also pick Apple's MPS, which has no float64."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def keep_best_epoch(folder: str | None = None, *, by_loss: bool = False) -> ModelCheckpoint:
    """The paper's rule: keep the epoch with the best validation accuracy.

    That says little of rare labels, which are better judged ``by_loss``.
    """
    if by_loss:
        return ModelCheckpoint(folder, monitor="val/loss")
    return ModelCheckpoint(folder, monitor="val/accuracy", mode="max")

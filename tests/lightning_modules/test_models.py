"""The networks and the classifier module."""

import sys

import pytest
import torch
from pytorch_lightning import Trainer

from lightning_modules.data import BankMarketing
from lightning_modules.models import Classifier
from lightning_modules.models.text_resnet import TextResNet, word_vectors
from tests.lightning_modules.layouts import zipped

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
WORDS = ["<pad>", "<unk>", "good", "."]


def linear(num_classes):
    return torch.nn.Linear(3, num_classes)


def test_the_text_resnet_has_the_size_of_resnet_56():
    network = TextResNet(WORDS, num_classes=10).network
    # He et al.'s 0.85M for CIFAR-10, counted exactly.
    assert sum(weights.numel() for weights in network.parameters()) == 853_018
    assert sum(isinstance(m, torch.nn.Conv2d | torch.nn.Linear) for m in network.modules()) == 56


def test_the_text_resnet_sees_three_slices_of_each_vector():
    model = TextResNet(WORDS, num_classes=2)
    vectors = model.embedding.weight
    model.network = torch.nn.Identity()
    image = model(["GOOD. unheard", "good " * 99])
    assert image.shape == (2, 3, 70, 100)
    assert torch.equal(image[0, 1, :4], vectors[[2, 3, 1, 0], 100:200])


def test_glove_fills_the_words_it_knows(tmp_path, monkeypatch):
    lines = {"good": 1, ". . .": 2, "Good": 3, "other": 4}
    text = "".join(f"{word}{f' {value}' * 300}\n" for word, value in lines.items())
    (tmp_path / "glove").mkdir()
    (tmp_path / "glove/glove.840B.300d.zip").write_bytes(zipped({"glove.840B.300d.txt": text}))
    monkeypatch.setenv("TORCHMC_DATA", str(tmp_path))
    embedding = TextResNet(WORDS, 2, "glove.840B.300d").embedding.weight
    assert embedding.mean(1).tolist() == [0, 0, 1, 0]
    assert embedding.requires_grad
    (tmp_path / "narrow.txt").write_text("good 1 2 3\n")
    with pytest.raises(ValueError, match="3 numbers, not 300"):
        word_vectors(str(tmp_path / "narrow.txt"), WORDS)


def test_batch_norm_keeps_learning_and_the_rate_follows_its_schedule(small_data):
    data = BankMarketing(batch_size=8)
    model = Classifier(
        layers=[4, "BN"], num_features=data.num_features, optimizer="sgd", learning_rate=[0.1, 0.01]
    )
    trainer = Trainer(max_epochs=3, **QUIET)
    trainer.fit(model, datamodule=data)
    assert model.network[2].num_batches_tracked == 3 * 2
    settings = trainer.optimizers[0].param_groups[0]
    assert (settings["lr"], settings["momentum"]) == (0.01, 0.9)


def test_a_backbone_can_be_the_users_function():
    model = Classifier(f"{__name__}:linear", num_classes=4)
    assert model(torch.zeros(2, 3)).shape == (2, 4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "needs num_features"),
        ({"num_features": 3, "layers": [4, "bn"]}, "a width or 'BN'"),
        ({"backbone": "text_resnet"}, "vocabulary"),
        ({"backbone": "resnet50", "vocabulary": WORDS}, "Texts need"),
        ({"backbone": "image_transformer"}, "needs `pretrained`"),
        ({"backbone": "resnet51"}, "'resnet51' is not"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Classifier(**settings)


@pytest.mark.parametrize(
    ("backbone", "package", "extra"),
    [
        ("resnet50", "timm", "vision"),
        ("image_transformer", "transformers", "vision"),
        ("text_transformer", "transformers", "text"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, backbone, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"'{extra}' extra"):
        Classifier(backbone, pretrained="weights")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_checkpoint_is_trained_in_float32(dtype, tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    from lightning_modules.models.pretrained import ImageTransformer

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
    ViTForImageClassification(ViTConfig(**sizes)).to(dtype).save_pretrained(tmp_path)
    model = ImageTransformer(str(tmp_path), 2)
    assert {weights.dtype for weights in model.parameters()} == {torch.float32}

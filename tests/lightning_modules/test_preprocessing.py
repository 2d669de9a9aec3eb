"""Each image backbone sees the colours and the size that its own config asks for."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
import transformers
import yaml

from lightning_modules.data.images import normalize
from lightning_modules.models import Classifier
from lightning_modules.models.preprocessing import for_timm
from lightning_modules.study import BaseModel

CONFIGS = Path(__file__).parents[2] / "configs"
COLOUR = np.uint8([250, 120, 10])
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def images(size):
    return normalize(np.full((2, size, size, 3), COLOUR))


def seen_by_network(model, inputs):
    seen = []
    model.network.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    with torch.no_grad():
        assert model.eval()(inputs).shape == (2, 2)
    return seen[0]


def save(folder, config, processor=None):
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def vit(tmp_path):
    config = transformers.ViTConfig(**VIT, image_size=32)
    return save(tmp_path, config, transformers.ViTImageProcessor(size=32))


@pytest.mark.parametrize(
    ("config", "processor"),
    [
        (transformers.ViTConfig(**VIT, image_size=32), transformers.ViTImageProcessor(size=32)),
        (
            transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]),
            transformers.ConvNextImageProcessor(size={"shortest_edge": 128}, image_std=[1, 2, 3]),
        ),
        (
            transformers.Dinov2Config(**VIT, image_size=518),
            transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28),
        ),
        (
            transformers.MobileViTV2Config(width_multiplier=0.25),
            transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64),
        ),
    ],
    ids=["vit", "resnet", "cropped", "bgr"],
)
def test_a_hugging_face_model_gets_what_its_processor_gives(config, processor, tmp_path):
    model = Classifier("image_transformer", save(tmp_path, config, processor))
    expected = processor([np.full((96, 96, 3), COLOUR)] * 2, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(seen_by_network(model, images(96)), expected)


def test_a_folder_without_a_processor_gets_imagenets_with_a_warning(tmp_path):
    folder = save(tmp_path, transformers.ViTConfig(**VIT, image_size=32))
    with pytest.warns(UserWarning, match="no readable preprocessor_config"):
        model = Classifier("image_transformer", folder)
    torch.testing.assert_close(seen_by_network(model, images(96)), images(32))


@pytest.mark.parametrize(
    ("backbone", "given", "size"),
    [
        ("vit_tiny_patch16_224", 96, 224),
        ("vit_tiny_patch16_224", 256, 224),
        ("swin_tiny_patch4_window7_224", 96, 224),
        ("resnet10t", 32, 32),
    ],
)
def test_a_timm_model_gets_its_mean_and_a_size_that_it_takes(backbone, given, size):
    model = Classifier(backbone)
    config = model.network.pretrained_cfg
    colour = torch.tensor((COLOUR / 255 - config["mean"]) / config["std"]).float()
    expected = colour[:, None, None].expand(2, 3, size, size)
    torch.testing.assert_close(seen_by_network(model, images(given)), expected)


def test_pretrained_convolutions_get_at_least_their_size():
    preprocess = for_timm(Classifier("resnet10t").network.pretrained_cfg, pretrained=True, own=True)
    assert [preprocess(images(size)).shape[-1] for size in (32, 512)] == [176, 512]


def test_the_papers_configs_keep_the_papers_preprocessing(vit):
    models = []
    for path in [*CONFIGS.glob("celeba/*"), *CONFIGS.glob("camelyon17/*")]:
        config = yaml.safe_load(path.read_text())
        models += [each["settings"] for each in config.get("base_models", {}).values()]
        models += [config["model"]] if "model" in config else []
    assert [model["preprocessing"] for model in models] == ["imagenet"] * 8
    model = Classifier("image_transformer", vit, preprocessing="imagenet")
    torch.testing.assert_close(seen_by_network(model, images(96)), images(32))


@pytest.mark.parametrize("preprocessing", ["own", "imagenet", None])
def test_a_checkpoint_keeps_the_preprocessing_that_trained_it(vit, tmp_path, preprocessing):
    model = Classifier("image_transformer", vit, preprocessing=preprocessing or "imagenet")
    settings = dict(model.hparams)
    if preprocessing is None:
        del settings["preprocessing"]
    checkpoint = {
        "state_dict": model.network.state_dict(prefix="network."),
        "hyper_parameters": settings,
        "pytorch-lightning_version": pytorch_lightning.__version__,
    }
    torch.save(checkpoint, tmp_path / "model.ckpt")
    loaded = Classifier.load_from_checkpoint(tmp_path / "model.ckpt")
    assert torch.equal(seen_by_network(loaded, images(96)), seen_by_network(model, images(96)))


def test_stored_predictions_are_found_only_for_the_preprocessing_that_made_them():
    def stored_as(**settings):
        return BaseModel("network", settings).recipe(0.4, 15).key("data")["settings"]

    stored = {"backbone": "resnet50"}
    assert stored_as(**stored, preprocessing="imagenet") == stored
    assert stored_as(**stored) == stored_as(**stored, preprocessing="own") != stored
    assert stored_as(layers=[4]) == {"layers": [4]}

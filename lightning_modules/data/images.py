"""The paper's two image datasets, and QMNIST as a small one with real groups."""

import gzip
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_modules.data.base import GroupedDataModule, InputReader
from lightning_modules.data.sources import WILDS, fetch, fetch_unpacked

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def normalize(pixels: np.ndarray) -> Tensor:
    """Turn ``(N, H, W, 3)`` bytes, or one grey channel, into ``(N, 3, H, W)`` network inputs."""
    scaled = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def _square(path: str, size: int) -> np.ndarray:
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(ImageOps.fit(upright, (size, size), Image.Resampling.BILINEAR))


def _read_files(paths: np.ndarray, size: int, rows: np.ndarray) -> Tensor:
    return normalize(np.stack([_square(path, size) for path in paths[rows]]))


def _read_pixels(pixels: np.ndarray, positions: np.ndarray, rows: np.ndarray) -> Tensor:
    return normalize(pixels[positions[rows]])


class ImageDataModule(GroupedDataModule):
    """Rows whose inputs are the image files named in the column ``self.image``.

    Each is cropped to its central square and resized to ``self.size``.
    """

    image = "image"
    size = 224

    @cached_property
    def _paths(self) -> np.ndarray:
        return self.frame[self.image].to_numpy(dtype=object)

    @property
    def inputs(self) -> InputReader:
        return partial(_read_files, self._paths, self.size)

    def describe_inputs(self) -> bytes:
        # Reading every image would take as long as an epoch.
        files = ((path, Path(path).stat()) for path in self.frame[self.image])
        return repr([self.size, *((path, s.st_size, s.st_mtime) for path, s in files)]).encode()


class CelebA(ImageDataModule):
    """Whether a face has blond hair (Liu et al.). For non-commercial research only."""

    name = "celeba"
    url = WILDS.format("0xfe55077f5cd541f985ebf9ec50473293")

    def read(self) -> pd.DataFrame:
        path = fetch_unpacked(self.name, self.url, "list_attr_celeba.csv")
        faces = pd.read_csv(path).rename(columns={"filename": "image_id"})
        images = f"{path.parent}/img_align_celeba/" + faces["image_id"]
        return faces.assign(image=images, label=faces["Blond_Hair"] == 1)


class Camelyon17(ImageDataModule):
    """Whether a patch of lymph node tissue holds a tumour (Bándi et al., as packed by WILDS)."""

    name = "camelyon17"
    size = 96
    url = WILDS.format("0xe45e15f39fb54e9d9e919556af67aabe")

    def read(self) -> pd.DataFrame:
        path = fetch_unpacked(self.name, self.url, "metadata.csv")
        patches = pd.read_csv(path, index_col=0, dtype={"patient": str})
        text = patches.astype(str)
        node = "patient_" + text["patient"] + "_node_" + text["node"]
        place = "_x_" + text["x_coord"] + "_y_" + text["y_coord"]
        images = f"{path.parent}/patches/" + node + "/patch_" + node + place + ".png"
        return patches.assign(image=images, label=patches["tumor"])


class QMNIST(GroupedDataModule):
    """MNIST's 10,000 test digits (LeCun et al.), grouped by writer (Yadav and Bottou)."""

    name = "qmnist"
    images_url = "https://ossci-datasets.s3.amazonaws.com/mnist/t10k-images-idx3-ubyte.gz"
    url = (
        "https://raw.githubusercontent.com/facebookresearch/qmnist/master/qmnist-test-labels.tsv.gz"
    )

    @cached_property
    def pixels(self) -> np.ndarray[Any, Any]:
        packed = fetch(self.name, self.images_url).read_bytes()
        images = np.frombuffer(gzip.decompress(packed), np.uint8, offset=16).reshape(-1, 28, 28, 1)
        return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))  # DenseNet needs 32 pixels

    def read(self) -> pd.DataFrame:
        digits = pd.read_csv(
            fetch(self.name, self.url),
            sep="\t",
            names=["label", "series", "writer"],
            usecols=[0, 1, 2],
            nrows=len(self.pixels),
        )
        return digits.assign(position=digits.index)

    @property
    def inputs(self) -> InputReader:
        return partial(_read_pixels, self.pixels, self.frame["position"].to_numpy())

    def describe_inputs(self) -> bytes:
        return self.pixels[self.frame["position"]].tobytes()

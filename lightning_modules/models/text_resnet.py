"""The paper's ResNet-56, which reads a text's word vectors as an image."""

import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_modules.data.sources import fetch
from lightning_modules.data.vocabulary import MAX_WORDS, PAD, UNKNOWN, tokenize

GLOVE = "glove.840B.300d"
GLOVE_URL = f"https://nlp.stanford.edu/data/{GLOVE}.zip"
WIDTH = 300
BLOCKS_PER_STAGE = 9


def word_vectors(pretrained: str, vocabulary: list[str]) -> Tensor:
    """``(V, 300)`` vectors from GloVe 840B or a text file in its layout; zero for absent words."""
    source: Path | zipfile.Path = Path(pretrained)
    if pretrained == GLOVE:
        source = zipfile.Path(fetch("glove", GLOVE_URL), f"{GLOVE}.txt")
    numbers = {word: number for number, word in enumerate(vocabulary)}
    vectors = torch.zeros(len(vocabulary), WIDTH)
    with source.open(encoding="utf-8") as lines:
        for line in lines:
            if line.partition(" ")[0] not in numbers:
                continue
            # Split from the right: a few of GloVe's words hold spaces.
            word, *values = line.rstrip().rsplit(" ", WIDTH)
            if len(values) != WIDTH:
                raise ValueError(f"{source} has vectors of {len(values)} numbers, not {WIDTH}.")
            if word in numbers:
                vectors[numbers[word]] = torch.tensor([float(value) for value in values])
    return vectors


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    """A basic block whose shortcut has no weights, unlike those of timm and torchvision."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.padding = outputs // inputs, (outputs - inputs) // 2
        self.residual = nn.Sequential(
            _convolution(inputs, outputs, self.stride), nn.ReLU(), _convolution(outputs, outputs)
        )

    def forward(self, images: Tensor) -> Tensor:
        shortcut = images
        if self.padding:
            sampled = images[:, :, :: self.stride, :: self.stride]
            shortcut = nn.functional.pad(sampled, (0, 0, 0, 0, self.padding, self.padding))
        return torch.relu(self.residual(images) + shortcut)


class TextResNet(nn.Module):
    """Map ``N`` texts to ``(N, num_classes)`` logits through ``(N, 3, 70, 100)`` images.

    >>> TextResNet(["<pad>", "<unk>", "good"], num_classes=2)(["Good app"]).shape
    torch.Size([1, 2])
    """

    def __init__(
        self, vocabulary: list[str], num_classes: int, pretrained: str | None = None
    ) -> None:
        super().__init__()
        self.numbers = {word: number for number, word in enumerate(vocabulary)}
        vectors = word_vectors(pretrained, vocabulary) if pretrained else None
        self.embedding = nn.Embedding(len(vocabulary), WIDTH, _weight=vectors)
        widths = [width for width in (16, 32, 64) for _ in range(BLOCKS_PER_STAGE)]
        output = nn.Linear(widths[-1], num_classes)
        nn.init.kaiming_normal_(output.weight)
        self.network = nn.Sequential(
            _convolution(3, widths[0]),
            nn.ReLU(),
            *map(_Block, widths[:1] + widths, widths),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            output,
        )

    def forward(self, texts: list[str]) -> Tensor:
        rows = [[self.numbers.get(word, UNKNOWN) for word in tokenize(text)] for text in texts]
        padded = [row + [PAD] * (MAX_WORDS - len(row)) for row in rows]
        vectors = self.embedding(torch.tensor(padded, device=self.embedding.weight.device))
        return self.network(vectors.unflatten(2, (3, -1)).transpose(1, 2))

"""The paper's multilayer perceptron."""

from collections.abc import Sequence

from torch import nn


def mlp(num_features: int, layers: Sequence[int | str], num_classes: int) -> nn.Sequential:
    """Map ``(N, num_features)`` to ``(N, num_classes)`` logits.

    In ``layers`` a number is a linear layer with a ReLU, and ``"BN"`` is batch normalisation.

    >>> [type(layer).__name__ for layer in mlp(10, [128, "BN"], 2)]
    ['Linear', 'ReLU', 'BatchNorm1d', 'Linear']
    """
    network, width = nn.Sequential(), num_features
    for layer in layers:
        if layer == "BN":
            network.append(nn.BatchNorm1d(width))
        elif isinstance(layer, int) and layer > 0:
            network.extend([nn.Linear(width, layer), nn.ReLU()])
            width = layer
        else:
            raise ValueError(f"layers holds {layer!r}; each must be a width or 'BN'.")
    return network.append(nn.Linear(width, num_classes))

"""Tie a head to the weights and the groups that it was fitted on."""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain

import torch
from torch import nn

from torchmc.heads.base import Head


def fingerprint(module: nn.Module) -> str:
    """SHA-256 of the parameters and saved buffers. Names are left out: compiling changes them."""
    weights = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    digest = hashlib.sha256()
    for tensor in module.state_dict(keep_vars=True).values():
        if id(tensor) in weights:  # not the running state of a metric
            flat = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def stamp(head: Head, weights: str, group_names: Sequence[str]) -> None:
    """Record both in the head's metadata, which its file keeps."""
    names = json.dumps(list(group_names))
    head.metadata = {**head.metadata, "weights_sha256": weights, "group_names": names}


def group_names_in(metadata: dict[str, str]) -> list[str] | None:
    return json.loads(metadata.get("group_names", "null"))


def check(head: Head, module: nn.Module, group_names: Sequence[str]) -> None:
    """Refuse a head whose stamp names other weights or groups."""
    if (fitted_names := group_names_in(head.metadata)) not in (None, list(group_names)):
        raise ValueError(
            f"The head was fitted on the groups {fitted_names}, not on {list(group_names)}."
        )
    if has_other_weights(head, module):
        raise RuntimeError(
            "The head was fitted on other weights than the model has now. Use the ckpt_path and "
            "precision that calibrate() had, or call calibrate() again."
        )


def has_other_weights(head: Head, module: nn.Module) -> bool:
    fitted_weights = head.metadata.get("weights_sha256")
    return fitted_weights is not None and fitted_weights != fingerprint(module)

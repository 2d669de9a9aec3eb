"""Tie a head to the weights and the groups that it was fitted on."""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain

import torch
from torch import nn

from torchmc.heads import Head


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


def check(head: Head, module: nn.Module, group_names: Sequence[str]) -> None:
    """Refuse a head whose stamp names other weights or groups."""
    fitted_names = json.loads(head.metadata.get("group_names", "null"))
    if fitted_names not in (None, list(group_names)):
        raise ValueError(
            f"The head was fitted on the groups {fitted_names}, not on {list(group_names)}."
        )
    fitted_weights = head.metadata.get("weights_sha256")
    if fitted_weights is not None and fitted_weights != fingerprint(module):
        raise RuntimeError(
            "The head was fitted on other weights than the model has now. Use the ckpt_path and "
            "precision that calibrate() had, or call calibrate() again."
        )

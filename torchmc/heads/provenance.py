"""Tie a head to the weights and the groups that it was fitted on."""

import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchmc.heads.base import Head

# Where the callback leaves, on a module, the FSDP wrapper that can gather its weights.
FSDP_WRAPPER = "_torchmc_fsdp_wrapper"


def fingerprint(module: nn.Module) -> str:
    """SHA-256 of the parameters and saved buffers. Names are left out: compiling changes them.

    A sharded model has the hash of its consolidated weights, and every rank must ask for it.
    """
    module, digest = with_wrapper(module), hashlib.sha256()
    in_units = any(map(is_fsdp_unit, module.modules()))
    for tensor in _unit_by_unit(module, {}, set()) if in_units else _saved_weights(module):
        flat = gathered(tensor.detach()).to_dense().cpu().contiguous().reshape(-1)
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(flat.view(torch.uint8).numpy().data)
    hashes = [digest.hexdigest()]
    if is_sharded(module):  # each rank has running statistics of its own; checkpoints keep rank 0's
        torch.distributed.broadcast_object_list(hashes)
    return hashes[0]


def with_wrapper(module: nn.Module) -> nn.Module:
    return vars(module).get(FSDP_WRAPPER, module)


def is_sharded(module: nn.Module) -> bool:
    if any(is_fsdp_unit(part) or _is_a(part, "fsdp", "FSDPModule") for part in module.modules()):
        return True
    return any(_is_a(weight, "tensor", "DTensor") for weight in module.parameters())


def is_fsdp_unit(module: object) -> bool:
    return _is_a(module, "fsdp", "FullyShardedDataParallel")


def gathered(tensor: Any) -> Tensor:
    """All of a tensor that may be spread over ranks, and perhaps offloaded to their CPUs."""
    if _is_a(tensor, "tensor", "DTensor"):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor


def _is_a(value: object, package: str, name: str) -> bool:
    # These packages are slow to import, and whatever is sharded has imported them.
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{package}"), name, ()))


def _saved_weights(module: nn.Module) -> list[Tensor]:
    saved = module.state_dict(keep_vars=True).values()  # first: FSDP2 swaps its parameters here
    weights = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    return [tensor for tensor in saved if id(tensor) in weights]  # not a metric's running state


def _unit_by_unit(module: Any, uncast: dict[Any, torch.dtype], seen: set[int]) -> Iterator[Tensor]:
    """The same tensors under FSDP, whose ``state_dict`` would gather all units at once."""
    if is_fsdp_unit(module):
        # Mixed precision casts the buffers themselves, and a checkpoint casts them back.
        dtype = next((weight.dtype for weight in module.parameters()), torch.float32)
        uncast = uncast | {module.mixed_precision.buffer_dtype: dtype}
        with module.summon_full_params(module, recurse=False, writeback=False):
            yield from _unit_by_unit(module.module, uncast, seen)
        return
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    if list(own) == ["bias", "weight"] and id(own["weight"]) in seen:
        own = dict(reversed(own.items()))  # FSDP has moved a tied weight behind its layer's bias
    seen.update(map(id, own.values()))
    # Copies, since FSDP cannot free memory that NumPy has seen.
    yield from (weight.detach().to("cpu", copy=True) for weight in own.values())
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if name not in module._non_persistent_buffers_set:
            yield buffer.to(uncast.get(buffer.dtype, buffer.dtype))
    for child in module._modules.values():  # `children()` would skip a layer that is used twice
        if child is not None:
            yield from _unit_by_unit(child, uncast, seen)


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

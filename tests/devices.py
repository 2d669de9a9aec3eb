"""A stand-in for a GPU, so that any machine can run and count the accelerator's path.

Its tensors claim to be on the meta device but hold real values. Like CUDA's, they refuse to mix
with the CPU's. It runs no Triton kernel.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

REMOTE = torch.device("meta")

# On CUDA the host waits for these: they return a number, size their result by the values, or
# check for an error.
WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"),
    *("nonzero", "nonzero_numpy", "masked_select", "bincount", "_unique2", "unique_dim"),
    *("_linalg_check_errors", "cholesky_inverse", "inverse", "linalg_inv", "linalg_pinv"),
    *("linalg_cholesky", "linalg_solve", "linalg_eigh", "quantile"),
}
TRANSFERS = {"to", "_to_copy", "copy_"}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        remote = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=REMOTE, **layout
        )
        remote.on_host = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return StandIn().__torch_dispatch__(operation, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.on_host})"

    def __deepcopy__(self, memo):
        return Remote(self.on_host.clone()).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol):
        return Remote, (self.on_host,)


def _unwrapped(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.on_host if isinstance(value, Remote) else value


class StandIn(TorchDispatchMode):
    """While it is active, ``REMOTE`` holds values. It counts operations and waits by name."""

    def __init__(self, dtypes_it_lacks=()):
        super().__init__()
        self.operations, self.waits, self.lacks = Counter(), Counter(), dtypes_it_lacks

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        asked = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        reads = any(isinstance(tensor, Remote) for tensor in tensors)
        writes = asked[0] == REMOTE if asked else reads
        if not (reads or writes):
            return operation(*args, **kwargs)
        if any(tensor.is_meta and not isinstance(tensor, Remote) for tensor in tensors):
            raise RuntimeError(f"{name} got a tensor that was made on the device from Python data")
        mixes = reads and any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        if mixes and name not in TRANSFERS | {"index", "index_put_"}:
            raise RuntimeError(f"{name} mixes the CPU's tensors with the device's")
        transfers = mixes or (name in TRANSFERS and reads != writes)
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in tensors[1:])
        unsized = name == "repeat_interleave" and "output_size" not in kwargs
        unsized = unsized and operation._overloadname != "self_int"
        self.operations[name] += transfers or not operation.is_view
        self.waits[name] += transfers or masks or unsized or name in WAITING

        result = operation(*tree_map(_unwrapped, args), **tree_map(_unwrapped, kwargs))
        if operation._schema.is_mutable:
            return kwargs.get("out", args[0])
        if not writes:
            return result.clone() if isinstance(result, torch.Tensor) else result
        if transfers and name in TRANSFERS:
            result = result.clone()
        elif args and isinstance(args[0], Remote) and result is args[0].on_host:
            return args[0]
        # A view is an inference tensor only if its base is.
        inference = tensors[0].is_inference() if operation.is_view and not transfers else None
        with torch.inference_mode(
            torch.is_inference_mode_enabled() if inference is None else inference
        ):
            return tree_map(self._wrapped, result)

    def _wrapped(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype in self.lacks:
            raise TypeError(f"this device has no {value.dtype}")
        return Remote(value)


class Operations(TorchDispatchMode):
    """Records the operations that run, so that they can be listed, or replayed as a graph is."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def names(self):
        return [operation.overloadpacket.__name__ for operation, *_ in self.calls]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view and _aliases(result, args[0])):
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        """The same operations on the same memory, with none of the Python between them."""
        for operation, args, kwargs, recorded in self.calls:
            result = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if not _aliases(old, new):
                    old.copy_(new)


def _aliases(result, tensor):
    first = tree_leaves(result)[0]
    return first.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()

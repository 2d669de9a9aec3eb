"""Ids of any type as integers."""

import hashlib
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from torchmc._inputs.arguments import ArrayLike, as_tensor

_MISSING = "cluster has a missing id; give each row that shares nothing an id of its own"


def cluster_keys(ids: ArrayLike) -> Tensor:
    """An int64 for each id. It depends on that id alone, so batches and ranks agree.

    >>> ann, bob, again = cluster_keys(["ann", "bob", "ann"]).tolist()
    >>> ann == again != bob
    True
    """
    if not isinstance(ids, Tensor):
        ids = np.fromiter(ids, object) if isinstance(ids, list | tuple) else np.asarray(ids)
        if ids.dtype.kind not in "biuf":
            listed = ids.ravel().tolist()
            keys = {each: _key(each) for each in set(listed)}
            found = np.fromiter(map(keys.__getitem__, listed), np.int64, len(listed))
            return torch.from_numpy(found.reshape(ids.shape))
    ids = as_tensor(ids, "cluster")
    if not ids.is_floating_point():
        return ids.long()
    if ids.isnan().any():
        raise ValueError(_MISSING)
    exact = 2 / torch.finfo(ids.dtype).eps
    if (ids.abs() > exact).any():
        raise ValueError(
            f"cluster is {ids.dtype}, which merges ids above {exact:,.0f}; pass integers or text"
        )
    return torch.where(ids == ids.round(), ids.long(), ids.double().view(torch.int64))


def _key(each: object) -> int:
    each = each.item() if isinstance(each, Tensor | np.generic) else each
    if each is None or (each != each) is not False:  # NaN, NaT and pandas' NA
        raise ValueError(_MISSING)
    if isinstance(each, Integral | Real) and abs(each) < 2**63 and each == int(each):  # type: ignore[call-overload, operator]
        return int(each)  # type: ignore[call-overload]
    return int.from_bytes(hashlib.blake2b(repr(each).encode(), digest_size=8).digest(), signed=True)

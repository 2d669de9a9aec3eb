"""Exchanges between the processes of a distributed run. Every rank must make the same calls."""

import io
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """Undo :func:`dumps`, on the CPU. Only for bytes from this run's own processes."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def share(value: T) -> list[T]:
    """Every rank's small, tensor-free ``value``, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def gather(value: T) -> list[T]:
    """Every rank's ``value`` on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    received = [b""] * world_size() if dist.get_rank() == 0 else None
    dist.gather_object(dumps(value), received)
    return [loads(data) for data in received or []]


def let_exchanges_end() -> None:
    """Give gloo's threads a moment to drop their tensors, before a worker may exit.

    Dropping one takes the GIL, and a thread that asks for it while Python is shutting down aborts
    the process. A barrier would not do, since it is such an exchange itself.
    """
    if world_size() > 1 and dist.get_backend() == "gloo":
        time.sleep(0.05)


def raise_together(error: Exception | None) -> None:
    """Raise on every rank if any has an error, so that none is left waiting for the others."""
    messages = share(None if error is None else f"{type(error).__name__}: {error}")
    if error is not None:
        raise error
    for number, message in enumerate(messages):
        if message is not None:
            raise RuntimeError(f"Rank {number} failed with {message}")


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do ``work`` once. Every rank gets its result, or an error."""
    if world_size() == 1:
        return work()
    message, failure = [b""], None
    if dist.get_rank() == 0:
        try:
            message = [dumps(work())]
        except Exception as error:
            failure = error
    raise_together(failure)
    dist.broadcast_object_list(message)
    return loads(message[0])

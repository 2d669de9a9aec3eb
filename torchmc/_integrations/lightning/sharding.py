"""What differs when a strategy spreads one model over several ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from pytorch_lightning import LightningModule, Trainer
from torch import nn

from torchmc._integrations.lightning.base import is_lightnings
from torchmc._integrations.lightning.overriding import Override
from torchmc.heads.provenance import FSDP_WRAPPER, is_fsdp_unit

T = TypeVar("T")


def whole_model(module: LightningModule) -> nn.Module:
    """``module``, or FSDP's wrapper around it, which alone can gather the module's own weights."""
    wrapper: Any = module.trainer.strategy.model
    return wrapper if is_fsdp_unit(wrapper) else module


def keep_wrapper(trainer: Trainer) -> None:
    """Lightning drops FSDP's wrapper at its next call, and the shards are of no use without it."""
    if is_fsdp_unit(wrapper := trainer.strategy.model):
        vars(trainer.lightning_module)[FSDP_WRAPPER] = wrapper  # not as a submodule


def restore_wrapper(trainer: Trainer) -> None:
    wrapper = vars(trainer.lightning_module).get(FSDP_WRAPPER)
    if wrapper is not None and is_lightnings(trainer.strategy, "FSDPStrategy"):
        trainer.strategy.model = wrapper


def as_in_a_step(trainer: Trainer, work: Callable[[], T]) -> T:
    """Do ``work``, which may run the model, with the weights that FSDP gathers for a step."""
    wrapper: Any = trainer.strategy.model
    if not is_fsdp_unit(wrapper):
        return work()
    results: list[T] = []
    errors: list[Exception] = []

    def forward(_: None) -> None:
        override.remove()
        try:
            results.append(work())
        except Exception as error:  # raised below, so that FSDP ends its pass in order
            errors.append(error)

    override = Override(trainer.lightning_module, "forward", forward)
    try:
        wrapper(None)
    finally:
        override.remove()
    if errors:
        raise errors[0]
    return results[0]


def repeats_another_rank(trainer: Trainer) -> bool:
    """Tensor parallelism gives the same rows to all ranks of a group; the first counts them."""
    strategy: Any = trainer.strategy
    return (
        is_lightnings(strategy, "ModelParallelStrategy")
        and strategy.device_mesh.get_local_rank("tensor_parallel") > 0
    )

"""Fit, calibrate and test a model that is spread over two CPU processes.

python -m tests.callback.sharded FOLDER CASE ...
"""

import os
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import parallel

from tests.callback.toys import NAMES, Model, loader, rows, trainer_for
from torchmc import Calibrated, CalibrationCallback, PlattScaling
from torchmc.heads.provenance import fingerprint

HOLDOUT = rows(301, 2)


class Layers(Model):
    """Has a tied weight, sizes that two ranks cannot halve, and both kinds of buffer."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.tensor([2.0]))
        self.block = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 5))
        self.tied = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))
        self.tied[1].weight = self.tied[0].weight
        self.register_buffer("steps", torch.zeros(1))
        self.register_buffer("unsaved", torch.ones(1), persistent=False)

    def forward(self, x):
        self.steps += self.training * (1 + int(os.environ.get("LOCAL_RANK", 0)))  # as BatchNorm's
        x = x.to(self.scale.dtype)  # FSDP's mixed precision has no autocast on a CPU
        return self.tied(self.block(x)) + self.scale * x

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), lr=0.1, momentum=0.5, foreach=False)


class FullyShard(Layers):
    def configure_model(self):
        if not hasattr(self, "unshard"):
            for part in (self.block, self):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class TensorParallel(Layers):
    def configure_model(self):
        if type(self.block[0].weight) is nn.Parameter:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.block, self.device_mesh["tensor_parallel"], plan)


class OnCpu(FSDPStrategy):
    """Lightning wants a GPU for its own class, and torch wants the CPU named as the device."""

    def _setup_model(self, model):
        wrap = FullyShardedDataParallel.__init__

        def on_cpu(unit, *arguments, **options):
            wrap(unit, *arguments, **options | {"device_id": torch.device("cpu")})

        FullyShardedDataParallel.__init__ = on_cpu
        try:
            return super()._setup_model(model)
        finally:
            FullyShardedDataParallel.__init__ = wrap

    def lightning_module_state_dict(self):
        return self.model.state_dict()  # Lightning's would offload to the CPU, from the CPU


def _block(module, recurse, nonwrapped_numel):
    return recurse or (isinstance(module, nn.Sequential) and isinstance(module[1], nn.Tanh))


CASES = {
    "fsdp-nested": (Layers, lambda: OnCpu(auto_wrap_policy=_block), {}),
    "fsdp-flat": (Layers, lambda: OnCpu(auto_wrap_policy=_block, use_orig_params=False), {}),
    "fsdp-mixed": (Layers, OnCpu, {"precision": "bf16-mixed"}),
    "fsdp2": (FullyShard, lambda: ModelParallelStrategy(2, 1, False), {}),
    "tensor-parallel": (TensorParallel, lambda: ModelParallelStrategy(1, 2, False), {}),
}


def _error(work):
    try:
        work()
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "no error"


def run(folder, case):
    kind, strategy, options = CASES[case]
    callback = CalibrationCallback(PlattScaling(), group_names=NAMES, predict=True)

    def make():
        return trainer_for(callback, strategy=strategy(), devices=2, **options)

    trainer, model, path = make(), kind(), Path(folder, f"{case}.ckpt")
    trainer.fit(model, training := loader(rows()), loader(rows(301, 1)))
    trainer.save_checkpoint(path, weights_only=True)
    refusal = _error(lambda: callback.calibrate(trainer, model, training))
    head = callback.calibrate(trainer, model, loader(HOLDOUT))
    fitted_rows = trainer.callback_metrics["calibration/rows"].item()
    (tested,) = trainer.test(model, loader(HOLDOUT), verbose=False)
    with torch.no_grad():
        served = Calibrated(model, head)(HOLDOUT[0])
    return {
        "head": head,
        "served": served,
        "rows": fitted_rows,
        "tested": tested,
        "predicted": torch.cat(trainer.predict(model, loader(HOLDOUT))),
        "training rows": refusal,
        "reloaded": make().test(kind(1), loader(HOLDOUT), path, verbose=False)[0],
        "other weights": _error(lambda: trainer.test(kind(1), loader(HOLDOUT), verbose=False)),
        "other hash": fingerprint(trainer.strategy.model),
        "from the checkpoint": callback.calibrate(make(), kind(1), loader(HOLDOUT), path).metadata,
    }


if __name__ == "__main__":
    pl.seed_everything(0, verbose=False)
    folder, *cases = sys.argv[1:]
    results = {case: run(folder, case) for case in cases}
    torch.save(results, Path(folder, f"rank{os.environ.get('LOCAL_RANK', 0)}.pt"))
    torch.distributed.barrier()

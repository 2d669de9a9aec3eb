"""Collect one loader's rows over an epoch, each row once, on any number of ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchmc._inputs.arguments import with_everyone
from torchmc._inputs.slips import check_logits
from torchmc._integrations.lightning import ranks
from torchmc._integrations.lightning.reading import Batch
from torchmc._integrations.lightning.table import Table, join
from torchmc.metrics import GroupECE, GroupSmoothECE

# Batches wait until they hold this many values, or are this many, and are then handled at once.
CHUNK_VALUES = 2**22
CHUNK_BATCHES = 1024


class Collector:
    """Keeps all rows of a loader. Adding a batch costs no tensor operation."""

    def __init__(self, loader: Any, num_groups: int, device: torch.device) -> None:
        self.loader, self.num_groups, self.device = loader, num_groups, device
        self.rows = self.batches = 0
        self.many_classes = False
        self._waiting: list[Batch] = []
        self._waiting_values = 0
        self._chunks: list[Table] = []

    def add(self, batch: Batch) -> None:
        # The newest batch always waits, since it may end with the sampler's padding.
        if self._waiting_values >= CHUNK_VALUES or len(self._waiting) >= CHUNK_BATCHES:
            self._flush()
        rows = batch.logits.shape[0]
        self._waiting.append(batch)
        self._waiting_values += batch.logits.numel() + rows * self.num_groups
        self.rows += rows
        self.batches += 1

    def close(self) -> None:
        """Handle the batches still waiting. No other rank is involved."""
        self._flush(padding=self._padding())

    def _flush(self, padding: int = 0) -> None:
        if self._waiting:
            rows = join(self._waiting, self.num_groups)
            self._waiting, self._waiting_values = [], 0
            self.rows -= padding
            self.many_classes = rows.many_classes
            if kept := len(rows.target) - padding:
                self._take(rows.map(lambda column: column[:kept]))

    def _take(self, rows: Table) -> None:
        self._chunks.append(rows)

    @property
    def _sampler(self) -> DistributedSampler | None:
        for holder in (self.loader, getattr(self.loader, "batch_sampler", None)):
            if isinstance(sampler := getattr(holder, "sampler", None), DistributedSampler):
                return sampler
        return None

    def _padding(self) -> int:
        """Rows of the one example that the sampler repeats at the end of a short shard."""
        sampler: Any = self._sampler
        if sampler is None or self.batches < len(self.loader):
            return 0
        own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        if len(sampler) != own + 1 or self.rows % len(sampler):
            return 0
        return self.rows // len(sampler)

    def gather(self) -> list[Table]:
        """On rank 0, each rank's shard; elsewhere nothing."""
        chunks, self._chunks = self._chunks, []
        shards = ranks.gather(join(chunks, self.num_groups) if chunks else None)
        return [shard.to(self.device) for shard in shards if shard is not None]

    def merge(self, shards: Sequence[Table]) -> Table:
        """The shards' rows in the order in which one process would have seen them."""
        first, *others = shards
        if not others or (self._sampler is None and all(_same(first, s) for s in others)):
            return first  # nothing shards an iterable dataset, so each rank may have read it all
        position = torch.cat([torch.arange(len(shard.target)) for shard in shards])
        order = position.argsort(stable=True).to(self.device)
        return join(shards, self.num_groups).map(lambda column: column[order])


class MetricCollector(Collector):
    """Keeps only the metrics' sums, so that memory does not grow with the rows."""

    def __init__(self, loader: Any, num_groups: int, device: torch.device, top: bool) -> None:
        super().__init__(loader, num_groups, device)
        self._top = top
        self._metrics = {
            "smece": GroupSmoothECE(num_groups + 1, reduction="none").to(device),
            "ece": GroupECE(num_groups + 1, reduction="none").to(device),
        }

    def _take(self, rows: Table) -> None:
        check_logits(rows.logits)
        probs, target, groups, weight = rows.to(self.device).scored(self._top or self.many_classes)
        groups = with_everyone(groups)
        for metric in self._metrics.values():
            metric.update(probs, target, groups, weight=weight)

    def compute(self) -> dict[str, Tensor]:
        """Each metric over all ranks, ``(G + 1,)`` with the whole population last."""
        return {name: metric.compute() for name, metric in self._metrics.items()}


def _same(one: Table, other: Table) -> bool:
    return (
        torch.equal(one.target, other.target)
        and torch.equal(one.groups, other.groups)
        and one.logits.shape == other.logits.shape
        and torch.allclose(one.logits, other.logits, atol=1e-5)
    )

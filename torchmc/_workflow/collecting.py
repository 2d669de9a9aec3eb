"""Collect one loader's rows over an epoch, each row once, on any number of ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchmc._errors.loss import loss_sums
from torchmc._inputs.arguments import with_everyone
from torchmc._inputs.batch import IGNORED, Batch, labelled
from torchmc._inputs.positions import KEYS, every_position, is_dense, sample_size, sampled
from torchmc._inputs.scoring import in_standard_form
from torchmc._inputs.slips import check_outputs
from torchmc._inputs.tasks import Task, task_of
from torchmc._ops.policy import working_device
from torchmc._workflow import ranks
from torchmc._workflow.outputs import Outputs, join
from torchmc.groups import Groups
from torchmc.groups.table import Table
from torchmc.heads.features import refuse_dense
from torchmc.metrics import GroupECE, GroupSmoothECE

# Batches wait until they hold this many values, or are this many, and are then handled at once.
CHUNK_VALUES = 2**22
CHUNK_BATCHES = 1024
_SETTLING_VALUES = 2**24


class Reading(NamedTuple):
    """How a model's batches are to be read. Without a ``task``, their shape decides."""

    num_groups: int
    device: torch.device
    task: Task | None = None
    ignore_index: int = IGNORED
    seed: int = 0


class Collector:
    """Keeps all labelled rows of a loader, or a bounded sample of the positions of dense outputs.

    Adding a batch costs no tensor operation.

    Args:
        number: Tells this loader's examples apart from those of others.
    """

    def __init__(self, loader: Any, number: int, reading: Reading) -> None:
        self.loader, self.number, self.reading = loader, number, reading
        self.num_groups, self.device, self.task = reading[:3]
        self.rows = self.batches = self._handled = 0
        self._waiting: list[Batch] = []
        self._waiting_values = 0
        self._chunks: list[Outputs] = []
        self._bar = KEYS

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
        batches, self._waiting, self._waiting_values = self._waiting, [], 0
        if padding:
            self.rows -= padding
            batches[-1] = batches[-1].map(lambda column: column[:-padding])
        if not batches:
            return
        _, _, named, ignore_index, _ = self.reading
        if not is_dense(in_standard_form(batches[0], named, IGNORED).logits):
            batches = [join(batches, self.num_groups).split()]
        for batch in batches:  # dense ones may differ in size
            batch = in_standard_form(batch, named, ignore_index)
            self.task = task_of(batch.logits, self.task)
            self._take(batch._replace(logits=batch.logits.to(working_device(batch.logits.device))))
            self._handled += len(batch.logits)

    def _take(self, batch: Batch) -> None:
        if batch.features is not None:
            refuse_dense(batch.logits)
        if not is_dense(batch.logits):
            self._chunks.append(Outputs(*labelled(batch)))
            return
        # Examples are numbered as one process would meet them, if a sampler deals them in turn.
        place = self._handled + torch.arange(len(batch.logits), device=batch.logits.device)
        number = place * ranks.world_size() + ranks.rank() + (self.number << 40)
        batch = batch if batch.cluster is not None else batch._replace(cluster=number)
        if self._sampler is None:  # every rank may be reading it all, which equal samples show
            number = number - ranks.rank()
        rows, key = sampled(batch, self.reading.seed, number, self._bar)
        self._chunks.append(join([rows], self.num_groups)._replace(key=key))
        if sum(len(chunk.target) for chunk in self._chunks) > 2 * sample_size(rows.logits):
            self._chunks = [sample := join(self._chunks, self.num_groups)]
            self._bar = int(sample.key.max())  # type: ignore[union-attr]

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

    def gather(self) -> list[Outputs]:
        """On rank 0, each rank's shard; elsewhere nothing."""
        chunks, self._chunks = self._chunks, []
        shards = ranks.gather(join(chunks, self.num_groups) if chunks else None)
        return [shard.to(self.device) for shard in shards if shard is not None]

    def merge(self, shards: Sequence[Outputs]) -> Outputs:
        """The shards' rows in the order in which one process would have seen them."""
        first, *others = shards
        if not others or (self._sampler is None and all(_same(first, s) for s in others)):
            return first  # nothing shards an iterable dataset, so each rank may have read it all
        if first.key is not None:
            return join(shards, self.num_groups)
        position = torch.cat([torch.arange(len(shard.target)) for shard in shards])
        order = position.argsort(stable=True).to(self.device)
        return join(shards, self.num_groups).take(order)


class MetricCollector(Collector):
    """Keeps only the metrics' sums, so that memory does not grow with the rows."""

    def __init__(self, loader: Any, number: int, reading: Reading) -> None:
        super().__init__(loader, number, reading)
        # Rows of one outcome are reduced to it here, and so are binary for the metrics.
        task: Any = reading.task.name if reading.task and reading.task.output else None
        self._losses = torch.zeros(2, self.num_groups + 1, dtype=torch.float64, device=self.device)
        self._metrics = {
            name: kind(self.num_groups + 1, reduction="none", task=task).to(self.device)
            for name, kind in (("smece", GroupSmoothECE), ("ece", GroupECE))
        }

    def _take(self, batch: Batch) -> None:
        rows = join([labelled(every_position(batch._replace(cluster=None)))], self.num_groups)
        check_outputs(task := task_of(rows.logits, self.task), rows.logits)
        rows = rows.to(self.device)
        columns = *rows.scored(task), with_everyone(rows.groups)
        for metric in self._metrics.values():
            metric.update(*columns, weight=rows.mass())
        self._losses = self._losses + loss_sums(task, *columns, rows.mass())

    def compute(self) -> dict[str, Tensor]:
        """Each metric over all ranks, ``(..., G + 1)`` with the whole population last."""
        errors = {name: metric.compute() for name, metric in self._metrics.items()}
        loss, weight = torch.tensor(ranks.share(self._losses.tolist()), dtype=torch.float64).sum(0)
        return errors | {"log_loss": (loss / weight).float()}


class Epoch:
    """A collector for each loader of one pass. With several ranks, an error waits for its end."""

    def __init__(self, collectors: list[Collector]) -> None:
        self._collectors = collectors
        self._error: Exception | None = None

    def add(self, loader: int, batch: Batch) -> None:
        if self._error is None:
            self._collectors[loader].add(batch)

    @contextmanager
    def holding_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if ranks.world_size() == 1:
                raise
            self._error = self._error or error

    def close(self) -> dict[int, Any]:
        """The collectors that have rows on any rank, by loader. Every rank must call this."""
        with self.holding_errors():
            for collector in self._collectors if self._error is None else ():
                collector.close()
        ranks.raise_together(self._error)
        counts = zip(*ranks.share([c.rows for c in self._collectors]), strict=True)
        return {index: self._collectors[index] for index, rows in enumerate(counts) if any(rows)}


class SettlingEpoch(Epoch):
    """A first pass, whose batches have raw columns in the place of groups. It holds them until it
    has enough to fit the groups on or, with several ranks, until all have been seen.

    Args:
        start: Gives the collectors, once the groups are fitted.
    """

    def __init__(self, groups: Groups, start: Callable[[], list[Collector]]) -> None:
        super().__init__([])
        self._groups, self._start = groups, start
        self._held: list[tuple[int, Batch]] = []
        self._values = 0

    def add(self, loader: int, batch: Batch) -> None:
        if self._groups.is_fitted:
            return super().add(loader, batch)
        self._held.append((loader, batch))
        self._values += batch.logits.numel()
        if self._values >= _SETTLING_VALUES and ranks.world_size() == 1:
            self._settle()

    def _settle(self) -> None:
        own = [batch.groups for _, batch in self._held]
        shared = ranks.share([Table.joined(own)] if own else [])
        if tables := [table for of_rank in shared for table in of_rank]:
            self._groups.fit(Table.joined(tables))
            self._collectors = self._start()
        while self._held:
            loader, batch = self._held.pop(0)
            super().add(loader, batch._replace(groups=self._groups(batch.groups)))

    def close(self) -> dict[int, Any]:
        if not self._groups.is_fitted:
            with self.holding_errors():
                self._settle()
        return super().close()


def _same(one: Outputs, other: Outputs) -> bool:
    return (
        torch.equal(one.target, other.target)
        and torch.equal(one.groups, other.groups)
        and one.logits.shape == other.logits.shape
        and torch.allclose(one.logits, other.logits, atol=1e-5)
    )

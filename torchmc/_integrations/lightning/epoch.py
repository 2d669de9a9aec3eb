"""One pass over a stage's loaders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import CombinedLoader

from torchmc._integrations.lightning import ranks
from torchmc._integrations.lightning.collecting import Collector
from torchmc._integrations.lightning.reading import Reader
from torchmc._integrations.lightning.sharding import as_in_a_step, repeats_another_rank


def flattened(loaders: Any) -> list[Any]:
    """The Trainer's loaders for a stage as a list, in the order of ``dataloader_idx``."""
    return [] if loaders is None else CombinedLoader(loaders).flattened


class Epoch:
    """Feeds each loader's collector. With several ranks, an error waits for the epoch's end."""

    def __init__(self, read: Reader, loaders: Any, collector: Callable[[Any], Collector]) -> None:
        self._read = read
        self._collectors = [collector(loader) for loader in flattened(loaders)]
        self._error: Exception | None = None

    def add(
        self, trainer: Trainer, module: LightningModule, batch: Any, outputs: Any, loader: int
    ) -> None:
        with self._holding_errors():
            # Even after an error, since the ranks of a sharded model must all run it together.
            rows = as_in_a_step(trainer, lambda: self._read(module, batch, outputs))
            if self._error is None and not repeats_another_rank(trainer):
                self._collectors[loader].add(rows)

    def close(self) -> dict[int, Any]:
        """The collectors that have rows on any rank, by loader. Every rank must call this."""
        if self._error is None:
            with self._holding_errors():
                for collector in self._collectors:
                    collector.close()
        ranks.raise_together(self._error)
        counts = zip(*ranks.share([c.rows for c in self._collectors]), strict=True)
        return {index: self._collectors[index] for index, rows in enumerate(counts) if any(rows)}

    @contextmanager
    def _holding_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if ranks.world_size() == 1:
                raise
            self._error = self._error or error

"""Run the jobs that the store does not hold yet."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from lightning_modules.study.store import Record, Store
from torchmc.extras import require


class Job(NamedTuple):
    """``function(*arguments())``, stored under ``key``. Arguments are built only when needed."""

    key: dict[str, Any]
    function: Callable[..., dict[str, Tensor]]
    arguments: Callable[[], tuple[Any, ...]]


def _timed(key: dict[str, Any], function: Any, arguments: Any) -> tuple[dict[str, Any], Record]:
    clock, cpu = time.perf_counter(), time.process_time()
    tensors = function(*arguments)
    return key, Record(tensors, time.perf_counter() - clock, time.process_time() - cpu)


@dataclass
class Runner:
    """Runs jobs through joblib. Only this process writes, so workers need no shared disk."""

    jobs: int
    backend: str | None

    def run(self, title: str, store: Store, jobs: Sequence[Job]) -> list[Record]:
        """Each job's record. One that finishes is on disk before the next is waited for."""
        joblib = require("joblib", "study")
        distinct = {store.path(job.key): job for job in jobs}
        records = {path: store.get(job.key) for path, job in distinct.items()}
        missing = [job for path, job in distinct.items() if records[path] is None]
        calls = (joblib.delayed(_timed)(job.key, job.function, job.arguments()) for job in missing)
        parallel = joblib.Parallel(
            self.jobs, self.backend, return_as="generator_unordered", batch_size=1, mmap_mode="c"
        )
        done = len(distinct) - len(missing)
        with tqdm(desc=title, total=len(distinct), initial=done, unit="job") as progress:
            for key, record in parallel(calls):
                store.put(key, record)
                records[store.path(key)] = record
                progress.update()
        return [record for job in jobs if (record := records[store.path(job.key)]) is not None]

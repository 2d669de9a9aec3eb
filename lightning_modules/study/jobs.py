"""Run the jobs that the store does not hold yet."""

import time
from collections.abc import Callable, Sequence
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


def run_jobs(
    title: str, store: Store, jobs: Sequence[Job], workers: int, backend: str | None
) -> list[Record]:
    """Each job's record. One that finishes is on disk before the next is waited for.

    Only this process writes, so joblib's workers need no shared disk.
    """
    joblib = require("joblib", "study")
    distinct = {store.path(job.key): job for job in jobs}
    records = {path: found for path, job in distinct.items() if (found := store.get(job.key))}
    missing = [job for path, job in distinct.items() if path not in records]
    calls = (joblib.delayed(_timed)(job.key, job.function, job.arguments()) for job in missing)
    parallel = joblib.Parallel(
        workers, backend, return_as="generator_unordered", batch_size=1, mmap_mode="c"
    )
    with tqdm(desc=title, total=len(distinct), initial=len(records), unit="job") as progress:
        for key, record in parallel(calls):
            store.put(key, record)
            records[store.path(key)] = record
            progress.update()
    return [records[store.path(job.key)] for job in jobs]

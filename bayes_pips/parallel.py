"""Running independent jobs on every core. Compiled code releases the GIL, so threads suffice."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait
from contextlib import nullcontext
from typing import TypeVar

from tqdm import tqdm

from bayes_pips.checks import whole_number
from bayes_pips.precision import in_float64
from bayes_pips.progress import reporting

Job = TypeVar("Job")
# A job calls this with the work that it has done since the last call.
Advance = Callable[[int], None]
# Compiled code cannot be interrupted, so it returns about this often.
_SECONDS_PER_CALL = 0.25


def core_count(workers: int | None) -> int:
    if workers is not None:
        return whole_number("workers", workers)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def next_stretch(done: int, seconds: float) -> int:
    """How much work to give the next compiled call, if the last did so much in so long."""
    return int(done * _SECONDS_PER_CALL / seconds) + 1


def progress_bar(total: int | None, unit: str, progress: bool, done: int = 0) -> tqdm:
    return tqdm(
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=total is None or total > 9999,
        disable=not progress,
        leave=False,
    )


def run_on_threads(
    work: Callable[[Job, Advance], None],
    jobs: Sequence[Job],
    bar: tqdm,
    workers: int | None,
    pool: ThreadPoolExecutor | None = None,
) -> None:
    """Run `work` on each job. An error or Ctrl-C stops the others at their next report, and waits for that."""
    stop, lock, futures = threading.Event(), threading.Lock(), []

    def advance(amount: int) -> None:
        with lock:
            bar.update(amount)
        if stop.is_set():
            raise CancelledError

    @in_float64
    def reported(job: Job) -> None:
        with reporting(lambda: advance(0)):
            work(job, advance)

    with nullcontext(pool) if pool else ThreadPoolExecutor(core_count(workers)) as threads:
        try:
            for job in jobs:
                futures.append(threads.submit(reported, job))
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
            wait([future for future in futures if not future.cancel()])


def run_jobs(
    work: Callable[[Job, Advance], None],
    jobs: Sequence[Job],
    *,
    total: int | None,
    unit: str,
    progress: bool,
    workers: int | None,
) -> None:
    """`run_on_threads`, under a progress bar of its own."""
    with progress_bar(total, unit, progress) as bar:
        run_on_threads(work, jobs, bar, workers)

"""Running independent jobs on every core. Compiled code releases the GIL, so threads suffice."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from bayes_pips.checks import whole_number
from bayes_pips.precision import in_float64

Job = TypeVar("Job")
# A job calls this with the work that it has done since the last call.
Advance = Callable[[int], None]


class _CancelledError(Exception):
    pass


def core_count(workers: int | None) -> int:
    if workers is not None:
        return whole_number("workers", workers)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_jobs(
    work: Callable[[Job, Advance], None],
    jobs: Sequence[Job],
    *,
    total: int,
    unit: str,
    progress: bool,
    workers: int | None,
) -> None:
    """Run `work` on each job under one progress bar. An error or Ctrl-C stops the others at their next report."""
    stop, lock = threading.Event(), threading.Lock()
    bar = tqdm(total=total, unit=f" {unit}", unit_scale=total > 9999, disable=not progress, leave=False)

    def advance(amount: int) -> None:
        if stop.is_set():
            raise _CancelledError
        with lock:
            bar.update(amount)

    with bar, ThreadPoolExecutor(core_count(workers)) as pool:
        try:
            for future in [pool.submit(in_float64(work), job, advance) for job in jobs]:
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

"""Signs of life from a long calculation. Every call of compiled code gives one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# A calculation that ends sooner than this shows nothing.
_QUIET_SECONDS = 2.0
_thread = threading.local()


def report_step() -> None:
    """Tell whoever waits for this thread. That may raise, to stop the work there."""
    if (report := getattr(_thread, "report", None)) is not None:
        report()


def report_status(text: str) -> None:
    """Show this beside the steps that this thread is counting, if it is."""
    if (bar := getattr(_thread, "bar", None)) is not None:
        bar.set_postfix_str(text, refresh=False)


@contextmanager
def reporting(report: Callable[[], Any]) -> Iterator[None]:
    outer, _thread.report = getattr(_thread, "report", None), report
    try:
        yield
    finally:
        _thread.report = outer


@contextmanager
def counting_steps(description: str, progress: bool = True) -> Iterator[None]:
    """Show the steps and the time of work whose length is not known, unless it is part of other work."""
    if not progress or getattr(_thread, "report", None) is not None:
        yield
        return
    form, done = "{desc}: {n:,} steps [{elapsed}]{postfix}", threading.Event()
    with tqdm(desc=description, bar_format=form, delay=_QUIET_SECONDS, miniters=0, leave=False) as bar:

        def keep_time() -> None:
            while not done.wait(0.5):
                bar.update(0)

        # Compilation takes no steps, and the clock should go on meanwhile.
        clock = threading.Thread(target=keep_time, daemon=True)
        clock.start()
        _thread.bar = bar
        try:
            with reporting(bar.update):
                yield
        finally:
            _thread.bar = None
            done.set()
            clock.join()

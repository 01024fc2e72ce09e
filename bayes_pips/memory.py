"""The memory limit. A step is refused if its arrays, with what the call is measured to hold already, would pass it."""

import threading
from functools import cache
from typing import Any

import psutil

# Room for the allocator's waste, and for arrays too small to announce.
_MARGIN = 1.25
# A step below this share of the limit cannot tip the balance, and is not worth the measurement.
_NEGLIGIBLE = 1e-3


@cache
def memory_limit() -> float:
    """Half of the machine's memory, in bytes."""
    return psutil.virtual_memory().total / 2


class _Calls:
    """The package's calls that are under way, on any thread. What the user held before them is not theirs."""

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0
        self._before: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._count += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._count -= 1
            self._before = self._before if self._count else None

    def held(self) -> int:
        """The bytes that the process has gained since these calls first asked."""
        with self._lock:
            if not self._count:
                return 0
            now = psutil.Process().memory_info().rss
            self._before = min(now, self._before or now)
            return now - self._before


calls = _Calls()


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse a step that allocates `size` bytes, before it starts."""
    limit = memory_limit()
    if size > _NEGLIGIBLE * limit and (needed := _MARGIN * float(size + calls.held())) > limit:
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and the limit is "
            f"{limit / 1e9:,.1f} GB (half of this machine's). {remedy}"
        )

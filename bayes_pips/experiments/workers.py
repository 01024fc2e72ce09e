"""Playing a stretch of a run in another process."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any
from uuid import uuid4

import cloudpickle

from bayes_pips.experiments.runs import Progress, Setup
from bayes_pips.precision import in_float64

# A process that is forked from this one has the same value. One that imports the package has its own.
_IMPORT = uuid4().hex


def _origin() -> tuple[str, int]:
    return _IMPORT, os.getpid()


def usable_executor(executor: Any) -> Executor | None:
    """The executor, or None for threads."""
    if hasattr(executor, "get_executor"):
        # Dask would otherwise hash each job's arrays to name it.
        executor = executor.get_executor(pure=False)
    if executor is not None and not hasattr(executor, "submit"):
        raise ValueError(f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}.")
    if isinstance(executor, ProcessPoolExecutor) and _forks(executor):
        warnings.warn(
            "This pool forks, and JAX hangs in a forked process, so the runs are played on threads instead. "
            "For processes, give the pool mp_context=multiprocessing.get_context('spawn').",
            stacklevel=5,
        )
        return None
    return executor


def _forks(pool: ProcessPoolExecutor) -> bool:
    with warnings.catch_warnings():
        # JAX and Python warn of every fork, but this job runs no JAX.
        warnings.filterwarnings("ignore", ".*fork")
        return pool.submit(_origin).result()[0] == _IMPORT


def packed(setup: Setup) -> bytes:
    """The standard pickle cannot send a closure, or a class from a notebook."""
    return cloudpickle.dumps((type(setup), setup.mdp, setup.agent, setup.options))


@lru_cache(maxsize=16)
def _unpacked(setup: bytes) -> Setup:
    kind, mdp, agent, options = cloudpickle.loads(setup)
    return kind(mdp, agent, **options)


@in_float64
def play_elsewhere(setup: bytes, seed: int, since: Progress, goal: int, checkpoints: Sequence[int]) -> Progress:
    """Each job is one seed, so that a cluster of any size is kept busy."""
    run = _unpacked(setup).run([seed], [since])
    records = {episode: record for episode, (record,) in run.play(goal, checkpoints, lambda _: None)}
    return replace(Progress.of(run)[0], records=records)

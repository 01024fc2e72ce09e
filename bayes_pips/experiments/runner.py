"""The runner under `simulate`, `sweep`, `identify` and `regret`: it advances, records, saves and stops their runs.

Runs go side by side in rounds, so that Ctrl-C finds them all at about the same episode.
"""

import bisect
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

from tqdm import tqdm

from bayes_pips.checks import number
from bayes_pips.experiments.recorder import Job, Recorder
from bayes_pips.experiments.runs import Progress, Run
from bayes_pips.experiments.workers import packed, play_elsewhere, usable_executor
from bayes_pips.io.archives import Arrays
from bayes_pips.memory import memory_limit
from bayes_pips.parallel import Advance, core_count, progress_bar, run_on_threads

# A round lasts about this long, and longer if it has so many runs that starting each would show.
_ROUND_SECONDS, _SECONDS_PER_RUN = 2.0, 0.02
# The runs that are under way together on this machine hold about this many bytes at most.
_COHORT_BYTES = 2e8


class _Lane:
    """One run, live in this process or as snapshots. The lock keeps it from being read while a thread plays it.

    Its jobs have one agent, have come equally far, and lack the same records.
    """

    def __init__(self, recorder: Recorder, since: dict[Job, Progress], save_every: float) -> None:
        self.recorder, self.jobs, self._since = recorder, list(since), list(since.values())
        self.setup, self._seeds = recorder.setups[self.jobs[0][0]], [recorder.seeds[seed] for _, seed in self.jobs]
        self._run: Run | None = None
        self._save_every, self._lock = save_every, threading.RLock()
        self._unsaved, self._saved_at = False, time.monotonic()

    @property
    def episodes(self) -> int:
        return self._since[0].episodes if self._run is None else self._run.episodes

    @property
    def finished(self) -> bool:
        return not self.recorder.missing(self.jobs[0])

    def _due(self, goal: int) -> list[int]:
        missing = self.recorder.missing(self.jobs[0])
        return missing[: bisect.bisect_right(missing, goal)]

    def needs(self, goal: int) -> bool:
        return not self.finished and (self.episodes < goal or bool(self._due(goal)))

    def _started(self) -> Run:
        if self._run is None:
            self._run, self._since = self.setup.run(self._seeds, self._since), []
        return self._run

    def latest(self) -> dict[Job, tuple[int, Arrays]]:
        with self._lock:
            records = self._started().records()
        return {job: (self.episodes, record) for job, record in zip(self.jobs, records, strict=True)}

    def play(self, advance: Advance, goal: int) -> None:
        def advanced(episodes: int) -> None:
            self._unsaved = True
            if time.monotonic() - self._saved_at >= self._save_every:
                self.save()
            advance(episodes * len(self.jobs))

        with self._lock:
            for episode, records in self._started().play(goal, self._due(goal), advanced):
                for job, record in zip(self.jobs, records, strict=True):
                    self.recorder.record(job, episode, record)
                self._unsaved = True
            if self.finished:
                self.save()
                self._since, self._run = [Progress(self.episodes)], None

    def task(self, goal: int) -> tuple[Any, ...]:
        """The arguments of `play_elsewhere`, after the setup."""
        return *self._seeds, *self._since, goal, self._due(goal)

    def collect(self, progress: Progress) -> None:
        self.recorder.save(self.jobs[0], progress)
        self._since = [Progress(progress.episodes) if self.finished else replace(progress, records={})]

    def save(self) -> None:
        with self._lock:
            if self._run is not None and self._unsaved and self.recorder.folder is not None:
                for job, progress in zip(self.jobs, Progress.of(self._run), strict=True):
                    self.recorder.save(job, progress)
            self._unsaved, self._saved_at = False, time.monotonic()


def _lanes(recorder: Recorder, agent: int, seeds: Sequence[int], save_every: float) -> Iterator[_Lane]:
    """An agent's seeds, in batches of those that can go on together."""
    alike, size = defaultdict[Any, list[tuple[Job, Progress]]](list), recorder.setups[agent].batch
    for job in product([agent], seeds):
        progress = recorder.load(job)
        alike[progress.episodes, *recorder.missing(job)].append((job, progress))
    for group in alike.values():
        yield from (_Lane(recorder, dict(group[at : at + size]), save_every) for at in range(0, len(group), size))


class Runner:
    """Plays whatever some recorders lack. They have the same seeds, and their runs end at the same episode.

    Args:
        executor: A `concurrent.futures.Executor` or a Dask `Client`. By default, `workers` threads.
        save_every: The seconds between saves. On another process that is also the length of a round.
    """

    def __init__(self, executor: Any, workers: int | None, save_every: float, progress: bool) -> None:
        self._executor, self.workers, self._progress = executor, core_count(workers), progress
        self._save_every, self._packed = number("save_every", save_every), cache(packed)
        self._lanes: list[_Lane] = []

    @property
    def is_local(self) -> bool:
        return self._executor is None or isinstance(self._executor, ThreadPoolExecutor)

    def play(self, recorders: Sequence[Recorder], unit: str = "episodes") -> None:
        """After Ctrl-C, the recorders are cut short. It raises if they have nothing to show."""
        self._executor, self._level = usable_executor(self._executor), recorders[0].keeps_level
        total = sum(len(recorder.jobs) * recorder.times[-1] for recorder in recorders) if self._level else None
        with progress_bar(total, unit, self._progress, sum(recorder.played for recorder in recorders)) as bar:
            self._bar: tqdm = bar
            try:
                for cohort in self._cohorts(recorders):
                    self._lanes = cohort
                    self._play_cohort()
            except KeyboardInterrupt:
                if not self._lanes or not self._cut_short(recorders):
                    raise
            finally:
                for lane in self._lanes:
                    lane.save()

    def _cohorts(self, recorders: Sequence[Recorder]) -> Iterator[list[_Lane]]:
        """The runs, in groups of whole seeds that fit in memory and fill the cores."""
        setups = [setup for recorder in recorders for setup in recorder.setups]
        room, batch = _COHORT_BYTES if self.is_local else memory_limit() / 4, max(setup.batch for setup in setups)
        fitting, seeds = int(room / sum(setup.run_bytes for setup in setups)), range(len(recorders[0].seeds))
        busy = self.workers * batch
        size = max(fitting // busy * busy, fitting % busy // batch * batch, -(-self.workers // len(setups)) * batch)
        for first in seeds[::size]:
            lanes = [
                lane
                for recorder in recorders
                for agent in range(len(recorder.setups))
                for lane in _lanes(recorder, agent, seeds[first : first + size], self._save_every)
            ]
            # Alternating the agents lets their loops compile side by side.
            yield sorted(lanes, key=lambda lane: lane.jobs[0][1])

    def _play_cohort(self) -> None:
        end, self._goal = self._lanes[0].recorder.times[-1], 0
        stride = min(min(lane.setup.first_stretch, lane.recorder.times[0]) for lane in self._lanes)
        while unfinished := [lane for lane in self._lanes if not lane.finished]:
            started, slowest = time.perf_counter(), min(lane.episodes for lane in unfinished)
            self._play_round(end if self.is_local and not self._level else min(slowest + stride, end))
            seconds = max(_ROUND_SECONDS, _SECONDS_PER_RUN * len(unfinished)) if self.is_local else self._save_every
            pace = seconds / (time.perf_counter() - started)
            stride = max(
                int((self._goal - slowest) * pace),
                int(stride * min(pace, 1)),
                unfinished[0].setup.first_stretch // 8,
                1,
            )

    def _play_round(self, goal: int) -> None:
        self._goal, lanes = goal, [lane for lane in self._lanes if lane.needs(goal)]
        if self.is_local:
            run_on_threads(partial(_Lane.play, goal=goal), lanes, self._bar, self.workers, self._executor)
            return
        try:
            self._play_elsewhere(self._executor, lanes, goal)
        except BrokenExecutor as error:
            warnings.warn(f"The executor broke, so this process will finish the runs: {error}", stacklevel=6)
            self._executor = None

    def _play_elsewhere(self, executor: Executor, lanes: list[_Lane], goal: int) -> None:
        """Only this process reads and writes files. After an error it keeps the runs that have come back."""
        running: dict[Future[Progress], _Lane] = {}

        def collect(future: Future[Progress]) -> None:
            progress, lane = future.result(), running.pop(future)
            self._bar.update(progress.episodes - lane.episodes)
            lane.collect(progress)

        try:
            for lane in lanes:
                running[executor.submit(play_elsewhere, self._packed(lane.setup), *lane.task(goal))] = lane
            for future in as_completed(running):
                collect(future)
        finally:
            for future in list(running):
                if not future.cancel() and future.done() and future.exception() is None:
                    collect(future)

    def _cut_short(self, recorders: Sequence[Recorder]) -> bool:
        """Keep the seeds of earlier cohorts, or else this one's as far as they came. Says if anything is kept."""
        seeds = sorted({seed for lane in self._lanes for _, seed in lane.jobs})
        earlier = seeds[0] > 0 and self._level
        now = [] if earlier or not self.is_local else self._catch_up()
        kept = [
            recorder.cut_short(
                recorder.finished_seeds() if earlier else seeds,
                {job: latest for lane in now if lane.recorder is recorder for job, latest in lane.latest().items()},
            )
            for recorder in recorders
        ]
        return any(kept)

    def _catch_up(self) -> list[_Lane]:
        """The runs to record where they are, level with the leader if they must be. Another Ctrl-C gives that up."""
        if self._level:
            lead = max(lane.episodes for lane in self._lanes)
            # A run that has not started may have a long compilation ahead.
            if lead > self._goal or not all(lane.episodes for lane in self._lanes):
                return []
            with suppress(KeyboardInterrupt):
                self._play_round(lead)
            if any(lane.episodes != lead for lane in self._lanes):
                return []
        return [lane for lane in self._lanes if lane.episodes and not lane.finished]

"""The records of some agents and seeds on one MDP: collected, and saved to a folder."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.folders import RunFolder
from bayes_pips.experiments.runs import Progress, Setup
from bayes_pips.io.archives import Arrays
from bayes_pips.io.files import FilePath

# The positions of an agent and of a seed.
Job = tuple[int, int]


class Recorder:
    """`times` are the checkpoints. Unless they are `exact`, those of a folder's runs replace any that they missed.

    `setup_for(agent, blocks=...)` makes each agent's setup. `kept` holds the positions of the seeds in the result.
    """

    # What a folder's files say that they hold, and what the checkpoints count.
    kind, unit = "checkpoint", "episode"
    # Whether a result needs every run at the same checkpoints.
    keeps_level = True

    def __init__(
        self,
        setup_for: Callable[..., Setup],
        agents: Mapping[str, Agent],
        seeds: Sequence[int],
        times: list[int],
        folder: FilePath | None,
        exact: bool,
    ) -> None:
        self.names, self.seeds = list(agents), seeds
        self.folder = None if folder is None else RunFolder(folder, self.kind)
        self.setups = [
            setup_for(agent, blocks=True) if self.folder is None else self.folder.setup(name, agent, setup_for)
            for name, agent in agents.items()
        ]
        if self.folder is not None:
            self.folder.require_same(dict(zip(agents, self.setups, strict=True)))
        self.jobs = list(product(range(len(agents)), range(len(seeds))))
        self.times, self.played = (times, 0) if self.folder is None else self._fitted(self.folder, times, exact)
        self.kept: Sequence[int] = range(len(seeds))
        self.interrupted = False
        self.records: dict[Job, dict[int, Arrays]] = {job: {} for job in self.jobs}
        self._positions = {episode: index for index, episode in enumerate(self.times)}
        self._columns: Arrays = {}
        self._releases: dict[Job, frozenset[str]] = dict.fromkeys(self.jobs, frozenset())

    def _key(self, job: Job) -> tuple[str, int]:
        return self.names[job[0]], self.seeds[job[1]]

    def _fitted(self, folder: RunFolder, times: list[int], exact: bool) -> tuple[list[int], int]:
        """The checkpoints that every run can give, and the episodes that need not be played again."""
        extents = [folder.extents[key] for key in map(self._key, self.jobs) if key in folder.extents]
        candidates = set(times).union(*(extent.recorded for extent in extents))
        possible = sorted(at for at in candidates if all(extent.can_record(at) for extent in extents))
        missed = sorted(set(times) - set(possible))
        if missed and (exact or missed[-1] == times[-1]):
            passed = [at for at in possible if at <= max(extent.episodes for extent in extents)]
            raise ValueError(
                f"The runs in {folder.path} passed {self.unit} {missed[-1]:,} without recording it. They can give "
                f"{passed} and later {self.unit}s. Choose among those, or use another folder."
            )
        played = sum(min(extent.episodes, times[-1]) for extent in extents)
        return [at for at in possible if at <= times[-1]] if missed and self.keeps_level else times, played

    def load(self, job: Job) -> Progress:
        """Take in a run's saved records, and give the point from which it goes on."""
        progress = Progress() if self.folder is None else self.folder.read(*self._key(job))
        self._take(job, progress)
        return replace(progress, records={})

    def save(self, job: Job, progress: Progress) -> None:
        """Take in a run's new records, and write all of them to the folder with its state."""
        self._take(job, progress)
        if self.folder is not None:
            whole = replace(progress, records=self.records[job], releases=self._releases[job])
            self.folder.write(*self._key(job), whole)

    def _take(self, job: Job, progress: Progress) -> None:
        self._releases[job] |= progress.releases
        for episode, record in progress.records.items():
            self.record(job, episode, record)

    def record(self, job: Job, episode: int, record: Arrays) -> None:
        index = self._positions.get(episode)
        self.records[job][episode] = record if index is None else self._stored(job, index, record)

    def _stored(self, job: Job, index: int, record: Arrays) -> Arrays:
        """The record, as views of the columns that now hold it. A number that an agent does not report is NaN."""
        views = {}
        for name, value in record.items():
            if name not in self._columns:
                shape = (len(self.names), len(self.seeds), len(self._positions), *value.shape)
                reported = value.shape == () and value.dtype == float
                self._columns.setdefault(name, np.full(shape, np.nan) if reported else np.zeros(shape, value.dtype))
            views[name] = self._columns[name][*job, index, ...]
            views[name][...] = value
        return views

    def missing(self, job: Job) -> list[int]:
        records = self.records[job]
        return [episode for episode in self.times if episode not in records]

    def finished_seeds(self) -> list[int]:
        """The positions of the seeds that every agent has played to the end."""
        unfinished = {job[1] for job in self.jobs if self.missing(job)}
        return [seed for seed in range(len(self.seeds)) if seed not in unfinished]

    def cut_short(self, seeds: Sequence[int], latest: dict[Job, tuple[int, Arrays]]) -> bool:
        """Keep the checkpoints that these seeds have all reached, then any `latest` records. Says if that is any."""
        first_missing = min((at for job in self.jobs if job[1] in seeds for at in self.missing(job)), default=np.inf)
        times, ends = [at for at in self.times if at < first_missing], {episode for episode, _ in latest.values()}
        for episode in ends - set(times):
            self._positions[episode] = self._positions.pop(int(first_missing))
            times.append(episode)
            for job, (_, record) in latest.items():
                self.record(job, episode, record)
        self.kept, self.times, self.interrupted = seeds if times else [], times, True
        return bool(self.kept)

    def columns(self) -> Arrays:
        """Each recorded quantity, by agent, seed and checkpoint."""
        if len(releases := frozenset().union(*self._releases.values())) > 1:
            warnings.warn(
                f"These runs were played by {' and by '.join(sorted(releases))}, which may differ on a seed.",
                stacklevel=5,
            )
        # A slice makes no copy.
        kept = slice(len(self.kept)) if self.kept[-1] == len(self.kept) - 1 else list(self.kept)
        return {name: column[:, kept, : len(self.times)] for name, column in sorted(self._columns.items())}

    def coords(self) -> dict[str, list]:
        return {"agent": self.names, "seed": [self.seeds[seed] for seed in self.kept], self.unit: self.times}

    def attributes(self) -> dict[str, int]:
        return {"interrupted": 1} if self.interrupted else {}

    def extent(self) -> str:
        return f"{len(self.kept)} seeds, up to {self.unit} {self.times[-1]:,}"


def warn_of_interruption(kept: str, folder: FilePath | None) -> None:
    advice = "Pass folder= to be able to go on" if folder is None else f"The same call goes on from {folder}"
    warnings.warn(f"Interrupted. The result holds {kept}. {advice}.", stacklevel=4)

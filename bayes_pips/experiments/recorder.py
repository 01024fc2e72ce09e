"""The records of some agents and seeds on one MDP: collected, saved to a folder, and given as a Dataset."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.folders import RunFolder
from bayes_pips.experiments.progress import Progress, Setup, World
from bayes_pips.experiments.records import CELL, ROW, RUN, mdp_variables, model_variables
from bayes_pips.io.archives import Arrays
from bayes_pips.io.files import FilePath
from bayes_pips.io.results import stamp
from bayes_pips.mdp.mdp import MDP

# The positions of an agent and of a seed.
Job = tuple[int, int]
_DIMS = {"transition_counts": ROW, "reward_means": CELL, "reward_squares": CELL, "policy": CELL[:2]}


class Recorder:
    """`times` are the checkpoints. Unless they are `exact`, those of a folder's runs replace any that they missed."""

    def __init__(
        self,
        mdp: MDP,
        agents: dict[str, Agent],
        seeds: Sequence[int],
        times: list[int],
        folder: FilePath | None,
        exact: bool,
    ) -> None:
        self.world, self.names, self.seeds = World(mdp), list(agents), seeds
        self.folder = None if folder is None else RunFolder(folder)
        if self.folder is not None:
            agents = {name: self.folder.agent_for(name, agent) for name, agent in agents.items()}
        self.setups = [Setup(self.world, agent) for agent in agents.values()]
        if self.folder is not None:
            self.folder.require_same(mdp, dict(zip(agents, self.setups, strict=True)))
        # Alternating the agents lets their loops compile side by side.
        self.jobs = [(agent, seed) for seed, agent in product(range(len(seeds)), range(len(agents)))]
        self.times, self.played = (times, 0) if self.folder is None else self._fitted(self.folder, times, exact)
        self._columns: Arrays = {}
        self._records: dict[Job, dict[int, Arrays]] = {job: {} for job in self.jobs}
        self._releases: dict[Job, frozenset[str]] = dict.fromkeys(self.jobs, frozenset())

    def _key(self, job: Job) -> tuple[str, int]:
        return self.names[job[0]], self.seeds[job[1]]

    def _fitted(self, folder: RunFolder, times: list[int], exact: bool) -> tuple[list[int], int]:
        """The checkpoints that every run can give, and the episodes that need not be played again."""
        extents = [folder.extents[key] for key in map(self._key, self.jobs) if key in folder.extents]
        candidates = set(times).union(*(extent.recorded for extent in extents))
        possible = sorted(at for at in candidates if all(extent.can_record(at) for extent in extents))
        missed = [at for at in times if at not in possible]
        if missed and (exact or missed[-1] == times[-1]):
            passed = [at for at in possible if at <= max(extent.episodes for extent in extents)]
            raise ValueError(
                f"The runs in {folder.path} passed episode {missed[-1]:,} without recording it. They can give "
                f"{passed} and later episodes. Choose among those, or use another folder."
            )
        played = sum(min(extent.episodes, times[-1]) for extent in extents)
        return [at for at in possible if at <= times[-1]] if missed else times, played

    def load(self, job: Job) -> Progress:
        """Take in a run's saved records, and give the point from which it goes on."""
        progress = Progress() if self.folder is None else self.folder.read(*self._key(job))
        self._take(job, progress)
        return replace(progress, records={})

    def save(self, job: Job, progress: Progress) -> None:
        """Take in a run's new records, and write all of them to the folder with its state."""
        self._take(job, progress)
        if self.folder is not None:
            whole = replace(progress, records=self._records[job], releases=self._releases[job])
            self.folder.write(*self._key(job), whole)

    def _take(self, job: Job, progress: Progress) -> None:
        self._releases[job] |= progress.releases
        for episode, record in progress.records.items():
            self.record(job, episode, record)

    def record(self, job: Job, episode: int, record: Arrays) -> None:
        self._records[job][episode] = (
            self._stored(job, self.times.index(episode), record) if episode in self.times else record
        )

    def _stored(self, job: Job, index: int, record: Arrays) -> Arrays:
        """The record, as views of the columns that now hold it."""
        views = {}
        for name, value in record.items():
            if name not in self._columns:
                shape = (len(self.names), len(self.seeds), len(self.times), *value.shape)
                self._columns.setdefault(
                    name, np.zeros(shape, value.dtype) if name in _DIMS else np.full(shape, np.nan)
                )
            views[name] = self._columns[name][*job, index, ...]
            views[name][...] = value
        return views

    def missing(self, job: Job) -> list[int]:
        return [episode for episode in self.times if episode not in self._records[job]]

    def finished_seeds(self) -> list[int]:
        """The positions of the seeds that every agent has played to the end."""
        unfinished = {job[1] for job in self.jobs if self.missing(job)}
        return [seed for seed in range(len(self.seeds)) if seed not in unfinished]

    def cut_short(self, seeds: Sequence[int], episode: int, records: dict[Job, Arrays]) -> xr.Dataset | None:
        """The checkpoints that all of these seeds have reached, followed by any `records` of a later episode."""
        first_missing = min((at for job in self.jobs if job[1] in seeds for at in self.missing(job)), default=np.inf)
        times = [at for at in self.times if at < first_missing]
        if records and episode not in times:
            for job, record in records.items():
                self._stored(job, len(times), record)
            times.append(episode)
        return self.dataset(seeds, times).assign_attrs(interrupted=1) if times and seeds else None

    def dataset(self, seeds: Sequence[int] | None = None, times: list[int] | None = None) -> xr.Dataset:
        """The records of the seeds at these positions, by default all, at the first checkpoints."""
        seeds, times = range(len(self.seeds)) if seeds is None else seeds, times or self.times
        # A slice makes no copy.
        kept = slice(len(seeds)) if seeds[-1] == len(seeds) - 1 else list(seeds)
        columns = {name: column[:, kept, : len(times)] for name, column in sorted(self._columns.items())}
        mdp, optimum = self.world.mdp, self.world.solution.value
        loss = optimum - columns["value"]
        columns["correct"] = loss <= self.world.solution.tolerance
        columns["performance"] = np.where(columns["correct"], 1, 1 - loss / (abs(optimum) or np.nan))
        runs = xr.Dataset(
            {name: ((*RUN, *_DIMS.get(name, ())), column) for name, column in columns.items()}
            | {"agent_settings": ("agent", [repr(setup.agent) for setup in self.setups])}
            | mdp_variables(mdp)
            | model_variables([setup.model for setup in self.setups]),
            {"agent": self.names, "seed": [self.seeds[seed] for seed in seeds], "episode": times, **mdp.problem.coords},
            stamp("runs"),
        )
        if len(releases := frozenset().union(*self._releases.values())) > 1:
            warnings.warn(
                f"These runs were played by {' and by '.join(sorted(releases))}, which may differ on a seed.",
                stacklevel=4,
            )
        _warn_of_misses(runs)
        return runs


def _warn_of_misses(runs: xr.Dataset) -> None:
    if "challenger_misses" not in runs:
        return
    last = runs.isel(episode=-1)
    for name, share in (last["challenger_misses"].mean("seed") / last["episode"]).to_series().items():
        if share > 0.01:
            warnings.warn(
                f"{name} reached its cap on draws without finding an alternative in {share:.0%} of its episodes. "
                "challenger_misses counts them. Raise max_draws, unless the prior allows no alternative.",
                stacklevel=5,
            )

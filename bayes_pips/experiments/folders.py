"""A folder of checkpoints: one file for each agent and seed on one MDP, with the settings that made it."""

import re
import warnings
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from bayes_pips.agents.base import Agent, Part
from bayes_pips.agents.learners import ExponentialWeights
from bayes_pips.experiments.migrations import read_current
from bayes_pips.experiments.progress import Progress, Setup
from bayes_pips.experiments.recipes import differences, recipe
from bayes_pips.io.archives import from_group, into_group, write_archive
from bayes_pips.io.files import FilePath
from bayes_pips.mdp.mdp import MDP

_KIND = "checkpoint"


def file_name(name: str) -> str:
    """A name that every file system takes, and that differs for different names whatever their case."""
    return f"{re.sub('[^A-Za-z0-9]+', '-', name).strip('-')[:40] or 'x'}-{sha256(name.encode()).hexdigest()[:8]}"


class Extent(NamedTuple):
    """How far a saved run has come, and the episodes at which it was recorded."""

    episodes: int
    recorded: frozenset[int]

    def can_record(self, episode: int) -> bool:
        return episode >= self.episodes or episode in self.recorded


def _with_literal_bonus(part: Any) -> Any:
    """The same object, if none of its learners has another bonus."""
    if isinstance(part, ExponentialWeights):
        return part if part.bonus == "literal" else replace(part, bonus="literal")
    inner = {name: value for name, value in vars(part).items() if isinstance(value, Part)}
    changed = {name: new for name, old in inner.items() if (new := _with_literal_bonus(old)) is not old}
    return replace(part, **changed) if changed else part


class RunFolder:
    """The caller holds the folder while this is in use."""

    def __init__(self, path: FilePath) -> None:
        self.path, self._headers = Path(path), []
        self.extents: dict[tuple[str, int], Extent] = {}
        for file in sorted(self.path.glob("[!.]*-seed*.npz")):
            header, _ = read_current(file, _KIND, header_only=True)
            if file != self._file(header["name"], header["seed"]):
                raise ValueError(f"{file} has been renamed. Call it {self._file(header['name'], header['seed']).name}.")
            self._headers.append(header)
            self.extents[header["name"], header["seed"]] = Extent(header["episodes"], frozenset(header["recorded"]))
        self._literal_by_default = {header["name"] for header in self._headers if header["literal_by_default"]}

    def agent_for(self, name: str, agent: Agent) -> Agent:
        """The agent that goes on under this name. Runs keep the bonus that was the default when they began."""
        if name not in self._literal_by_default or (kept := _with_literal_bonus(agent)) is agent:
            return agent
        warnings.warn(
            f"The runs of {name!r} in {self.path} began with PIPS's literal bonus, and keep it. For the capped one, "
            "which is now the default, use another folder or another name.",
            stacklevel=6,
        )
        return kept

    def require_same(self, mdp: MDP, setups: dict[str, Setup]) -> None:
        """Refuse a folder with runs of another MDP, or of another agent under one of these names."""
        world, unchecked = {"mdp": recipe(mdp)}, set()
        self._settings = {name: world | setup.settings for name, setup in setups.items()}
        for header in self._headers:
            saved, given = header["settings"], self._settings.get(header["name"], world)
            clauses = [each for part in given.keys() - {"code"} for each in differences(saved[part], given[part], part)]
            if not clauses and (code := given.get("code")) and code != saved["code"]:
                if saved["code"] and code["software"] != saved["code"]["software"]:
                    unchecked.add(header["name"])
                else:
                    clauses = ["the code of the agent or of its prior has changed"]
            if clauses:
                raise ValueError(
                    f"{self.path} holds runs of {header['name']!r} with other settings: {'; '.join(sorted(clauses))}. "
                    "Restore those settings, or use another folder or another name."
                )
        for name in sorted(unchecked):
            warnings.warn(
                f"Another version of bayes-pips or JAX saved the runs of {name!r} in {self.path}, so your code for "
                "the agent or its prior cannot be compared with theirs. If you have changed it, use another folder.",
                stacklevel=5,
            )

    def _file(self, name: str, seed: int) -> Path:
        return self.path / f"{file_name(name)}-seed{seed}.npz"

    def read(self, name: str, seed: int) -> Progress:
        if (name, seed) not in self.extents:
            return Progress()
        header, arrays = read_current(self._file(name, seed), _KIND)
        records = {episode: from_group(f"episode {episode}", arrays) for episode in header["recorded"]}
        return Progress(header["episodes"], from_group("state", arrays), records, frozenset(header["releases"]))

    def write(self, name: str, seed: int, progress: Progress) -> None:
        header = {
            "name": name,
            "seed": seed,
            "episodes": progress.episodes,
            "recorded": sorted(progress.records),
            "releases": sorted(progress.releases),
            "settings": self._settings[name],
            "literal_by_default": name in self._literal_by_default,
        }
        arrays = into_group("state", progress.state)
        for episode, record in progress.records.items():
            arrays |= into_group(f"episode {episode}", record)
        write_archive(self._file(name, seed), _KIND, header, arrays)

"""A folder of checkpoints: one file for each agent and seed on one MDP, with the settings that made it."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from bayes_pips.agents.base import Agent
from bayes_pips.agents.learners import ExponentialWeights
from bayes_pips.agents.parts import Part
from bayes_pips.experiments.migrations import read_current
from bayes_pips.experiments.recipes import differences, recipe
from bayes_pips.experiments.runs import Progress, Setup
from bayes_pips.io.archives import from_group, into_group, write_archive
from bayes_pips.io.files import FilePath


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

    def __init__(self, path: FilePath, kind: str) -> None:
        self.path, self._kind, self._headers = Path(path), kind, []
        self.extents: dict[tuple[str, int], Extent] = {}
        for file in sorted(self.path.glob("[!.]*-seed*.npz")):
            header, _ = read_current(file, kind, header_only=True)
            if file != self._file(header["name"], header["seed"]):
                raise ValueError(f"{file} has been renamed. Call it {self._file(header['name'], header['seed']).name}.")
            self._headers.append(header)
            self.extents[header["name"], header["seed"]] = Extent(header["episodes"], frozenset(header["recorded"]))
        self._from_format_1 = {header["name"] for header in self._headers if header["began_in_format_1"]}

    def setup(self, name: str, agent: Agent, setup_for: Callable[..., Setup]) -> Setup:
        """The setup that goes on under this name. Runs keep the bonus and the layout with which they began."""
        if name not in self._from_format_1:
            return setup_for(agent, blocks=True)
        if (kept := _with_literal_bonus(agent)) is not agent:
            warnings.warn(
                f"The runs of {name!r} in {self.path} began with PIPS's literal bonus, and keep it. For the capped "
                "one, which is now the default, use another folder or another name.",
                stacklevel=7,
            )
        return setup_for(kept, blocks=False)

    def require_same(self, setups: dict[str, Setup]) -> None:
        """Refuse a folder with runs of another MDP, or of another agent under one of these names."""
        self._settings, unchecked = {name: setup.settings for name, setup in setups.items()}, set()

        @cache
        def current(name: str, version: int) -> dict[str, Any]:
            setup = setups.get(name) or next(iter(setups.values()))
            older = {} if version > 1 else {key: recipe(part, version=version) for key, part in setup.parts().items()}
            settings = setup.settings | older
            return settings if name in setups else {"mdp": settings["mdp"]}

        for header in self._headers:
            saved, given = header["settings"], current(header["name"], header["format_version"])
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
        header, arrays = read_current(self._file(name, seed), self._kind)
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
            "began_in_format_1": name in self._from_format_1,
        }
        arrays = into_group("state", progress.state)
        for episode, record in progress.records.items():
            arrays |= into_group(f"episode {episode}", record)
        write_archive(self._file(name, seed), self._kind, header, arrays)

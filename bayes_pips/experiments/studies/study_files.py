"""A study as a file. Its data are kept apart from its agent's state, so they outlive any change to the agent."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.loop import first_state
from bayes_pips.experiments.migrations import read_current, without_reward_range
from bayes_pips.experiments.recipes import code_in, differences, rebuilt, recipe
from bayes_pips.experiments.schema import STATES
from bayes_pips.experiments.snapshots import restored, snapshot
from bayes_pips.experiments.studies.assumptions import Assumptions
from bayes_pips.experiments.studies.observations import Observations
from bayes_pips.experiments.studies.state import StudyState
from bayes_pips.io.archives import Arrays, from_group, into_group, write_archive
from bayes_pips.io.files import FilePath, locked, require_writable
from bayes_pips.io.receipts import Receipt, Receipts
from bayes_pips.mdp.logged import Transitions

_KIND = "study"
# Seconds to wait for another process that is saving to the same file.
_PATIENCE = 60


@dataclass
class History:
    """How many policies were `asked` for, the `receipts` of what was told, and a digest of the data at each save."""

    asked: int = 0
    receipts: Receipts = field(default_factory=Receipts)
    saves: set[int] = field(default_factory=set)


def write_study(
    path: FilePath, study_state: StudyState, options: dict[str, Any], history: History, overwrite: bool
) -> None:
    assumptions, tables, receipts = study_state.assumptions, Arrays(), history.receipts
    history.saves.add(study_state.observations.digest())
    objects = options | {"agent": study_state.agent, "declared": assumptions.declared, "chosen": assumptions.chosen}
    header = {name: recipe(value, tables) for name, value in objects.items()} | {
        "prior": recipe(assumptions.model.cells),
        "blocks": assumptions.model.blocks,
        "asked": history.asked,
        "choice": study_state.choice,
        "stationary": study_state.stationary,
        "reviewed": study_state.reviewed,
    }
    data = {
        stored: np.array(getattr(part, name))
        for part in (study_state.observations, study_state.observations.transitions)
        for name, stored in STATES[type(part)].items()
    }
    arrays = (
        into_group("settings", tables)
        | into_group("data", data)
        | into_group("state", snapshot(*study_state.current, assumptions.blank))
        | {
            "receipts": np.array([(name, *receipt) for name, receipt in receipts.episodes.items()], np.int64),
            "tables": np.array(list(receipts.tables.items()), np.int64),
            "saves": np.array(sorted(history.saves), np.int64),
        }
    )
    require_writable(path)
    target = Path(path).resolve()
    with locked(target.with_name(f".{target.name}.lock"), path, _PATIENCE):
        if not overwrite and target.is_file() and target.stat().st_size:
            _require_held(path, history)
        write_archive(path, _KIND, header, arrays)


def _require_held(path: FilePath, history: History) -> None:
    """A file's episodes are held if the study has once saved those very data, or has been told each by name."""
    remedy = "Choose another name, or pass overwrite=True to replace it."
    try:
        saved = SavedStudy(path)
    except ValueError as error:
        raise FileExistsError(f"{error} It is left as it is. {remedy}") from error
    if saved.observations.digest() in history.saves:
        return
    own, named = history.receipts.episodes, saved.history.receipts.episodes
    held = sum(name in own and own[name].content == receipt.content for name, receipt in named.items())
    if held < saved.observations.episodes:
        raise FileExistsError(
            f"{path} holds {saved.observations.episodes:,} episodes, and this study has not been told them all. "
            f"To go on from them, use Study.load. {remedy}"
        )


class SavedStudy:
    def __init__(self, path: FilePath) -> None:
        self._path, (self._header, self._arrays) = path, read_current(path, _KIND)
        summary, transitions = (
            {name: self._arrays[f"data/{stored}"] for name, stored in STATES[kind].items()}
            for kind in (Observations, Transitions)
        )
        values, unexplained = (tuple(summary[name].tolist()) for name in ("values", "unexplained"))
        self.observations = Observations(
            summary["starts"], int(summary["episodes"]), values, unexplained, Transitions(**transitions)
        )

    @property
    def history(self) -> History:
        named, tables, saves = (self._arrays[name].tolist() for name in ("receipts", "tables", "saves"))
        receipts = Receipts({name: Receipt(*receipt) for name, *receipt in named}, dict(tables))
        return History(self._header["asked"], receipts, {*saves, self.observations.digest()})

    def _object(self, name: str) -> Any:
        if code := code_in(self._header[name]):
            raise ValueError(
                f"{self._path} was saved with your own {code[0]}, and a file holds no code. Pass {name}= again."
            )
        return rebuilt(self._header[name], from_group("settings", self._arrays))

    def options(self, **given: Any) -> dict[str, Any]:
        """The study's keywords, of which those `given` replace the saved ones."""
        names = ("agent", "stopping", "delta", "epsilon", "seed")
        return {name: given.get(name) or self._object(name) for name in names}

    def study_state(self, agent: Agent) -> StudyState:
        header, declared, observations = self._header, self._object("declared"), self.observations
        how = (header["choice"] if agent.prior is None else None, header["stationary"])
        version = header["format_version"]
        changes = differences(header["agent"], recipe(agent, version=version), "agent")
        if not changes:
            assumptions = Assumptions.of(declared, observations, agent, self._object("chosen"), header["blocks"])
            # The package's own priors are saved whole, and their tables may round otherwise on another processor.
            if code_in(header["agent"]):
                model, saved = assumptions.model, header["prior"]
                if version == 1 and (not model.is_data or model.cells.reward_precision is not None):
                    saved = without_reward_range(saved)
                changes = differences(saved, recipe(model.cells, version=version), "prior")
        if not changes:
            try:
                held = restored(
                    from_group("state", self._arrays), first_state(agent, assumptions.blank), assumptions.blank
                )
                return StudyState(agent, *how, observations, assumptions, *held, header["reviewed"])
            except ValueError:
                changes = ["its state has another layout"]
        warnings.warn(
            f"The agent is not the one that was saved: {'; '.join(changes)}. It starts afresh, with all the data.",
            stacklevel=5,
        )
        return StudyState.afresh(agent, declared, observations, *how)

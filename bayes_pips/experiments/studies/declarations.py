"""What the user has declared about a real system, and how its episodes are seen to end."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bayes_pips.checks import number, whole_number
from bayes_pips.io.available import read_available
from bayes_pips.io.labels import start_weights, state_mask
from bayes_pips.io.lookup import Lookup
from bayes_pips.io.steps import UNKNOWN, EarlyEnd
from bayes_pips.io.text import TextFrame
from bayes_pips.io.variables import END
from bayes_pips.mdp.logged import Coding, LogStatistics, Transitions
from bayes_pips.mdp.objective import Objective, TerminalValues, is_infinite
from bayes_pips.mdp.problem import Labels, Problem, checked_range, start_distribution
from bayes_pips.mdp.sparse import Table, broadcast_table, extremes_by_next_state, lookup
from bayes_pips.memory import require_memory

_DECLARABLE = (
    "states",
    "actions",
    "reward_bounds",
    "reward_std",
    "reward_range",
    "initial",
    "terminal_states",
    "available",
    "early_end",
)


@dataclass(frozen=True, eq=False)
class Declarations:
    """None stands for what is not declared. `continuation` is as in `Problem`, or has one entry for each state.

    `std_known` says that σ is an MDP's own, and so needs no repeated rewards to bear it out.
    `coding` is that of the log from which the study started. Ranges and bounds are in rewards.
    """

    labels: Labels
    horizon: int
    reward_std: float | None = None
    reward_range: tuple[float, float] | None = None
    initial: np.ndarray | None = None
    continuation: Table | None = None
    available: np.ndarray | None = None
    early_end: EarlyEnd = None
    reward_bounds: tuple[float, float] | None = None
    std_known: bool = False
    coding: Coding | None = None
    objective: Objective = Objective()

    @classmethod
    def of(
        cls,
        states: Any,
        actions: Any,
        horizon: int | None,
        discount: float | None = None,
        terminal_values: TerminalValues = None,
        costs: bool = False,
    ) -> "Declarations":
        if horizon is None and discount is None:
            raise ValueError("A study needs a horizon, the number of steps in an episode, or a discount.")
        stages = 1 if is_infinite(horizon, discount) else whole_number("horizon", horizon)
        states, actions = _listed("states", states), _listed("actions", actions)
        require_memory(
            200.0 * stages * len(states) * len(actions),
            f"A study of {len(states):,} states, {len(actions):,} actions and {stages:,} stages",
            "Shorten the horizon, or merge states.",
        )
        labels = Labels.of(len(states), len(actions), states, actions)
        if not all(map(_is_plain, labels.states + labels.actions)):
            raise ValueError("Labels must be text, numbers or tuples of those, so that a file can hold them.")
        return cls(labels, stages, objective=Objective.of(horizon, labels.states, discount, terminal_values, costs))

    @classmethod
    def of_problem(cls, problem: Problem) -> "Declarations":
        continuation = np.ones(problem.states) if problem.continuation is None else problem.continuation
        known = (problem.reward_std, problem.reward_range, problem.initial, continuation, problem.available)
        labels = cls.of(problem.labels.states, problem.labels.actions, problem.horizon).labels
        return cls(
            labels, problem.horizon, *known, std_known=problem.reward_std is not None, objective=problem.objective
        )

    @classmethod
    def of_log(cls, log: LogStatistics) -> "Declarations":
        """What was declared to `read_episodes`. The state that it adds for an unknown end is not the user's."""
        problem = log.problem
        states = problem.states - (problem.labels.states[-1] == END and not log.visits[:, -1].any())
        return replace(
            cls.of(problem.labels.states[:states], problem.labels.actions, problem.horizon),
            reward_bounds=log.reward_bounds,
            reward_range=problem.reward_range
            if log.range_declared and problem.reward_range != log.reward_bounds
            else None,
            initial=problem.initial[:states] if log.starts is None else None,
            available=None if problem.available.all() else problem.available[:, :states].copy(),
            coding=log.coding,
            objective=problem.objective.with_states(states),
        )

    @property
    def mean_range(self) -> tuple[float, float] | None:
        """What is declared of the mean rewards."""
        return self.reward_range or self.reward_bounds

    @property
    def last_stage(self) -> float:
        """That at which a flag may be just the time limit."""
        return np.inf if self.objective.infinite else self.horizon - 1

    @cached_property
    def positions(self) -> list[dict[Hashable, int]]:
        """The index of each state's label, and of each action's."""
        return [{label: index for index, label in enumerate(labels)} for labels in vars(self.labels).values()]

    @property
    def problem(self) -> Problem:
        """The problem in the user's own states, whatever the data show of its ends."""
        return Ending(np.ones((1, 1, 1, 1)), True, False, self.last_stage).problem(self)

    def table(self, policy: Any) -> pd.DataFrame:
        """The labels of a policy's actions, by state and any stage. A state with no action has None."""
        problem = self.problem
        states, actions = (pd.Index(labels, dtype=object, tupleize_cols=False) for labels in vars(self.labels).values())
        chosen = np.where(problem.available.any(-1), actions.to_numpy()[problem.policy(policy)], np.array(None))
        table = TextFrame(chosen.T, states, dtype=object).rename_axis(index="state", columns="stage")
        return table.set_axis(["action"], axis=1) if self.objective.infinite else table

    @property
    def cells(self) -> tuple[int, int, int]:
        return self.horizon, len(self.labels.states), len(self.labels.actions)

    def revised(
        self, logged: Transitions | None = None, usual: np.ndarray | None = None, /, **changes: Any
    ) -> "Declarations":
        """With the keywords of `Study.declare`, in the user's labels. `logged` and `usual` are for `read_available`."""
        states, actions = changes.pop("states", self.labels.states), changes.pop("actions", self.labels.actions)
        base = self._with_labels(self.of(states, actions, self.horizon).labels, changes)
        checks: dict[str, Callable[[Any], Any]] = {
            "reward_std": lambda std: number("reward_std", std, positive=True),
            "reward_range": lambda ends: self.objective.signed_range(checked_range(ends)),
            "reward_bounds": lambda bounds: self.objective.signed_range(checked_range(bounds, "reward_bounds")),
            "initial": lambda start: start_distribution(base._start(start), base.labels),
            "terminal_states": lambda ends: 1.0 - state_mask("terminal_states", ends, base.labels.states),
            "available": lambda offers: read_available(
                offers, Lookup(base.labels, base.horizon, base.coding), logged, usual
            ),
            "early_end": _checked_early_end,
        }
        if unknown := changes.keys() - checks.keys():
            raise ValueError(f"{min(unknown)} cannot be declared. Choose from {', '.join(_DECLARABLE)}.")
        checked: dict[str, Any] = {
            name: None if value is None else checks[name](value) for name, value in changes.items()
        }
        if "terminal_states" in checked:
            checked["continuation"] = checked.pop("terminal_states")
        return replace(base, **checked, std_known=base.std_known and "reward_std" not in checked)

    def _with_labels(self, labels: Labels, changes: dict[str, Any]) -> "Declarations":
        old, new = (list(vars(side).values()) for side in (self.labels, labels))
        if old == new:
            return self
        if any(now[: len(before)] != before for before, now in zip(old, new, strict=True)):
            raise ValueError("states and actions can only grow: list the present ones first, in their order.")
        added = (0, len(labels.states) - len(self.labels.states))
        for name, table in (("available", self.available), ("terminal_states", self.continuation)):
            if table is not None and name not in changes:
                raise ValueError(f"With new states or actions, declare {name} again too.")
        if added[1] and self.objective.terminal_values is not None:
            raise ValueError("A study with terminal_values cannot take new states, which would have none.")
        return replace(self, labels=labels, initial=None if self.initial is None else np.pad(self.initial, added))

    def _start(self, start: Any) -> Any:
        is_label = isinstance(start, tuple) and start in self.labels.states
        return start if is_label else start_weights(start, self.labels.states)


def take_declarations(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the declarations from a study's keywords, and give them."""
    return {name: options.pop(name) for name in _DECLARABLE if name in options}


def _listed(name: str, labels: Any) -> Sequence[Hashable]:
    if isinstance(labels, Integral | float | str) or not hasattr(labels, "__len__"):
        return range(whole_number(name, labels))
    if isinstance(labels, set | frozenset) or not len(labels):
        raise ValueError(f"{name} must be a count, or a list of labels in order.")
    return labels if isinstance(labels, range) else list(labels)


def _is_plain(label: Any) -> bool:
    return all(map(_is_plain, label)) if isinstance(label, tuple) else isinstance(label, str | int | float | np.generic)


def _checked_early_end(early_end: Any) -> str:
    if early_end not in ("terminated", "truncated"):
        raise ValueError(f"early_end must be 'terminated' or 'truncated', not {early_end!r}.")
    return early_end


@dataclass(frozen=True, eq=False)
class Ending:
    """How episodes end before the horizon: as `declared`, or else as the data show.

    The data may show terminal states. If they show anything else, ending becomes a state of its own (`apart`), whose
    probability is learnt with the other transitions'. A flag at the last stage may be just the time limit.
    """

    continuation: Table
    declared: bool
    apart: bool
    last_stage: float

    @classmethod
    def of(cls, declared: Declarations, data: Transitions) -> "Ending":
        _, states, actions = declared.cells
        ends = data.next_state[data.terminated & (data.stage < declared.last_stage)]
        apart = declared.continuation is None and bool(np.isin(ends, [UNKNOWN, *np.unique(data.state)]).any())
        goes_on = 1.0 - np.isin(np.arange(states + apart), states if apart else ends)
        table = goes_on if declared.continuation is None else declared.continuation
        if table.ndim == 1:
            table = broadcast_table(np.asarray(table), (1, len(goes_on), actions, len(goes_on)))
        return cls(table, declared.continuation is not None, apart, declared.last_stage)

    @cached_property
    def never(self) -> bool:
        return bool(extremes_by_next_state(self.continuation)[0].min() == 1)

    @cached_property
    def terminal(self) -> np.ndarray:
        """The states that end an episode, however it enters them."""
        return extremes_by_next_state(self.continuation)[1] == 0

    def chances(self, data: Transitions) -> np.ndarray:
        """The chance of going on after each step, taken as 1 if its next state is unknown."""
        return np.where(data.next_state == UNKNOWN, 1, lookup(self.continuation, data.indices))

    def contradictions(self, data: Transitions, followed: np.ndarray) -> np.ndarray:
        """The steps that end an episode though they cannot, or that are `followed` by more though they must end it."""
        if self.apart or (self.never and not data.terminated.any()):
            return np.zeros(len(followed), bool)
        chances, ended = self.chances(data), data.terminated & (data.stage < self.last_stage)
        acted_in_terminal = False if self.declared else self.terminal[data.state]
        return (ended & (chances == 1)) | (followed & (chances == 0)) | acted_in_terminal

    def modelled(self, data: Transitions, shared: bool) -> Transitions:
        """The steps with the next states of the model. `shared` stages must not learn from the time limit."""
        if not self.apart:
            return data
        next_state = np.where(data.terminated, self.continuation.shape[-1] - 1, data.next_state)
        return data._replace(next_state=np.where(shared & (data.stage == self.last_stage), UNKNOWN, next_state))

    def problem(self, declared: Declarations) -> Problem:
        """The problem before any data. If the start is not declared, every state may be one."""
        states, actions = declared.labels.states, declared.labels.actions
        initial = np.full(len(states), 1 / len(states)) if declared.initial is None else declared.initial
        available = np.broadcast_to(True if declared.available is None else declared.available, declared.cells)
        return Problem(
            np.pad(initial, (0, int(self.apart))),
            np.pad(available, ((0, 0), (0, int(self.apart)), (0, 0))),
            None if self.never else self.continuation,
            declared.mean_range or declared.objective.default_range,
            declared.reward_std,
            Labels((*states, *[END] * self.apart), actions),
            objective=declared.objective.with_states(len(states) + self.apart),
        )

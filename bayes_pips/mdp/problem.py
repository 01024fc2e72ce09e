"""What is known about a task before any data: the argument of every prior."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.sparse import Table

# Rows written with three decimals or more, such as three times 0.333, pass and are renormalised.
SUM_TOLERANCE = 1.001e-3


@dataclass(frozen=True, eq=False)
class Labels:
    """The user's names for states and actions, in index order."""

    states: tuple[Hashable, ...]
    actions: tuple[Hashable, ...]

    @classmethod
    def of(
        cls,
        states: int,
        actions: int,
        state_labels: Sequence[Hashable] | None = None,
        action_labels: Sequence[Hashable] | None = None,
    ) -> "Labels":
        return cls(_names("state", states, state_labels), _names("action", actions, action_labels))

    def cell(self, stage: int | None, state: int, action: int | None = None) -> str:
        """A cell in words, for messages."""
        parts = [] if stage is None else [f"stage {stage}"]
        parts.append(f"state {self.states[state]!r}")
        if action is not None:
            parts.append(f"action {self.actions[action]!r}")
        return ", ".join(parts)

    def first(self, mask: np.ndarray) -> str:
        """The first marked cell of a (stage, state, action, ...) mask; a lone stage goes unnamed."""
        stage, state, action = np.unravel_index(mask.argmax(), mask.shape)[:3]
        return self.cell(int(stage) if len(mask) > 1 else None, int(state), int(action))

    def first_of(self, indices: Sequence[np.ndarray], marked: np.ndarray, stages: int) -> str:
        """The cell of the first marked entry of a list, from a table with so many stages."""
        stage, state, action = (int(index[marked.argmax()]) for index in indices[:3])
        return self.cell(stage if stages > 1 else None, state, action)


def _names(kind: str, count: int, labels: Sequence[Hashable] | None) -> tuple[Hashable, ...]:
    if labels is None:
        return tuple(range(count))
    names = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    if len(names) != count or len(set(names)) != count:
        raise ValueError(f"{kind}_labels must hold {count} distinct labels, one for each {kind}.")
    return names


@dataclass(frozen=True, eq=False)
class Problem:
    """A task's sizes and rules, without its transition probabilities or mean rewards.

    `continuation` is the chance that an episode goes on after a transition, or None if it always does.
    Its stage axis has length 1 when every stage is alike. `reward_std` is the likelihood's σ, if known.
    `likelihood` names the rewards' likelihood, so that a prior can suit it. `extent` bounds the size of any sample
    means that are known to lie outside `reward_range`. A discounted task without a horizon has one stage, so its
    `horizon` is 1.
    """

    initial: Float[np.ndarray, "state"]
    available: Bool[np.ndarray, "stage state action"]
    continuation: Table | None
    reward_range: tuple[float, float]
    reward_std: float | None
    labels: Labels
    likelihood: str = "gaussian"
    extent: float = 0.0
    objective: Objective = Objective()

    @property
    def horizon(self) -> int:
        return self.available.shape[0]

    @property
    def states(self) -> int:
        return self.available.shape[1]

    @property
    def actions(self) -> int:
        return self.available.shape[2]

    @property
    def has_moves(self) -> bool:
        """Whether any next state has a value."""
        return self.horizon > 1 or self.objective.looks_past_last_stage

    @property
    def total_weight(self) -> float:
        return self.objective.total_weight(self.horizon)

    def cell(self, stage: int, state: int, action: int | None = None) -> str:
        return self.labels.cell(None if self.objective.infinite else int(stage), int(state), action)

    def labelled_policy(self, policy: np.ndarray, *leading: str) -> tuple[tuple[str, ...], np.ndarray]:
        """As an xarray variable."""
        return (*leading, *self.objective.policy_dims), self.objective.shown(policy, len(leading))

    @property
    def coords(self) -> dict[str, np.ndarray]:
        """xarray coordinates, in the user's labels."""
        states, actions = _coordinate(self.labels.states), _coordinate(self.labels.actions)
        return {"stage": np.arange(self.horizon), "state": states, "action": actions, "next_state": states}

    def policy(self, policy: ArrayLike) -> Int[np.ndarray, "stage state"]:
        """A validated policy. One without a stage axis is played at every stage."""
        actions = np.asarray(policy)
        shape = (self.horizon, self.states)
        if actions.shape not in (shape, shape[1:]):
            wanted = f"(state,) = {shape[1:]}" if self.objective.infinite else f"(stage, state) = {shape}"
            raise ValueError(f"A policy must have shape {wanted}, not {actions.shape}.")
        if actions.dtype.kind not in "iuf" or not np.isin(actions, np.arange(self.actions)).all():
            raise ValueError(f"A policy must hold action indices from 0 to {self.actions - 1}.")
        actions = np.broadcast_to(actions, shape).astype(np.int32)
        chosen = actions[..., None] == np.arange(self.actions)
        illegal = chosen & ~self.available & self.available.any(-1, keepdims=True)
        if illegal.any():
            raise ValueError(f"The policy takes an unavailable action at {self.labels.first(illegal)}.")
        return actions


def _coordinate(labels: tuple[Hashable, ...]) -> np.ndarray:
    numeric = all(isinstance(label, int | float) for label in labels)
    # Large whole numbers would merge if they had to be floats.
    exact = numeric and (array := np.array(labels)).dtype != object and array.tolist() == list(labels)
    return array if exact else np.array([str(label) for label in labels])


def start_distribution(initial: ArrayLike | Hashable, labels: Labels) -> Float[np.ndarray, "state"]:
    """The start distribution for a state's label or for a vector of probabilities."""
    states = len(labels.states)
    if isinstance(initial, np.ndarray) and initial.ndim == 0:
        initial = initial.item()
    if isinstance(initial, Hashable) and initial in labels.states:
        return (np.arange(states) == labels.states.index(initial)).astype(float)
    if np.ndim(initial) == 0:  # type: ignore[arg-type]
        shown = ", ".join(map(repr, labels.states[:8])) + ", ..." * (states > 8)
        raise ValueError(f"The start state {initial!r} is not a state. Set initial to one of {shown}.")
    weights = np.asarray(initial, dtype=float)
    if weights.shape != (states,) or not (weights >= 0).all() or abs(weights.sum() - 1) > SUM_TOLERANCE:
        raise ValueError(f"initial must be a state, or {states} probabilities that sum to 1.")
    return weights / weights.sum()


def checked_range(reward_range: ArrayLike, name: str = "reward_range") -> tuple[float, float]:
    ends = np.asarray(reward_range, dtype=float)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] >= ends[1]:
        raise ValueError(f"{name} must be two finite numbers, low < high, not {reward_range!r}.")
    return float(ends[0]), float(ends[1])


def require_within(
    bounds: tuple[float, float] | None, rewards: np.ndarray, objective: Objective, rows: np.ndarray | None = None
) -> None:
    """Refuse a reward outside the bounds, by more than a trip through single precision can explain."""
    if bounds is None:
        return
    low, high = bounds
    if (outside := (rewards < low - 1e-7 * abs(low)) | (rewards > high + 1e-7 * abs(high))).any():
        noun, (low, high) = objective.noun, objective.signed_range(bounds)
        which = f"A {noun} so far" if rows is None else f"The {noun} in row {rows[outside.argmax()]}"
        raise ValueError(
            f"{which} is {objective.signed(rewards[outside][0]):.8g}, outside reward_bounds [{low:g}, {high:g}]. "
            f"Declare bounds that hold every {noun} that can occur."
        )

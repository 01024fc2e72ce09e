"""A validated tabular MDP."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from bayes_pips.checks import number, whole_number
from bayes_pips.mdp.arrays import Order, flags, is_sparse, per_transition, transition_array
from bayes_pips.mdp.objective import Objective, TerminalValues
from bayes_pips.mdp.outcomes import Listing, Outcomes, group_outcomes
from bayes_pips.mdp.problem import Labels, Problem, checked_range, start_distribution
from bayes_pips.mdp.sparse import SparseTable, Table, broadcast_table, entries, lookup, negated
from bayes_pips.memory import require_memory


class MDP:
    """A tabular MDP.

    Args:
        transitions: Probabilities, `([stage,] state, action, next_state)`, dense or SciPy sparse.
        rewards: `([stage,] state, action)`, or with a `next_state` axis if they come with the transition.
            A reward of −inf makes its action unavailable.
        costs: In place of `rewards`, to be minimised. `reward_range`, `terminal_values` and all values are then costs.
        reward_std: The standard deviation of the Gaussian noise added to each reward.
        initial: The start state's label, or a distribution over states.
        horizon: The number of stages. Without a stage axis, give this or a discount.
        discount: γ. Without a horizon, the MDP goes on for ever and its policies are `(state,)`. With one, stage h
            has the weight γ^h.
        terminal_values: What each state is worth after the last stage, as an array or a mapping from labels.
        terminated: True where the episode ends. Shaped like `rewards`, or `(state,)` for terminal states.
        available: False for the `([stage,] state, action)` that cannot be taken. Their rows are ignored.
        reward_range: Bounds on the mean rewards, for the prior. By default [0, 1], widened to hold them.
        state_labels, action_labels: Names for results and messages. By default, the indices.
        order: "action-first" reads `(action, state, next_state)`, as pymdptoolbox writes it.

    Note:
        Rows within 0.001 of summing to 1 are renormalised, and others are refused. SciPy sparse input is a list of
        matrices, one for each action or each state, or one matrix of stacked rows. If its shape does not show the
        order, a warning asks for `order`. A mean reward outside a declared range is an error, and rewards are never
        clipped or rescaled.
    """

    def __init__(
        self,
        transitions: Any,
        rewards: Any = None,
        *,
        costs: Any = None,
        reward_std: float = 1.0,
        initial: ArrayLike | Hashable = 0,
        horizon: int | None = None,
        discount: float | None = None,
        terminal_values: TerminalValues = None,
        terminated: ArrayLike | None = None,
        available: ArrayLike | None = None,
        reward_range: tuple[float, float] | None = None,
        state_labels: Sequence[Hashable] | None = None,
        action_labels: Sequence[Hashable] | None = None,
        order: Order | None = None,
    ) -> None:
        horizon = _checked_horizon(horizon)
        rows, order = transition_array(transitions, order)
        staged = rows.ndim == 4
        if staged and (len(rows) > 1 or discount is None):
            horizon = len(rows) if horizon is None else horizon
        states, actions = rows.shape[-3:-1]
        sizes = (horizon, states, actions)
        labels = Labels.of(states, actions, state_labels, action_labels)
        rows = rows.reshape(-1, states, actions, states)
        _check_stages(len(rows), horizon)
        if (rewards is None) == (costs is None):
            raise ValueError("Give either rewards, to maximise, or costs, to minimise.")
        objective = Objective.of(horizon, labels.states, discount, terminal_values, costs is not None)
        given = costs if objective.costs else rewards
        payoffs = per_transition(f"{objective.noun}s", given, sizes, staged=staged, order=order)
        payoffs = negated(payoffs) if objective.costs else payoffs
        ends: Any = np.zeros(states) if terminated is None else terminated
        terminal = not is_sparse(ends) and np.shape(ends) == (states,)
        if terminal:
            ends = flags("terminated", np.reshape(ends, (1, 1, 1, states)))
        else:
            ends = flags("terminated", per_transition("terminated", ends, sizes, staged=staged, order=order))
        allowed = np.ones((states, actions)) if available is None else available
        allowed = flags("available", per_transition("available", allowed, sizes, staged=True))
        if allowed.shape[-1] > 1 or not allowed.any():
            raise ValueError("available must mark at least one ([stage,] state, action), with no other axis.")
        shape = (max(map(len, (rows, payoffs, ends, allowed))), states, actions, states)
        where, probability = entries(rows, shape[0])
        require_memory(
            200.0 * len(probability),
            f"An MDP with {states:,} states, {actions:,} actions and {shape[0]:,} distinct stages",
            "Leave out the stage axis if stages are alike, or merge states or actions.",
        )
        # An entry for each row of zeros lets validation see it. A terminal state needs no transitions of its own.
        empty = np.broadcast_to(~ends[0, 0, 0, :, None] if terminal else True, shape[:3]).copy()
        empty[where[:3]] = False
        where = tuple(map(np.append, where, np.nonzero(empty[..., None])))
        probability = np.pad(probability, (0, empty.sum()))
        reward, ending, usable = (
            np.broadcast_to(lookup(table, where), len(probability)) for table in (payoffs, ends, allowed)
        )
        outcomes = group_outcomes(shape[:3], Listing(*where, probability, reward, ending > 0).select(usable), labels)  # type: ignore[call-arg]
        self._set(outcomes, labels, horizon, initial, reward_std, reward_range, objective)
        self._keep_unlisted(payoffs, ends)

    def _keep_unlisted(self, payoffs: Table, ends: Table) -> None:
        """Arrays also say what the transitions of probability 0 would do, which a prior may allow."""
        shape = self.outcomes.shape
        if isinstance(ends, SparseTable):
            ends = SparseTable.of(shape, *entries(ends, shape[0]))
            self.continuation = replace(ends, values=1 - ends.values, by_cell=1.0) if len(ends.keys) else None
        elif ends.any():
            self.continuation = broadcast_table(1.0 - ends, shape)
        if isinstance(payoffs, SparseTable):
            where, values = entries(payoffs, shape[0])
            values = np.where(self.outcomes.available[where[:3]] | np.isfinite(values), values, 0)
            if np.isfinite(values).all() and values.any():
                self.transition_rewards = SparseTable.of(shape, where, values)
        elif payoffs.shape[-1] > 1:
            payoffs = np.where(self.outcomes.available[..., None] | np.isfinite(payoffs), payoffs, 0)
            if np.isfinite(payoffs).all() and np.ptp(payoffs, axis=-1).any():
                self.transition_rewards = np.broadcast_to(payoffs, shape)

    @classmethod
    def from_outcomes(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike | None = None,
        *,
        cost: ArrayLike | None = None,
        state_labels: Sequence[Hashable],
        action_labels: Sequence[Hashable],
        stage: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        horizon: int | None = None,
        discount: float | None = None,
        terminal_values: TerminalValues = None,
        initial: ArrayLike | Hashable = 0,
        reward_std: float = 0.0,
        reward_range: tuple[float, float] | None = None,
    ) -> "MDP":
        """An MDP from columns with one entry for each outcome.

        States and actions are indices into their labels, and stages count from 0. An action with no outcome
        is unavailable. A transition may be listed more than once, with different rewards or termination.
        Give `reward` or `cost`.
        """
        labels = Labels.of(len(state_labels), len(action_labels), state_labels, action_labels)
        states, actions = len(labels.states), len(labels.actions)
        chances = np.asarray(probability, dtype=float)
        if chances.ndim != 1 or chances.size == 0:
            raise ValueError("probability must list at least one outcome.")
        zeros = np.zeros(len(chances), int)

        def column(name: str, values: ArrayLike | None, limit: float | None = None) -> np.ndarray:
            array = zeros if values is None else np.asarray(values)
            if array.shape != zeros.shape:
                raise ValueError(f"{name} must have {len(zeros)} entries, as probability does.")
            if limit is not None and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= limit):
                raise ValueError(f"{name} must hold whole numbers from 0 and below {limit}.")
            return array if limit is None else array.astype(int)

        horizon = _checked_horizon(horizon)
        stages = column("stage", stage, math.inf)
        stage_count = int(stages.max()) + 1
        if stage is not None and (stage_count > 1 or discount is None or horizon is not None):
            horizon = stage_count if horizon is None else horizon
            if stage_count != horizon:
                raise ValueError(f"horizon is {horizon}, but the outcomes cover {stage_count} stages.")
        if (reward is None) == (cost is None):
            raise ValueError("Give either reward, to maximise, or cost, to minimise.")
        objective = Objective.of(horizon, labels.states, discount, terminal_values, cost is not None)
        listed = Listing(
            stages,
            column("state", state, states),
            column("action", action, actions),
            column("next_state", next_state, states),
            chances,
            objective.signed(column(objective.noun, cost if objective.costs else reward).astype(float)),
            flags("terminated", column("terminated", terminated)),
        )
        outcomes = group_outcomes((stage_count, states, actions), listed, labels)
        return cls._of(outcomes, labels, horizon, initial, reward_std, reward_range, objective)

    @classmethod
    def _of(cls, *parts: Any) -> "MDP":
        mdp = cls.__new__(cls)
        mdp._set(*parts)
        return mdp

    def _set(
        self,
        outcomes: Outcomes,
        labels: Labels,
        horizon: int | None,
        initial: ArrayLike | Hashable,
        reward_std: float,
        reward_range: tuple[float, float] | None,
        objective: Objective,
    ) -> None:
        self.outcomes, self.objective = outcomes, objective
        self.labels = labels
        self.states, self.actions = len(labels.states), len(labels.actions)
        self.horizon = horizon
        require_memory(
            32.0 * (self.horizon or 1) * self.states * self.actions,
            f"Planning over a horizon of {self.horizon or 1:,} with {self.states:,} states",
            "Shorten the horizon.",
        )
        self.initial = start_distribution(initial, labels)
        self.reward_std = number("reward_std", reward_std)
        self.reward_range = self._range_of_means(reward_range)
        self._refuse_dead_ends()

    def _range_of_means(self, declared: tuple[float, float] | None) -> tuple[float, float]:
        if declared is None:
            least, greatest = self.outcomes.reward_extremes
            low, high = self.objective.default_range
            return min(low, float(least.min())), max(high, float(greatest.max()))
        low, high = self.objective.signed_range(declared := checked_range(declared))
        slack = 1e-12 * (high - low)
        outside = self.outcomes.available & ((self.mean_rewards < low - slack) | (self.mean_rewards > high + slack))
        if outside.any():
            raise ValueError(
                f"The mean {self.objective.noun} at {self.labels.first(outside)} is "
                f"{self.objective.signed(self.mean_rewards[outside][0]):g}, "
                f"outside reward_range [{declared[0]:g}, {declared[1]:g}]."
            )
        return low, high

    def _refuse_dead_ends(self) -> None:
        outcomes = self.outcomes
        stuck = ~np.asarray(outcomes.available.any(-1))
        if not stuck.any():
            return
        moves = (listed := outcomes.listed()).select(~listed.terminated)
        starts = np.searchsorted(moves.stage, np.arange(len(stuck) + 1))
        here = seen = self.initial > 0
        steps = len(stuck) if len(stuck) > 1 else min(self.horizon or self.states, self.states)
        for step in range(steps):
            stage = min(step, len(stuck) - 1)
            if (here & stuck[stage]).any():
                cell = self.labels.cell(step if len(stuck) > 1 else None, int((here & stuck[stage]).argmax()))
                raise ValueError(
                    f"An episode can be at {cell}, which has no action. Give it one, or, if episodes end "
                    "there, mark the transitions into it as terminated (read_mdp takes terminal_states=)."
                )
            now = slice(*starts[stage : stage + 2])
            here = np.bincount(moves.next_state[now], here[moves.state[now]], self.states) > 0
            if len(stuck) == 1:
                here, seen = here & ~seen, here | seen
            if not here.any():
                break

    def _by_stage(self, array: np.ndarray) -> np.ndarray:
        return array[0] if self.horizon is None else np.broadcast_to(array, (self.horizon, *array.shape[1:]))

    @cached_property
    def transitions(self) -> Float[np.ndarray, "*stage state action state"]:
        """Transition probabilities. The rows of unavailable actions are 0."""
        return self._by_stage(np.asarray(self.outcomes.by_next_state()))

    @property
    def rewards(self) -> Float[np.ndarray, "*stage state action"]:
        """Mean rewards. In an MDP that was given in costs, these are their negatives."""
        return self._by_stage(self.mean_rewards)

    @property
    def costs(self) -> Float[np.ndarray, "*stage state action"]:
        """Mean costs, which are the negatives of `rewards`."""
        return 0 - self.rewards

    @property
    def discount(self) -> float:
        return self.objective.discount

    @property
    def available(self) -> Bool[np.ndarray, "*stage state action"]:
        return self._by_stage(self.outcomes.available)

    @cached_property
    def mean_rewards(self) -> Float[np.ndarray, "#stage state action"]:
        """Mean rewards, with a stage axis of length 1 if the MDP is stationary."""
        layout, rewards = self.outcomes.layout, self.outcomes.reward
        first = layout.first_entries(rewards)  # type: ignore[arg-type]
        # Offsets from the first outcome keep a reward that does not vary exact.
        return first + self.outcomes.expect(rewards - layout.spread(first))  # type: ignore[return-value]

    @cached_property
    def transition_rewards(self) -> Table | None:
        """The mean reward of each transition, or None if no reward varies within a cell."""
        if np.array_equal(*self.outcomes.reward_extremes):
            return None
        return self.outcomes.mean_by_next_state(self.outcomes.reward, self.mean_rewards)

    @cached_property
    def continuation(self) -> Table | None:
        """The chance that an episode goes on after each transition, or None if it always does."""
        if not self.outcomes.terminated.any():
            return None
        return self.outcomes.mean_by_next_state(~self.outcomes.terminated, 1.0)

    @property
    def likelihood_std(self) -> float:
        """σ of the Gaussian reward likelihood, which never understates the spread of the rewards.

        By Hoeffding's lemma, half the width of a cell's rewards bounds their tails as well as their variance.
        Rewards that never vary get half the reward range, as the likelihood needs σ > 0.
        """
        least, greatest = self.outcomes.reward_extremes
        low, high = self.reward_range
        return math.hypot(self.reward_std, (greatest - least).max() / 2) or (high - low) / 2

    @property
    def stages(self) -> int:
        """The length of the stage axis in tables: the horizon, or 1 in a discounted MDP without one."""
        if self.horizon is None and not self.objective.infinite:
            raise ValueError("This MDP has no stage axis and no horizon. Pass horizon= or discount= when you make it.")
        return self.horizon or 1

    @property
    def staged_available(self) -> Bool[np.ndarray, "stage state action"]:
        return np.broadcast_to(self.outcomes.available, (self.stages, self.states, self.actions))

    @property
    def staged_rewards(self) -> Float[np.ndarray, "stage state action"]:
        return np.broadcast_to(self.mean_rewards, (self.stages, self.states, self.actions))

    @cached_property
    def problem(self) -> Problem:
        """What an agent may know about this MDP."""
        known = self.initial, self.staged_available, self.continuation, self.reward_range, self.likelihood_std
        return Problem(*known, self.labels, objective=self.objective)

    def __repr__(self) -> str:
        return f"MDP(states={self.states}, actions={self.actions}, {self.objective.describe(self.horizon)})"


def _checked_horizon(horizon: int | None) -> int | None:
    return None if horizon is None else whole_number("horizon", horizon)


def _check_stages(stages: int, horizon: int | None) -> None:
    if stages not in (1, horizon):
        raise ValueError(f"horizon is {horizon}, but transitions has {stages} stages.")

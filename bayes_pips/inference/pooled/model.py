"""The model for logs, in NumPyro.

A step has up to four parts, each with a hierarchy of its own: whether it ends the episode, where it leads if not, and
its reward in either case. Beside them, each (state, action) has a chance of a surprise: a reward at either bound.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro

from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.pooled.dependence import Dependence, dependence, groups
from bayes_pips.inference.pooled.hierarchy import ACTION, SHARED, STAGE, STATE, Hierarchy, Tree
from bayes_pips.inference.pooled.rewards import Bounds, dispersion, knots_of, payoffs_of, split
from bayes_pips.inference.pooled.rows import row_means
from bayes_pips.inference.pooled.steps import select
from bayes_pips.mdp.logged import LoggedSteps
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics

# Sharing stages that differ gives a narrow, wrong interval, and the opposite mistake only a wide one. So they are
# shared only at odds of this much in favour. Otherwise the model integrates over how much they differ.
LOG_ODDS = math.log(5)
REWARDS = ("reward_going_on", "reward_ending")
_WORDS = {
    "transitions": "next states",
    "ending": "chances of ending",
    "reward_going_on": "{}s",
    "reward_ending": "final {}s",
}


class Part(NamedTuple):
    """Step `rows[i]` adds `weights[i]` to the hierarchy's `entry[i]`. `values` are what the outcomes are worth.

    `noise` is the typical dispersion, and `log_odds` are those that stages differ, if they were weighed.
    """

    hierarchy: Hierarchy
    rows: np.ndarray
    weights: np.ndarray
    values: np.ndarray
    noise: float
    log_odds: float | None

    def counts(self, block: np.ndarray) -> np.ndarray:
        """`(entry, block)`, for each step's block."""
        entries, blocks = len(self.hierarchy.levels[-1].node), block.max() + 1
        place = self.hierarchy.entry * blocks + block[self.rows]
        return np.bincount(place, self.weights, entries * blocks).reshape(-1, blocks)


class LogModel:
    """Called with the problem, it is a NumPyro model. Its `transitions` are those of the steps that go on.

    The log sets what outcomes there are, the rewards' knots and dispersion, the `payoffs` that next states add to them,
    and the order of each tree. A part that never varies is `fixed`.
    """

    def __init__(
        self, statistics: Statistics, steps: LoggedSteps, shared_stages: bool | None, reward_std: float | None
    ) -> None:
        if shared_stages not in (None, True, False):
            raise ValueError(f"shared_stages must be True, False or None, not {shared_stages!r}.")
        if statistics.stationary and shared_stages is not None and not shared_stages:
            raise ValueError("This log has no episode or step column, so its stages must be shared.")
        if statistics.problem.objective.infinite and shared_stages is False:
            raise ValueError("Without a horizon there are no stages to keep apart.")
        self.problem, self.steps, self._shared = statistics.problem, steps, shared_stages
        self.reward_std = reward_std
        horizon, states, actions = self.problem.available.shape
        cell = steps.state.astype(int) * actions + steps.action
        self.visits = np.bincount(cell, steps.count, states * actions).reshape(1, states, actions)
        self.bounds = Bounds.of(statistics, steps, groups(cell), self.reward_std)

        # Where nothing shows how the last stage's steps went on, they tell nothing of ending, and do end.
        last, has_moves = (steps.stage == horizon - 1) & (not self.problem.objective.infinite), self.problem.has_moves
        self.cut_at_horizon = bool(
            last.any() and (not has_moves or not steps.terminated[last].any() and (steps.next_state[last] < 0).all())
        )
        if self.cut_at_horizon and self.problem.objective.terminal_values is not None:
            raise ValueError("terminal_values pay for the state after the last step, which this log does not show.")
        told = ~(last & self.cut_at_horizon)
        ended = np.where(told, steps.terminated, steps.terminated[told].any())
        self.fixed = dict.fromkeys(("ending", *REWARDS), 0.0)
        self.parts = {"transitions": self._moves(~steps.terminated & (steps.next_state >= 0) & has_moves)}
        self._add_ending(told)
        self.payoffs = self._payoffs(select(steps, ~ended))
        self._add_rewards("reward_going_on", np.flatnonzero(~ended), self.payoffs)
        self._add_rewards("reward_ending", np.flatnonzero(ended), 0 * self.payoffs)
        self.cut_at_horizon &= bool(ended.any())
        # A surprise ends the episode if the rewards nearest to it always did, or if going on could only cost.
        lowest, highest = (ended[steps.reward == end].all() for end in (steps.reward.min(), steps.reward.max()))
        self._surprise_ends = np.array([lowest, highest or (ended.any() and self.bounds.untried[1] <= 0)])

    def _moves(self, moved: np.ndarray) -> Part:
        steps, states = self.steps, np.arange(self.problem.states)
        possible = np.isin(states, steps.next_state[moved]) | ~np.isin(states, np.append(steps.state, steps.next_state))
        if moved.any():
            rows = np.flatnonzero(moved)
            return self._part(rows, steps.next_state[rows], possible)
        # With nothing to go by, a count of almost nothing leaves the prior as it is. One stage needs no rows.
        shape = self.problem.available.shape if self.problem.has_moves else (1, 1, 1)
        hierarchy = Hierarchy(SHARED, shape, states >= 0, (np.zeros(1, int),) * 3, np.zeros(1, int))
        return Part(hierarchy, np.zeros(1, int), np.full(1, 1e-6), states, 1.0, None)

    def _add_ending(self, told: np.ndarray) -> None:
        ended = self.steps.terminated[told]
        if ended.any() and not ended.all():
            self.parts["ending"] = self._part(np.flatnonzero(told), ended.astype(int), np.ones(2, bool))
        self.fixed["ending"] = float(ended.any())

    def _part(self, rows: np.ndarray, outcome: np.ndarray, possible: np.ndarray) -> Part:
        steps = select(self.steps, rows)
        tree, log_odds = self._tree(steps, outcome)
        hierarchy = Hierarchy(tree, self.problem.available.shape, possible, steps[1:4], outcome)
        return Part(hierarchy, rows, steps.count, np.arange(len(possible)), 1.0, log_odds)

    def _payoffs(self, steps: LoggedSteps) -> np.ndarray:
        """A reward that goes with its next state errs together with the row, which independent parts would miss."""
        if self.problem.has_moves and len(steps.count) and (steps.next_state >= 0).all() and np.ptp(steps.reward):
            cell = groups(steps.stage, steps.state, steps.action)
            if dependence(cell, steps.next_state, steps.reward / np.ptp(steps.reward), steps.count).log_odds > LOG_ODDS:
                return payoffs_of(steps, self.problem.states)
        return np.zeros(self.problem.states)

    def _add_rewards(self, name: str, rows: np.ndarray, payoffs: np.ndarray) -> None:
        steps = select(self.steps, rows)
        if payoffs.any():
            # Rounding must not make a rest that never varies seem to.
            rest, unit = steps.reward - payoffs[steps.next_state], 1e-9 * np.ptp(steps.reward)
            steps = steps._replace(reward=rest[0] + ((rest - rest[0]) / unit).round() * unit)
        if not len(rows) or len(knots := knots_of(steps, self.reward_std)) == 1:
            self.fixed[name] = float(steps.reward[:1].sum())
            return
        tree, log_odds = self._tree(steps, (steps.reward - knots[0]) / np.ptp(knots))
        cell, weights = groups(*(steps[1 + axis] for axis in tree)), split(steps.reward, knots)
        spread = dispersion(cell, weights, steps.count, knots, self.reward_std)[cell]
        step, knot = np.nonzero(weights)
        shape, cells = self.problem.available.shape, select(steps, step)[1:4]
        hierarchy = Hierarchy(tree, shape, np.ones(len(knots), bool), cells, knot)
        trials, noise = weights[step, knot] * (steps.count / spread)[step], np.average(spread, weights=steps.count)
        self.parts[name] = Part(hierarchy, rows[step], trials, knots, float(noise), log_odds)

    def _tree(self, steps: LoggedSteps, response: np.ndarray) -> tuple[Tree, float | None]:
        """The stage goes below each axis along which the cells differ more, so that siblings are most alike."""

        def along(axis: int, *within: int) -> Dependence:
            return dependence(groups(*(steps[1 + other] for other in within)), steps[1 + axis], response, steps.count)

        if self._shared or (self._shared is None and not np.ptp(steps.stage)):
            return SHARED, None
        stages = along(STAGE, STATE, ACTION)
        log_odds = stages.log_odds if self._shared is None else None
        if log_odds is not None and log_odds < -LOG_ODDS:
            return SHARED, log_odds
        if stages.share <= max(along(ACTION, STAGE, STATE).share, 0):
            return (STATE, ACTION, STAGE), log_odds
        below_states = along(STAGE, STATE).share <= along(STATE, STAGE).share
        return (STATE, STAGE, ACTION) if below_states else (STAGE, STATE, ACTION), log_odds

    @property
    def shared_stages(self) -> bool:
        return all(part.hierarchy.tree == SHARED for part in self.parts.values())

    def words(self, part: str) -> str:
        return _WORDS[part].format(self.problem.objective.noun)

    @property
    def description(self) -> list[str]:
        objective = self.problem.objective
        staged = ", ".join(self.words(name) for name, part in self.parts.items() if part.hierarchy.tree != SHARED)
        return [
            f"Stages may differ in their {' and '.join(staged.rsplit(', ', 1))}."
            if staged
            else f"{'All steps' if objective.infinite else 'Stages'} share their parameters.",
            "{}s are taken to lie from {:.4g} to {:.4g}.".format(
                objective.noun.title(), *objective.signed_range(self.bounds.single)
            ),
        ]

    @property
    def surprise_prior(self) -> np.ndarray:
        """Pseudo-counts of the low and the high bound (Riou and Honda, 2020), `(1, state, action, 2)`.

        Tried actions share one of each, so that the log as a whole leaves room for one more step of any size.
        An untried action has its own, which makes its mean reward uniform.
        """
        return np.where(self.visits > 0, 1 / np.count_nonzero(self.visits), 1.0)[..., None].repeat(2, -1)

    def __call__(self, problem: Problem) -> None:
        parts = {name: part.hierarchy.sample(name) for name, part in self.parts.items()}
        # The logged steps count as no surprises. That update is exact, and without it an untried action has none.
        concentration = np.concatenate([self.surprise_prior, self.visits[..., None]], -1)
        surprises = numpyro.sample("surprises", SparseDirichlet(concentration).to_event(3))
        goes_on, rewards = self.combine(parts, surprises, jnp)
        numpyro.deterministic("transitions", parts["transitions"])
        numpyro.deterministic("continuation", goes_on)
        numpyro.deterministic("rewards", rewards)

    def mean_of(self, name: str, parts: dict[str, Any], xp: Any = np) -> Any:
        """A part's mean in each cell, from the distributions of the `parts` that vary."""
        mean = parts[name] @ self.parts[name].values if name in self.parts else self.fixed[name]
        if name == "reward_going_on" and self.payoffs.any():
            return mean + row_means(parts["transitions"], self.payoffs)
        if name == "ending" and self.cut_at_horizon:
            return xp.where(np.arange(self.problem.horizon)[:, None, None] < self.problem.horizon - 1, mean, 1.0)
        return mean

    def combine(self, parts: dict[str, Any], surprises: Any, xp: Any = np) -> tuple[Any, Any]:
        """Each cell's chance of going on, and its mean reward. `surprises` are the chances of low, high and none."""
        ends, going_on, ending = (self.mean_of(name, parts, xp) for name in ("ending", *REWARDS))
        extremes, usual = surprises[..., :2], surprises[..., 2]
        amounts = np.where(self.visits[..., None] > 0, self.bounds.single, self.bounds.untried)
        rewards = usual * ((1 - ends) * going_on + ends * ending) + (extremes * amounts).sum(-1)
        limits = np.where(self.visits[..., None] > 0, self.bounds.means, self.bounds.untried)
        return usual * (1 - ends) + extremes @ (1.0 - self._surprise_ends), rewards.clip(limits[..., 0], limits[..., 1])

    def __repr__(self) -> str:
        return f"pooled(shared_stages={self.shared_stages})"

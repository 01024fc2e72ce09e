"""Values as the logged steps show them, whatever the prior says.

A policy's value is its value in any MDP, plus that MDP's Bellman errors weighted by the policy's occupancy. The log's
errors make that an estimate: the one-step, or doubly robust, one. If each block of episodes scores a policy that was
learned on earlier blocks, the terms are a martingale, and the standard error holds even where actions are tied
(Luedtke and van der Laan, 2016).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import stdtr, stdtrit

from bayes_pips.inference.estimate import Estimate
from bayes_pips.inference.pooled.dependence import groups
from bayes_pips.inference.pooled.steps import select
from bayes_pips.mdp.logged import LoggedSteps
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    action_values,
    evaluate_weights,
    later_values,
    occupancy,
    start_sources,
)
from bayes_pips.precision import compiled


class Mean(NamedTuple):
    """An estimate, with its standard error and the degrees of freedom of that."""

    value: float
    stderr: float
    freedom: float

    def interval(self, level: float) -> tuple[float, float]:
        reach = float(stdtrit(self.freedom, (1 + level) / 2)) * self.stderr
        return self.value - reach, self.value + reach

    def chance_above(self, limit: float) -> float:
        return (
            float(stdtr(self.freedom, (self.value - limit) / self.stderr)) if self.stderr else float(self.value > limit)
        )


class Score(NamedTuple):
    """The first stage's `values` in the model, and each episode's part of the correction."""

    values: np.ndarray
    corrections: np.ndarray

    def less(self, other: "Score") -> "Score":
        return Score(self.values - other.values, self.corrections - other.corrections)


class Followed(NamedTuple):
    """A policy in an MDP: its visits, their discounted `weights`, its Q and V, and what follows a step that goes on.

    That is discounted too: `later` for each next state, and `ahead` on average.
    """

    visits: np.ndarray
    weights: np.ndarray
    q: np.ndarray
    v: np.ndarray
    later: np.ndarray
    ahead: np.ndarray
    value: float

    def collected(self, stage: int) -> float:
        """The part of the mean return from this stage of a finite horizon on."""
        return float((self.weights * self.q)[stage : stage + 1].sum())


class Scorer:
    """Scores policies on some steps, each under the estimate that its `block` names.

    `starts` is how many episodes the start was estimated from. Unless `stages_differ`, a step informs every stage.
    """

    def __init__(
        self, structure: Structure, steps: LoggedSteps, block: np.ndarray, starts: float, stages_differ: bool
    ) -> None:
        last = (steps.stage == len(structure.available) - 1) & (steps.stage > 0)
        # Steps that may or may not have ended cannot stand for those of earlier stages.
        kept = (block >= 0) & ~(last & (not stages_differ and (steps.next_state[last] < 0).any()))
        self._structure, self._starts, self._stages_differ = structure, starts, stages_differ
        self._steps, self._block = select(steps, kept), block[kept]
        steps = self._steps
        cell = groups(*steps[2 - stages_differ : 4])
        self._visits, self._episode = np.bincount(cell, steps.count)[cell], groups(steps.episode)
        self._counts = np.bincount(self._episode, steps.count) / np.bincount(self._episode)

    def score(self, estimates: Iterable[Estimate], policies: Iterable[np.ndarray]) -> Score:
        """`policies` are action probabilities, one table for each estimate."""
        values, errors = np.zeros(len(self._structure.initial)), np.zeros(len(self._block))
        for block, (estimate, weights) in enumerate(zip(estimates, policies, strict=False)):
            if (rows := self._block == block).any():
                steps, followed = select(self._steps, rows), follow(self._structure, estimate, weights)
                values += followed.v[0] * steps.count.sum() / self._steps.count.sum()
                errors[rows] = self._errors(steps, followed)
        return Score(values, np.bincount(self._episode, errors / self._visits))

    def _errors(self, steps: LoggedSteps, followed: Followed) -> np.ndarray:
        _, visits, q, _, onward, ahead, _ = followed
        kind = groups(*steps[2 - self._stages_differ : 4], steps.next_state + 1, steps.terminated)
        kinds = select(steps, np.unique(kind, return_index=True)[1])
        weight, excess = np.zeros((2, len(kinds.stage)))
        for stage in [kinds.stage] if self._stages_differ else range(len(visits)):
            cell = stage, kinds.state, kinds.action
            later = np.where(kinds.next_state < 0, ahead[cell], onward[stage, kinds.next_state]) * ~kinds.terminated
            weight += visits[cell]
            excess += visits[cell] * (later - q[cell])
        return weight[kind] * steps.reward + excess[kind]

    def mean(self, score: Score) -> Mean:
        initial, (correction, stderr, freedom) = (
            np.asarray(self._structure.initial),
            total(score.corrections, self._counts),
        )
        value = float(initial @ score.values)
        return Mean(
            value + correction,
            math.hypot(stderr, (initial @ (score.values - value) ** 2 / self._starts) ** 0.5),
            freedom,
        )


def total(terms: np.ndarray, counts: np.ndarray) -> Mean:
    """The sum of independent terms, each of which occurs so many times."""
    whole, size = float(counts @ terms), float(counts.sum())
    if size < 2:
        return Mean(whole, math.inf, 1.0)
    return Mean(whole, math.sqrt(counts @ (terms - whole / size) ** 2 * size / (size - 1)), size - 1)


def follow(structure: Structure, estimate: Estimate, weights: np.ndarray) -> Followed:
    *tables, value = map(np.asarray, _follow(structure, estimate, weights))
    return Followed._make([*tables, float(value)])


@compiled()
def _follow(structure: Structure, estimate: Estimate, weights: Array) -> tuple[Array, ...]:
    parameters, discount = estimate.parameters, 1.0 if structure.discount is None else structure.discount
    q, v = evaluate_weights(structure, parameters, weights)
    ahead = action_values(structure._replace(payoffs=None), Parameters(estimate.moves, jnp.zeros((1, 1, 1))), v)
    visits = occupancy(structure.of_visits, parameters.transitions, weights, start_sources(structure)).clip(0)
    discounted, later = visits * discount ** jnp.arange(len(q))[:, None, None], discount * later_values(structure, v)
    return visits, discounted, q, v, later, jnp.broadcast_to(ahead, q.shape), structure.initial @ v[0]

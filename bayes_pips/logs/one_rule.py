"""The best policy that takes one action in each state, whatever the stage.

Backward induction does not give it. Few rules are all tried. Among many, a local search climbs from several starts.
"""

import itertools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from bayes_pips.inference.estimate import Estimate
from bayes_pips.logs.fitted import FittedLog
from bayes_pips.mdp.following import policy_value
from bayes_pips.mdp.planning import Parameters, Structure, choices, occupancy, plan, start_sources
from bayes_pips.precision import compiled

_ROUNDS, _CANDIDATES = 30, (4, 256)


def best_rule(log: FittedLog, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """The rule, and the policy that plays it. That keeps the recommendation's action where the rule's is unavailable.

    Actions pay the recommendation's penalties, so the rule too leaves the logged behaviour only on evidence.
    """
    recommendation, allowed, available = log.recommended(estimate), _allowed(log), np.array(log.structure.available)
    penalties = recommendation.penalties - np.where(log.tried, recommendation.penalties, np.inf).min(-1, keepdims=True)
    rows, rewards = estimate.parameters
    parameters = jax.device_put(Parameters(rows, rewards - np.where(np.isfinite(penalties), penalties.clip(0), 0)))
    size, states = int(np.clip(log.affordable(10), *_CANDIDATES)), np.arange(len(allowed))

    def played(rules: np.ndarray) -> np.ndarray:
        offered = np.moveaxis(available[:, states, rules], 0, -2)
        return np.where(offered, rules[..., None, :], recommendation.policy).astype(np.int32)

    def best_of(rules: np.ndarray) -> tuple[np.ndarray, float]:
        padded = np.resize(rules, (-(-len(rules) // size), size, len(states)))
        values = np.concatenate([_values(log.structure, parameters, played(batch)) for batch in padded])[: len(rules)]
        return rules[values.argmax()], values.max()

    def gains(policy: np.ndarray) -> np.ndarray:
        return np.where(allowed, _gains(log.structure, parameters, policy), -np.inf)

    def climbed(rule: np.ndarray) -> np.ndarray:
        value = -np.inf
        for _ in range(_ROUNDS):
            better, found = best_of(_neighbours(rule, gains(played(rule)), size))
            if found <= value + log.tolerance:
                break
            rule, value = better, found
        return rule

    first = gains(recommendation.policy).argmax(-1)
    options = [np.argsort(np.arange(len(row)) != own, kind="stable") for row, own in zip(allowed, first, strict=True)]
    options = [own[row[own]] if row.any() else own[:1] for own, row in zip(options, allowed, strict=True)]
    if math.prod(map(len, options)) <= 16 * size:
        rule = best_of(np.array(list(itertools.product(*options))))[0]
    else:
        by_stage = np.unique(np.where(allowed[states, recommendation.policy], recommendation.policy, first), axis=0)
        starts = [first, *by_stage[np.linspace(0, len(by_stage) - 1, min(len(by_stage), size // 32)).astype(int)]]
        rule = best_of(np.array([climbed(start) for start in starts]))[0]
    return rule, played(rule)


def _allowed(log: FittedLog) -> np.ndarray:
    """The actions that were tried in a state, and are on offer at every stage at which the log is there."""
    problem, steps = log.statistics.problem, log.experience.steps
    met: Any = steps.any(-1, keepdims=True)
    allowed = log.tried.any(0) & (steps.any(0) | ~met.any(0)) & (problem.available | ~met).all(0)
    if (none := met.any((0, 2)) & ~allowed.any(-1)).any():
        state = problem.labels.cell(None, int(none.argmax()))
        raise ValueError(f"No one rule can serve {state}, as its stages have no action in common.")
    return allowed


def _neighbours(rule: np.ndarray, gains: np.ndarray, size: int) -> np.ndarray:
    """The rule, then its most promising changes: 2, 4, 8, ... of them together, and then each alone."""
    states = np.arange(len(rule))
    gains = np.where(np.isfinite(gains) & (np.arange(gains.shape[1]) != rule[:, None]), gains, -np.inf)
    rank = np.argsort(np.argsort(-gains.max(-1), kind="stable"))
    promising = int(np.count_nonzero(gains.max(-1) > 0))
    counts = [promising >> halvings for halvings in range(promising.bit_length())][: size // 2]
    together = [np.where(rank < count, gains.argmax(-1), rule) for count in counts]
    order = np.argsort(-gains, axis=None, kind="stable")[: min(size, np.isfinite(gains).sum())]
    alone = [
        np.where(states == state, action, rule)
        for state, action in zip(*np.unravel_index(order, gains.shape), strict=True)
    ]
    return np.array([rule, *together, *alone][:size])


@compiled()
def _values(structure: Structure, parameters: Parameters, policies: Array) -> Array:
    return jax.vmap(lambda policy: policy_value(structure, parameters, policy))(policies)


@compiled()
def _gains(structure: Structure, parameters: Parameters, policy: Array) -> Array:
    """To first order, the gain from taking an action in a state at every stage. States out of reach count a little."""
    own = choices(structure, policy)
    q, v = plan(structure, parameters, own)
    reach = occupancy(structure, parameters.transitions, own, start_sources(structure)).sum(-1, keepdims=True)
    return ((reach + 1e-9) * (q - v[..., None])).sum(0)

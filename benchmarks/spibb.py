"""Π_b-SPIBB and its random MDPs (Laroche, Trichelair and Tachet des Combes, 2019), for a finite horizon."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import softmax

import bayes_pips as bp
from benchmarks.logs import behaviour_value

_STATES, _ACTIONS, _SUCCESSORS, _HORIZON, _DISCOUNT = 50, 4, 4, 25, 0.95


@cache
def garnet(seed: int) -> bp.MDP:
    """Entering the goal, the state that is hardest to reach, pays 1. In place of a discount, episodes may end."""
    generator, rows = np.random.default_rng(seed), np.zeros((_STATES + 1, _ACTIONS, _STATES + 1))
    for cell in np.ndindex(_STATES + 1, _ACTIONS):
        rows[cell][generator.choice(_STATES, _SUCCESSORS, replace=False)] = generator.dirichlet(np.ones(_SUCCESSORS))
    rows = _DISCOUNT * rows + (1 - _DISCOUNT) * np.eye(_STATES + 1)[-1]
    reached = np.eye(_STATES + 1)
    for _ in range(_HORIZON):
        reached = np.maximum((rows @ reached).max(1) * (np.arange(_STATES + 1) < _STATES)[:, None], np.eye(_STATES + 1))
    chances = reached[0, :_STATES]
    goal = np.eye(_STATES + 1)[np.where(chances > _DISCOUNT**_HORIZON, chances, 2).argmin()]
    ends = (goal + np.eye(_STATES + 1)[-1]) > 0
    return bp.MDP(rows, np.broadcast_to(goal, (1, *rows.shape)), horizon=_HORIZON, terminated=ends, reward_std=0)


def baseline(mdp: bp.MDP, seed: int) -> np.ndarray:
    """A softmax of perturbed optimal values, seven tenths of the way from the uniform policy to the optimum."""
    solution = bp.solve(mdp)
    q = np.nan_to_num(np.asarray(solution.q[0]), neginf=0)
    q = q + np.random.default_rng(seed).normal(0, 0.25 * q.std(1).mean(), q.shape)
    least = behaviour_value(mdp, np.full(q.shape, 1 / _ACTIONS))

    def shortfall(log_sharpness: float) -> float:
        return behaviour_value(mdp, softmax(np.exp(log_sharpness) * q, -1)) - least - 0.7 * (solution.value - least)

    return softmax(np.exp(brentq(shortfall, -3, 8, xtol=0.02) if shortfall(8) > 0 else 8) * q, -1)


def spibb(log: pd.DataFrame, mdp: bp.MDP, behaviour: np.ndarray | None = None, least_visits: int = 10) -> np.ndarray:
    """Actions with too few visits keep the behaviour's probability, and the best of the others gets the rest.

    Without a `behaviour`, it is the log's frequencies.
    """
    cell, shape = (log["state"].to_numpy(), log["action"].to_numpy()), (mdp.states, mdp.actions)
    visits, paid, counts = np.zeros(shape), np.zeros(shape), np.zeros((*shape, mdp.states))
    np.add.at(visits, cell, 1)
    np.add.at(paid, cell, log["reward"])
    np.add.at(counts, (*cell, log["next_state"].to_numpy()), ~log["terminated"])
    if behaviour is None:
        behaviour = (visits + 1e-9) / (visits + 1e-9).sum(-1, keepdims=True)
    known, values, policy = visits >= least_visits, np.zeros(mdp.states), []
    for _ in range(mdp.horizon):
        q = (paid + counts @ values) / np.maximum(visits, 1)
        best = np.eye(mdp.actions)[np.where(known, q, -np.inf).argmax(-1)]
        policy.insert(0, behaviour * ~known + best * (behaviour * known).sum(-1, keepdims=True))
        values = (policy[0] * q).sum(-1)
    return np.array(policy)

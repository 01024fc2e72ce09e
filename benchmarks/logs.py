"""Logs simulated from a known MDP, for the studies of `analyze`."""

import numpy as np
import pandas as pd

import bayes_pips as bp


def with_random_actions(mdp: bp.MDP, share: float) -> np.ndarray:
    """The optimal policy's action probabilities, with a share of uniformly random actions."""
    return (1 - share) * np.eye(mdp.actions)[bp.solve(mdp).policy] + share / mdp.actions


def padded_outcomes(mdp):
    return mdp.outcomes.of(mdp.outcomes.shape, mdp.outcomes.listed(), blocks=False)


def simulate_log(mdp: bp.MDP, behaviour: np.ndarray, episodes: int, seed: int) -> pd.DataFrame:
    """One row for each step, in the MDP's indices. `behaviour` is `([stage,] state, action)` probabilities."""
    generator, outcomes, stages = np.random.default_rng(seed), padded_outcomes(mdp), []
    behaviour = np.broadcast_to(behaviour, (mdp.horizon, mdp.states, mdp.actions))

    def pick(rows: np.ndarray) -> np.ndarray:
        running = rows.cumsum(-1)
        return (running[:, :-1] <= generator.random((len(rows), 1)) * running[:, -1:]).sum(-1)

    episode, state = np.arange(episodes), generator.choice(mdp.states, episodes, p=mdp.initial)
    for step in range(mdp.horizon):
        action = pick(behaviour[step, state])
        cell = (min(step, len(outcomes.reward) - 1), state, action)
        outcome = (*cell, pick(outcomes.probability[cell]))
        next_state, terminated = outcomes.layout.successors[outcome], outcomes.terminated[outcome]
        reward = outcomes.reward[outcome] + mdp.reward_std * generator.standard_normal(len(state))
        columns = {"episode": episode, "step": step, "state": state, "action": action, "reward": reward}
        ends = {"terminated": terminated, "truncated": step == mdp.horizon - 1}
        stages.append(pd.DataFrame({**columns, "next_state": next_state, **ends}))
        episode, state = episode[~terminated], next_state[~terminated]
    return pd.concat(stages).sort_values(["episode", "step"], ignore_index=True)


def behaviour_value(mdp: bp.MDP, behaviour: np.ndarray) -> float:
    """The true value of action probabilities."""
    (layout, *columns), values = padded_outcomes(mdp), np.zeros(mdp.states)
    outcomes = (layout.successors, *columns)
    for step in reversed(range(mdp.horizon)):
        next_state, probability, reward, terminated = (part[min(step, len(part) - 1)] for part in outcomes)
        q = (probability * (reward + values[next_state] * ~terminated)).sum(-1)
        values = (q * (behaviour if behaviour.ndim == 2 else behaviour[step])).sum(-1)
    return float(mdp.initial @ values)

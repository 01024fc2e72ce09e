"""Stand-ins for a real system, in NumPy alone."""

from functools import lru_cache

import numpy as np

COLUMNS = ("episode", "step", "state", "action", "reward", "next_state", "terminated", "truncated")


@lru_cache(maxsize=4)
def _listed(mdp):
    return mdp.outcomes.listed()


def step(mdp, stage, state, action, generator):
    """The next state, the reward and whether the episode ends."""
    listed = _listed(mdp)
    own = (listed.stage == stage % len(mdp.mean_rewards)) & (listed.state == state) & (listed.action == action)
    next_state, probability, reward, ends = listed.select(own)[3:]
    slot = min(probability.cumsum().searchsorted(generator.random(), "right"), np.flatnonzero(probability)[-1])
    return int(next_state[slot]), float(reward[slot] + mdp.reward_std * generator.normal()), bool(ends[slot])


def play(mdp, policies, generator, first=0):
    """A dict of columns with one episode for each policy, in the MDP's labels."""
    rows, states, actions = [], mdp.labels.states, mdp.labels.actions
    for episode, policy in enumerate(np.reshape(policies, (-1, mdp.horizon, mdp.states)), first):
        state = generator.choice(mdp.states, p=mdp.initial)
        for stage in range(mdp.horizon):
            action = policy[stage, state]
            following, reward, ends = step(mdp, stage, state, action, generator)
            rows.append((episode, stage, states[state], actions[action], reward, states[following], ends, False))
            state = following
            if ends:
                break
    return dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))

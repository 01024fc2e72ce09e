"""A small MDP with rows of very unequal widths, and a way to have it treated as a large one."""

import numpy as np

import bayes_pips as bp

STATES, ACTIONS, HORIZON = 24, 2, 3


def uneven_arrays(stages=1, seed=0):
    """Most rows have two successors, and two rows have many. Rewards and ends come with the transition."""
    generator = np.random.default_rng(seed)
    shape = (stages, STATES, ACTIONS, STATES)
    widths = np.full(shape[:3], 2)
    widths[:, 0, 1], widths[-1, 5, 0] = STATES, 11
    support = generator.random(shape).argsort(-1) < widths[..., None]
    weights = support * generator.uniform(0.5, 1, shape)
    payoffs, ends = support * generator.random(shape), support & (generator.random(shape) < 0.1)
    return weights / weights.sum(-1, keepdims=True), payoffs, ends


def uneven(stages=1, form=np.asarray, ends=True):
    rows, payoffs, terminated = map(form, uneven_arrays(stages))
    return bp.MDP(rows, payoffs, terminated=terminated if ends else None, horizon=HORIZON, reward_std=0.1)


def as_large(patch):
    """Treat every MDP as one of the largest."""
    patch.setattr("bayes_pips.mdp.sparse.DENSE_ENTRIES", 0)
    patch.setattr("bayes_pips.mdp.layout.BLOCKED_ENTRIES", 0)
    patch.setattr("bayes_pips.experiments.simulate.DENSE_BYTES", 0)

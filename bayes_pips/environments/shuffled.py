"""Renumbering an MDP's actions, so that no agent gains from the order in which it breaks ties."""

from dataclasses import replace

import numpy as np

from bayes_pips.checks import whole_number
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.sparse import SparseTable, Table


def shuffle_actions(mdp: MDP, seed: int = 0) -> MDP:
    """The same task, with each state's actions in a random order and labelled by their new index.

    Agents answer with the first of the actions that they cannot tell apart. On `moca` that is the optimal one, so
    an agent with no data there is right, unless the actions are shuffled.
    """
    # The second word keeps the order independent of a run that has the same seed.
    generator = np.random.default_rng([whole_number("seed", seed, 0), 1])
    new_index = generator.permuted(np.tile(np.arange(mdp.actions), (mdp.states, 1)), axis=1)
    stage, state, action, next_state, probability, reward, terminated = mdp.outcomes.listed()
    shuffled = MDP.from_outcomes(
        *(state, new_index[state, action], next_state, probability, reward),
        state_labels=mdp.labels.states,
        action_labels=range(mdp.actions),
        stage=stage if len(mdp.outcomes.probability) > 1 else None,
        terminated=terminated,
        horizon=mdp.horizon,
        initial=mdp.initial,
        reward_std=mdp.reward_std,
        reward_range=mdp.reward_range,
    )
    shuffled.objective = mdp.objective
    for name in ("continuation", "transition_rewards"):
        if (table := getattr(mdp, name)) is not None:
            setattr(shuffled, name, _renumbered(table, new_index))
    return shuffled


def _renumbered(table: Table, new_index: np.ndarray) -> Table:
    old_index = new_index.argsort(1)[None]
    if not isinstance(table, SparseTable):
        return np.take_along_axis(table, old_index[..., None], 2)
    stage, state, action, next_state = np.unravel_index(table.keys, table.shape)
    listed = SparseTable.of(table.shape, (stage, state, new_index[state, action], next_state), table.values)
    by_cell = np.take_along_axis(np.broadcast_to(table.by_cell, table.shape[:3]), old_index, 2)
    return replace(listed, by_next_state=table.by_next_state, by_cell=by_cell)

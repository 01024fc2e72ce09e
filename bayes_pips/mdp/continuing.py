"""A stationary MDP as a continuing task: it has no horizon, and it restarts whenever an episode ends."""

from typing import Any

import numpy as np
from jaxtyping import Bool
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.sparse import broadcast_table


def continuing_form(mdp: MDP) -> MDP:
    """The task as an MDP of one stage, in which the states that are left out have no action.

    An MDP that terminates keeps only the states that an episode can occupy, as no restart leads to the others.
    """
    if not isinstance(mdp, MDP):
        raise ValueError(f"mdp must be an MDP, not {type(mdp).__name__}.")
    layout = mdp.outcomes.layout
    columns: Any = (layout.successors, *mdp.outcomes[1:])
    differs = layout.total(np.any([column != column[:1] for column in columns], 0)) > 0
    if differs.any():
        raise ValueError(
            f"A continuing task needs a stationary MDP, but this one changes with the stage, as at "
            f"{mdp.labels.first(differs)}. Leave out the stage axis, or use simulate for episodes."
        )
    listed, has_action = mdp.outcomes.listed(), task_states(mdp)
    reached = _reached(moves_between_states(transition_matrix(mdp)), mdp.initial > 0)
    if (stuck := reached & ~has_action).any():
        raise ValueError(
            f"A continuing task can reach {mdp.labels.cell(None, int(stuck.argmax()))}, which has no action. "
            "Give it one, or mark the transitions into it as terminated."
        )
    kept = np.where(listed.terminated.any(), reached, has_action)
    listed = listed.select((listed.stage == 0) & kept[listed.state])
    task = MDP.from_outcomes(
        *listed[1:6],
        terminated=listed.terminated,
        state_labels=mdp.labels.states,
        action_labels=mdp.labels.actions,
        horizon=1,
        initial=mdp.initial,
        reward_std=mdp.reward_std,
        reward_range=mdp.reward_range,
    )
    task.objective = Objective(costs=mdp.objective.costs)
    if mdp.transition_rewards is not None:
        task.transition_rewards = np.asarray(mdp.transition_rewards)[:1]
    # To an agent, a move into a state that is left out is a restart, so no plan can rest on that state.
    if mdp.continuation is not None:
        task.continuation = np.asarray(mdp.continuation)[:1] * kept
    elif not kept.all():
        task.continuation = broadcast_table(kept, task.outcomes.shape)
    return task


def task_states(task: MDP) -> Bool[np.ndarray, "state"]:
    return np.asarray(task.outcomes.available[0].any(-1))


def transition_matrix(mdp: MDP) -> sparse.csr_array:
    """The next state's distribution, restarts included, with a row for each (state, action)."""
    listed, pairs = mdp.outcomes.listed(), mdp.states * mdp.actions
    onward = listed.select((listed.stage == 0) & ~listed.terminated)
    row = onward.state * mdp.actions + onward.action
    moves = sparse.csr_array((onward.probability, (row, onward.next_state)), (pairs, mdp.states))
    ending = mdp.outcomes.expect(mdp.outcomes.terminated)[0].reshape(pairs, 1)
    return moves + sparse.csr_array(ending) @ sparse.csr_array(mdp.initial[None])


def moves_between_states(transitions: sparse.csr_array) -> sparse.csr_array:
    """The greatest chance, over actions, of moving from each state to each other."""
    actions = transitions.shape[0] // transitions.shape[1]
    moves = transitions[::actions]
    for action in range(1, actions):
        moves = moves.maximum(transitions[action::actions])
    return moves


def _reached(moves: sparse.csr_array, sources: np.ndarray) -> Bool[np.ndarray, "state"]:
    reached = np.zeros(len(sources), bool)
    for source in np.flatnonzero(sources):
        if not reached[source]:
            reached[breadth_first_order(moves, source, return_predecessors=False)] = True
    return reached


def missing_route(task: MDP) -> str | None:
    """Why the task is not communicating, or None if every state can lead to every other."""
    kept, moves = task_states(task), moves_between_states(transition_matrix(task))
    start = int(task.initial.argmax())
    for graph, direction in ((moves, 1), (moves.T, -1)):
        if (apart := kept & ~_reached(graph, np.arange(task.states) == start)).any():
            source, target = (task.labels.cell(None, state) for state in (start, int(apart.argmax()))[::direction])
            return f"This MDP is not communicating: no policy leads from {source} to {target}."
    return None

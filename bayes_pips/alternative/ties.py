"""The policy whose error is measured in a known MDP, and the ties that make ε = 0 unanswerable."""

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.probability import prepare
from bayes_pips.checks import KeywordError, number
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.model import Model, read_model
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.targets import FullTarget
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.solution import staged_solution
from bayes_pips.precision import compiled, in_float64

_PRIOR_DRAWS = 64


class TieError(KeywordError):
    """Several actions are optimal somewhere, so no amount of data identifies one exactly optimal policy."""


@compiled()
def _can_lead(key: PRNGKeyArray, belief: Belief, event: Event) -> Array:
    return jax.lax.map(lambda key: event.advantages(belief.sample(key)) > 0, jax.random.split(key, _PRIOR_DRAWS)).any(0)


@compiled()
def _can_lead_in_model(key: PRNGKeyArray, target: FullTarget, event: Event) -> Array:
    def leads(key: PRNGKeyArray) -> Array:
        return event.advantages(target.parameters(target.program.forward(key))) > 0

    return jax.lax.map(leads, jax.random.split(key, _PRIOR_DRAWS)).any(0)


def target_policy(mdp: MDP, model: Model, policy: ArrayLike | None, epsilon: float) -> Int[np.ndarray, "stage state"]:
    """`policy`, by default the optimal one. With ε = 0, refuses a tie that the posterior could break either way."""
    solution = staged_solution(mdp)
    actions = mdp.problem.policy(solution.policy if policy is None else policy)
    if epsilon > 0:
        return actions
    prior = model.knowledge(mdp.likelihood_std)
    belief, event, *_ = prepare(prior, 1.0, actions, 0.0, True, solution.reachable)
    optimal = solution.optimal_actions
    tied = jax.device_get(event).deviations & optimal & np.take_along_axis(optimal, actions[..., None], -1)
    if tied.any() and model.full_support:
        tied &= np.asarray(_can_lead(random_key(seeded(0)), belief, event))
    elif tied.any():
        tied &= np.asarray(_can_lead_in_model(random_key(seeded(0)), FullTarget(prior, model.program), event))
    if tied.any():
        stage, state, action = np.argwhere(tied)[0]
        own, other = (mdp.labels.actions[index] for index in (actions[stage, state], action))
        scale = abs(solution.value) or np.ptp(mdp.reward_range)
        raise TieError(
            f"Actions {own!r} and {other!r} are tied for optimal at {mdp.problem.cell(stage, state)} "
            f"(tied decisions: {tied.any(-1).sum()}). With epsilon = 0 the error probability never falls, and "
            "Γ_M is 0. Set",
            "epsilon",
            f"to the loss that you can accept, such as {float(f'{0.2 * scale:.1g}'):g}; "
            f"the optimal value is {mdp.objective.signed(solution.value):.6g}.",
        )
    return actions


@in_float64
def require_answerable(mdp: MDP, prior: Prior | None, likelihood: str, epsilon: float) -> None:
    """Raise now the error that `contraction` would raise only after the runs."""
    target_policy(mdp, read_model(prior, mdp.problem, likelihood), None, number("epsilon", epsilon))

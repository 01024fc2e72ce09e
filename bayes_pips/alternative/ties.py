"""The policy whose error is measured in a known MDP, and the optimal actions that tie with it."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.probability import prepare
from bayes_pips.checks import KeywordError
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.model import Model
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.targets import FullTarget
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.solution import staged_solution
from bayes_pips.precision import compiled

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


class Truth(NamedTuple):
    """The policy to test in a known MDP. With ε = 0, any actions `tied` with its own count as right too.

    `breakable` marks those that some draws prefer to the policy's, where it is tested.
    """

    policy: Int[np.ndarray, "stage state"]
    tied: Bool[np.ndarray, "stage state action"] | None = None
    breakable: Bool[np.ndarray, "stage state action"] | None = None

    @property
    def ties(self) -> int:
        """The number of decisions with a tie."""
        return 0 if self.breakable is None else int(self.breakable.any(-1).sum())


def truth_of(mdp: MDP, model: Model, policy: ArrayLike | None, epsilon: float) -> Truth:
    """`policy`, by default the optimal one. Ties are left out if no draw can break any of them."""
    solution = staged_solution(mdp)
    actions = mdp.problem.policy(solution.policy if policy is None else policy)
    if epsilon > 0:
        return Truth(actions)
    optimal, own = solution.optimal_actions, np.eye(mdp.actions, dtype=bool)[actions]
    tied = optimal & ~own & (optimal & own).any(-1, keepdims=True) & solution.reachable[..., None]
    if not tied.any():
        return Truth(actions)
    prior, key = model.knowledge(mdp.likelihood_std), random_key(seeded(0))
    belief, event, *_ = prepare(prior, 1.0, actions, 0.0, True, solution.reachable, None)
    if (breakable := tied & jax.device_get(event).deviations).any():
        leads = (
            _can_lead(key, belief, event)
            if model.full_support
            else _can_lead_in_model(key, FullTarget(prior, model.program), event)
        )
        breakable &= np.asarray(leads)
    return Truth(actions, tied, breakable) if breakable.any() else Truth(actions)


def require_no_ties(mdp: MDP, model: Model, epsilon: float) -> None:
    """For a certificate, which names one policy."""
    if (truth := truth_of(mdp, model, None, epsilon)).breakable is None:
        return
    stage, state, action = np.argwhere(truth.breakable)[0]
    own, other = (mdp.labels.actions[index] for index in (truth.policy[stage, state], action))
    value = staged_solution(mdp).value
    raise TieError(
        f"Actions {own!r} and {other!r} are tied for optimal at {mdp.problem.cell(stage, state)} "
        f"(tied decisions: {truth.ties}). With epsilon = 0 no amount of data can certify one of them. Set",
        "epsilon",
        f"to the loss that you can accept, such as {float(f'{0.2 * (abs(value) or np.ptp(mdp.reward_range)):.1g}'):g}; "
        f"the optimal value is {mdp.objective.signed(value):.6g}.",
    )

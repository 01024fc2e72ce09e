"""What an agent is: settings, and pure functions of a state and of the posterior."""

from typing import Any, Self

from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.parts import Part
from bayes_pips.agents.stopping import StoppingRule
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.priors import Prior
from bayes_pips.mdp.following import Policy as Policy
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.planning import optimal_policy
from bayes_pips.mdp.rollout import Episode


class Agent(Part):
    """Subclass this and write `propose`. A state is any pytree of arrays that keeps its shapes and types.

    Its methods get a `knowledge`, and never the true MDP:

    - `structure` has the start, the `available` actions, termination, and the known `payoffs` of transitions.
    - `tally` has each cell's `counts`, `visits`, `reward_sums` and `reward_squares`.
    - `empirical()` is the MDP of the sample means, clipped to the prior's range. An unvisited cell has the prior's mean
      row and its least reward. `estimate()` is the same, or the posterior's centre if the prior ties cells together.
    - `draw(key)` is a posterior draw under any prior, and `belief(eta)` the inflated posterior under a conjugate one.

    `init`, `propose`, `update`, `recommend` and `report` are compiled, so they branch with `jnp.where` or
    `jax.lax.cond`. All randomness must come from `key`, and a policy may take only available actions. Fields of type
    int, bool or str are compiled in. Changing any other does not compile again.
    """

    prior: Prior | None = None
    likelihood: str = "gaussian"

    def aimed_at(self, delta: float, epsilon: float) -> Self:
        """The agent to run when the task is to certify an ε-optimal policy at confidence 1 − δ."""
        return self

    def measured_at(self, epsilon: float) -> Self:
        """The agent to run when its error probability is to be measured at this ε."""
        return self

    def require_suited(self, objective: Objective) -> None:
        """Refuse, before any episode, a discount or terminal values that the agent is not defined for."""

    def stopping_rule(self) -> StoppingRule | None:
        """The agent's own rule, if it comes with one."""
        return None

    def init(self, knowledge: Knowledge) -> Any:
        """The state before the first episode."""
        return ()

    def propose(self, state: Any, knowledge: Knowledge, episode: Array, key: PRNGKeyArray) -> tuple[Policy, Any]:
        """The policy to play in this episode, counted from 1, and the next state."""
        raise NotImplementedError

    def update(self, state: Any, knowledge: Knowledge, played: Episode) -> Any:
        """The state after an episode, or without a horizon a piece of one, which `knowledge` already includes."""
        return state

    def recommend(self, state: Any, knowledge: Knowledge) -> Policy:
        """The agent's answer: by default, the optimal policy of the MDP that the data suggest."""
        return optimal_policy(knowledge.structure, knowledge.estimate())

    def report(self, state: Any) -> dict[str, Array]:
        """Numbers to record at each checkpoint."""
        return {}

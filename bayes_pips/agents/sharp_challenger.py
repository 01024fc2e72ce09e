"""The challenger that keeps only what makes a posterior draw an alternative, and drops its noise elsewhere."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.challengers import Challenger, Round, Tries
from bayes_pips.agents.joint_challenger import joint_information
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.gaps import Cells, gap_information
from bayes_pips.inference.belief import Belief, Information
from bayes_pips.inference.knowledge import Knowledge

# The tempering adapts until this share of draws is in Alt.
_HIT_RATE, _ADAPTATION = 0.35, 0.1
_MAX_DRAWS = 12
# Each new rival's share in the running average.
_RENEWAL = 0.4
_MAX_DEPTH = 1e9


class _RivalAverages(NamedTuple):
    """`depth` grows with −log Pr(Alt). The shares are each row's and reward's part in the variance of rivals' leads."""

    depth: Float[Array, ""]
    row_shares: Cells
    reward_shares: Cells


class SharpChallenger(Challenger):
    """Rewards each cell with its KL divergence to the likeliest MDP in which a deviation pays, to second order.

    With ε = 0 it averages over all deviations, by their posterior probabilities. With ε > 0 the deviations are
    whole policies: it averages over those that won by ε in recent draws from a tempered posterior. Where the
    prior ties cells together, the likeliest MDPs are found in its own coordinates.
    """

    def init(self, knowledge: Knowledge, event: Event) -> Any:
        if event.exact:
            return jnp.zeros(())
        return _RivalAverages(
            jnp.ones(()),
            jnp.zeros((len(knowledge.concentration), *knowledge.reward_low.shape[1:])),
            jnp.zeros(knowledge.reward_low.shape),
        )

    def reward(self, state: Any, now: Round, key: PRNGKeyArray) -> tuple[Cells, Any, Tries]:
        if (joint := now.knowledge.joint) is not None:
            exact, target = now.event.exact, now.knowledge.target  # type: ignore[attr-defined]
            information, depth = joint_information(key, target, joint, now.event, state if exact else state.depth)
            return information, depth if exact else state._replace(depth=depth), Tries(*jnp.zeros(2))
        knowledge = now.knowledge.data
        belief = knowledge.belief(now.eta, every_row=True)
        known = belief.information(knowledge.reward_std)
        if now.event.exact:
            return *gap_information(known, now.event, state), Tries(*jnp.zeros(2))
        rivals, draws = _with_new_rival(key, state, belief, now.event, known)
        rows, rewards = known.row_visits, known.reward_visits
        information = rivals.row_shares / (rows * (rows + 1)) + rivals.reward_shares / (rewards * (rewards + 1))
        shape = knowledge.structure.available.shape
        return jnp.broadcast_to(rivals.depth * information, shape), rivals, Tries(1.0 * draws, jnp.zeros(()))


def _with_new_rival(
    key: PRNGKeyArray, rivals: _RivalAverages, belief: Belief, event: Event, known: Information
) -> tuple[_RivalAverages, Array]:
    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, _, depth, count = carry
        draw = belief.tempered(1 / depth).sample(jax.random.fold_in(key, count))
        found = event.contains(draw)
        return draw, found, jnp.clip(depth * jnp.exp(_ADAPTATION * (_HIT_RATE - found)), 1, _MAX_DEPTH), count + 1

    start: Any = (known.mean, False, rivals.depth, 0)
    draw, _, depth, draws = jax.lax.while_loop(lambda carry: ~carry[1] & (carry[3] < _MAX_DRAWS), attempt, start)
    gradient = event.linearise(draw)[1]
    rows = belief.layout.moments(draw.transitions, gradient.transitions)[1]
    rewards = known.reward_noise * gradient.rewards**2
    variance = (rows / known.row_visits).sum() + (rewards / known.reward_visits).sum()
    share = jnp.where(variance > 0, _RENEWAL / variance, 0)
    kept = 1 - _RENEWAL
    return _RivalAverages(
        depth, kept * rivals.row_shares + share * rows, kept * rivals.reward_shares + share * rewards
    ), draws

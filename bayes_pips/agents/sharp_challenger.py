"""The challenger that keeps only what makes a posterior draw an alternative, and drops its noise elsewhere."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import rel_entr
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.challengers import Challenger, Round, Tries
from bayes_pips.agents.joint_challenger import joint_information
from bayes_pips.alternative.budget import affordable_gradients
from bayes_pips.alternative.descent import roughly_likeliest
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.gaps import Cells, gap_information
from bayes_pips.inference.belief import Belief, Information
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters, optimal_policy

# The tempering adapts until this share of draws is in Alt.
_HIT_RATE, _ADAPTATION = 0.35, 0.1
_MAX_DRAWS = 12
# This share of the responses looks for new rivals, which get the same share of the running average.
_RENEWAL = 0.25
# It looks for so many, or fewer on a very large MDP. One that costs this many nats more has 1/e of the weight.
_RIVALS, _NATS = 8, 5.0
_MAX_DEPTH = 1e9


class _RivalAverages(NamedTuple):
    """`depth` grows with −log Pr(Alt). A share over a cell's visits is its part in the cost of recent rivals."""

    depth: Float[Array, ""]
    row_shares: Cells
    reward_shares: Cells


class SharpChallenger(Challenger):
    """Rewards each cell with its KL divergence to the likeliest MDP in which a deviation pays.

    With ε = 0 it averages over all deviations, by their posterior probabilities. With ε > 0 the deviations are
    whole policies: it averages over those that won by ε in recent draws from a tempered posterior, and favours the
    likeliest. Where the prior ties cells together, the likeliest MDPs are found in its own coordinates.

    Args:
        answer_only: With ε > 0, challenge only the agent's answer, as `identify` and a `Study` have it do. Otherwise
            it challenges any policy that may be optimal, as a contraction curve measures the true one.
    """

    answer_only: bool = False

    def certifying(self) -> Self:
        return replace(self, answer_only=True)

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
            return *gap_information(key, known, now.event, state), Tries(*jnp.zeros(2))
        chance_key, rival_key = jax.random.split(key)
        due = (jax.random.uniform(chance_key) < _RENEWAL) | ~(state.row_shares.any() | state.reward_shares.any())
        rivals, draws = jax.lax.cond(
            due, lambda: self._renewed(rival_key, state, belief, now.event, known), lambda: (state, jnp.zeros(()))
        )
        rows, rewards = known.row_visits, known.reward_visits
        information = rivals.row_shares / (rows * (rows + 1)) + rivals.reward_shares / (rewards * (rewards + 1))
        shape = knowledge.structure.available.shape
        return jnp.broadcast_to(rivals.depth * information, shape), rivals, Tries(draws, jnp.zeros(()))

    def _renewed(
        self, key: PRNGKeyArray, rivals: _RivalAverages, belief: Belief, event: Event, known: Information
    ) -> tuple[_RivalAverages, Array]:
        def rival(depth: Array, key: PRNGKeyArray) -> tuple[Array, Any]:
            policy_key, draw_key = jax.random.split(key)
            policy = event.policy if self.answer_only else optimal_policy(event.structure, belief.sample(policy_key))
            draw, depth, draws = _tempered_alternative(draw_key, belief, own := replace(event, policy=policy), depth)
            return depth, (*_cost_and_shares(belief, known, roughly_likeliest(belief, own, draw)), draws)

        count = int(np.clip(affordable_gradients(belief, event) // 1000, 2, _RIVALS))
        depth, (costs, rows, rewards, draws) = jax.lax.scan(rival, rivals.depth, jax.random.split(key, count))
        weights = _RENEWAL * jnp.nan_to_num(jax.nn.softmax(-costs / _NATS))
        shares = (
            (1 - _RENEWAL) * old + jnp.tensordot(weights, new, 1)
            for old, new in zip(rivals[1:], (rows, rewards), strict=True)
        )
        return _RivalAverages(depth, *shares), draws.sum(dtype=float)


def _tempered_alternative(key: PRNGKeyArray, belief: Belief, event: Event, depth: Array) -> tuple[Any, ...]:
    """A draw that is usually in Alt, the next `depth` by which to temper, and the draws that it took."""

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, depth, count, _ = carry
        draw = belief.tempered(1 / depth).sample(jax.random.fold_in(key, count))
        found = event.contains(draw)
        return draw, jnp.clip(depth * jnp.exp(_ADAPTATION * (_HIT_RATE - found)), 1, _MAX_DEPTH), count + 1, found

    start: Any = (belief.assemble(belief.concentration, belief.rewards.peak), depth, 0, False)
    return jax.lax.while_loop(lambda carry: ~carry[3] & (carry[2] < _MAX_DRAWS), attempt, start)[:3]


def _cost_and_shares(belief: Belief, known: Information, rival: Parameters) -> tuple[Array, Cells, Cells]:
    """A rival that is no departure from the mean, or an impossible one, has an infinite cost and no shares."""
    noise, shift = known.reward_noise, rival.rewards - known.mean.rewards
    rows = known.row_visits * belief.layout.total(rel_entr(known.mean.transitions, rival.transitions)).clip(0)
    rewards = known.reward_visits * jnp.where(noise > 0, shift**2 / (2 * noise), 0)
    cost = rows.sum() + rewards.sum()
    usable = jnp.isfinite(cost) & (cost > 1e-9)
    return (
        jnp.where(usable, cost, jnp.inf),
        jnp.where(usable, rows * known.row_visits / cost, 0),
        jnp.where(usable, rewards * known.reward_visits / cost, 0),
    )

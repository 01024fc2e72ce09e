"""Where the next episodes should go, and what they would buy.

More visits move each cell's estimate, and leave less doubt around it. Each posterior draw is shrunk in that way, to
first order, and the policy that is best for the moved estimates is scored in it.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayes_pips.logs.experience import shares
from bayes_pips.logs.fitted import FittedLog
from bayes_pips.logs.recommendation import Recommendation
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    action_values,
    choices,
    greedy,
    occupancy,
    plan,
    pool_stages,
    start_sources,
)
from bayes_pips.precision import compiled

# Episodes are sought between these powers of 2 times the log's own size, by halving that span so often.
_POWERS, _HALVINGS = (-4.0, 14.0), 6
_DRAWS = (8, 2000)


class Plan(NamedTuple):
    """A policy to explore with, its occupancy, and each cell's share of what the recommendation may lose.

    The last two have one stage, unless the stages differ.
    """

    weights: np.ndarray
    visits: np.ndarray
    shares: np.ndarray


class Forecaster:
    def __init__(self, log: FittedLog) -> None:
        self._log, self._structure = log, log.structure._replace(available=log.allowed)
        self._stages = len(log.allowed) if log.posterior.stages_differ else 1

    @cached_property
    def _draws(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The sums of `_against_rivals`, and each batch's deviations."""
        log, mixture, doubt, deviations = self._log, np.zeros(()), np.zeros(()), []
        for *batch, _ in log.batches(int(np.clip(log.affordable(10), *_DRAWS))):
            found = _against_rivals(self._structure, self._stages, log.recommendation, log.tolerance, *batch)
            mixture, doubt = mixture + np.asarray(found[0]), doubt + np.asarray(found[1])
            deviations.append(np.asarray(found[2]))
        return mixture, doubt, deviations

    @cached_property
    def plan(self) -> Plan:
        """Play the recommendation half of the time and its rivals the other half, with a few random actions."""
        log, (mixture, doubt, _) = self._log, self._draws
        own = log.followed(log.weights(log.recommendation.policy)).visits
        mixture = mixture + own * log.tolerance
        random_share = np.where(mixture.any(-1, keepdims=True), min(0.1, 0.5 / own.sum()), 1)
        weights = (1 - random_share) * shares(mixture) + random_share * shares(log.allowed)
        explored: Any = log.followed(weights).visits
        return Plan(weights, np.asarray(pool_stages(explored, self._stages)), doubt / (doubt.sum() or 1))

    @cached_property
    def _strength(self) -> np.ndarray:
        """How many steps each cell's present estimate is worth."""
        q, visits = self._log.recommendation.q, self._log.experience.visits
        worth = np.maximum(q.noise / np.maximum(q.variance, 1e-300) - 1, np.maximum(visits, 1))
        return np.where(self._log.experience.steps.any(0), worth, 1)

    def after(self, episodes: float, closing: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """In each draw, the new recommendation's loss, and its gain over the present one.

        The estimates move by chance, or else each lead shrinks by up to `closing` of its standard deviations.
        """
        log, generator, found = self._log, np.random.default_rng([self._log.seed, 3]), []
        known = (self._structure, log.estimate.parameters, log.recommendation, log.tried, self._strength)
        for deviations in self._draws[2]:
            noise = generator.standard_normal((len(deviations), 2, *self.plan.visits.shape))
            moves = float(closing is None), closing or 0.0
            found.append(np.asarray(_futures(*known, episodes * self.plan.visits, *moves, deviations, noise)))
        losses, gains = np.concatenate(found).T
        return losses, gains

    def episodes_needed(self, epsilon: float, delta: float, closing: float) -> int | None:
        """Those that bring the error probability to `delta`. None if thousands of times the log would not."""
        log, (low, high) = self._log, _POWERS
        size = max(log.episodes.count.sum() / self.plan.visits.sum(), 1)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            loss = np.quantile(self.after(size * 2**middle, closing)[0], 1 - delta, method="weibull")
            low, high = (low, middle) if loss <= epsilon + log.tolerance else (middle, high)
        return None if high == _POWERS[1] else max(int(float(f"{size * 2**high:.2g}")), 1)


@compiled(static_argnums=1)
def _against_rivals(
    structure: Structure,
    stages: int,
    recommendation: Recommendation,
    tolerance: float,
    parameters: Parameters,
    initial: Array,
) -> tuple[Array, Array, Array]:
    """A draw's rival is its optimal policy, and its deviations are how far each cell's parameters move that cell's Q.

    This gives two sums over draws, weighted by their losses: of both policies' occupancy, and of each cell's part in
    the rival's lead. Then the deviations.
    """

    def one(parameters: Parameters, initial: Array) -> tuple[Array, Array, Array]:
        drawn, own = structure._replace(initial=initial), choices(structure, recommendation.policy)
        q, v = plan(drawn, parameters)
        deviations = action_values(structure, parameters, recommendation.values) - recommendation.q.mean
        sides = jnp.stack([choices(drawn, greedy(q + tolerance * own, drawn.available)), own])
        rival, visits = jax.vmap(lambda side: occupancy(drawn, parameters.transitions, side, start_sources(drawn)))(
            sides
        )
        loss = (visits * (v[..., None] - q)).sum()
        lead = pool_stages((rival - visits) * deviations, stages)
        return loss * (rival + visits), (loss > tolerance) * loss * lead.clip(0), deviations

    mixture, doubt, deviations = jax.vmap(one)(parameters, initial)
    return mixture.sum(0), doubt.sum(0), deviations


@compiled()
def _futures(
    structure: Structure,
    mean: Parameters,
    recommendation: Recommendation,
    tried: Array,
    strength: Array,
    visits: Array,
    by_chance: float,
    closing: float,
    deviations: Array,
    noise: Array,
) -> Array:
    q, kept = recommendation.q, strength / (strength + visits)
    allowed = tried | (structure.available & (visits >= 1))
    own_mean, own_variance = (jnp.take_along_axis(part, recommendation.policy[..., None], -1) for part in q[:2])
    reach = closing * jnp.sqrt(q.variance + own_variance)
    closed = (1 - kept) * jnp.clip(own_mean - q.mean, -reach, reach)

    def one(deviations: Array, noise: Array) -> Array:
        moved = mean.rewards + closed + by_chance * jnp.sqrt((1 - kept) * q.variance) * noise[0]
        scores = plan(structure, mean._replace(rewards=moved), allowed).q - jnp.sqrt(kept) * recommendation.penalties
        doubt = kept * deviations + jnp.sqrt(kept * (1 - kept) * q.noise / strength) * noise[1]
        policies = (choices(structure, own) for own in (greedy(scores, allowed), recommendation.policy))
        drawn, sides = mean._replace(rewards=moved + doubt), jnp.stack([structure.available, *policies])
        return -jnp.diff(jax.vmap(lambda side: plan(structure, drawn, side).v[0] @ structure.initial)(sides))

    return jax.vmap(one)(deviations, noise)

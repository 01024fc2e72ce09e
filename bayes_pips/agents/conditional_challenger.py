"""PIPS's default challenger: a chain on the posterior given Alt, whose cost does not grow."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_pips.agents.challengers import Challenger, Tries
from bayes_pips.alternative.descent import Effort, Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.mixture import Mixture, sharpen, tilted_draw
from bayes_pips.alternative.modes import search, slot_count
from bayes_pips.alternative.tilting import origin, reward_log_normaliser, row_excess
from bayes_pips.checks import whole_number
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.rollout import choose

# The modes follow the data each time the episodes grow by the first factor, and are sought anew by the second.
_REFRESH_GROWTH, _SEARCH_GROWTH = 1.1, 2.0
# Plain draws serve once this share of them is in Alt, and until half of it is.
_COMMON = 0.4
_MAX_ROUNDS = 128


class _Responsibilities(NamedTuple):
    """The mixture's components in single precision, measured from `centre`. Reading them is most of an episode."""

    tilt: Float[Array, "component coordinate"]
    offset: Float[Array, "component"]
    centre: Point

    @classmethod
    def of(cls, mixture: Mixture, centre: Point) -> "_Responsibilities":
        return cls(mixture.tilt.astype(jnp.float32), mixture.log_densities(centre), centre)

    def at(self, point: Point) -> Float[Array, "component"]:
        """The log of each component's responsibility for a point."""
        scores = self.tilt @ (point - self.centre).astype(jnp.float32) + self.offset
        return jax.nn.log_softmax(scores.astype(jnp.float32))


class _Guide(NamedTuple):
    """The proposals, with what they were made for. `common` means that plain draws suffice."""

    modes: Modes
    mixture: Mixture
    row_excess: Array
    responsibilities: _Responsibilities
    question: Array
    common: Bool[Array, ""]
    refresh_at: Float[Array, ""]
    search_at: Float[Array, ""]


class _Chain(NamedTuple):
    """`shares` are the point's log responsibilities. `probability` averages recent weights, and estimates Pr(Alt)."""

    guide: _Guide
    point: Point
    shares: Float[Array, "component"]
    found: Bool[Array, ""]
    probability: Float[Array, ""]


class ConditionalChallenger(Challenger):
    """Draws from the same distribution as rejection, at a cost that does not grow.

    Each episode takes `steps` independence Metropolis–Hastings steps from the last challenger, with proposals
    from the tilted mixture. While alternatives are common it starts afresh, which is exact rejection sampling.
    """

    steps: int = 1

    def __post_init__(self) -> None:
        self._check("steps", whole_number)

    def init(self, knowledge: Knowledge, event: Event) -> _Chain:
        belief = knowledge.belief()
        modes = Modes.empty(slot_count(event, belief.size), belief.size)
        mixture, excess, responsibilities = jax.tree.map(jnp.zeros_like, jax.eval_shape(_proposals, belief, modes))
        guide = _Guide(modes, mixture, excess, responsibilities, _question(event), jnp.bool_(True), *jnp.zeros(2))
        return _Chain(guide, origin(belief), jnp.zeros(len(modes.cost) + 1, jnp.float32), jnp.bool_(True), jnp.ones(()))

    def draw(
        self, state: _Chain, knowledge: Knowledge, eta: Array, event: Event, episode: Array, key: PRNGKeyArray
    ) -> tuple[Parameters, _Chain, Tries]:
        belief = knowledge.belief(eta)
        guide_key, step_key = jax.random.split(key)
        guide, common = state.guide, state.probability > _COMMON
        outdated = jnp.where(guide.common, state.probability < _COMMON / 2, (guide.question != _question(event)).any())
        due = outdated | (episode >= guide.refresh_at)

        def refresh() -> tuple[_Guide, Array]:
            fresh = _refreshed(guide_key, guide, belief, event, episode, common)
            return fresh, fresh.responsibilities.at(state.point)

        guide, shares = jax.lax.cond(due, refresh, lambda: (guide, state.shares))
        # After a miss, one round an episode is enough until the proposals change.
        rounds = jnp.where(state.found | due, _MAX_ROUNDS, 1)

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            place, _, probability, count = carry
            holding = (count == 0) & state.found & ~guide.common
            place, found, weight = self._metropolis(
                jax.random.fold_in(step_key, count), belief, event, guide, place, holding
            )
            return place, found, probability + (weight - probability) * self.steps / 48, count + 1

        start: Any = ((state.point, shares), False, state.probability, 0)
        (point, shares), found, probability, count = jax.lax.while_loop(
            lambda carry: ~carry[1] & (carry[3] < rounds), advance, start
        )
        chain = _Chain(guide, point, shares, found, probability)
        return belief.parameters(point), chain, Tries(1.0 * count * self.steps, 1.0 - found)

    def _metropolis(
        self, key: PRNGKeyArray, belief: Belief, event: Event, guide: _Guide, place: tuple[Point, Array], holding: Array
    ) -> tuple[tuple[Point, Array], Array, Array]:
        """Steps on (point, component), whose target is the belief on Alt times the component's responsibility.

        Responsibilities need only sum to 1, so rounded ones that are a few episodes old keep this exact.
        Gives the point with its responsibilities, whether it is in Alt, and the proposals' mean weight.
        """
        (point, shares), mixture, steps = place, guide.mixture, jnp.arange(self.steps + 1)
        choice_key, draw_key = jax.random.split(key)
        choice, acceptance = jax.random.uniform(choice_key, (2, len(steps)))
        components = choose(jnp.exp(jnp.where(steps[:, None] == 0, shares, mixture.log_share)), choice)
        keys = jax.random.split(draw_key, len(steps))[1:]
        drawn = jax.lax.map(lambda each: tilted_draw(each[0], belief, mixture, each[1]), (keys, components[1:]))
        # The chain's own point comes first, and is only weighed.
        candidates = jax.tree.map(lambda own, new: jnp.concatenate([own[None], new]), (point, jnp.zeros(2)), drawn)
        points, log_ratios = jax.vmap(partial(sharpen, belief, event, mixture))(components, *candidates)
        all_shares = jnp.concatenate([shares[None], jax.lax.map(guide.responsibilities.at, points[1:])])

        def log_density(point: Point, component: Array) -> Array:
            tilt = mixture.tilt[component]
            normaliser = reward_log_normaliser(belief.rewards, belief.split(tilt)[1])
            normaliser -= (belief.concentration * guide.row_excess[component]).sum()
            return mixture.log_share[component] + tilt @ (point - origin(belief)) - normaliser

        log_weights = log_ratios + all_shares[steps, components] - jax.vmap(log_density)(points, components)
        log_weights = jnp.where(jnp.isfinite(log_ratios) & (holding | (steps > 0)), log_weights, -jnp.inf)
        current = jnp.zeros((), int)
        for step in range(1, len(steps)):
            current = jnp.where(jnp.log(acceptance[step]) < log_weights[step] - log_weights[current], step, current)
        found = jnp.isfinite(log_weights[current])
        # A sharpened pivot may be out of range, so a miss falls back on the last point.
        place = (jnp.where(found, points[current], point), all_shares[current])
        return place, found, jnp.exp(jnp.minimum(log_weights[1:], 1)).mean()


def _proposals(belief: Belief, modes: Modes) -> tuple[Mixture, Array, _Responsibilities]:
    mixture = Mixture.of(belief, modes)
    excess = jax.vmap(lambda tilt: row_excess(belief.split(tilt)[0]))(mixture.tilt)
    return mixture, excess, _Responsibilities.of(mixture, origin(belief))


def _question(event: Event) -> Array:
    return jnp.where(event.scope, event.policy, -1)


def _refreshed(key: PRNGKeyArray, guide: _Guide, belief: Belief, event: Event, episode: Array, common: Array) -> _Guide:
    question = _question(event)
    anew = (episode >= guide.search_at) | (guide.question != question).any() | guide.common
    effort = Effort(sweep=anew, patience=jnp.where(anew, Effort.thorough(event).patience, 0), tolerance=0.02)
    empty = Modes.empty(*guide.modes.tilt.shape)
    # Modes of another policy may have deviations that this one does not.
    starts = guide.modes._replace(
        cost=jnp.where(event.deviations.ravel()[guide.modes.deviation], guide.modes.cost, jnp.inf)
    )
    modes = jax.lax.cond(common, lambda: empty, lambda: search(key, belief, event, starts, effort).modes)
    search_at = jnp.where(anew, episode * _SEARCH_GROWTH, guide.search_at)
    return _Guide(modes, *_proposals(belief, modes), question, common, episode * _REFRESH_GROWTH + 4, search_at)

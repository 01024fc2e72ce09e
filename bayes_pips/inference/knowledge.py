"""A conjugate prior and its data, as arrays for compiled code. This is all that an agent sees."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.scipy.special import rel_entr
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_pips.inference.belief import Belief
from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.planning import Parameters, Structure, pool_stages
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.rollout import Episode


class Tally(NamedTuple):
    """Sufficient statistics, stage by stage, with next states in the layout of the prior's outcomes."""

    counts: Float[Array, "stage state action outcome"]
    visits: Float[Array, "stage state action"]
    reward_sums: Float[Array, "stage state action"]
    reward_squares: Float[Array, "stage state action"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Knowledge:
    """A mean reward is `reward_low + reward_width·x`. x has the prior `reward_prior`, or a beta with `coins`."""

    structure: Structure
    concentration: Float[Array, "#stage state action outcome"]
    reward_low: Float[Array, "#stage state action"]
    reward_width: Float[Array, "#stage state action"]
    reward_prior: UnitNormal | None
    coins: Float[Array, "#stage state action 2"] | None
    reward_std: Float[Array, ""]
    tally: Tally
    fractional: bool = field(metadata={"static": True})

    @classmethod
    def before_data(cls, prior: ConjugatePrior, problem: Problem, reward_std: float, fixed: bool = True) -> "Knowledge":
        """Unless the prior is `fixed`, the layout leaves room for `with_prior`."""
        possible = prior.concentration > 0
        widest = int(possible.sum(-1).max())
        # Listing each cell's successors pays for its indexing once it halves the rows.
        listed = fixed and 2 * widest <= problem.states
        successors = np.argsort(~possible, -1, kind="stable")[..., :widest].astype(np.int32) if listed else None
        concentration, continuation, payoffs = (
            None if table is None else _by_outcome(table, successors)
            for table in (prior.concentration, problem.continuation, prior.payoffs)
        )
        cells = problem.available.shape
        tally: Any = (np.zeros((*cells, widest if listed else problem.states)), *np.zeros((3, *cells)))
        structure: Any = (problem.initial, problem.available, successors, continuation, payoffs)
        shapes = [
            prior.concentration[possible],
            *([] if prior.successes is None else [prior.successes, prior.failures]),
        ]
        fields: Any = _prior_fields(prior, np) | {"concentration": concentration, "reward_std": np.float64(reward_std)}
        fractional = not fixed or any(np.min(part) < 1 for part in shapes)  # type: ignore[arg-type]
        return cls(Structure(*structure), **fields, tally=Tally(*tally), fractional=fractional)

    def with_prior(self, prior: ConjugatePrior, reward_std: Array | None) -> Self:
        return replace(
            self, **_prior_fields(prior, jnp), reward_std=self.reward_std if reward_std is None else reward_std
        )

    def given(
        self, counts: np.ndarray, reward_means: np.ndarray, reward_squares: np.ndarray | None = None, visits: Any = None
    ) -> Self:
        """The same prior with other data, which must lie in its support.

        `visits` exceed the counts where a log has steps whose next state is unknown.
        """
        visits = counts.sum(-1, dtype=float) if visits is None else np.asarray(visits, float)
        squares = visits * reward_means**2 if reward_squares is None else reward_squares
        tally: Any = (
            _by_outcome(counts, self.structure.successors).astype(float),
            visits,
            visits * reward_means,
            squares,
        )
        return replace(self, tally=Tally(*tally))

    def weighted(self, transitions: Any = 1.0, rewards: Any = 1.0) -> Self:
        """With each cell's transitions, and its rewards, counted at these weights. Frequencies and means stay."""
        counts, *of_rewards = self.tally
        weighted = Tally(counts * jnp.expand_dims(transitions, -1), *(part * rewards for part in of_rewards))
        return replace(self, tally=weighted)

    def refreshed(self, key: PRNGKeyArray, episode: Array) -> Self:
        """Called before each episode. A closed form is always up to date."""
        return self

    @property
    def data(self) -> "Knowledge":
        """The conjugate fields alone, without any sampler's state."""
        return Knowledge(*(getattr(self, part.name) for part in fields(Knowledge)))

    def draw(self, key: PRNGKeyArray) -> Parameters:
        """One posterior draw. Single precision halves the cost, and rounds far below the posterior's spread.

        A reward is rounded only in its own units, as its range may be far wider than it is.
        """
        belief = self.belief()
        rows, rewards = replace(belief, concentration=belief.concentration.astype(jnp.float32)).sample(key)
        return Parameters(rows, rewards.astype(jnp.float32))

    def observe(self, episode: Episode) -> Self:
        """Add one episode, whose transitions must lie in the prior's support."""
        stages = jnp.arange(len(episode.states))
        cells = (stages, episode.states, episode.actions)
        outcomes = episode.next_states
        if (successors := self.structure.successors) is not None:
            listed = successors[jnp.minimum(stages, len(successors) - 1), episode.states, episode.actions]
            outcomes = (listed == episode.next_states[:, None]).argmax(-1)
        steps = episode.alive.astype(float)
        rewards = steps * episode.rewards
        counts, visits, sums, squares = self.tally
        tally = Tally(
            counts.at[(*cells, outcomes)].add(steps),
            visits.at[cells].add(steps),
            sums.at[cells].add(rewards),
            squares.at[cells].add(rewards**2),
        )
        return replace(self, tally=tally)

    def by_next_state(self, rows: Any) -> np.ndarray:
        """Rows over outcomes, with any leading axes, as rows over next states."""
        if self.structure.successors is None:
            return np.asarray(rows)
        table = np.zeros((*rows.shape[:-1], len(self.structure.initial)), rows.dtype)
        np.put_along_axis(table, np.broadcast_to(self.structure.successors, rows.shape), rows, -1)
        return table

    def tally_by_next_state(self) -> Tally:
        counts: Any = self.by_next_state(self.tally.counts)
        return self.tally._replace(counts=counts)

    def labelled(self, parameters: Parameters, problem: Problem, leading: tuple[str, ...] = ()) -> xr.Dataset:
        """`transitions` and mean `rewards` for every stage. A last stage without rows takes the prior's mean."""
        rows, rewards = map(np.asarray, parameters)
        if rows.shape[-4] < len(self.concentration):
            last = np.asarray(self.concentration[-1:] / self.concentration[-1:].sum(-1, keepdims=True))
            rows = np.concatenate([rows, np.broadcast_to(last, (*rows.shape[:-4], *last.shape))], -4)
        if self.structure.payoffs is not None:
            rewards = rewards + np.einsum("...i,...i", rows, self.structure.payoffs)
        cells, dims = (*rows.shape[:-4], *problem.available.shape), (*leading, *problem.coords)
        return xr.Dataset(
            {
                "transitions": (dims, np.broadcast_to(self.by_next_state(rows), (*cells, problem.states))),
                "rewards": (dims[:-1], np.broadcast_to(rewards, cells)),
            },
            {**dict(zip(leading, map(np.arange, cells), strict=False)), **problem.coords},
        )

    @property
    def visited(self) -> Bool[Array, "stage state"]:
        """The (stage, state) that an episode has visited or may start from."""
        return jnp.asarray(self.tally.visits > 0).any(-1).at[0].max(self.structure.initial > 0)

    @property
    def row_counts(self) -> Float[Array, "#stage state action outcome"]:
        return pool_stages(self.tally.counts, len(self.concentration))

    @property
    def row_visits(self) -> Float[Array, "#stage state action"]:
        """The transitions seen from each cell. A visit whose next state is unknown says nothing of the row."""
        return self.row_counts.sum(-1)

    @property
    def row_stages(self) -> int:
        """How many stages' rows can affect a return. The last stage's do only if they carry rewards."""
        return max(len(self.concentration) - (self.structure.payoffs is None), 1)

    def reward_data(self) -> tuple[Array, Array]:
        """Visits, and sample means on the unit scale. Known rewards count as unvisited."""
        visits, sums = (pool_stages(part, len(self.reward_low)) for part in self.tally[1:3])
        visits = jnp.where(self.reward_width > 0, visits, 0)
        scale = jnp.where(visits > 0, visits * self.reward_width, 1)
        return visits, jnp.where(visits > 0, (sums - visits * self.reward_low) / scale, 0)

    def belief(self, eta: Any = 1.0, *, every_row: bool = False) -> Belief:
        """The posterior with the likelihood raised to the power η, over the rows that affect a return."""
        visits, means = self.reward_data()
        concentration = (self.concentration + eta * self.row_counts)[: None if every_row else self.row_stages]
        if self.coins is not None:
            unused = UnitNormal(*jnp.zeros((3, *visits.shape)))
            tosses = eta * visits[..., None] * jnp.clip(jnp.stack([means, 1 - means], -1), 0, 1)
            belief = Belief(concentration, unused, self.reward_low, self.reward_width, self.fractional)
            return belief.with_coins(self.coins + tosses)
        curvature = eta * visits * (self.reward_width / self.reward_std) ** 2
        rewards = (
            UnitNormal.around(means, curvature)
            if self.reward_prior is None
            else self.reward_prior.times(means, curvature)
        )
        return Belief(concentration, rewards, self.reward_low, self.reward_width, self.fractional)

    def empirical(self) -> Parameters:
        """M̂. An unvisited cell has the prior's mean row and its least reward, and means are clipped to its range."""
        counts = self.row_counts
        rows = jnp.where(counts.sum(-1, keepdims=True) > 0, counts, self.concentration)
        rewards = self.reward_low + self.reward_width * jnp.clip(self.reward_data()[1], 0, 1)
        return Parameters(rows * (1 / rows.sum(-1, keepdims=True)), rewards)

    def divergence(self, model: Parameters, other: Parameters, least: Any = 0.0) -> Float[Array, "stage state action"]:
        """KL(model ‖ other) for one visit to each cell, with `other`'s probabilities raised to at least `least`."""
        horizon = len(self.structure.available)
        rows = model.transitions[: self.row_stages]
        terms = jnp.where(rows > 0, rows * jnp.log(rows / jnp.maximum(other.transitions[: len(rows)], least)), 0).sum(
            -1
        )
        # The last stage's next state tells something only if its row is shared or carries rewards.
        shared = len(self.concentration) < horizon
        stages = horizon if shared or self.structure.payoffs is not None else horizon - 1
        terms = (
            jnp.broadcast_to(terms, self.structure.available.shape)
            if shared
            else jnp.pad(terms[:stages], ((0, horizon - stages), (0, 0), (0, 0)))
        )
        rewards = jnp.where(self.reward_width > 0, (model.rewards - other.rewards) ** 2, 0) / (2 * self.reward_std**2)
        if self.coins is not None:
            own, others = (
                jnp.clip((side.rewards - self.reward_low) / self.reward_width, 0, 1) for side in (model, other)
            )
            rewards = rel_entr(own, jnp.maximum(others, least)) + rel_entr(1 - own, jnp.maximum(1 - others, least))
        return jnp.maximum(rewards + terms, 0)


def _prior_fields(prior: ConjugatePrior, xp: Any) -> dict[str, Any]:
    width = prior.reward_high - prior.reward_low
    normal = None
    if prior.reward_precision is not None:
        centre, curvature = (prior.reward_mean - prior.reward_low) / width, prior.reward_precision * width**2
        normal = UnitNormal.around(centre, curvature, xp)
    coins = None if prior.successes is None else xp.stack([prior.successes, prior.failures], -1)
    return {
        "concentration": prior.concentration,
        "reward_low": prior.reward_low,
        "reward_width": width,
        "reward_prior": normal,
        "coins": coins,
    }


def _by_outcome(table: np.ndarray, successors: Any) -> np.ndarray:
    return table if successors is None else np.take_along_axis(table, np.asarray(successors), -1)

"""The empirical model that UCBVI, BPI-UCBVI and SSR plan in, kept in the layout that makes planning quick."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_pips.agents.optimism import Bonus, Clip, optimistic_backup
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.layout import DENSE, Layout
from bayes_pips.mdp.planning import Structure, Values, at_stage, backward, outcome_values
from bayes_pips.mdp.rollout import Episode

# Unrolling up to this many stages, of up to this many probabilities, saves a third of the time. Beyond, it loses.
_UNROLLED_STAGES, _UNROLLED_SIZE = 16, 512


class Limits(NamedTuple):
    """The range that the prior allows for a step's mean reward, and so for the value from each stage on.

    `payoff_span` is the part of that range that comes with the transition. Taking `offset` from every reward
    changes no decision: it is `low`, or 0 if episodes can end early.
    """

    low: Float[Array, ""]
    high: Float[Array, ""]
    payoff_span: Float[Array, ""]
    offset: Float[Array, ""]
    horizon: Float[Array, ""]

    @classmethod
    def of(cls, knowledge: Knowledge) -> "Limits":
        structure = knowledge.structure
        available = jnp.asarray(structure.available)
        low, high = _extremes(knowledge.reward_low, knowledge.reward_low + knowledge.reward_width, available)
        least, most = jnp.zeros(2)
        if structure.payoffs is not None:
            possible = knowledge.layout.spread(available) & (knowledge.concentration > 0)
            least, most = _extremes(structure.payoffs, structure.payoffs, possible)
        # The steps after an episode's end pay 0.
        ends = (structure.continuation is not None) | ~available.any(-1).all()
        low, high = low + least, high + most
        low, high = jnp.where(ends, jnp.minimum(low, 0), low), jnp.where(ends, jnp.maximum(high, 0), high)
        return cls(low, high, most - least, jnp.where(ends, 0, low), jnp.asarray(len(available), float))

    def floor(self, stage: Array | int) -> Array:
        return (self.horizon - stage) * self.low

    def ceiling(self, stage: Array | int) -> Array:
        return (self.horizon - stage) * self.high

    def span(self, stage: Array | int) -> Array:
        return (self.horizon - stage) * (self.high - self.low)

    def outcome_span(self, stage: Array | int) -> Array:
        """How far apart the values of a cell's outcomes can be."""
        return self.span(stage + 1) + self.payoff_span


def _extremes(lows: Array, highs: Array, where: Array) -> tuple[Array, Array]:
    return jnp.where(where, lows, jnp.inf).min(), jnp.where(where, highs, -jnp.inf).max()


def by_cell(table: Float[Array, "#stage state action"]) -> Float[Array, "#stage cell"]:
    return table.reshape(len(table), -1)


class Frequencies(NamedTuple):
    """p̂ with the outcome before the cell, so that sums over outcomes run on whole vectors of cells.

    An episode changes one row a stage, and only those are recomputed. An unvisited row is uniform on its support.
    """

    rows: Float[Array, "#stage outcome cell"]
    limits: Limits

    @classmethod
    def of(cls, knowledge: Knowledge, *, rough: bool = False) -> "Frequencies":
        """`rough` allows single precision, which is quicker and rounds far below a bonus."""
        precision = jnp.float32 if rough and knowledge.structure.payoffs is None else float
        rows = _normalised(knowledge.row_counts, knowledge.concentration, knowledge.layout).astype(precision)
        return cls(rows.reshape(len(rows), -1, rows.shape[-1]).swapaxes(1, 2), Limits.of(knowledge))

    def after(self, knowledge: Knowledge, played: Episode) -> "Frequencies":
        if knowledge.layout.owners is not None:
            return self.of(knowledge, rough=self.rows.dtype == jnp.float32)
        counts, cell = jnp.asarray(knowledge.tally.counts), (played.states, played.actions)
        stages = jnp.arange(len(counts))
        tables = jnp.minimum(stages, len(self.rows) - 1)
        seen = counts[:, *cell].sum(0) if len(self.rows) == 1 else counts[stages, *cell]
        rows = _normalised(seen, jnp.asarray(knowledge.concentration)[tables, *cell]).astype(self.rows.dtype)
        return self._replace(rows=self.rows.at[tables, :, played.states * counts.shape[2] + played.actions].set(rows))

    def moments(self, structure: Structure, stage: Array, next_values: Array) -> tuple[Array, Array]:
        """The mean and the variance of the value of each cell's outcome."""
        rows = at_stage(self.rows, stage)
        ahead = outcome_values(structure, stage, next_values).astype(rows.dtype)
        if structure.layout.owners is not None:
            return tuple(map(jnp.ravel, structure.layout.moments(rows.T[:, None], ahead)))  # type: ignore[return-value]
        ahead = ahead.reshape(-1, len(rows)).T
        mean = (rows * ahead).sum(0)
        return mean, (rows * (ahead - mean) ** 2).sum(0)

    def plan(self, knowledge: Knowledge, rewards: Array, bonus: Bonus, clip: Clip) -> Values:
        """The values of `optimistic_backup`. Q is not clipped, so that a limit does not make actions tie."""
        structure, limits = knowledge.structure, self.limits
        horizon = len(structure.available)

        # Without their offset, values round in proportion to the rewards' range and not to their size.
        def offset(stage: Array) -> Array:
            return (limits.horizon - stage) * limits.offset

        backup = optimistic_backup(
            structure,
            lambda stage, next_values: self.moments(structure, stage, next_values),
            by_cell(rewards - limits.offset),
            by_cell(knowledge.row_visits),
            bonus,
            lambda stage, q: clip(stage, q + offset(stage)) - offset(stage),
        )
        small = horizon <= _UNROLLED_STAGES and self.rows[0].size <= _UNROLLED_SIZE
        q, v = backward(structure, backup, unroll=small)
        offsets = offset(jnp.arange(horizon))[:, None]
        return Values(q + offsets[..., None], v + offsets)


def _normalised(counts: Array, concentration: Array, layout: Layout = DENSE) -> Array:
    weights = jnp.where(layout.spread(layout.total(counts) > 0), counts, concentration > 0)
    return weights / layout.spread(layout.total(weights))

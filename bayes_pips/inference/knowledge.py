"""A conjugate prior and its data, as arrays for compiled code. This is all that an agent sees."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_pips.inference.belief import Belief
from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.families import reward_family
from bayes_pips.inference.families.base import RewardFamily, Rewards
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.layout import DENSE, Layout, block_width
from bayes_pips.mdp.planning import Parameters, Structure, pool_stages
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.rollout import Episode
from bayes_pips.mdp.sparse import SparseTable, Table, dense_if_small, entries, row_sums
from bayes_pips.mdp.statistics import Statistics, Tally
from bayes_pips.memory import require_memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Knowledge:
    """A mean reward is `reward_low + reward_width·x`. The rewards' `family` holds x's prior as `reward_prior`."""

    structure: Structure
    concentration: Float[Array, "#stage state action outcome"]
    reward_low: Float[Array, "#stage state action"]
    reward_width: Float[Array, "#stage state action"]
    reward_prior: Any
    reward_std: Float[Array, ""]
    tally: Tally
    fractional: bool = field(metadata={"static": True})
    family: RewardFamily = field(metadata={"static": True})
    # Whether every visit is known to be in the counts too, as in a simulation. That saves summing them.
    simulated: bool = field(metadata={"static": True})

    @classmethod
    def before_data(
        cls, prior: ConjugatePrior, problem: Problem, reward_std: float, fixed: bool = True, blocks: bool = True
    ) -> "Knowledge":
        """Unless the prior is `fixed`, the layout is dense, to leave room for `with_prior`."""
        layout, widths = DENSE, prior.widths.max(0).astype(int).ravel()
        # Listing each cell's successors pays for its indexing once it halves the rows.
        if fixed and (2 * widths.max() <= problem.states or (blocks and block_width(widths))):
            layout = Layout.of(prior.concentration.shape, entries(prior.concentration)[0], blocks=blocks)[0]
        cells = problem.available.shape
        rows = (problem.horizon, *(prior.concentration if layout.successors is None else layout.successors).shape[1:])
        require_memory(
            16.0 * math.prod(rows),
            f"A posterior over {problem.states:,} states, {problem.actions:,} actions and {problem.horizon:,} stages",
            "Declare the prior's support, shorten the horizon, or merge states.",
        )
        concentration = layout.place(prior.concentration)
        known = (None if table is None else layout.gather(table) for table in (problem.continuation, prior.payoffs))
        structure: Any = (problem.initial, problem.available, layout, *known)
        tally: Any = (np.broadcast_to(0.0, shape) for shape in (rows, cells, cells, cells))
        shapes = [
            concentration[concentration > 0],
            *([] if prior.successes is None else [prior.successes, prior.failures]),
        ]
        family = reward_family(problem.likelihood)
        fields: Any = _prior_fields(prior, family, np) | {
            "concentration": concentration,
            "reward_std": np.float64(reward_std),
        }
        fractional = not fixed or any(np.min(part) < 1 for part in shapes)  # type: ignore[arg-type]
        return cls(
            problem.objective.structure(*structure),
            **fields,
            tally=Tally(*tally),
            fractional=fractional,
            family=family,
            simulated=False,
        )

    def with_prior(self, prior: ConjugatePrior, reward_std: Array | None) -> Self:
        return replace(
            self,
            **_prior_fields(prior, self.family, jnp),
            reward_std=self.reward_std if reward_std is None else reward_std,
        )

    @property
    def layout(self) -> Layout:
        return self.structure.layout

    def given(
        self, counts: Table, reward_means: np.ndarray, reward_squares: np.ndarray | None = None, visits: Any = None
    ) -> Self:
        """The same prior with other data, which must lie in its support.

        `visits` exceed the counts where a log has steps whose next state is unknown.
        """
        visits = np.asarray(row_sums(counts) if visits is None else visits, float)
        squares = visits * reward_means**2 if reward_squares is None else reward_squares
        tally: Any = (
            self.layout.place(counts),
            visits,
            visits * reward_means,
            squares,
        )
        return replace(self, tally=Tally(*tally), simulated=False)

    def weighted(self, transitions: Any = 1.0, rewards: Any = 1.0) -> Self:
        """With each cell's transitions, and its rewards, counted at these weights. Frequencies and means stay."""
        counts, *of_rewards = self.tally
        weighted = Tally(
            counts * self.layout.spread(jnp.asarray(transitions)), *(part * rewards for part in of_rewards)
        )
        return replace(self, tally=weighted, simulated=False)

    def refreshed(self, key: PRNGKeyArray, episode: Array) -> Self:
        """Called before each episode. A closed form is always up to date."""
        return self

    def caught_up(self) -> Self:
        """Called before an answer, if many episodes may have come since the last one began."""
        return self

    @property
    def joint(self) -> Any:
        """A normal approximation to a posterior that ties cells together, or None if they count as independent."""
        return None

    @property
    def restricted(self) -> bool:
        """Whether the prior may rule out MDPs that have its support, shared stages and reward range."""
        return False

    @property
    def learnt(self) -> Any:
        """The part that episodes change. Compiled code hands back only this, as each array costs a copy."""
        return self.tally

    def having(self, learnt: Any) -> Self:
        return replace(self, tally=learnt)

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
        cells = episode.cells(len(self.structure.available))
        steps = episode.alive.astype(float)
        rewards = steps * episode.rewards
        counts, visits, sums, squares = self.tally
        tally = Tally(
            counts.at[(cells[0], *self.layout.locate(*cells, episode.next_states))].add(steps),
            visits.at[cells].add(steps),
            sums.at[cells].add(rewards),
            squares.at[cells].add(rewards**2),
        )
        return replace(self, tally=tally)

    def by_next_state(self, rows: Any) -> np.ndarray:
        """Rows over outcomes, with any leading axes, as rows over next states."""
        return self.layout.by_next_state(np.asarray(rows), len(self.structure.initial))

    def statistics(self, problem: Problem) -> Statistics:
        """The data. A visit whose next state is unknown is in the rewards' means, but not in the counts."""
        _, visits, sums, squares = map(np.asarray, self.tally)
        shape = (*visits.shape, visits.shape[1])
        counts = dense_if_small(SparseTable.of(shape, *self.layout.entries(self.tally.counts)))
        return Statistics(counts, sums / np.where(visits > 0, visits, 1), squares, problem)

    def tally_by_next_state(self) -> Tally:
        counts: Any = self.by_next_state(self.tally.counts)
        return self.tally._replace(counts=counts)

    def labelled(
        self, parameters: Parameters, problem: Problem, leading: tuple[str, ...] = (), sparse: bool = False
    ) -> xr.Dataset:
        """`transitions` and mean `rewards` for every stage. A last stage without rows takes the prior's mean.

        `sparse` lists the possible transitions along one dimension, and shared stages only once.
        """
        rows, rewards = map(np.asarray, parameters)
        if rows.shape[-4] < len(self.concentration):
            last = np.asarray(self.layout.normalised(self.concentration[-1:]))
            rows = np.concatenate([rows, np.broadcast_to(last, (*rows.shape[:-4], *last.shape))], -4)
        if self.structure.payoffs is not None:
            rewards = rewards + np.asarray(self.layout.total(rows * np.asarray(self.structure.payoffs)))
        cells, dims = (*rows.shape[:-4], *problem.available.shape), (*leading, *problem.coords)
        coords = {**dict(zip(leading, map(np.arange, cells), strict=False)), **problem.coords}
        if sparse:
            where, possible = self.layout.entries(self.concentration)[0], np.asarray(self.concentration) > 0
            transitions = (*leading, "transition"), rows[..., possible]
            for dim, index in zip(problem.coords, where, strict=True):
                coords[f"transition_{dim}"] = ("transition", coords[dim][index])  # type: ignore[assignment]
            del coords["next_state"]
        else:
            size = 8.0 * math.prod((*rows.shape[:-3], *cells[-2:], problem.states))
            require_memory(size, "Dense transitions", "Merge states, or for draws pass sparse=True.")
            transitions = dims, np.broadcast_to(self.by_next_state(rows), (*cells, problem.states))
        means = {"rewards": rewards} | ({"costs": 0 - rewards} if problem.objective.costs else {})
        by_cell = {name: (dims[:-1], np.broadcast_to(own, cells)) for name, own in means.items()}
        return xr.Dataset({"transitions": transitions} | by_cell, coords)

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
        if self.simulated:
            return pool_stages(self.tally.visits, len(self.concentration))
        return self.layout.total(self.row_counts)

    @property
    def row_stages(self) -> int:
        """How many stages' rows can affect a return."""
        return max(len(self.concentration) - (not self.structure.last_rows_matter), 1)

    def reward_data(self) -> tuple[Array, Array]:
        """Visits, and sample means on the unit scale. Known rewards count as unvisited."""
        visits, sums = (pool_stages(part, len(self.reward_low)) for part in self.tally[1:3])
        visits = jnp.where(self.reward_width > 0, visits, 0)
        scale = jnp.where(visits > 0, visits * self.reward_width, 1)
        return visits, jnp.where(visits > 0, (sums - visits * self.reward_low) / scale, 0)

    @property
    def rewards(self) -> Rewards:
        return Rewards(self.reward_low, self.reward_width, self.reward_prior, self.reward_std, *self.reward_data())

    def belief(self, eta: Any = 1.0, *, every_row: bool = False) -> Belief:
        """The posterior with the likelihood raised to the power η, over the rows that affect a return."""
        concentration = (self.concentration + eta * self.row_counts)[: None if every_row else self.row_stages]
        flat, layout = UnitNormal(*jnp.zeros((3, *self.reward_low.shape))), self.layout._replace(successors=None)
        rows = Belief(concentration, flat, self.reward_low, self.reward_width, layout, self.fractional)
        return self.family.belief(rows, self.rewards, eta)

    def empirical(self) -> Parameters:
        """M̂. An unvisited cell has the prior's mean row and its least reward, and means are clipped to its range."""
        counts = self.row_counts
        rows = jnp.where(self.layout.spread(self.row_visits > 0), counts, self.concentration)
        rewards = self.reward_low + self.reward_width * jnp.clip(self.reward_data()[1], 0, 1)
        return Parameters(self.layout.normalised(rows), rewards)

    def estimate(self) -> Parameters:
        """The MDP from which to answer: M̂, unless cells inform each other. Then it is the posterior's centre."""
        return self.empirical()

    def divergence(self, model: Parameters, other: Parameters, least: Any = 0.0) -> Float[Array, "stage state action"]:
        """KL(model ‖ other) for one visit to each cell, with `other`'s probabilities raised to at least `least`."""
        horizon = len(self.structure.available)
        rows = model.transitions[: self.row_stages]
        others = jnp.maximum(other.transitions[: len(rows)], least)
        terms = self.layout.total(jnp.where(rows > 0, rows * jnp.log(rows / others), 0))
        # The last stage's next state tells something only if its row is shared or affects the return.
        shared = len(self.concentration) < horizon
        stages = horizon if shared or self.structure.last_rows_matter else horizon - 1
        terms = (
            jnp.broadcast_to(terms, self.structure.available.shape)
            if shared
            else jnp.pad(terms[:stages], ((0, horizon - stages), (0, 0), (0, 0)))
        )
        return jnp.maximum(self.family.divergence(self.rewards, model.rewards, other.rewards, least) + terms, 0)


def _prior_fields(prior: ConjugatePrior, family: RewardFamily, xp: Any) -> dict[str, Any]:
    return {
        "concentration": prior.concentration,
        "reward_low": prior.reward_low,
        "reward_width": prior.reward_high - prior.reward_low,
        "reward_prior": family.unit_prior(prior, xp),
    }

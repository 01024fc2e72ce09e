"""A hierarchical Dirichlet prior over a distribution in each cell, and a log's counts laid out on its tree."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from bayes_pips.inference.distributions import SparseDirichlet

STAGE, STATE, ACTION = range(3)
AXES = ("stage", "state", "action")
# The order in which the axes split the cells. A tree without STAGE shares its stages.
Tree = tuple[int, ...]
SHARED: Tree = (STATE, ACTION)


def spread_prior() -> dist.Distribution:
    """A level's spread is its typical node's standard deviation around the parent, over the greatest possible."""
    return dist.Uniform(0.0, 1.0)


def log_concentration_prior(spread: Any) -> dist.Distribution:
    """A node's own concentration. Most are near the level's, and a few may stand far from their siblings."""
    scales = dist.Logistic(jnp.log(spread**-2 - 1)[..., None], np.array([0.2, 0.8]))
    return dist.MixtureSameFamily(dist.Categorical(np.array([0.9, 0.1])), scales)


class Level(NamedTuple):
    """A level's nodes form a table of this `shape`. Those with data have the flat positions `nodes` in it.

    An entry is a node with an outcome that it has seen. Entries are in order of their `node`, which counts among
    `nodes`, and `first` is each node's first. `parent` is the entry above with the same outcome.
    """

    shape: tuple[int, ...]
    nodes: np.ndarray
    first: np.ndarray
    node: np.ndarray
    outcome: np.ndarray
    parent: np.ndarray

    def totals(self, entries: np.ndarray) -> np.ndarray:
        return np.add.reduceat(entries, self.first)

    def table(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Values `(node, batch)` as `(batch, stage, state, action)`, with `fill` at the nodes without data."""
        table = np.array(np.broadcast_to(fill, (values.shape[1], math.prod(self.shape))))
        table[:, self.nodes] = values.T
        return table.reshape(-1, *self.shape)

    def rows(self, entries: np.ndarray, outcomes: int) -> np.ndarray:
        """Values `(entry, batch)` as `(batch, stage, state, action, outcome)`."""
        rows = np.zeros((entries.shape[1], math.prod(self.shape), outcomes))
        rows[:, self.nodes[self.node], self.outcome] = entries.T
        return rows.reshape(-1, *self.shape, outcomes)


class Hierarchy:
    """Each node's distribution is Dirichlet(concentration × its parent's). The leaves are cells.

    The root is flat over the `possible` outcomes, and `levels` run down from it. `entry` gives the leaves' entry for
    each item of `cells` and `outcome`.
    """

    def __init__(
        self,
        tree: Tree,
        shape: tuple[int, ...],
        possible: np.ndarray,
        cells: Any,
        outcome: np.ndarray,
    ) -> None:
        self.tree, self.possible, self.levels, parents = tree, 1.0 * possible, list[Level](), list[np.ndarray]()
        self.outcomes = outcomes = len(possible)
        for depth in range(len(tree), -1, -1):
            own = tuple(size if axis in tree[:depth] else 1 for axis, size in enumerate(shape))
            index, keys = pd.factorize(np.ravel_multi_index(cells, own, mode="clip") * outcomes + outcome, sort=True)
            position, outcome = np.divmod(keys, outcomes)
            nodes, first, node = np.unique(position, return_index=True, return_inverse=True)
            self.levels.insert(0, Level(own, nodes, first, node, outcome, node))
            cells = np.unravel_index(position, own)
            parents.insert(0, index)
        self.entry = parents.pop()
        self.levels[1:] = [level._replace(parent=index) for level, index in zip(self.levels[1:], parents, strict=True)]

    def sample(self, name: str) -> Any:
        """The prior, as NumPyro sites. It gives the cells' distributions, `(#stage, state, action, outcome)`."""
        rows = numpyro.sample(f"{name}_overall", SparseDirichlet(self.possible))
        for axis, level in zip(self.tree, self.levels[1:], strict=True):
            site = f"{name}_by_{AXES[axis]}"
            spread = numpyro.sample(f"{site}_spread", spread_prior())
            law = log_concentration_prior(spread).expand(level.shape).to_event(3)
            concentration = jnp.exp(numpyro.sample(f"{site}_log_concentration", law))
            rows = numpyro.sample(site, SparseDirichlet(concentration[..., None] * rows).to_event(3))
        return rows

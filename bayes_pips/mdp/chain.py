"""The Markov chain of a stationary policy, and its two linear systems: for values, and for occupancies."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool, Float
from scipy import sparse
from scipy.sparse.csgraph import dijkstra, reverse_cuthill_mckee
from scipy.sparse.linalg import bicgstab, splu

from bayes_pips.mdp.host import on_host
from bayes_pips.mdp.planning import IN_BOUNDS, NestedRows, Structure

# Up to so many states, a dense factorisation is quicker than a call to SciPy's sparse solvers.
DENSE_STATES = 256
_SWEEPS, _LEAST_STEPS, _MOST_STEPS, _TOLERANCE = 8, 30, 600, 1e-13

ByState = Float[Array, "state"]


class Chain(NamedTuple):
    """γP: as a matrix, or as a list of `chances` from `origins` to `targets`.

    A list has one node beyond the states, through which go the rows that all states share.
    """

    chances: Any
    origins: Any = None
    targets: Any = None

    @classmethod
    def of(cls, structure: Structure, transitions: Any, weights: Float[Array, "state action"]) -> "Chain":
        states, weights = len(weights), jnp.asarray(structure.discount) * weights
        if structure.layout.successors is None and getattr(transitions, "shape", ())[1:2] == (states,):
            return cls((weights[..., None] * _going_on(structure, transitions)).sum(1))
        parts = (jnp.broadcast_arrays(*part) for part in _listed(structure, transitions, weights))
        chances, origins, targets = (
            jnp.concatenate([each.ravel() for each in own]) for own in zip(*parts, strict=True)
        )
        if states > DENSE_STATES:
            return cls(chances, origins.astype(jnp.int32), targets.astype(jnp.int32))
        matrix = jnp.zeros((states + 1, states + 1)).at[origins, targets].add(chances, **IN_BOUNDS)
        return cls(matrix[:-1, :-1] + matrix[:-1, -1:] * matrix[-1, :-1])

    def ahead(self, values: ByState) -> ByState:
        """γP·values."""
        if self.origins is None:
            return self.chances @ values
        padded = jnp.append(values, 0)
        return self._times(padded.at[-1].set(self._times(padded)[-1]))[:-1]

    def _times(self, nodes: Array) -> Array:
        if self.origins is None:
            return self.chances @ nodes
        return jnp.zeros_like(nodes).at[self.origins].add(self.chances * nodes[self.targets], **IN_BOUNDS)

    def values(self, rewards: ByState) -> ByState:
        """The V with V = rewards + γPV."""
        return self._solve(rewards, False)

    def occupancy(self, sources: ByState) -> ByState:
        """The w with w = sources + γPᵀw."""
        return self._solve(sources, True)

    def reached(self, sources: Bool[Array, "state"]) -> Bool[Array, "state"]:
        if self.origins is not None:
            return on_host(_search, *self, jnp.append(sources, 0.0))[:-1] > 0

        def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            more = carry[0] | (carry[0][:, None] & (self.chances > 0)).any(0)
            return more, (more != carry[0]).any()

        start: Any = sources, True
        return jax.lax.while_loop(lambda carry: carry[1], spread, start)[0]

    def _solve(self, given: ByState, transposed: bool) -> ByState:
        chances, origins, targets = jax.lax.stop_gradient(self)
        if origins is None:
            # The transpose needs no pivoting, so a huge penalty rounds only the values of states that can reach it.
            factors = lu_factor(jnp.eye(len(chances)) - chances.T)
            solvers = [partial(lu_solve, factors, trans=1), partial(lu_solve, factors)]
            chain, padded = Chain(self.chances.T) if transposed else self, given.astype(float)
        else:
            solvers = [
                partial(on_host, _solve_sparse, chances, *ends) for ends in ((origins, targets), (targets, origins))
            ]
            chain, padded = Chain(self.chances, targets, origins) if transposed else self, jnp.append(given, 0.0)
        forward, backward = solvers[::-1] if transposed else solvers
        solved = jax.lax.custom_linear_solve(
            lambda nodes: nodes - chain._times(nodes), padded, lambda _, b: forward(b), lambda _, b: backward(b)
        )
        return solved[: len(given)]


def _going_on(structure: Structure, rows: Array) -> Array:
    return rows[0] if structure.continuation is None else rows[0] * structure.continuation[0]


def _listed(structure: Structure, transitions: Any, weights: Array) -> Iterator[tuple[Any, Any, Any]]:
    states, layout = len(weights), structure.layout
    cells = transitions.inherited if isinstance(transitions, NestedRows) else transitions
    if layout.owners is None and cells.shape[2] == 1:
        weights = weights.sum(1, keepdims=True)
    if isinstance(transitions, NestedRows):
        yield from _listed(structure, transitions.parent, weights * transitions.inherited[0])
        if transitions.layout is not None:
            yield from _listed(structure._replace(layout=transitions.layout), transitions.own, weights)
        return
    rows, each = _going_on(structure, transitions), jnp.arange(states)
    if layout.successors is not None:
        origins = each if layout.first is None else jnp.asarray(layout.owners) // layout.first.shape[1]
        yield layout.spread(weights) * rows, origins[:, None, None], layout.successors[0]
    elif rows.shape[:2] == (1, 1):
        yield weights[:, 0], each, states
        yield rows[0, 0], states, each
    else:
        yield (weights[..., None] * rows).sum(1), each[:, None], each


def _matrix(chances: np.ndarray, origins: np.ndarray, targets: np.ndarray, size: int) -> sparse.csr_array:
    kept = np.flatnonzero(chances != 0)
    return sparse.csr_array((chances[kept], (origins[kept], targets[kept])), (size, size))


def _search(chances: np.ndarray, origins: np.ndarray, targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    moves = _matrix(chances, origins, targets, len(sources))
    return 1.0 * np.isfinite(dijkstra(moves, indices=np.flatnonzero(sources), unweighted=True, min_only=True))


def _solve_sparse(chances: np.ndarray, origins: np.ndarray, targets: np.ndarray, given: np.ndarray) -> np.ndarray:
    """A chain that mixes quickly needs few Krylov steps. One that does not has bottlenecks, and so sparse factors."""
    scale, moves = np.abs(given).max(), _matrix(chances, origins, targets, len(given))
    if not 0 < scale < np.inf or not np.isfinite(moves.data).all():
        return given * moves.sum()
    system, given = sparse.eye_array(len(given), format="csr") - moves, given / scale
    if (steps := min(_worth_of_factorising(system), _MOST_STEPS)) >= _LEAST_STEPS:
        # The method breaks down if its first residual is too sparse.
        guess = given
        for _ in range(_SWEEPS):
            guess = given + moves @ guess
        with np.errstate(all="ignore"):
            solved = bicgstab(system, given, guess, rtol=_TOLERANCE, maxiter=steps)[0]
            if np.abs(system @ solved - given).max() <= 10 * _TOLERANCE * np.abs(solved).max() < np.inf:
                return scale * solved
    return scale * splu(system.T).solve(given, "T")


def _worth_of_factorising(system: sparse.csr_array) -> int:
    """In Krylov steps, roughly and at most. It goes by how far the entries can be kept from the diagonal."""
    place = np.empty(system.shape[0], int)
    place[reverse_cuthill_mckee(system)] = np.arange(len(place))
    reach = np.abs(place[system.indices] - place.repeat(np.diff(system.indptr)))
    return int(np.mean(reach**2.0) * len(place) / system.nnz)

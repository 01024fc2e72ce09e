"""Planning in each of a posterior's labelled draws, whichever method made them."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayes_pips.alternative.event import Event
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.draws import at_every_stage
from bayes_pips.io.visited import CELL
from bayes_pips.mdp.layout import DENSE
from bayes_pips.mdp.planning import Parameters, Structure, choices, occupancy, plan, reachable, start_sources
from bayes_pips.mdp.sparse import as_array
from bayes_pips.precision import compiled, in_float64

# The number of transition probabilities planned over in one compiled call.
_BATCH_ENTRIES = 2**18


class Decisions(NamedTuple):
    """Masks over (stage, state), and the lead below which two actions tie."""

    possible: np.ndarray
    visited: np.ndarray
    scope: np.ndarray
    rounding: float


class Plans(NamedTuple):
    """V*, each action's gap V* − Q* (infinite if unavailable), and the terms that add up to V* − V^π."""

    value: Float[np.ndarray, "chain draw"]
    gaps: Float[np.ndarray, "chain draw stage state action"]
    losses: Float[np.ndarray, "chain draw stage state"]


def require_posterior(posterior: object, caller: str) -> None:
    if not isinstance(posterior, Posterior):
        raise ValueError(f"{caller} takes a Posterior, as from posterior(statistics), not {type(posterior).__name__}.")


def policy_or_recommended(posterior: Posterior, policy: ArrayLike | None) -> np.ndarray:
    return posterior.problem.policy(posterior.recommend() if policy is None else policy)


def verdict(doubt: str) -> dict[str, Any]:
    """A result's attributes. A doubt is also a warning, because attributes are easily overlooked."""
    if doubt:
        warnings.warn(f"This result is not reliable: {doubt}.", stacklevel=3)
    return {"reliable": int(not doubt), "doubt": doubt}


def doubt_about(draws: xr.DataTree) -> str:
    """Why these draws cannot be trusted. They may come from other chains than the posterior's own."""
    return draws["posterior"].attrs.get("doubt", "")


def joined(*doubts: str) -> str:
    return "; ".join(dict.fromkeys(filter(None, doubts)))


def cell_coords(posterior: Posterior) -> dict[str, np.ndarray]:
    return {dim: posterior.problem.coords[dim] for dim in CELL}


@compiled(static_argnums=2)
def _decisions(knowledge: Any, policy: Any, exact: bool) -> tuple[Any, ...]:
    structure = knowledge.structure
    event = Event.of(knowledge, policy, 0.0, exact, knowledge.visited)
    possible = reachable(structure, knowledge.concentration > 0, structure.available) & structure.available.any(-1)
    return possible, possible & knowledge.visited, possible & event.scope, event.threshold


@in_float64
def decisions_of(posterior: Posterior, policy: np.ndarray, exact: bool = True) -> Decisions:
    """The decisions that some policy can meet, those visited, and those that the error event tests."""
    possible, visited, scope, rounding = map(np.array, _decisions(posterior.knowledge, policy, exact))
    return Decisions(possible, visited, scope, float(rounding))


@compiled()
def _plan_batch(structure: Structure, batch: Parameters, policy: Any, rounding: float) -> tuple[Any, ...]:
    own = choices(structure, policy)

    def one(parameters: Parameters) -> tuple[Any, ...]:
        q, v = plan(structure, parameters)
        gaps = v[..., None] - q
        gaps = jnp.where(gaps > rounding, gaps, 0)
        visits = occupancy(structure, parameters.transitions, own, start_sources(structure))
        return structure.initial @ v[0], jnp.where(structure.available, gaps, jnp.inf), (visits * gaps).sum(-1)

    return jax.vmap(one)(batch)


@in_float64
def plan_draws(posterior: Posterior, draws: xr.DataTree, policy: np.ndarray, rounding: float) -> Plans:
    problem = posterior.problem
    # Labelled rows run over all next states, and their mean rewards already hold what comes with a transition.
    known: Any = (problem.initial, problem.available, DENSE, as_array(problem.continuation))
    rows, rewards = (at_every_stage(draws["posterior"].dataset[name], problem) for name in ("transitions", "rewards"))
    chains, length = rewards.shape[:2]
    size, parts = int(np.clip(_BATCH_ENTRIES // rows[0, 0].size, 1, 256)), []
    for first in range(0, chains * length, size):
        # The last batch wraps round, so that every batch has the same shape and compiles once.
        chosen = np.divmod(np.arange(first, first + size) % (chains * length), length)
        batch: Any = (rows[chosen].astype(float), rewards[chosen].astype(float))
        parts.append(
            jax.device_get(_plan_batch(problem.objective.structure(*known), Parameters(*batch), policy, rounding))
        )
    stacked = (np.concatenate(part)[: chains * length] for part in zip(*parts, strict=True))
    return Plans(*(part.reshape(chains, length, *part.shape[1:]) for part in stacked))


def share_stderr(share: np.ndarray, size: ArrayLike) -> np.ndarray:
    """Agresti and Coull's standard error of a proportion, which is not 0 when no draw, or every draw, counts."""
    padded_size = np.add(size, 4)
    padded = (share * size + 2) / padded_size
    return np.sqrt(padded * (1 - padded) / padded_size)

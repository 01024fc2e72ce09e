"""A NumPyro prior as functions of one unconstrained vector, for samplers."""

import math
import threading
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from bayes_pips.inference.conjugate import Site, law_of
from bayes_pips.inference.distributions import SparseDirichlet, break_sticks, log_beta, stick_logits
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.sparse import as_array
from bayes_pips.precision import compiled
from bayes_pips.tracing import Frozen

Position = Float[Array, "coordinate"]
# Positions are drawn and evaluated this many at a time, so that each function compiles once.
BATCH = 64
# NumPyro keeps one stack of handlers for all threads, so two models must never run at once.
_RUNNING_A_MODEL = threading.RLock()


def trace_with(prior: Prior, problem: Problem, value_for: Callable[[Site], Any]) -> dict[str, Site]:
    """The prior's sites, with the values that `value_for` gives them."""
    with _RUNNING_A_MODEL:
        return handlers.trace(handlers.substitute(prior, substitute_fn=value_for)).get_trace(problem)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def site_shape(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def values_of(sites: dict[str, Site]) -> dict[str, Any]:
    kept = {name: site for name, site in sites.items() if is_latent(site) or site["type"] == "deterministic"}
    return {name: as_array(site["value"]) for name, site in kept.items()}


def _concentration(site: Site) -> Array | None:
    law = law_of(site)
    if not isinstance(law, dist.Dirichlet | SparseDirichlet):
        return None
    return jnp.broadcast_to(as_array(law.concentration), site_shape(site))


class Program:
    """The latent sites, less those that are `integrated` out.

    The prior is traced once, here. Programs are equal when they compute the same thing, so compiled code is reused
    for an equal model, and never for another.
    """

    def __init__(self, prior: Prior, problem: Problem, integrated: Collection[str] = ()) -> None:
        self.problem, self._prior, self._integrated = problem, prior, integrated
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._types: dict[str, str] = {}
        self._forward = Frozen(self._draw, random_key(seeded(0)))
        self.size = sum(math.prod(shape) for shape in self._shapes.values())
        self._evaluate = Frozen(self._density, np.zeros(self.size))
        self._digest = f"{self._evaluate.digest()} {self._types} {problem.likelihood} {problem.reward_range}"

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._digest == other._digest

    def _trace(self, value_for: Any) -> dict[str, Site]:
        def substitute(site: Site) -> Any:
            if not is_latent(site):
                return None
            return jnp.zeros(site_shape(site)) if site["name"] in self._integrated else value_for(site)

        return trace_with(self._prior, self.problem, substitute)

    def evaluate(self, position: Position) -> tuple[Float[Array, ""], dict[str, Site]]:
        """The log prior density of a position, and the latent and deterministic sites there.

        Only the sites that are integrated out have their distribution, `fn`.
        """
        log_prior, sites = self._evaluate(jnp.asarray(position, float))
        return log_prior, {
            name: sites[name] | {"type": kind, "is_observed": False} for name, kind in self._types.items()
        }

    def forward(self, key: PRNGKeyArray) -> Position:
        """A draw from the prior, ignoring any `factor`."""
        return self._forward(key)

    def _density(self, position: Position) -> tuple[Float[Array, ""], dict[str, Site]]:
        ends = np.cumsum([int(np.prod(shape)) for shape in self._shapes.values()])
        parts = dict(zip(self._shapes, jnp.split(position, ends[:-1]), strict=True))
        terms = []

        def constrain(site: Site) -> Array:
            free = parts[site["name"]].reshape(self._shapes[site["name"]])
            scale = 1 if site["scale"] is None else site["scale"]
            if (concentration := _concentration(site)) is None:
                transform = biject_to(site["fn"].support)
                value = transform(free)
                terms.extend([scale * site["fn"].log_prob(value), transform.log_abs_det_jacobian(free, value)])
                return value
            # Working from the logs keeps a small concentration's tiny probabilities finite.
            logs, jacobian = break_sticks(free, concentration > 0)
            kernel = ((concentration - 1) * jnp.where(concentration > 0, logs, 0)).sum(-1)
            terms.extend([scale * (kernel - log_beta(concentration)), jacobian])
            return jnp.exp(logs)

        sites = self._trace(constrain)
        for site in sites.values():
            if site["type"] == "sample" and site["is_observed"]:
                terms.append((1 if site["scale"] is None else site["scale"]) * site["fn"].log_prob(site["value"]))
        kept = {name: {"value": value} for name, value in values_of(sites).items()}
        self._types = {name: sites[name]["type"] for name in kept}
        for name in self._integrated:
            law = law_of(sites[name])
            kept[name]["fn"] = SparseDirichlet(law.dense) if isinstance(law, SparseDirichlet) else law
        return sum((jnp.sum(term) for term in terms), jnp.zeros(())), kept

    def _draw(self, key: PRNGKeyArray) -> Position:
        parts: dict[str, Array] = {}

        def draw(site: Site) -> Array:
            site_key, noise_key = jax.random.split(jax.random.fold_in(key, len(parts)))
            if (concentration := _concentration(site)) is None:
                value = site["fn"](rng_key=site_key, sample_shape=site["kwargs"]["sample_shape"])
                parts[site["name"]] = biject_to(site["fn"].support).inv(value)
            else:
                value = SparseDirichlet(concentration, validate_args=False).sample(site_key)
                parts[site["name"]] = stick_logits(value, concentration > 0, jax.random.normal(noise_key, value.shape))
            return value

        self._trace(draw)
        self._shapes = {name: part.shape for name, part in sorted(parts.items())}
        return jnp.concatenate([jnp.zeros(0), *(parts[name].ravel() for name in self._shapes)])


@compiled(static_argnums=0)
def forward_draws(program: Program, key: PRNGKeyArray) -> Float[Array, "batch coordinate"]:
    return jax.vmap(program.forward)(jax.random.split(key, BATCH))


def bulk_of(draws: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each coordinate's median and spread under the prior, which its tails do not sway. Samplers start there."""
    low, median, high = np.quantile(np.nan_to_num(draws), [0.25, 0.5, 0.75], 0)
    return median, np.maximum((high - low) / 1.35, 1e-9)

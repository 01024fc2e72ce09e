"""A NumPyro prior as functions of one unconstrained vector, for samplers."""

import math
import threading
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from bayes_pips.inference.conjugate import Site, law_of
from bayes_pips.inference.distributions import SparseDirichlet, break_sticks, free_sticks, log_beta, stick_logits
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.unrolling import Unrolled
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
    tracer = handlers.trace(handlers.substitute(Unrolled(prior), substitute_fn=value_for))
    with _RUNNING_A_MODEL:
        try:
            return tracer.get_trace(problem)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"After the site '{next(reversed(tracer.trace), 'none')}', the prior uses a sampled value in Python or "
                "NumPy code, such as an if, which has no gradient. Use jax.numpy there, such as jnp.where."
            ) from error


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
        self.has_draws = True
        self._forward = Frozen(self._draw, random_key(seeded(0)))
        self.size = sum(math.prod(shape) for shape in self._shapes.values())
        self._evaluate = Frozen(self._density, np.zeros(self.size))
        self._digest = f"{self._evaluate.digest()} {self._types} {problem.likelihood} {problem.reward_range}"
        self._digest += f" {problem.extent}" * bool(integrated)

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
        return self._forward(key)[0]

    def marked_draw(self, key: PRNGKeyArray) -> tuple[Position, Bool[Array, "coordinate"]]:
        """Such a draw, and which of its coordinates are free. A row has more of them than it has outcomes."""
        return self._forward(key)

    @cached_property
    def scales(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior's median and spread in each free coordinate, and the indices of those."""
        generator = seeded(0)
        draws, free = map(
            np.concatenate, zip(*(_marked_draws(self, random_key(generator)) for _ in range(4)), strict=True)
        )
        return *bulk_of(draws[:, free.any(0)]), np.flatnonzero(free.any(0))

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

    def _draw(self, key: PRNGKeyArray) -> tuple[Position, Array]:
        parts: dict[str, Array] = {}
        free: dict[str, Array] = {}

        def draw(site: Site) -> Array:
            site_key, noise_key = jax.random.split(jax.random.fold_in(key, len(parts)))
            if (concentration := _concentration(site)) is None:
                transform = _onto_support(site)
                try:
                    value = site["fn"](rng_key=site_key, sample_shape=site["kwargs"]["sample_shape"])
                except NotImplementedError:
                    # An improper law has no draws, so searches and chains start from these instead.
                    self.has_draws = False
                    value = transform(jax.random.normal(site_key, transform.inverse_shape(site_shape(site))))
                parts[site["name"]] = transform.inv(value)
            else:
                free[site["name"]] = free_sticks(concentration > 0)
                value = SparseDirichlet(concentration, validate_args=False).sample(site_key)
                parts[site["name"]] = stick_logits(value, concentration > 0, jax.random.normal(noise_key, value.shape))
            return value

        self._trace(draw)
        self._shapes = {name: part.shape for name, part in sorted(parts.items())}
        marks = (free.get(name, jnp.ones(shape, bool)).ravel() for name, shape in self._shapes.items())
        position = jnp.concatenate([jnp.zeros(0), *(parts[name].ravel() for name in self._shapes)])
        return position, jnp.concatenate([jnp.zeros(0, bool), *marks])


def _onto_support(site: Site) -> Any:
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError as error:
        raise ValueError(
            f"NumPyro cannot map real numbers onto the support of the site '{site['name']}'. "
            "Sample simpler sites, and compute this one from them."
        ) from error


@compiled(static_argnums=0)
def _marked_draws(program: Program, key: PRNGKeyArray) -> tuple[Array, Array]:
    return jax.vmap(program.marked_draw)(jax.random.split(key, BATCH))


def forward_draws(program: Program, key: PRNGKeyArray) -> Float[Array, "batch coordinate"]:
    return _marked_draws(program, key)[0]


def bulk_of(draws: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each coordinate's median and spread under the prior, which its tails do not sway. Samplers start there."""
    low, median, high = np.quantile(np.nan_to_num(draws), [0.25, 0.5, 0.75], 0)
    return median, np.maximum((high - low) / 1.35, 1e-9)

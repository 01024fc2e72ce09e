"""What samplers aim at: a prior and a likelihood over unconstrained coordinates."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.inference.conjugate import conjugate_cells
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import log_likelihood, log_marginal
from bayes_pips.inference.program import Position, Program, values_of
from bayes_pips.mdp.planning import Parameters


class Target(Protocol):
    """A pytree. The tempered density is log prior + η·log likelihood."""

    def log_densities(self, position: Position) -> tuple[Array, Array]: ...
    def parameters(self, position: Position) -> Parameters: ...


def as_parameters(sites: dict[str, Any], knowledge: Knowledge) -> Parameters:
    rewards = knowledge.reward_low if jnp.ndim(sites["rewards"]) == 4 else sites["rewards"]
    return Parameters(
        sites["transitions"].reshape(knowledge.concentration.shape), rewards.reshape(knowledge.reward_low.shape)
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FullTarget:
    """Every latent site of the prior."""

    knowledge: Knowledge
    program: Program = field(metadata={"static": True})

    def log_densities(self, position: Position) -> tuple[Array, Array]:
        log_prior, sites = self.program.evaluate(position)
        data = self.knowledge
        return log_prior, log_likelihood(self.program.problem, data.tally, values_of(sites), data.reward_std)

    def sites(self, position: Position, key: PRNGKeyArray | None = None) -> dict[str, Array]:
        return values_of(self.program.evaluate(position)[1])

    def parameters(self, position: Position) -> Parameters:
        return as_parameters(self.sites(position), self.knowledge)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CollapsedTarget:
    """The hyperparameters alone. Their likelihood integrates the data's, raised to `eta`, over the cells."""

    knowledge: Knowledge
    eta: Any
    program: Program = field(metadata={"static": True})

    def evaluate(self, position: Position) -> tuple[Array, dict[str, Array], Knowledge]:
        """The log prior, the hyperparameters' values, and the conjugate posterior given them."""
        log_prior, sites = self.program.evaluate(position)
        cells: Any = conjugate_cells(sites, self.program.problem, jnp)
        values = values_of(sites)
        # Derived sites may have been computed from the placeholders of the cells, so only sampled ones are kept.
        kept = {
            name: value for name, value in values.items() if sites[name]["type"] == "sample" or name == "reward_std"
        }
        return log_prior, kept, self.knowledge.with_prior(cells, values.get("reward_std"))

    def log_densities(self, position: Position) -> tuple[Array, Array]:
        log_prior, _, conditional = self.evaluate(position)
        return log_prior, log_marginal(conditional, self.eta)

    def sites(self, position: Position, key: PRNGKeyArray) -> dict[str, Array]:
        _, values, conditional = self.evaluate(position)
        return values | conditional.belief(self.eta, every_row=True).sample(key, jnp.float64)._asdict()

    def parameters(self, position: Position) -> Parameters:
        return self.evaluate(position)[2].belief(self.eta).mean()

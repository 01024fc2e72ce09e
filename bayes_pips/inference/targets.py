"""What samplers aim at: a prior and a likelihood over unconstrained coordinates."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.inference.conjugate import conjugate_cells
from bayes_pips.inference.distributions import SparseDirichlet, log_beta_gain
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import log_likelihood, log_marginal, reward_log_likelihood
from bayes_pips.inference.program import Position, Program, values_of
from bayes_pips.mdp.layout import DENSE
from bayes_pips.mdp.planning import Parameters


class Target(Protocol):
    """A pytree. The tempered density is log prior + η·log likelihood."""

    @property
    def knowledge(self) -> Knowledge: ...
    @property
    def program(self) -> Program: ...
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
        data, values = self.knowledge, self.observed_sites(values_of(sites))
        return log_prior, log_likelihood(self.program.problem, data.tally, values, data.reward_std)

    def observed_sites(self, sites: dict[str, Any]) -> dict[str, Any]:
        """Those that the likelihood may read."""
        return sites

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
    changed: Array | None = None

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
        return log_prior, log_marginal(conditional, self.eta, self.changed)

    def sites(self, position: Position, key: PRNGKeyArray) -> dict[str, Array]:
        _, values, conditional = self.evaluate(position)
        return values | conditional.belief(self.eta, every_row=True).sample(key, jnp.float64)._asdict()

    def parameters(self, position: Position) -> Parameters:
        return self.evaluate(position)[2].belief(self.eta).mean()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RewardTarget:
    """Every site but the transitions, which are Dirichlet whatever the others are, and are integrated out."""

    knowledge: Knowledge
    eta: Any
    program: Program = field(metadata={"static": True})

    def _evaluate(self, position: Position) -> tuple[Array, dict[str, Array], Array, Array]:
        """The log prior, the sites' values, and the rows' concentration before and after the data."""
        log_prior, sites = self.program.evaluate(position)
        before = jnp.broadcast_to(sites["transitions"]["fn"].concentration, sites["transitions"]["value"].shape)
        before = before.reshape(self.knowledge.concentration.shape)
        return log_prior, values_of(sites), before, before + self.eta * self.knowledge.row_counts

    def log_densities(self, position: Position) -> tuple[Array, Array]:
        (log_prior, values, before, after), data = self._evaluate(position), self.knowledge
        rewards = reward_log_likelihood(self.program.problem, data.tally, values, data.reward_std)
        return log_prior, self.eta * rewards + log_beta_gain(before, after, DENSE)

    def sites(self, position: Position, key: PRNGKeyArray) -> dict[str, Array]:
        _, values, _, after = self._evaluate(position)
        return values | {"transitions": SparseDirichlet(after, validate_args=False).sample(key)}

    def parameters(self, position: Position) -> Parameters:
        _, values, _, after = self._evaluate(position)
        return as_parameters(values | {"transitions": DENSE.normalised(after)}, self.knowledge)

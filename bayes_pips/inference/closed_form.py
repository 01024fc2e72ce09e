"""The posterior of a conjugate prior, whose draws are exact and independent."""

from collections.abc import Iterator
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np

from bayes_pips.inference.base_posterior import Evidence, Posterior
from bayes_pips.inference.draws import Drawn, Draws
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import log_marginal
from bayes_pips.inference.samplers import batch_size, random_key, seeded
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled


class ConjugatePosterior(Posterior):
    method, independent_draws = "conjugate", True

    def _draws(self, draws: int, seed: int) -> Drawn:
        return Drawn(self.exact_draws(draws, seeded(seed)), 1, {}, {})

    def exact_draws(self, draws: int, generator: np.random.Generator) -> Draws:
        key, batch = random_key(generator), batch_size(self.knowledge.concentration.size)
        batches = [_draw(self.knowledge, float(self.eta), key, first, batch) for first in range(0, draws, batch)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:draws], *batches)._asdict()

    def plain_draws(self, generator: np.random.Generator) -> Iterator[Parameters]:
        key, knowledge = random_key(generator), jax.device_put(self.knowledge)
        return (_quick_draws(knowledge, float(self.eta), key, batch) for batch in count())

    def mean(self) -> Parameters:
        return _mean(self.knowledge, self.eta)

    def _evidence(self) -> Evidence:
        return Evidence(float(_log_marginal(self.knowledge)), 0.0, True, "", self.read.cells.payoffs is None)


@compiled(static_argnums=4)
def _draw(knowledge: Knowledge, eta: float, key: jax.Array, first: int, batch: int) -> Parameters:
    belief = knowledge.belief(eta, every_row=True)
    return jax.vmap(lambda index: belief.sample(jax.random.fold_in(key, index), jnp.float64))(first + jnp.arange(batch))


@compiled()
def _quick_draws(knowledge: Knowledge, eta: float, key: jax.Array, batch: int) -> Parameters:
    belief = knowledge.belief(eta)
    return jax.vmap(belief.sample)(jax.random.split(jax.random.fold_in(key, batch), batch_size(belief.size)))


@compiled()
def _mean(knowledge: Knowledge, eta: float) -> Parameters:
    return knowledge.belief(eta).mean()


_log_marginal = compiled()(log_marginal)

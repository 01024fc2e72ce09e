"""Two priors or agents share compiled code, or a checkpoint, only if they compute the same thing."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayes_pips as bp
from bayes_pips.inference.model import read_model
from bayes_pips.precision import in_float64
from tests.stored import BANDIT

DATA = bp.Statistics.from_counts([[[[2], [2]]]], [[[0.5, 0.5]]])
HELPERS = {
    "plain": lambda centres: lambda level: level + centres,
    "jit": lambda centres: jax.jit(lambda level: level + centres),
    "jit in jit": lambda centres: jax.jit(lambda level: jax.jit(lambda inner: inner + jnp.asarray(centres))(level)),
    "cond": lambda centres: jax.jit(lambda level: jax.lax.cond(level < 9, lambda: level + centres, lambda: centres)),
    "loop": lambda centres: jax.jit(
        lambda level: jax.lax.fori_loop(0, 1, lambda _, x: x + centres, level + 0 * centres)
    ),
}


def prior_with(shift):
    def prior(problem):
        level = numpyro.sample("level", dist.Normal(0, 0.01))
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 1, 2, 1))))
        numpyro.sample("rewards", dist.Normal(shift(level), 0.02).expand((1, 1, 2)))

    return prior


@in_float64
@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_programs_differ_with_an_array_at_any_depth(helper):
    arrays = np.array([[0.9, 0.1], [0.9, 0.1], [0.1, 0.9]])
    first, same, other = (read_model(prior_with(helper(centres)), DATA.problem) for centres in arrays)
    for name in ("program", "hyperparameters"):
        assert getattr(first, name) == getattr(same, name) != getattr(other, name)


def means(posterior):
    return posterior.sample(200).posterior["rewards"].mean(("chain", "draw")).to_numpy().ravel()


def test_each_posterior_keeps_the_prior_as_it_was_when_it_was_made():
    centres = np.array([0.9, 0.1])
    first = bp.posterior(DATA, prior := prior_with(HELPERS["plain"](centres)), reward_std=0.5)
    centres[:] = 0.1, 0.9
    second = bp.posterior(DATA, prior, reward_std=0.5)
    np.testing.assert_allclose([means(second), means(first)], [[0.1, 0.9], [0.9, 0.1]], atol=0.02)


def following(table):
    look_up = jax.jit(lambda: jnp.asarray(table))

    class Following(bp.agents.Agent):
        def init(self, knowledge):
            return look_up()

        def propose(self, state, knowledge, episode, key):
            return state[episode.astype(int) % len(table)].reshape(1, 1), state

    return Following()


def test_a_checkpoint_notices_a_change_in_a_large_array(tmp_path):
    table, options = np.arange(5000, dtype=np.int32) % 2, {"seeds": 1, "checkpoints": 1, "progress": False}
    for episodes in (5, 10):
        bp.simulate(BANDIT, following(table.copy()), episodes=episodes, folder=tmp_path, **options)
    table[2500] = 1
    with pytest.raises(ValueError, match="code of the agent or of its prior has changed"):
        bp.simulate(BANDIT, following(table), episodes=20, folder=tmp_path, **options)

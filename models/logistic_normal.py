"""Logistic-normal transitions, the same at every stage, in which a state's actions tend to lead to the same places."""

import jax
import numpyro
import numpyro.distributions as dist


def prior(problem):
    states, actions = problem.states, problem.actions
    # Sums of zero remove the direction that softmax ignores, which would slow the sampler.
    common = numpyro.sample("state_logits", dist.ZeroSumNormal(1.5, (states,)).expand([states, 1]).to_event(2))
    own = numpyro.sample("action_logits", dist.ZeroSumNormal(1.0, (states,)).expand([states, actions]).to_event(2))
    numpyro.deterministic("transitions", jax.nn.softmax(common + own))
    numpyro.sample("rewards", dist.Uniform(*problem.reward_range).expand([states, actions]).to_event(2))

"""What users stored with earlier releases: the settings of the files in reference/, and the program that wrote them.

python -m tests.stored FOLDER   writes the same files with this release, for a new format version.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bayes_pips as bp
from tests.oracles import instance
from tests.systems import play
from tests.uneven import uneven

DENSE = instance("dense")
BANDIT = bp.MDP(np.ones((1, 2, 1)), [[0.6, 0.4]], horizon=1, reward_std=0.5)
COINS = bp.MDP(
    [[[0.4, 0.6], [0.7, 0.3]]] * 2, np.tile([0.0, 1.0], (1, 2, 2, 1)), horizon=1, reward_std=0, order="state-first"
)
UNEVEN = uneven(ends=False)
SIZES = {"episodes": 60, "seeds": 1, "checkpoints": [20], "progress": False}
TOLD = 30


class Wanderer(bp.agents.Agent):
    bias: float = 0.5

    def init(self, knowledge):
        return {"key": jax.random.key(1), "episodes": jnp.zeros(())}

    def propose(self, state, knowledge, episode, key):
        kept, used = jax.random.split(state["key"])
        policy = jax.random.bernoulli(used, self.bias, knowledge.structure.available.shape[:2]).astype(jnp.int32)
        return policy, {"key": kept, "episodes": state["episodes"] + 1}

    def report(self, state):
        return {"counted": state["episodes"]}


def uncertain_floor(problem):
    low = numpyro.sample("low", dist.Uniform(-1, 0))
    numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 1, 2, 1))).to_event(3))
    numpyro.sample("rewards", dist.Uniform(low, 1).expand((1, 1, 2)).to_event(3))


def uncertain_beta(problem):
    weight = numpyro.sample("weight", dist.Uniform(1, 3))
    numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 2, 2))).to_event(3))
    numpyro.sample("rewards", dist.Beta(weight, 1).expand((1, 2, 2)).to_event(3))


def beta_rewards(problem):
    numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 1, 2, 1))).to_event(3))
    numpyro.sample("rewards", dist.Beta(2, 2).expand((1, 1, 2)).to_event(3))


def normal_rewards(problem):
    numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 1, 2, 1))).to_event(3))
    numpyro.sample("rewards", dist.Normal(0.5, 0.2).expand((1, 1, 2)).to_event(3))


def one_difference(problem):
    numpyro.deterministic("transitions", jnp.ones((1, 2, 1)))
    numpyro.deterministic("rewards", 0.5 + numpyro.sample("lead", dist.Normal()) * jnp.array([[1, -1]]))


CASES = {
    "pips": (DENSE, bp.agents.PIPS()),
    "sharp_pips": (DENSE, bp.agents.SharpPIPS(prior=bp.priors.paper(2, support=DENSE))),
    "ucbvi": (DENSE, bp.agents.UCBVI()),
    "collapsed_prior": (BANDIT, bp.agents.PSRL(prior=uncertain_floor)),
    "nuts_prior": (BANDIT, bp.agents.PSRL(prior=beta_rewards)),
    "bernoulli": (COINS, bp.agents.PSRL(prior=uncertain_beta, likelihood="bernoulli")),
    "normal_prior": (BANDIT, bp.agents.SharpPIPS(prior=normal_rewards)),
    "tied_prior": (BANDIT, bp.agents.SharpPIPS(prior=one_difference)),
    "uneven": (
        UNEVEN,
        bp.agents.UCBVI(prior=bp.priors.paper(support=UNEVEN, known_rewards=UNEVEN, shared_stages=True)),
    ),
    "own_agent": (DENSE, Wanderer(bias=0.3)),
}


def log_of(mdp, episodes=TOLD, first=0):
    generator = np.random.default_rng(first)
    policies = generator.integers(mdp.actions, size=(episodes, mdp.horizon, mdp.states))
    return pd.DataFrame(play(mdp, policies, generator, first))


def write(folder):
    for name, (mdp, agent) in CASES.items():
        runs = bp.simulate(mdp, {name: agent}, folder=folder / name, **SIZES)
        bp.save(runs, folder / name / "runs.nc")
        # SharpPIPS keeps another state when ε is above 0.
        study = bp.Study.from_problem(mdp.problem, agent=agent, epsilon=0.2 * (name == "sharp_pips"), seed=3)
        for _, episode in log_of(mdp).groupby("episode"):
            study.ask()
            study.tell(episode)
        study.save(folder / name / "study.npz")
    bp.save(bp.contraction(bp.load(folder / "sharp_pips" / "runs.nc"), progress=False), folder / "curve.nc")
    for name, declared in {"from_log": {}, "from_log_with_std": {"reward_std": 0.5}}.items():
        study = bp.Study.from_log(log_of(DENSE), epsilon=0.2, **declared)
        study.ask(2)
        study.save(folder / f"{name}.npz")


if __name__ == "__main__":
    write(Path(sys.argv[1]))

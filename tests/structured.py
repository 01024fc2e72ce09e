"""Priors that tie cells together, the reference cases under them, and small random models with their quadrature."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import logsumexp

import bayes_pips as bp
from tests.oracles import reference


def river(problem):
    """One chance of advancing, and one prize at the far end. Going back is certain, and pays 0.2 at the bank."""
    states = np.arange(problem.states)
    advance, prize = (numpyro.sample(name, dist.Uniform()) for name in ("advance", "prize"))
    rows = jnp.zeros((len(states), 2, len(states))).at[states, 0, (states - 1).clip(0)].set(1)
    rows = rows.at[states, 1, states].set(1 - advance).at[states, 1, (states + 1).clip(0, states[-1])].add(advance)
    numpyro.deterministic("transitions", rows)
    numpyro.deterministic("rewards", jnp.zeros((len(states), 2)).at[0, 0].set(0.2).at[-1, 1].set(prize))


def linear(transitions, features, scale=1.0):
    def prior(problem):
        numpyro.deterministic("transitions", np.array(transitions, float))
        weights = numpyro.sample("weights", dist.Normal(np.zeros(np.shape(features)[-1]), scale))
        numpyro.deterministic("rewards", jnp.dot(np.array(features), weights))

    return prior


def gaussian_process(transitions, length, scale):
    def prior(problem):
        numpyro.deterministic("transitions", transitions)
        kernel = scale**2 * np.exp(-np.abs(np.subtract.outer(*[np.arange(problem.states)] * 2)) / length)
        law = dist.MultivariateNormal(np.full((problem.horizon, problem.actions, problem.states), 0.5), kernel)
        numpyro.deterministic("rewards", numpyro.sample("curves", law).mT)

    return prior


def ring(states, actions):
    steps = (np.arange(states) - np.arange(states)[:, None, None] - np.arange(actions)[:, None]) % states
    return 0.45 * (steps < 2) + 0.1 / states


class Structured:
    """A case of reference/structured.json."""

    def __init__(self, name):
        self.case = case = reference("structured")[name]
        self.policy, self.epsilon = np.array(case["policy"]), case["epsilon"]
        if case["prior"] == "smooth":
            self.transitions = ring(*case["ring"])
            self.prior = gaussian_process(self.transitions, case["length"], case["scale"])
            return
        self.transitions = np.array(case["transitions"])
        self.prior = river if case["prior"] == "river" else linear(self.transitions, case["features"], case["scale"])
        self.mdp = bp.MDP(self.transitions, case["rewards"], horizon=case["horizon"], reward_std=case["reward_std"])
        self.gamma = (case["gamma_lower"] + case["gamma_upper"]) / 2

    def posterior(self, index):
        data = self.case["posteriors"][index]
        counts = data.get("transition_counts") or np.array(data["visits"])[..., None] * self.transitions
        statistics = bp.Statistics.from_counts(counts, data["reward_means"], initial=0)
        return bp.posterior(statistics, self.prior, reward_std=self.case["reward_std"])

    def log_prob(self, index):
        return self.case["posteriors"][index]["log_prob"]


@dataclass
class Curved:
    """A bandit whose means are curved functions of a few standard normal parameters. Waves give it far-apart modes."""

    slopes: np.ndarray
    bends: np.ndarray
    waves: np.ndarray
    phases: np.ndarray
    visits: np.ndarray
    means: np.ndarray = None

    @classmethod
    def random(cls, generator, size, several_modes):
        """With several modes, the data hardly see the sign of a parameter, or see it only through waves."""
        arms = int(generator.integers(3, 6))
        slopes, bends, waves = generator.normal(size=(3, arms, size)) * [[[0.4]], [[0.05]], [[0.0]]]
        if several_modes:
            bends, waves = generator.normal(size=(2, arms, size)) * [[[0.3]], [[generator.choice([0, 2])]]]
            slopes *= generator.choice([0, 0.03, 0.2]) if size > 1 or waves.any() else 0.03
        visits = np.round(10 ** generator.uniform(0.5, 3.3) * generator.uniform(0.2, 1, arms))
        model = cls(slopes, bends, waves, generator.uniform(0, 6, arms), visits)
        model.means = generator.normal(model.rewards(1.3 * generator.normal(size=size)), 0.5 / np.sqrt(visits))
        return model

    def rewards(self, theta, xp=np):
        return theta @ self.slopes.T + theta**2 @ self.bends.T + 0.4 * xp.sin(theta @ self.waves.T + self.phases)

    def prior(self, problem):
        numpyro.deterministic("transitions", np.ones((1, len(self.visits), 1)))
        theta = numpyro.sample("theta", dist.Normal(np.zeros(self.slopes.shape[1])))
        numpyro.deterministic("rewards", self.rewards(theta, jnp)[None])

    def posterior(self):
        statistics = bp.Statistics.from_counts(self.visits.reshape(1, 1, -1, 1), self.means[None, None])
        return bp.posterior(statistics, self.prior, reward_std=0.5)

    def log_prob(self, arm, epsilon=0.0, reach=12.0):
        """By the midpoint rule, halving every cell that may hold mass until it is small."""
        size = self.slopes.shape[1]
        corners = np.indices((2,) * size).reshape(size, -1).T - 0.5

        def log_mass(in_alt):
            count = {1: 100_000, 2: 1200, 3: 160}[size]
            width = 2 * reach / count
            points = (np.indices((count,) * size).reshape(size, -1).T + 0.5) * width - reach
            for _ in range(7):
                rewards = self.rewards(points)
                logs = -(points**2).sum(-1) / 2 - 2 * (rewards - self.means) ** 2 @ self.visits
                lead = np.delete(rewards, arm, -1).max(-1) - rewards[:, arm] - epsilon if in_alt else np.ones(len(logs))
                if not (lead > 0).any():
                    return -np.inf
                total = logsumexp(logs[lead > 0]) + size * np.log(width)
                # Bounds on how far the means, and so the log density, can change within a cell.
                steep = np.abs(self.slopes) + 2 * np.abs(points[:, None] * self.bends) + 0.4 * np.abs(self.waves)
                change = steep.sum(-1) * width / 2
                hope = np.maximum(np.abs(rewards - self.means) - change, 0) ** 2 @ self.visits
                hope = -(points**2).sum(-1) / 2 - 2 * hope + np.abs(points).sum(-1) * width
                kept = (hope > logs[lead > 0].max() - 14) & (lead + 2 * change.max(-1) > 0)
                if kept.sum() * len(corners) > 6e6:
                    break
                width /= 2
                points = (points[kept, None] + width * corners).reshape(-1, size)
            return total

        return log_mass(True) - log_mass(False)

"""Plain NumPy and SciPy versions of the posterior and of the error event, sharing no code with the package."""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import optimize, stats

import bayes_pips as bp


def reference(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def instance(name):
    case = reference("instances")[name]
    return bp.MDP(case["transitions"], case["rewards"], reward_std=case["reward_std"])


def optimal_q(transitions, rewards, policy=None):
    """Q*, or Q^π, for arrays with any leading axes."""
    q = np.zeros(rewards.shape)
    values = np.zeros((*rewards.shape[:-3], rewards.shape[-2]))
    for stage in reversed(range(rewards.shape[-3])):
        now = rewards[..., stage, :, :] + np.einsum("...sat,...t->...sa", transitions[..., stage, :, :, :], values)
        q[..., stage, :, :] = now
        values = now.max(-1) if policy is None else now[..., np.arange(now.shape[-2]), policy[stage]]
    return q


@dataclass
class Case:
    """Data, a model and a question about a policy. Episodes start in state 0."""

    counts: np.ndarray
    means: np.ndarray
    policy: np.ndarray
    epsilon: float = 0.0
    reward_std: float = 0.5
    support: np.ndarray | None = None
    shared: bool = False
    concentration: float = 1.0
    eta: float = 1.0

    @classmethod
    def from_reference(cls, name):
        case = reference("error_probabilities")[name]
        arrays = (np.array(case[key]) for key in ("transition_counts", "reward_means", "policy"))
        return cls(*arrays, case["epsilon"], case["reward_std"])

    def posterior(self, **options):
        statistics = bp.Statistics.from_counts(self.counts, self.means, initial=0)
        prior = bp.priors.paper(self.concentration, support=self.support, shared_stages=self.shared)
        return bp.posterior(statistics, prior, reward_std=self.reward_std, eta=self.eta, **options)

    def scaled(self, factor):
        return replace(self, counts=np.round(self.counts * factor))

    @property
    def possible(self):
        return np.broadcast_to(True if self.support is None else self.support, self.counts.shape)

    def draw(self, draws, generator):
        counts, visits = self.eta * self.counts, self.eta * self.counts.sum(-1)
        sums, possible = visits * self.means, self.possible
        if self.shared:
            counts, visits, sums = (part.sum(0, keepdims=True) for part in (counts, visits, sums))
            possible = possible.any(0, keepdims=True)
        gammas = generator.standard_gamma(possible * self.concentration + counts, (draws, *counts.shape))
        seen = np.where(visits > 0, visits, 1)
        centre, spread = sums / seen, self.reward_std / np.sqrt(seen)
        uniforms = generator.random((draws, *visits.shape))
        # The inverse runs from whichever tail keeps its digits.
        sign = np.where(centre < 0.5, -1, 1)
        ends = [stats.norm.cdf(sign * (end - centre) / spread) for end in (0, 1)]
        normals = centre + sign * spread * stats.norm.ppf(ends[0] + uniforms * (ends[1] - ends[0]))
        return (
            np.broadcast_to(gammas / gammas.sum(-1, keepdims=True), (draws, *self.counts.shape)),
            np.broadcast_to(np.where(visits > 0, normals, uniforms), (draws, *self.means.shape)),
        )

    def scope(self):
        horizon, states = self.policy.shape
        reached = np.zeros((horizon, states), bool)
        reached[0, 0] = True
        for stage in range(horizon - 1):
            reached[stage + 1] = self.possible[stage, np.arange(states), self.policy[stage]][reached[stage]].any(0)
        visited = self.counts.any((-1, -2))
        visited[0, 0] = True
        return reached & visited

    def in_alternative(self, transitions, rewards):
        q = optimal_q(transitions, rewards)
        if self.epsilon > 0:
            own = optimal_q(transitions, rewards, self.policy)[..., 0, 0, self.policy[0, 0]]
            return q[..., 0, 0, :].max(-1) - own > self.epsilon
        chosen = np.take_along_axis(q, np.broadcast_to(self.policy[..., None], (*q.shape[:-1], 1)), -1)[..., 0]
        return ((q.max(-1) > chosen) & self.scope()).any((-1, -2))

    def rejection(self, draws, generator):
        """The draws that fall in the alternative set, out of `draws`."""
        kept = []
        for _ in range(draws // 10_000):
            transitions, rewards = self.draw(10_000, generator)
            inside = self.in_alternative(transitions, rewards)
            kept.append((transitions[inside], rewards[inside]))
        return tuple(np.concatenate(part) for part in zip(*kept, strict=True))


def share_mistaken(mdp, statistics, draws, generator):
    """Of plain draws under the paper's prior, whose best action is somewhere none of the truly optimal ones."""
    solution, mistaken = bp.solve(mdp), 0
    case = Case(statistics.transition_counts, statistics.reward_means, solution.policy, reward_std=mdp.likelihood_std)
    for _ in range(draws // 2000):
        best = optimal_q(*case.draw(2000, generator)).argmax(-1)
        optimal = np.take_along_axis(solution.optimal_actions[None], best[..., None], -1)[..., 0]
        mistaken += (~optimal & solution.reachable).any((1, 2)).sum()
    return mistaken / draws


def random_case(generator, shape, *, epsilon=0.0, shared=False, successors=None, unvisited=False):
    """Uneven counts from a random MDP, with the policy that is optimal for them.

    `successors` declares a support of that many next states. `unvisited` hides some (stage, state).
    """
    horizon, states, actions = shape
    cells = (1 if shared else horizon, states, actions)
    support = generator.random((*cells, states)).argsort(-1) < (successors or states)
    rows = generator.gamma(0.7, size=support.shape) * support
    hidden = np.zeros((horizon, states), bool)
    hidden[0, 1:] = True
    if unvisited:
        hidden[1:, -1] = True
        rows[..., -1] = 0
    rows = np.broadcast_to(rows / rows.sum(-1, keepdims=True), (*shape, states))
    visits = generator.integers(30, 300, shape) * ~hidden[..., None]
    counts = generator.multinomial(visits, rows)
    means = np.clip(generator.uniform(0.02, 0.98, cells) + 0.02 * generator.normal(size=shape), 0, 1)
    pooled = (lambda part: part.sum(0, keepdims=True)) if shared else (lambda part: part)
    seen = np.maximum(pooled(visits), 1)
    empirical = (pooled(counts) / seen[..., None], np.clip(pooled(visits * means) / seen, 0, 1))
    q = optimal_q(np.broadcast_to(empirical[0], counts.shape), np.broadcast_to(empirical[1], shape))
    declared = np.broadcast_to(support, counts.shape) if successors else None
    return Case(counts, means, q.argmax(-1), epsilon, support=declared, shared=shared)


def scaled_to(case, log_prob, rounds=6):
    """The case with its counts multiplied until the package puts its log probability near `log_prob`."""
    factor = 1.0
    for _ in range(rounds):
        scaled = case.scaled(factor)
        found = bp.error_probability(
            scaled.posterior(), case.policy, epsilon=case.epsilon, target_stderr=0.1, progress=False
        )
        if abs(found.log_prob / log_prob - 1) < 0.15 or not np.isfinite(found.log_prob):
            break
        factor *= np.clip((1 - log_prob) / (0.5 - found.log_prob), 0.05, 100)
    return scaled


def jackpot(horizon, epsilon=0.2, reward_std=0.1):
    """Action 1 rarely leads to a state that pays 1 at every stage. Missing that loses 1.05 ε."""
    chance = (0.1 + 1.05 * epsilon) / (horizon - 1)
    return bp.MDP.from_outcomes(
        [0, 0, 0, 1, 2],
        [0, 1, 1, 0, 0],
        [1, 1, 2, 1, 2],
        [1, 1 - chance, chance, 1, 1],
        [0.1, 0, 0, 0, 1],
        horizon=horizon,
        initial="start",
        state_labels=["start", "dull", "jackpot"],
        action_labels=["safe", "risky"],
        reward_std=reward_std,
    )


def with_gaps(shape, least_gap, seeds, reward_std=0.5):
    """The random MDPs of these seeds in which every action trails the best by at least `least_gap`."""
    for seed in seeds:
        mdp = bp.environments.random(*shape, seed=seed, reward_std=reward_std)
        q = np.sort(optimal_q(mdp.transitions, mdp.rewards))
        gaps = q[..., -1] - q[..., -2]
        if min(gaps[0, 0], gaps[1:].min()) >= least_gap:
            yield mdp


def crowd(states):
    """One step from any of so many states, each with a close decision. Action 0 seems better by 0 to 0.1."""
    counts = np.zeros((1, states, 2, states))
    counts[..., 0] = 400
    means = np.stack([0.5 + np.linspace(0, 0.1, states), np.full(states, 0.5)], -1)[None]
    return bp.posterior(bp.Statistics.from_counts(counts, means), reward_std=0.5)


def crowd_log_prob(states, epsilon):
    """log Pr(always taking action 0 loses more than ε), by convolving the states' tilted losses on a grid."""
    step, gaps = 5e-4, np.linspace(0, 0.1, states)[:, None]
    losses = step * np.arange(800)
    masses = -np.diff(stats.norm.sf(losses + step / 2, -gaps, 0.5 * np.sqrt(2 / 400)), prepend=1)

    def tilted(tilt):
        weights = masses * np.exp(tilt * losses)
        return weights / weights.sum(-1, keepdims=True), np.log(weights.sum(-1)).sum()

    tilt = optimize.brentq(lambda tilt: (tilted(tilt)[0] @ losses).mean() - epsilon, 0, 200)
    (laws, log_scale), totals = tilted(tilt), step * np.arange(2**16)
    law = np.fft.irfft(functools.reduce(lambda so_far, law: so_far * np.fft.rfft(law, len(totals)), laws, 1))
    excess = totals - states * epsilon
    inside = np.clip(excess / step + 0.5, 0, 1) * np.exp(-tilt * np.maximum(excess, -step))
    return log_scale - tilt * states * epsilon + np.log(law @ inside)


def hidden_chains(chains, length, actions, visits, epsilon):
    """A case whose alternatives need a good path through unvisited states, and its log probability by convolution.

    Action 0 is sure to pay. Action 1 has never led into the chains, where each step pays the best of some uniforms.
    """
    states = 1 + chains
    support = np.broadcast_to(np.eye(states, dtype=bool)[:, None], (length + 1, states, actions, states)).copy()
    support[0, 0, 1] = True
    counts, means = np.zeros(support.shape), np.full(support.shape[:3], 0.01)
    counts[:, 0, :, 0], means[:, 0, 0], means[0, 0, 0] = visits, 0.02, 0.91 - epsilon
    law = functools.reduce(np.convolve, [np.diff(np.linspace(0, 1, 1001) ** actions)] * length)
    gains = (np.arange(len(law)) + length / 2) / 1000 - 0.02 * length
    # A Dirichlet's linear function has a tail that is a divided difference, with one term for each chain.
    others = gains * (1 / (gains[:, None] - gains + np.diag(np.full(len(law), np.inf))) @ law)
    tails = (1 - 0.9 / np.maximum(gains, 0.9)) ** (visits + chains) * others ** (chains - 1)
    return Case(counts, means, np.zeros((length + 1, states), int), epsilon, 1e-4, support), np.log(
        chains * law @ tails
    )

"""Discounted MDPs, with plain NumPy and SciPy answers that share no code with the package."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import integrate, optimize, sparse, special, stats

import bayes_pips as bp
from tests.oracles import Case


def policy_values(transitions, rewards, discount, policy):
    """For `(..., state, action[, next state])` and a policy `(..., state)`."""
    policy = np.broadcast_to(policy, rewards.shape[:-1])[..., None]
    rows = np.take_along_axis(transitions, policy[..., None], -2)[..., 0, :]
    return np.linalg.solve(np.eye(rows.shape[-1]) - discount * rows, np.take_along_axis(rewards, policy, -1))[..., 0]


def optimal_q(transitions, rewards, discount):
    policy = rewards.argmax(-1)
    while True:
        values = policy_values(transitions, rewards, discount, policy)
        q = rewards + discount * np.einsum("...sat,...t->...sa", transitions, values)
        if not (better := q.max(-1) > values + 1e-11 * np.abs(values)).any():
            return q
        policy = np.where(better, q.argmax(-1), policy)


def random_arrays(generator, states, actions, concentration=0.5):
    return generator.dirichlet(np.full(states, concentration), (states, actions)), generator.random((states, actions))


def sparse_arrays(states, near=None, seed=0):
    """Four actions with four successors each: any, or those `near` on a ring. There is a row for each pair."""
    generator, pairs = np.random.default_rng(seed), np.arange(4 * states).repeat(4)
    steps = generator.integers(*((-near, near + 1) if near else (0, states)), len(pairs))
    chances = generator.dirichlet(np.ones(4), 4 * states).ravel()
    rows = sparse.csr_array((chances, (pairs, (pairs // 4 + steps) % states)), (4 * states, states))
    return rows, generator.random((states, 4))


@dataclass
class DiscountedCase(Case):
    """Its arrays have one stage, and every state has been visited."""

    discount: float = 0.9

    @classmethod
    def random(cls, generator, states, actions, discount, epsilon=0.0):
        rows, rewards = random_arrays(generator, states, actions)
        counts = generator.multinomial(generator.integers(30, 300, rewards.shape), rows)
        policy = optimal_q(counts / counts.sum(-1, keepdims=True), rewards, discount).argmax(-1)
        return cls(counts[None], rewards[None], policy, epsilon, discount=discount)

    def posterior(self, prior=None, **options):
        statistics = bp.Statistics.from_counts(self.counts[0], self.means[0], discount=self.discount)
        return bp.posterior(statistics, prior, reward_std=self.reward_std, **options)

    def in_alternative(self, transitions, rewards):
        model = transitions[:, 0], rewards[:, 0], self.discount
        q = optimal_q(*model)
        if self.epsilon:
            return q[:, 0].max(-1) - policy_values(*model, self.policy)[:, 0] > self.epsilon
        return (q.argmax(-1) != self.policy).any(-1)


def staying_alive(visits, discount, epsilon):
    """A posterior in which two actions pay 1 and differ in their chance of ending, and its log Pr by quadrature."""
    counts = np.zeros((2, 2, 2))
    counts[0] = visits * np.array([[0.9, 0.1], [0.85, 0.15]])
    rows = np.array([[[0.9, 0.1], [0.85, 0.15]], [[0, 1], [0, 1]]])
    mdp = bp.MDP(rows, [[1, 1], [0, 0]], discount=discount, terminated=[False, True], order="state-first")
    statistics = bp.Statistics.from_counts(counts, mdp.rewards, problem=mdp.problem)
    own, other = (stats.beta(*(1 + counts[0, action])) for action in (0, 1))
    chances = np.linspace(0.7, 0.95, 20_001)
    needed = (1 - 1 / (1 / (1 - discount * chances) + epsilon)) / discount
    terms = own.logpdf(chances) + other.logsf(needed)
    exact = np.log(integrate.trapezoid(np.exp(terms - terms.max()), chances)) + terms.max()
    return bp.posterior(statistics, bp.priors.paper(support=mdp, known_rewards=mdp)), exact


def two_state_rate(mdp):
    """Γ_M by nested searches: over the two states' action probabilities, and over the MDPs on Alt's edge."""
    rows, rewards, discount, policy = mdp.transitions, mdp.rewards, mdp.discount, bp.solve(mdp).policy
    truth = np.r_[rows[..., 0].ravel(), rewards.ravel()]

    def model(point):
        return np.stack([point[:4], 1 - point[:4]], -1).reshape(2, 2, 2), point[4:].reshape(2, 2)

    def advantage(point, state):
        other, paid = model(point)
        values, action = policy_values(other, paid, discount, policy), 1 - policy[state]
        return paid[state, action] + discount * other[state, action] @ values - values[state]

    def least(logits):
        weights = np.stack([special.expit(logits), special.expit(-logits)], -1)
        moves = (weights[..., None] * rows).sum(1)
        visits = np.linalg.solve(np.eye(2) - discount * moves.T, mdp.initial)[:, None] * weights

        def cost(point):
            other, paid = model(point)
            return (
                visits * (special.rel_entr(rows, other).sum(-1) + (paid - rewards) ** 2 / 2 / mdp.reward_std**2)
            ).sum()

        edges = ({"type": "ineq", "fun": advantage, "args": (state,)} for state in (0, 1))
        limits = {"bounds": [(1e-9, 1 - 1e-9)] * 8, "method": "SLSQP", "tol": 1e-10}
        return min(optimize.minimize(cost, truth, constraints=edge, **limits).fun for edge in edges)

    return -optimize.minimize(lambda logits: -least(logits), [0.1, -0.1], method="Nelder-Mead", tol=1e-3).fun


def machine(discount=0.9, **options):
    """It wears through four states, and costs more in each. Replacing it costs 0.6."""
    keep = 0.7 * np.eye(4) + 0.3 * np.eye(4, k=1)
    keep[-1, -1] = 1
    costs = np.stack([[0.05, 0.1, 0.45, 0.9], np.full(4, 0.6)], -1)
    rows = np.stack([keep, np.tile(keep[0], (4, 1))], 1)
    return bp.MDP(rows, costs=costs, discount=discount, reward_std=0.2, action_labels=["keep", "replace"], **options)


def cut_log(mdp, episodes, longest, generator, policies=None, first=0):
    """Episodes of any length up to the `longest`, by default with random actions."""
    listed, rows = mdp.outcomes.listed(), []
    of_cell = pd.Series(range(len(listed.state))).groupby([listed.state, listed.action]).indices
    for episode in range(episodes):
        state = generator.choice(mdp.states, p=mdp.initial)
        for step in range(generator.integers(1, longest + 1)):
            action = generator.integers(mdp.actions) if policies is None else policies[episode][state]
            own = of_cell[state, action]
            outcome = own[np.searchsorted(listed.probability[own].cumsum()[:-1], generator.random())]
            paid = mdp.objective.signed(listed.reward[outcome]) + mdp.reward_std * generator.normal()
            following, ended = listed.next_state[outcome], listed.terminated[outcome]
            rows.append((first + episode, step, state, mdp.labels.actions[action], paid, following, ended))
            if ended:
                break
            state = following
    names = ["episode", "step", "state", "action", mdp.objective.noun, "next_state", "terminated"]
    return pd.DataFrame(rows, columns=names)

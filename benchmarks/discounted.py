"""Discounted MDPs: python -m benchmarks.discounted PART ... [--seed 100]

`planning` needs QuantEcon.
"""

import argparse
import warnings

import numpy as np
from scipy import sparse

import bayes_pips as bp
from benchmarks.real_size import QUIET, say, shown, timed
from tests.discounted import (
    DiscountedCase,
    cut_log,
    machine,
    random_arrays,
    sparse_arrays,
    staying_alive,
    two_state_rate,
)
from tests.oracles import scaled_to


def planning(seed):
    from quantecon.markov import DiscreteDP

    generator, worst, same = np.random.default_rng(seed), 0, 0
    for discount in np.resize([0.5, 0.9, 0.99, 0.999, 0.9999], 100):
        shape = [(4, 2), (12, 3), (30, 5), (80, 4)][generator.integers(4)]
        rows, rewards = random_arrays(generator, *shape, generator.choice([0.02, 0.3, 2]))
        ours, theirs = bp.solve(bp.MDP(rows, rewards, discount=discount)), DiscreteDP(rewards, rows, discount).solve()
        worst, same = max(worst, np.abs(ours.values / theirs.v - 1).max()), same + (ours.policy == theirs.sigma).all()
    say(f"100 random MDPs: {same} equal policies, and values within {worst:.1g} of their size")
    for near, discount in ((3, 0.95), (3, 0.9999), (100, 0.99), (None, 0.95)):
        rows, rewards = sparse_arrays(10_000, near, seed)
        mdp, pairs = bp.MDP(rows, rewards, discount=discount, order="state-first"), np.indices(rewards.shape)
        peer = DiscreteDP(rewards.ravel(), sparse.csr_matrix(rows), discount, *pairs.reshape(2, -1))
        first = timed(bp.solve, mdp)[1]
        peer.solve("modified_policy_iteration", max_iter=2)
        (ours, seconds), (theirs, exact) = timed(bp.solve, mdp), timed(peer.solve)
        rough, modified = timed(peer.solve, "modified_policy_iteration")
        errors = (np.abs(ours.values - side.v).max() for side in (theirs, rough))
        say(
            f"Successors within {near}, γ = {discount}: {seconds:.3f} s, or {first:.1f} with compilation. QuantEcon "
            f"{exact:.3f} s, or {modified:.3f} by modified policy iteration; "
            + "off by {:.1g} and {:.1g}".format(*errors)
        )


def probabilities(seed):
    generator, scores, reliable = np.random.default_rng(seed), [], 0
    for index in range(50):
        shape, discount = [(3, 2), (4, 3)][index % 2], generator.choice([0.5, 0.9, 0.99])
        epsilon = (index % 4 > 1) * 0.01 / (1 - discount)
        case = scaled_to(DiscountedCase.random(generator, *shape, discount, epsilon), -5)
        found = bp.error_probability(case.posterior(), case.policy, epsilon=epsilon, **QUIET)
        hits = len(case.rejection(200_000, generator)[0])
        scores.append(abs(found.log_prob - np.log(hits / 2e5)) / np.hypot(found.stderr, hits**-0.5))
        reliable += found.reliable
    say(f"50 posteriors: {reliable} reliable, {sum(np.less(scores, 2))} within two errors, at worst {max(scores):.1f}")
    for visits, discount, epsilon in ((20_000, 0.95, 0), (100_000, 0.99, 0), (20_000, 0.9, 0.5), (50_000, 0.999, 1)):
        posterior, exact = staying_alive(visits, discount, epsilon)
        found = bp.error_probability(posterior, [0, 0], epsilon=epsilon, **QUIET)
        say(f"γ = {discount}, ε = {epsilon}: quadrature {exact:.2f}, {shown(found)}")


def rare_state():
    """The machine, but keeping a new one leads once in 300 steps to a fault, which has its own decision."""
    rows, costs = np.pad(machine().transitions, [(0, 1), (0, 0), (0, 1)]), np.vstack([machine().costs, [0.3, 0.8]])
    rows[0, 0] = [0.7 - 1 / 300, 0.3, 0, 0, 1 / 300]
    rows[4, :, 0] = 1
    return bp.MDP(rows, costs=costs, discount=0.9, reward_std=0.2)


def bounds(seed):
    for discount in (0.5, 0.99):
        bandit = bp.MDP(np.ones((1, 5, 1)), [[0.3, 0.21, 0.2, 0.19, 0.18]], discount=discount)
        say(f"One state, γ = {discount}: {bp.lower_bound(bandit, **QUIET).gamma * 1728.38 * (1 - discount):.4f} of it")
    for index, discount in enumerate((0.5, 0.9, 0.99)):
        arrays = random_arrays(np.random.default_rng(seed + index), 2, 2, 2)
        mdp = bp.MDP(*arrays, discount=discount, reward_std=0.5, order="state-first")
        say(f"Two states, γ = {discount}: {bp.lower_bound(mdp, **QUIET).gamma / two_state_rate(mdp):.4f} of that")


def rates(seed):
    tasks = {
        "machine": (machine(), 0.0),
        "rare state": (rare_state(), 0.0),
        "random": (bp.environments.random(5, 2, seed=seed, discount=0.95, reward_std=0.5), 0.0),
        "RiverSwim": (bp.environments.river_swim(5, discount=0.95, reward_std=0.1), 0.5),
    }
    for name, (mdp, epsilon) in tasks.items():
        bound, seconds = timed(bp.lower_bound, mdp, epsilon=epsilon, **QUIET)
        agents = [bp.agents.SharpPIPS(), bp.agents.PSRL(), bp.agents.Uniform()]
        sizes = {"episodes": round(50 / bound.gamma), "seeds": range(seed, seed + 15), "checkpoints": 1}
        runs = bp.simulate(mdp, agents, epsilon=epsilon, **sizes, **QUIET)
        curve = bp.contraction(runs, **QUIET)
        shares = (curve["rate"].median("seed").squeeze() / bound.gamma).to_series().round(2).to_dict()
        say(f"{name}: {bound}, {seconds:.0f} s; {shares}, {curve['reliable'].mean().item():.0%} reliable")


def certificates(seed):
    """The worse action at the start loses a little over ε, or with ε = 0 a little."""
    rows = np.array([[[0.7, 0.3], [0.5, 0.5]], [[0.6, 0.4], [0.2, 0.8]]])
    for epsilon, rewards in ((0.0, [[0.55, 0.4], [0.9, 0.4]]), (0.26, [[0.5, 0.345], [0.9, 0.4]])):
        mdp = bp.MDP(rows, rewards, discount=0.8, reward_std=0.5, order="state-first")
        loss = bp.solve(mdp).value - bp.evaluate(mdp, [1, 0])
        result = bp.identify(mdp, delta=0.1, epsilon=epsilon, seeds=range(seed, seed + 200), **QUIET)
        stopped, wrong = result["stopped"].sum().item(), (result["stopped"] & ~result["correct"]).sum().item()
        say(f"ε = {epsilon}, loss {loss:.3f}: {stopped} stopped, {wrong} wrong, {result['episodes'].median().item()}")


def logs(seed):
    families = {
        "machine": (machine(0.95), 200, 12),
        "random, γ = 0.99": (bp.environments.random(6, 3, seed=seed, discount=0.99, reward_std=0.5), 300, 6),
        "FrozenLake": (bp.from_gymnasium("FrozenLake-v1", discount=0.95), 2000, 15),
    }
    for name, (mdp, episodes, longest) in families.items():
        covered, best, count = [], bp.solve(mdp).value, 200 if name == "machine" else 50
        for generator in np.random.default_rng(seed).spawn(count):
            table = cut_log(mdp, episodes, longest, generator)
            log = bp.read_episodes(table, discount=mdp.discount, states=mdp.states, actions=mdp.labels.actions)
            analysis = bp.analyze(log, enforce_checks=False, draws=400, **QUIET)
            (low, high), (worst, most) = analysis.value_interval(), analysis.policy_value_interval()
            failed = any(check.passed is False for check in analysis.checks)
            covered.append(
                (low <= best <= high, worst <= bp.evaluate(mdp, analysis.policy) <= most, failed, high - low)
            )
        figures = "V* in {:.1%}, the recommendation's in {:.1%}, a check fails in {:.1%}; width {:.3g}"
        say(f"{name}, {count} logs, V* = {best:.3g}: {figures.format(*np.mean(covered, 0))}")


def main():
    parts = {part.__name__: part for part in (planning, probabilities, bounds, rates, certificates, logs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*estimates are not reliable")
    for name in options.parts:
        say(f"{name}: {timed(parts[name], options.seed)[1]:.0f} CPU s")


if __name__ == "__main__":
    main()

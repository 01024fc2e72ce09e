"""The error probability with tied actions, against plain NumPy draws: python -m benchmarks.ties"""

import warnings

import numpy as np

import bayes_pips as bp
from tests.oracles import share_mistaken

DRAWS = 200_000


def grid(seed):
    """Two routes lead to each square, and only the last one pays."""
    generator, squares = np.random.default_rng(seed), np.arange(9).reshape(3, 3)
    onward = np.stack([squares[[1, 2, 2]].ravel(), squares[:, [1, 2, 2]].ravel()], -1)
    slip = generator.uniform(0.05, 0.3)
    transitions = (1 - slip) * np.eye(9)[onward] + slip * np.eye(9)[:, None]
    return bp.MDP(transitions, np.outer(squares.ravel() == 8, [0.9, 0.5]), horizon=5, reward_std=0.3)


def main():
    warnings.filterwarnings("ignore", "Optimal actions are tied")
    cases = [
        ("RiverSwim", bp.environments.river_swim(), 90_000),
        ("CombinationLock", bp.environments.combination_lock(), 5000),
    ]
    for name, mdp, episodes in cases + [(f"Grid {seed}", grid(seed), 330) for seed in range(3)]:
        runs = bp.simulate(mdp, bp.agents.SharpPIPS(), episodes=episodes, seeds=[7], checkpoints=1, progress=False)
        found = bp.contraction(runs, progress=False).isel(agent=0, seed=0, episode=0)
        hits = round(DRAWS * share_mistaken(mdp, bp.statistics_of(runs), DRAWS, np.random.default_rng(0)))
        plain = f"{np.log(hits / DRAWS):.2f} ± {hits**-0.5:.2f}" if hits else "none"
        estimate = (
            f"{found['log_prob']:.2f} ± {found['stderr']:.2f} by {found['method'].item()} {found['doubt'].item()}"
        )
        print(f"{name}, {found['ties'].item()} ties: {estimate}; plain draws {plain}", flush=True)


if __name__ == "__main__":
    main()

"""The sampled paths against the closed form.

python -m benchmarks.sampled_paths [agreement] [agents]
"""

import sys

import arviz_stats
import numpy as np

import bayes_pips as bp
from tests.oracles import instance


def agreement():
    print("Shortcut against NUTS: the largest difference of a mean or a variance, in standard errors")
    mdp, generator = bp.environments.random(3, 2, 2), np.random.default_rng(0)
    counts, wins = generator.multinomial(40, mdp.transitions), generator.binomial(40, mdp.rewards)
    statistics = bp.Statistics.from_counts(counts, wins / 40, reward_squares=wins)
    settings = {name: {"likelihood": name} for name in ("gaussian", "unknown_variance", "bernoulli")}
    settings["known rewards"] = {"prior": bp.priors.paper(known_rewards=mdp)}
    for name, options in settings.items():
        for eta in (1, 0.1):
            trees = [
                bp.posterior(statistics, eta=eta, method=path, **options).sample(4000) for path in ("auto", "nuts")
            ]
            sites = [site for site, values in trees[0].posterior.items() if values.std("draw").min() > 1e-9]
            scores = []
            groups = [tree.posterior.dataset[sites] for tree in trees]
            centre = groups[0].mean(("chain", "draw"))
            # ArviZ 0.8's error of a standard deviation ignores the squares' own autocorrelation, so use variances.
            for power in (1, 2):
                moments = [(group - centre) ** power for group in groups]
                values = [moment.mean(("chain", "draw")) for moment in moments]
                errors = [arviz_stats.mcse(moment, method="mean") for moment in moments]
                scores += [abs((values[0] - values[1]) / np.hypot(*errors))[site].to_numpy().ravel() for site in sites]
            z = np.concatenate(scores)
            print(
                f"  {name:17} η = {eta:<4} {z.max():.1f} over {len(z)} comparisons; rms {np.sqrt((z**2).mean()):.2f}",
                flush=True,
            )


def agents():
    print("Agents on `dense` after 10,000 episodes, mean ± standard error over 12 seeds: regret, and −log Pr")
    for agent in (bp.agents.PSRL, bp.agents.PIPS):
        pair = {"closed form": agent(), "chain": agent(prior=flat_in_disguise)}
        runs = bp.simulate(instance("dense"), pair, episodes=10_000, seeds=12, checkpoints=1, progress=False)
        curve = bp.contraction(runs, prior=bp.priors.paper(), progress=False)
        for name in pair:
            figures = (values.sel(agent=name) for values in (runs["regret"], -curve["log_prob"]))
            shown = [f"{values.mean():8.2f} ± {values.std(ddof=1) / 12**0.5:5.2f}" for values in figures]
            print(f"  {agent.__name__} {name:12}", *shown, flush=True)


if __name__ == "__main__":
    for study in (agreement, agents):
        if study.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            study()

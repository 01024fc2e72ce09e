"""Each agent's contraction rate at t = 50/Γ_M, and how the cost of a PIPS episode changes with t.

python -m benchmarks.agent_rates
"""

import time

import jax

import bayes_pips as bp
from bayes_pips.experiments.loop import Run
from bayes_pips.inference.model import read_model
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.mdp.rollout import Simulator
from tests.oracles import instance, reference

SEEDS = 32


def seconds_per_episode(mdp, agent, around):
    """The mean over the episodes from 0.8 to 1.25 times each of `around`, after compilation."""
    knowledge = starting_knowledge(read_model(None, mdp.problem), mdp.likelihood_std)
    run = Run(agent, knowledge, Simulator.of(mdp), seed=0)
    for episode in around:
        first, last = round(0.8 * episode), round(1.25 * episode)
        run.play_until(first, lambda _: None)
        started = time.perf_counter()
        run.play_until(last, lambda _: None)
        yield (time.perf_counter() - started) / (last - first)


def main():
    agents = [bp.agents.PIPS(), bp.agents.PSRL(), bp.agents.Uniform()]
    for name, expected in reference("instances").items():
        mdp, gamma = instance(name), expected["gamma_lower"]
        runs = bp.simulate(mdp, agents, episodes=round(50 / gamma), seeds=SEEDS, checkpoints=1, progress=False)
        curve = bp.contraction(runs, progress=False)
        shares = (curve["rate"].median(("seed", "episode")) / gamma).to_series().round(3).to_dict()
        print(f"{name}: median rate over Γ_M {shares}; {curve['reliable'].mean().item():.0%} reliable")
        with jax.enable_x64(True):
            early, late = seconds_per_episode(mdp, agents[0], (10**3, 10**5))
            (psrl,) = seconds_per_episode(mdp, agents[1], (10**5,))
        print(
            f"  a PIPS episode at t = 10⁵ costs {late / early:.2f}× one at 10³, and {late / psrl:.0f}× PSRL's",
            flush=True,
        )


if __name__ == "__main__":
    main()

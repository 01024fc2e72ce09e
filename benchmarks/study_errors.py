"""How often a study certifies a bad policy, on systems built to mislead it.

python -m benchmarks.study_errors [--runs N] [--delta DELTA] [--seed FIRST] [--only WORD ...]
"""

import argparse
import warnings

import numpy as np

import bayes_pips as bp
from bayes_pips.experiments.certificate import check_times
from tests.systems import play

EPSILON, LIMIT, LOGGED = 0.1, 20_000, 4


def system(outcomes, states=1, horizon=1, **options) -> bp.MDP:
    """Two actions. `outcomes(state, action)` lists (next state, probability, reward, ends)."""
    rows = [(state, action, *each) for state in range(states) for action in (0, 1) for each in outcomes(state, action)]
    *columns, ends = zip(*rows, strict=True)
    labels = {"state_labels": range(states), "action_labels": (0, 1)}
    return bp.MDP.from_outcomes(*columns, terminated=ends, horizon=horizon, **labels, **options)


def bandit(*arms) -> bp.MDP:
    """Each arm gives the chance of each reward."""
    return system(lambda _, action: [(0, chance, reward, False) for reward, chance in arms[action].items()])


def paid_on_arrival(state, action):
    """A rare step pays 1, and leads to a state that pays 1 again."""
    if state:
        return [(1, 1, 1, False)]
    return [(1, 0.108, 1, False), (0, 0.892, 0, False)] if action else [(0, 1, 0.1, False)]


UNIT, LOTTERY = {"reward_bounds": (0, 1)}, bandit({0.05: 1}, {5: 0.031, 0: 0.969})
# In most of them the worse action loses just over ε, and often looks better at first.
SYSTEMS = {
    "rare reward": (LOTTERY, {"reward_bounds": (0, 5)}),
    "rare loss": (bandit({1: 0.949, -4: 0.051}, {0.85: 1}), {"reward_bounds": (-4, 1)}),
    "at the bounds": (bandit({0: 0.55, 1: 0.45}, {0: 0.445, 1: 0.555}), UNIT),
    "from a log": (LOTTERY, {"reward_bounds": (0, 5)}),
    "paid on arrival": (system(paid_on_arrival, 2, 2), UNIT | {"initial": 0}),
    "rare start": (
        system(lambda state, action: [(state, 1, action == state, False)], 2, 2, initial=[0.94, 0.06]),
        UNIT,
    ),
    "random ends": (
        system(lambda _, action: [(0, 1, 0.6, False)] if action else [(0, 0.8, 0.9, True), (0, 0.2, 0.9, False)], 1, 2),
        UNIT,
    ),
    "understated σ": (bandit({0.3: 1}, {0: 0.595, 1: 0.405}), {"reward_std": 0.02}),
}


def outcome(name: str, delta: float, seed: int) -> tuple[str, int]:
    (mdp, declared), generator = SYSTEMS[name], np.random.default_rng(seed)
    options = {"delta": delta, "epsilon": EPSILON, "seed": seed, **declared}
    if name == "from a log":
        log = play(mdp, generator.integers(2, size=(LOGGED, 1, 1)), generator)
        study = bp.Study.from_log(log, actions=2, **options)
    else:
        study = bp.Study(mdp.states, 2, mdp.horizon, **options)
    for episodes in (at for at in check_times(LIMIT) if at > study.episodes):
        try:
            study.tell(play(mdp, study.ask(episodes - study.episodes), generator, study.episodes))
        except ValueError:
            return "refused", study.episodes
        if study.should_stop():
            return "wrong" if bp.solve(mdp).value - bp.evaluate(mdp, study.recommend()) > EPSILON else "right", episodes
        if "vary more than reward_std" in study.certificate().reason:
            return "refused", episodes
    return "no stop", LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--delta", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", default=[""])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "These episodes contradict|Nothing can be certified")
    for name in (name for name in SYSTEMS if any(word in name for word in arguments.only)):
        seeds = range(arguments.seed, arguments.seed + arguments.runs)
        results, episodes = zip(*(outcome(name, arguments.delta, seed) for seed in seeds), strict=True)
        counts = ", ".join(f"{results.count(kind)} {kind}" for kind in ("right", "wrong", "refused", "no stop"))
        print(f"{name:<16} {counts}; median {np.median(episodes):,.0f} episodes", flush=True)


if __name__ == "__main__":
    main()

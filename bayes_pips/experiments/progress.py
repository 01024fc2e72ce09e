"""An agent on an MDP: what is recorded of its runs, and how far each has come."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.loop import Run, first_state
from bayes_pips.experiments.recipes import code_in, recipe
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import read_model
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.io.archives import Arrays
from bayes_pips.io.results import installed_version
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.rollout import Simulator
from bayes_pips.mdp.solution import evaluate, solve


def current_release() -> str:
    return f"bayes-pips {installed_version('bayes-pips')} with JAX {jax.__version__}"


@cache
def _software_digest() -> str:
    """Changes with JAX and with this package, either of which may compile the same agent to other code."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return sha256(b"".join([current_release().encode(), *map(Path.read_bytes, sources)])).hexdigest()[:24]


@dataclass(frozen=True)
class Progress:
    """A run after some episodes, as data: its snapshot, its records by episode, and the software that played it."""

    episodes: int = 0
    state: Arrays = field(default_factory=dict)
    records: dict[int, Arrays] = field(default_factory=dict)
    releases: frozenset[str] = frozenset()

    @classmethod
    def of(cls, run: Run, records: dict[int, Arrays]) -> "Progress":
        return cls(run.episodes, run.snapshot(), records, frozenset([current_release()]))


class World:
    """The true MDP, which plays the episodes and scores the answers."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp, self.simulator, self.solution = mdp, Simulator.of(mdp), solve(mdp)
        self._gaps = np.where(mdp.available, self.solution.values[..., None] - self.solution.q, 0)

    def record_of(self, run: Run) -> Arrays:
        counts, visits, sums, squares = map(np.asarray, run.knowledge.tally)
        policy = np.asarray(run.policy, np.int32)
        numbers = {"value": evaluate(self.mdp, policy), "regret": (visits * self._gaps).sum(), **run.report}
        return {
            "transition_counts": run.knowledge.by_next_state(counts).astype(np.int32),
            "reward_means": sums / np.maximum(visits, 1),
            "reward_squares": squares,
            "policy": policy,
            **{name: np.asarray(number, float) for name, number in numbers.items()},
        }


class Setup:
    """An agent in a world, ready to run on any seed."""

    def __init__(self, world: World, agent: Agent) -> None:
        self.world, self.agent = world, agent
        self.model = read_model(agent.prior, world.mdp.problem, agent.likelihood)
        self.model.require_covering(world.mdp)
        self.knowledge: Knowledge = starting_knowledge(self.model, world.mdp.likelihood_std)

    def run(self, seed: int, since: Progress) -> Run:
        run = Run(self.agent, self.knowledge, self.world.simulator, seed)
        if since.episodes:
            run.resume(since.state, since.episodes)
        return run

    @cached_property
    def run_bytes(self) -> int:
        """The memory that one run holds between its episodes."""
        state = first_state.eval_shape(self.agent, self.knowledge)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state, self.knowledge)))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides a run, besides the MDP and the seed. A conjugate prior is its tables, whatever made them."""
        prior = self.model.cells if self.model.method == "conjugate" else self.model.prior
        settings = {"agent": recipe(replace(self.agent, prior=None)), "prior": recipe(prior)}
        if not code_in(list(settings.values())):
            return settings | {"code": None}
        # A sampled prior's support and known rewards reach the loop as data, which its digest does not cover.
        digest = [self.run(0, Progress()).code_digest(), recipe(self.model.cells)]
        return settings | {"code": {"digest": digest, "software": _software_digest()}}

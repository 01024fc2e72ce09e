"""What the runner plays: an agent's setup on a task, and its run on one seed."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import jax

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.recipes import code_in, recipe
from bayes_pips.inference.model import Model, read_model
from bayes_pips.io.archives import Arrays
from bayes_pips.io.results import installed_version
from bayes_pips.mdp.mdp import MDP
from bayes_pips.memory import require_memory
from bayes_pips.parallel import Advance
from bayes_pips.tracing import digest_of


def current_release() -> str:
    return f"bayes-pips {installed_version('bayes-pips')} with JAX {jax.__version__}"


@cache
def _software_digest() -> str:
    """Changes with JAX and with this package, either of which may compile the same agent to other code."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return sha256(b"".join([current_release().encode(), *map(Path.read_bytes, sources)])).hexdigest()[:24]


class Run:
    """One agent on a batch of seeds, which are all at one episode. On a continuing task, `episodes` counts steps.

    What a seed does depends on that seed alone: not on its batch, on its checkpoints or on where it was paused.
    Records and snapshots come in lists, with an entry for each seed.
    """

    episodes: int

    def play(self, goal: int, checkpoints: Sequence[int], advance: Advance) -> Iterator[tuple[int, list[Arrays]]]:
        """Play up to the goal, and give the records at these checkpoints on the way.

        Each stretch is reported to `advance`, which may raise to stop the run there.
        """
        raise NotImplementedError

    def records(self) -> list[Arrays]:
        """What there is to record now."""
        raise NotImplementedError

    def snapshots(self) -> list[Arrays]:
        raise NotImplementedError

    def resume(self, snapshots: Sequence[Arrays], episodes: int) -> None:
        """Take up the snapshots that runs with the same setup and seeds made after this many episodes."""
        raise NotImplementedError


@dataclass(frozen=True)
class Progress:
    """One seed after some episodes, as data: its snapshot, its records by episode, and the software that played it."""

    episodes: int = 0
    state: Arrays = field(default_factory=dict)
    records: dict[int, Arrays] = field(default_factory=dict)
    releases: frozenset[str] = frozenset()

    @classmethod
    def of(cls, run: Run) -> list["Progress"]:
        return [cls(run.episodes, state, {}, frozenset([current_release()])) for state in run.snapshots()]


class Setup:
    """An agent on an MDP, ready to run on any seed. A worker on another machine makes it again from its arguments.

    Its options include whether rows may be in `blocks`, how many `threads` run at once, and the `result_bytes` that
    the records will take.
    """

    # The episodes that a first call can play without keeping anyone waiting.
    first_stretch = 64
    # The most seeds that one run plays.
    batch = 1

    def __init__(self, mdp: MDP, agent: Agent, **options: Any) -> None:
        self.mdp, self.agent, self.options = mdp, agent, options
        agent.require_suited(mdp.objective)
        model = read_model(agent.prior, mdp.problem, agent.likelihood)
        self.model: Model = replace(model, blocks=options["blocks"])
        self.model.require_covering(mdp)
        self._fits, self._compiling = False, threading.Lock()

    def calls(self) -> list[tuple[Any, ...]]:
        """Each compiled function that a run calls, followed by arguments of the right shapes. The last is its loop."""
        raise NotImplementedError

    def compile(self) -> None:
        """Compile the loop once, and refuse it if it would not fit. Other setups may compile at the same time."""
        with self._compiling:
            if not self._fits:
                (loop, *arguments), threads = self.calls()[-1], self.options["threads"]
                # A run keeps its state between calls, and is copied from one that is made first.
                each = loop.memory(*arguments) + self.run_bytes
                require_memory(
                    threads * each + self.options.get("result_bytes", 0) + self.settings_bytes,
                    f"{type(self.agent).__name__} on {self.mdp!r}" + f", on {threads} threads," * (threads > 1),
                    "Declare the prior's support, share its stages or pass workers=1.",
                )
                self._fits = True

    def new_run(self, seeds: Sequence[int]) -> Run:
        raise NotImplementedError

    def run(self, seeds: Sequence[int], since: Sequence[Progress]) -> Run:
        self.compile()
        run = self.new_run(seeds)
        if since[0].episodes:
            run.resume([progress.state for progress in since], since[0].episodes)
        return run

    @property
    def run_bytes(self) -> int:
        """The memory that one seed holds between its episodes."""
        raise NotImplementedError

    @property
    def settings_bytes(self) -> int:
        """The memory that a result takes to list the prior's possible transitions, by position and value."""
        return 16 * int(self.model.cells.widths.sum())

    def code_digest(self) -> str:
        """A digest of what a run computes, which changes with the code of the agent or of a sampled prior."""
        programs = (function.trace(*arguments) for function, *arguments in self.calls())
        return "".join(digest_of(program.lower().as_text(), program.jaxpr) for program in programs)

    def parts(self) -> dict[str, Any]:
        """All that decides a run, besides its seed. A conjugate prior is its tables, whatever made them."""
        prior = self.model.cells if self.model.is_data else self.model.prior
        return {"mdp": self.mdp, "agent": replace(self.agent, prior=None), "prior": prior}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The parts as JSON, with a digest of any that are the user's code."""
        settings = {name: recipe(part) for name, part in self.parts().items()}
        if not code_in(list(settings.values())):
            return settings | {"code": None}
        # A sampled prior's support and known rewards reach the loop as data, which its digest does not cover.
        digest = [self.code_digest(), recipe(self.model.cells)]
        return settings | {"code": {"digest": digest, "software": _software_digest()}}


def bytes_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

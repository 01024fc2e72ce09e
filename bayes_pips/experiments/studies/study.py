"""`Study`, the ask-and-tell interface."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from bayes_pips.agents.base import Agent
from bayes_pips.agents.stopping import StoppingRule
from bayes_pips.checks import number, whole_number
from bayes_pips.experiments.arguments import MAX_EPISODES
from bayes_pips.experiments.certificate import Certificate, Certifier, check_times, withheld
from bayes_pips.experiments.loop import keys_of
from bayes_pips.experiments.studies import live
from bayes_pips.experiments.studies.assumptions import log_statistics
from bayes_pips.experiments.studies.declarations import Declarations, take_declarations
from bayes_pips.experiments.studies.observations import Observations
from bayes_pips.experiments.studies.state import UNBOUNDED, StudyState, one_agent
from bayes_pips.experiments.studies.study_files import History, SavedStudy, write_study
from bayes_pips.experiments.studies.told import LAYOUT, read_told
from bayes_pips.io.available import Available
from bayes_pips.io.counts import count_hint
from bayes_pips.io.episodes import read_episodes
from bayes_pips.io.files import FilePath
from bayes_pips.io.labels import Start
from bayes_pips.io.long import log_schema
from bayes_pips.io.receipts import Content
from bayes_pips.io.sources import Source
from bayes_pips.io.steps import EarlyEnd, Steps
from bayes_pips.mdp.logged import LogStatistics
from bayes_pips.mdp.objective import TerminalValues
from bayes_pips.mdp.problem import Labels, Problem
from bayes_pips.memory import require_memory
from bayes_pips.parallel import progress_bar
from bayes_pips.precision import in_float64

# Threads may share a study. One lock for all studies leaves each free to be copied.
_CHANGING = threading.RLock()
_READING = ("horizon", "discount", "terminal_values", "states", "actions", "bins", "available", *LAYOUT)

# With ε = 0, a tie or a state that never comes would use up a live system's episodes. After so many, it warns.
_PATIENCE = 1000


class Study:
    """Identification on a real system: `ask` for a policy, play it, and `tell` what happened.

    A policy is an array ([stage,] state) of indices into `actions`, and `table` spells one out. A certificate needs
    `reward_bounds` or `reward_std`. The rest is estimated with caution, and `certificate()` lists what was assumed.

    Args:
        states, actions: Their labels, or their number if they are 0, 1, ....
        horizon, discount, terminal_values: As in `MDP`. Without a horizon, episodes may be cut anywhere.
        costs: The tables have a `cost` to minimise. The bounds, the range and `terminal_values` are then costs too.
        agent: By default `SharpPIPS()`. Its prior is the stopping rule's too.
        stopping: By default the agent's own rule, or else `PosteriorStopping()`.
        reward_bounds: Bounds on every single reward, however rare.
        reward_std: σ, for rewards whose tails are no heavier than a normal's.
        reward_range: Bounds on the mean rewards. By default `reward_bounds`, or else (0, 1).
        initial: The start for which the policy should be good: a label or a distribution. By default, as told.
        terminal_states: The states that end an episode. By default, as told.
        available: The actions on offer, as for `read_episodes`: a mapping from states to their actions, a table, or
            an array that is False for the `([stage,] state, action)` that cannot be taken.
        early_end: Where no column marks termination, whether short episodes were "terminated" or "truncated".

    Note:
        With bounds alone the likelihood is Bernoulli, or under a prior whose rewards are not uniform it has σ = (high −
        low)/2. With `reward_std`, a cell's first ten rewards count as if σ were half the range, and later ones as if it
        were at least their own spread. If they contradict σ, any bounds are used instead.

        Without `initial`, the test uses upper bounds on each state's chance, which take δ/10. Without
        `terminal_states`, any end that is not in a state where no episode acts adds the state "(end)", for which a
        prior of fixed size has no room. Without a range, nothing is certified while a mean is √(2 log SAH) + 2 standard
        errors outside [0, 1]. Without `early_end`, nothing is while unflagged episodes stop early. `tell` refuses data
        that contradict a declaration, such as a mean six standard errors outside the range. `declare` the right value,
        and tell them again.

        `tell` refuses a table as a repeat if half of its reused episode names come with the same steps as before,
        unless it is one episode after a new `ask`. It also refuses one that begins with all the steps of an earlier
        one, or of the starting log. A study holds fewer than 2³¹ − 1 episodes. Its file grows by 24 bytes a name, 16 a
        table and 8 a save.

        From a log, `reward_bounds` alone keeps only the log's model of the transitions. With `reward_std` and no range,
        means may lie one width beyond the log's range and [0, 1], and nothing is certified while all rewards are the
        same. Counts above 1 start the agent afresh, with all the data.
    """

    def __init__(
        self,
        states: int | Sequence[Hashable],
        actions: int | Sequence[Hashable],
        horizon: int | None = None,
        *,
        discount: float | None = None,
        terminal_values: TerminalValues = None,
        costs: bool = False,
        agent: Agent | None = None,
        delta: float = 0.05,
        epsilon: float = 0.0,
        seed: int = 0,
        stopping: StoppingRule | None = None,
        reward_bounds: tuple[float, float] | None = None,
        reward_std: float | None = None,
        reward_range: tuple[float, float] | None = None,
        initial: Start | None = None,
        terminal_states: Collection[Hashable] | None = None,
        available: Available | None = None,
        early_end: EarlyEnd = None,
    ) -> None:
        declared = Declarations.of(states, actions, horizon, discount, terminal_values, costs).revised(
            reward_bounds=reward_bounds,
            reward_std=reward_std,
            reward_range=reward_range,
            initial=initial,
            terminal_states=terminal_states,
            available=available,
            early_end=early_end,
        )
        self._begin(_without_data(declared), agent=agent, delta=delta, epsilon=epsilon, seed=seed, stopping=stopping)

    @in_float64
    def _begin(
        self,
        state_of: Callable[[Agent], StudyState],
        *,
        agent: Agent | None = None,
        delta: float = 0.05,
        epsilon: float = 0.0,
        seed: int = 0,
        stopping: StoppingRule | None = None,
    ) -> Self:
        aimed = one_agent(agent).aimed_at(number("delta", delta, positive=True), number("epsilon", epsilon))
        self.seed, self._keys, self._state = whole_number("seed", seed, 0), keys_of(seed), state_of(aimed)
        self.certifier = Certifier(aimed, self._state.assumptions.model, delta, epsilon, stopping, MAX_EPISODES)
        self._stopping, self._history = stopping, History()
        self._warned: set[str] = set()
        self._checked: tuple[StudyState, Certificate] | None = None
        return self

    @classmethod
    def from_problem(cls, problem: Problem, **options: Any) -> Self:
        """A study that is told all that `problem`, such as `mdp.problem`, holds. It also takes `Study`'s keywords."""
        if not isinstance(problem, Problem):
            raise ValueError(f"problem must be a Problem, such as mdp.problem, not {type(problem).__name__}.")
        declared = Declarations.of_problem(problem).revised(**take_declarations(options))
        return cls.__new__(cls)._begin(_without_data(declared), **options)

    @classmethod
    def from_log(cls, log: LogStatistics | Source, *, shared_stages: bool | None = None, **options: Any) -> Self:
        """A study that has been told a log: a table, or what `read_episodes` made of one.

        It takes `Study`'s keywords, and with a table those of `read_episodes`.
        Unless the agent has a prior, the model is `choose_model`'s, and is chosen anew if an episode contradicts it.
        """
        if isinstance(log, LogStatistics):
            read = log
        else:
            reading = {name: options.pop(name) for name in _READING if name in options}
            read = read_episodes(log, early_end=options.get("early_end"), **reading)
        declared = Declarations.of_log(read)
        observations = Observations.of_log(read, declared.cells[1])
        _require_countable(observations.episodes)
        usual = None if options.keys() & {"states", "actions"} else declared.available
        declared = declared.revised(observations.transitions, usual, **take_declarations(options))
        if read.stationary and declared.initial is None and declared.last_stage > 0:
            raise ValueError("A log without episodes or steps does not show where episodes start. Pass initial=.")

        def state_of(agent: Agent) -> StudyState:
            own_model = agent.prior is not None or agent.likelihood != "gaussian"
            if own_model and shared_stages is not None:
                raise ValueError("shared_stages is for the log's own model. Give it to the agent's prior instead.")
            choice = None if own_model else {"shared_stages": shared_stages}
            return StudyState.afresh(agent, declared, observations, choice, read.stationary)

        study = cls.__new__(cls)._begin(state_of, **options)
        study._history.receipts.add(read.receipts())
        return study

    @classmethod
    def from_gymnasium(cls, env: Any, *, horizon: int | None = None, **options: Any) -> Self:
        """A study with the labels of an environment's discrete spaces, to `explore` it. Takes `Study`'s keywords."""
        return cls(*live.Environment(env, horizon).labels, horizon, **options)

    @property
    def states(self) -> tuple[Hashable, ...]:
        return self._declared.labels.states

    @property
    def actions(self) -> tuple[Hashable, ...]:
        return self._declared.labels.actions

    @property
    def horizon(self) -> int | None:
        return None if self._declared.objective.infinite else self._declared.horizon

    @property
    def discount(self) -> float:
        return self._declared.objective.discount

    @property
    def episodes(self) -> int:
        """How many have been told."""
        return self._state.observations.episodes

    @property
    def statistics(self) -> LogStatistics:
        """All that has been told, for `analyze` or `posterior`."""
        with _CHANGING:
            statistics = log_statistics(self._declared, self._state.observations, self._state.stationary)
            statistics.receipts = self._history.receipts.copy().copy
        return statistics

    @property
    def _declared(self) -> Declarations:
        return self._state.assumptions.declared

    @in_float64
    def ask(self, count: int | None = None) -> Int[np.ndarray, "... state"]:
        """The policy for the next episode, or one for each of the next `count`. Earlier ones need not be told yet."""
        if count is not None:
            size = 4.0 * whole_number("count", count) * self._declared.horizon * len(self.states)
            require_memory(size + 500 * count, f"{count:,} policies", "Ask for fewer at a time.")
        with _CHANGING:
            asked = max(self._history.asked, self.episodes)
            policies, self._state = self._state.proposals(self._keys, asked + 1, count or 1)
            self._history.asked = asked + len(policies)
        policies = self._declared.objective.shown(policies, 1)
        return policies[0] if count is None else policies

    def tell(self, episodes: Source, **layout: Any) -> None:
        """Add whole episodes, in any order and under any policy. If they are refused, nothing has changed.

        The table is as for `read_episodes`, and so are its keywords for the layout, such as `columns`. A study that
        started from a log reads it as it did the log, with the same columns, bins and times.
        """
        steps, unexplained = read_told(episodes, self._declared, layout)
        with _CHANGING:
            content = Content.of(steps)
            receipts = content.receipts(self._history.asked)
            if reused := content.reused_names(receipts, self._history.receipts):
                self._warn_once(f"An episode called {reused[0]} was told before. This one counts as another.", "names")
            if steps.unused:
                log_schema().warn_unused(steps.unused, count_hint(steps.unused))
            self._absorb(steps, unexplained)
            self._history.receipts.add(receipts)

    @in_float64
    def _absorb(self, steps: Steps, unexplained: Collection[int] = ()) -> None:
        before = self._state
        _require_countable(self.episodes + steps.episodes)
        after = before.told(steps, before.observations.adding(steps, unexplained))
        if after.assumptions.chosen is not before.assumptions.chosen:
            warnings.warn("These episodes contradict the log's model, so it was chosen anew.", stacklevel=4)
        self._state = after

    def _warn_once(self, message: str, topic: str) -> None:
        if topic not in self._warned:
            warnings.warn(message, stacklevel=3)
            self._warned.add(topic)

    @in_float64
    def declare(self, **declarations: Any) -> None:
        """Change some of `Study`'s keywords from `reward_bounds` on, or add `states` or `actions`. The data stay."""
        with _CHANGING:
            observations = self._state.observations
            declared = self._declared.revised(observations.transitions, **declarations)
            self._state = self._state.restarted(declared, observations)

    @in_float64
    def recommend(self) -> Int[np.ndarray, "*stage state"]:
        """The best policy so far. If `should_stop()`, it is the certified one."""
        own, empirical = self._state.answers()
        # The rule may certify the empirical best where an agent still clings to an earlier answer.
        if self.certifier.epsilon and (own != empirical).any() and self.certificate():
            return self.certificate().policy.copy()
        return self._declared.objective.shown(own[:, : len(self.states)]).copy()

    def certificate(self) -> Certificate:
        """The stopping rule's verdict on the data so far, with a `statement` of what is claimed and assumed."""
        study_state, checked = self._state, self._checked
        if checked is None or checked[0] is not study_state:
            checked = self._checked = study_state, self._check(last=True)
        return checked[1]

    @in_float64
    def _check(self, last: bool) -> Certificate:
        return self._state.certificate(self.certifier.delta, self.certifier.epsilon, self._stopping, self.seed, last)

    def should_stop(self) -> bool:
        """Whether `recommend()` is certified. It may be called after every episode.

        It raises if the declarations allow no certificate, and warns if the data contradict `reward_std`.
        """
        self._require_certifiable()
        if contradiction := self._state.contradiction:
            self._warn_once(f"Nothing can be certified, as {contradiction}.", f"std {self._declared.reward_std}")
        return bool(self.certificate().stopped)

    def _require_certifiable(self) -> None:
        if not self._state.assumptions.bounds_tails:
            raise ValueError(
                f"Nothing can be certified, as {UNBOUNDED}. Study.declare adds either, and keeps the data."
            )

    def table(self, policy: ArrayLike | None = None) -> pd.DataFrame:
        """A policy in the user's labels, with a row for each state and a column for any stage. By default the best."""
        return self._declared.table(self.recommend() if policy is None else policy)

    def explore(
        self,
        env: Any,
        *,
        max_episodes: int = 1_000_000,
        path: FilePath | None = None,
        save_every: float = 60.0,
        progress: bool = True,
    ) -> Certificate:
        """Play up to `max_episodes` more in a Gymnasium environment, until a policy is certified or Ctrl-C is pressed.

        The study is saved to `path`, if given, every `save_every` seconds and at the end, also after an error.
        """
        world = live.Environment(env, self.horizon)
        limit, save_every = whole_number("max_episodes", max_episodes), number("save_every", save_every)
        try:
            with progress_bar(None, "episodes", progress) as bar:
                return self._explore(world, limit, bar.update, path, save_every)
        except KeyboardInterrupt:
            warnings.warn(f"Interrupted. The study keeps its {self.episodes:,} episodes.", stacklevel=2)
            return withheld(self.recommend(), self.episodes, "the run was interrupted")

    def _explore(
        self,
        world: live.Environment,
        episodes: int,
        advance: Callable[[int], Any],
        path: FilePath | None = None,
        save_every: float = math.inf,
    ) -> Certificate:
        """Play at most so many more episodes, with `identify`'s schedule of checks. A contradicted σ ends it too."""
        self._require_certifiable()
        world.use(Labels(self.states, self.actions))
        limit, saved_at = self.episodes + episodes, time.monotonic()
        # Seeding by the episodes so far keeps a resumed study from replaying its own random numbers.
        generator = np.random.default_rng([self.seed, self.episodes])
        seed: int | None = int(generator.integers(2**31))
        if path is not None:
            self.save(path)
        explain_at = math.inf if self.certifier.epsilon else self.episodes + _PATIENCE
        try:
            for goal in (at for at in check_times(limit) if at >= self.episodes):
                while self.episodes < goal:
                    self._absorb(
                        world.play(self.ask(), seed, self.horizon or int(generator.geometric(1 - self.discount)))
                    )
                    seed = None
                    advance(1)
                    if path is not None and time.monotonic() - saved_at >= save_every:
                        self.save(path)
                        saved_at = time.monotonic()
                if (certificate := self._check(last=goal >= min(limit, explain_at))) or self._state.contradiction:
                    break
                if explain_at <= goal < limit:
                    explain_at = math.inf
                    warnings.warn(
                        f"With epsilon = 0 this may never end. After {goal:,} episodes, {certificate.reason}.",
                        stacklevel=4,
                    )
            return certificate
        finally:
            if path is not None:
                self.save(path)

    @in_float64
    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the study as data. The file is replaced in one step, so a crash leaves the old one or the new.

        Without `overwrite`, a file that holds anything but this study's episodes raises FileExistsError.
        """
        options = {"delta": self.certifier.delta, "epsilon": self.certifier.epsilon, "seed": self.seed}
        with _CHANGING:
            # The study goes on from the very sums that the file holds.
            self._state = replace(self._state, observations=self._state.observations.compact())
            write_study(path, self._state, options | {"stopping": self._stopping}, self._history, overwrite)

    @classmethod
    def load(cls, path: FilePath, *, agent: Agent | None = None, stopping: StoppingRule | None = None) -> Self:
        """The study as it was saved. An agent, prior or rule that is your own code must be given again.

        Another agent than the saved one starts afresh, with all the data.
        """
        saved = SavedStudy(path)
        study = cls.__new__(cls)._begin(saved.study_state, **saved.options(agent=agent, stopping=stopping))
        study._history = saved.history
        return study

    def __repr__(self) -> str:
        sizes = (
            f"states={len(self.states)}, actions={len(self.actions)}, {self._declared.objective.describe(self.horizon)}"
        )
        return f"Study({sizes}, episodes={self.episodes})"


def _require_countable(episodes: int) -> None:
    if episodes >= MAX_EPISODES:
        raise ValueError(f"A study holds fewer than {MAX_EPISODES:,} episodes, not {episodes:,}. analyze takes more.")


def _without_data(declared: Declarations) -> Callable[[Agent], StudyState]:
    return lambda agent: StudyState.afresh(agent, declared, Observations(np.zeros(declared.cells[1])))

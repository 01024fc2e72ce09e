"""The agents, seeds and checkpoints of an experiment, checked."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.checks import whole_number
from bayes_pips.mdp.mdp import MDP
from bayes_pips.memory import require_memory

Agents = Mapping[str, Agent] | Sequence[Agent] | Agent
MAX_EPISODES = 2**31 - 1
# What a record takes in Python's own objects, beside its arrays.
_RECORD_BYTES = 1000


def named_agents(agents: Agents) -> dict[str, Agent]:
    """Agents by name. Those given without one take their class's."""
    listed: Any = (
        list(agents.values())
        if isinstance(agents, Mapping)
        else agents
        if isinstance(agents, list | tuple)
        else [agents]
    )
    if not listed or not all(isinstance(agent, Agent) for agent in listed):
        raise ValueError(f"agents must be one or more agents, such as agents.PIPS(), not {agents!r}.")
    names = list(map(str, agents)) if isinstance(agents, Mapping) else [type(agent).__name__ for agent in listed]
    if len(set(names)) < len(names):
        raise ValueError(f"Two agents have the same name, in {names}. Pass a dict from names to agents.")
    return dict(zip(names, listed, strict=True))


def seed_list(seeds: int | Sequence[int]) -> Sequence[int]:
    if np.ndim(seeds) == 0 and not isinstance(seeds, range):
        return range(whole_number("seeds", seeds))
    listed = [whole_number("Each seed", seed, 0) for seed in seeds]  # type: ignore[union-attr]
    if not listed or len(set(listed)) < len(listed) or max(listed) >= 2**63:
        raise ValueError("seeds must be a count, or a list of distinct seeds below 2^63.")
    return listed


def require_room_to_record(runs: int, checkpoints: int, arrays: float, remedy: str = "Use fewer seeds.") -> None:
    """`arrays` are the bytes in the records of one run."""
    size = runs * (_RECORD_BYTES * (checkpoints + 1.0) + arrays)
    require_memory(size, f"Recording {checkpoints:,} checkpoints of {runs:,} runs", remedy)


def require_countable_steps(mdp: MDP, episodes: int) -> None:
    """Without a horizon, one transition may be counted many times an episode."""
    if mdp.objective.infinite and not mdp.outcomes.terminated.any() and episodes * mdp.objective.steps(1) > 1e9:
        most = 1e9 * (1 - mdp.discount)
        raise ValueError(f"An episode lasts 1/(1 − γ) steps on average, so at most {most:,.0f} can be recorded.")


def checkpoint_list(checkpoints: int | Sequence[int], episodes: int, unit: str = "episode") -> list[int]:
    if whole_number(f"{unit}s", episodes) > MAX_EPISODES:
        raise ValueError(f"{unit}s must be at most {MAX_EPISODES:,}.")
    if isinstance(checkpoints, Integral):
        count = min(whole_number("checkpoints", checkpoints), episodes)
        checkpoints = np.geomspace(episodes, max(episodes / 100, 1), count).round().astype(int).tolist()
    listed = {whole_number("Each checkpoint", episode) for episode in np.ravel(checkpoints).tolist()} | {episodes}
    if max(listed) > episodes:
        raise ValueError(f"The checkpoint {max(listed):,} is after the last {unit}, {episodes:,}.")
    return sorted(listed)

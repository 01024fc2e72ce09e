"""Agents, and the parts that they are built from."""

from bayes_pips.agents.base import Agent
from bayes_pips.agents.challengers import ConditionalChallenger, RejectionChallenger
from bayes_pips.agents.forced import ForcedExploration
from bayes_pips.agents.learners import AdaHedge, Hedge
from bayes_pips.agents.pips import PIPS
from bayes_pips.agents.psrl import PSRL
from bayes_pips.agents.uniform import Uniform

__all__ = [
    "PIPS",
    "PSRL",
    "AdaHedge",
    "Agent",
    "ConditionalChallenger",
    "ForcedExploration",
    "Hedge",
    "RejectionChallenger",
    "Uniform",
]

"""The names under which saved files hold the package's settings and states.

A file never takes a name from the code. After renaming a class or an attribute, change only its side here, as in
`_fields("rows", walker="chain_state")`. Any other change needs a new format version, and a step in migrations.py.
"""

from typing import NamedTuple

from bayes_pips import agents
from bayes_pips.agents import conditional_challenger as conditional
from bayes_pips.agents.challengers import Tries
from bayes_pips.agents.continuing import ContinuingUniform, RunState
from bayes_pips.agents.frequencies import Frequencies, Limits
from bayes_pips.agents.hamiltonian_challenger import HamiltonianChallenger
from bayes_pips.agents.learners import LearnerState
from bayes_pips.agents.pips import PIPSState
from bayes_pips.agents.sharp_challenger import _RivalAverages
from bayes_pips.agents.sharp_pips import SharpState
from bayes_pips.agents.ucbvi import UCBVIState
from bayes_pips.alternative.descent import Modes
from bayes_pips.alternative.mixture import Mixture
from bayes_pips.experiments.studies.declarations import Declarations
from bayes_pips.experiments.studies.observations import Observations
from bayes_pips.inference import priors
from bayes_pips.inference.chosen import ChosenModel, FittedPrior
from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.hamiltonian import ChainState
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.online import CollapsedKnowledge, SampledKnowledge
from bayes_pips.inference.tracking import Approximation
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.logged import Coding, Transitions, Variable
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.planning import Structure
from bayes_pips.mdp.problem import Labels, Problem
from bayes_pips.mdp.sparse import SparseTable
from bayes_pips.mdp.statistics import Tally

# From an attribute to its name in files.
Fields = dict[str, str]


def _fields(same: str = "", /, **renamed: str) -> Fields:
    return {name: name for name in same.split()} | {attribute: stored for stored, attribute in renamed.items()}


class Setting(NamedTuple):
    kind: type
    fields: Fields


_AGENT = _fields("prior likelihood")
_PIPS = _AGENT | _fields("epsilon challenger learner forced inflation clipping stickiness audit")
_PRIOR = _fields("support known_rewards shared_stages reward_range")

# A file can name no other class.
SETTINGS = {
    "PIPS": Setting(agents.PIPS, _PIPS),
    "SharpPIPS": Setting(agents.SharpPIPS, _PIPS | _fields("hold")),
    "PSRL": Setting(agents.PSRL, _AGENT),
    "SSR": Setting(agents.SSR, _AGENT),
    "Uniform": Setting(agents.Uniform, _AGENT),
    "UCBVI": Setting(agents.UCBVI, _AGENT | _fields("delta")),
    "BPIUCBVI": Setting(agents.BPIUCBVI, _AGENT | _fields("delta")),
    "UCRL2": Setting(agents.UCRL2, _AGENT | _fields("delta max_iterations")),
    "ContinuingPSRL": Setting(agents.ContinuingPSRL, _AGENT | _fields("schedule moves")),
    "ContinuingUniform": Setting(ContinuingUniform, _AGENT),
    "ConditionalChallenger": Setting(agents.ConditionalChallenger, _fields("steps")),
    "RejectionChallenger": Setting(agents.RejectionChallenger, _fields("max_draws")),
    "SharpChallenger": Setting(agents.SharpChallenger, _fields("answer_only")),
    "WalkingChallenger": Setting(HamiltonianChallenger, _fields()),
    "AdaHedge": Setting(agents.AdaHedge, _fields("bonus")),
    "Hedge": Setting(agents.Hedge, _fields("bonus rate")),
    "BestResponse": Setting(agents.BestResponse, _fields()),
    "ForcedExploration": Setting(agents.ForcedExploration, _fields("decay")),
    "PosteriorStopping": Setting(agents.PosteriorStopping, _fields("threshold guarded")),
    "ResamplingStopping": Setting(agents.ResamplingStopping, _fields("threshold max_draws")),
    "ProvedStopping": Setting(agents.ProvedStopping, _fields()),
    "BPIUCBVIStopping": Setting(agents.BPIUCBVIStopping, _fields()),
    "_Paper": Setting(priors._Paper, _PRIOR | _fields("concentration")),
    "_Sparse": Setting(priors._Sparse, _PRIOR),
    "_Jeffreys": Setting(priors._Jeffreys, _PRIOR),
    "_Centred": Setting(priors._Centred, _PRIOR | _fields("guess strength")),
    "_Hierarchical": Setting(priors._Hierarchical, _PRIOR),
    "FittedPrior": Setting(FittedPrior, _fields("concentration payoffs reward_mean reward_scale")),
    "ChosenModel": Setting(ChosenModel, _fields("prior likelihood reward_std problem shared_stages description")),
    "ConjugatePrior": Setting(
        ConjugatePrior,
        _fields("concentration reward_low reward_high payoffs reward_mean reward_precision successes failures"),
    ),
    "Problem": Setting(
        Problem, _fields("initial available continuation reward_range reward_std labels likelihood extent objective")
    ),
    "Objective": Setting(Objective, _fields("discount infinite terminal_values costs")),
    "SparseTable": Setting(SparseTable, _fields("shape keys values by_next_state by_cell")),
    "Labels": Setting(Labels, _fields("states actions")),
    "Declarations": Setting(
        Declarations,
        _fields("labels horizon reward_std reward_range initial continuation available early_end")
        | _fields("reward_bounds std_known coding objective"),
    ),
    "Coding": Setting(Coding, _fields("states actions wide step_name step_values columns ignore missing")),
    "Variable": Setting(Variable, _fields("name edges labels")),
}

_KNOWLEDGE = _fields("structure concentration reward_low reward_width reward_prior reward_std tally")

# The containers of arrays. An array's name in a file is the path to it through these.
STATES: dict[type, Fields] = {
    Knowledge: _KNOWLEDGE,
    CollapsedKnowledge: _KNOWLEDGE | _fields("refresh_at", walker="chain_state"),
    SampledKnowledge: _KNOWLEDGE | _fields("approximation", walker="chain_state"),
    Approximation: _fields("centre root prior_precision due_at"),
    Structure: _fields("initial available layout continuation payoffs criterion discount terminal_values"),
    Layout: _fields("successors owners first depths one_action"),
    Tally: _fields("counts visits reward_sums reward_squares"),
    UnitNormal: _fields("peak slope curvature"),
    ChainState: _fields("position precision least_precision step"),
    PIPSState: _fields("answer challenger learner tries"),
    SharpState: _fields("game weights reward allowance expires"),
    Tries: _fields("draws misses"),
    LearnerState: _fields("lags temperature"),
    _RivalAverages: _fields("depth", row_stakes="row_shares", reward_stakes="reward_shares"),
    conditional._Chain: _fields("guide point shares found probability"),
    conditional._Guide: _fields("modes mixture row_excess responsibilities question common refresh_at search_at"),
    conditional._Responsibilities: _fields("tilt offset centre"),
    Modes: _fields("cost deviation strength margin tilt mean"),
    Mixture: _fields("log_share tilt offset deviation pivot pivot_mean pivot_spread strength"),
    UCBVIState: _fields("frequencies value"),
    Frequencies: _fields("rows limits"),
    Limits: _fields("low high payoff_span offset horizon"),
    RunState: _fields("knowledge state steps weights limits began deadline episodes unconverged"),
    Observations: _fields("starts episodes values unexplained"),
    Transitions: _fields("stage state action next_state terminated count reward scatter"),
}

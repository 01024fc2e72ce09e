"""The likelihoods of rewards. A new family is one file, and a line here."""

from bayes_pips.inference.families.base import RewardFamily
from bayes_pips.inference.families.bernoulli import Bernoulli
from bayes_pips.inference.families.gaussian import Gaussian, UnknownVariance

FAMILIES: dict[str, RewardFamily] = {family.name: family for family in (Gaussian(), UnknownVariance(), Bernoulli())}


def reward_family(likelihood: str) -> RewardFamily:
    if not isinstance(likelihood, str) or likelihood not in FAMILIES:
        raise ValueError(f"likelihood must be one of {tuple(FAMILIES)}, not {likelihood!r}.")
    return FAMILIES[likelihood]

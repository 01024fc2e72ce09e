"""Built-in MDPs."""

from bayes_pips.environments.builtin import combination_lock, moca, random, river_swim

__all__ = ["combination_lock", "moca", "random", "river_swim"]

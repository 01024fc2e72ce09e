"""Priors, the likelihood, the conjugate shortcut and tail-safe samplers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["priors"])

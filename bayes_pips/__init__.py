"""Bayesian best-policy identification in tabular MDPs."""

import lazy_loader

# The exports are listed in __init__.pyi and load on first use, because JAX and ArviZ take seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Priors, the likelihood, the conjugate shortcut and tail-safe samplers."""

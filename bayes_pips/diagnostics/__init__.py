"""Contraction curves, prior comparison, where the doubt is, and their plots."""

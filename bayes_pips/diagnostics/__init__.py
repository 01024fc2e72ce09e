"""Contraction curves and their plots."""

"""Fitting and choosing among heads, with no framework."""

"""Matplotlib figures that need no audit, and the style of all."""

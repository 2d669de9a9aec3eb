"""The mathematics of ``GroupSplines``."""

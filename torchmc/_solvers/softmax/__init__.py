"""The mathematics of ``GroupSoftmax``."""

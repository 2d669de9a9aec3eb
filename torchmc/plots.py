"""Figures of audits and of a head's adjustments.

They are plain ``Figure`` objects that pyplot does not track, and drawing one leaves the user's
style and backend as they were. Save one with ``figure.savefig(path)``.
"""

from torchmc._audit.figures import plot_before_after, plot_error_map, plot_reliability
from torchmc._figures.adjustments import plot_adjustments

__all__ = ["plot_adjustments", "plot_before_after", "plot_error_map", "plot_reliability"]

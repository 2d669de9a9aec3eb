"""What ``GroupSplines.explain`` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass
class Adjustments:
    """How far each group's calibration rows were moved beyond the global curve.

    Attributes:
        names: The groups.
        rows: ``(G,)`` calibration rows in each.
        scores: ``(T,)`` globally calibrated scores: 0, 0.1, ..., 1 or, for a rare outcome, equal
            steps of log odds.
        shift: ``(G, T)`` mean change in probability of the group's rows nearest each score,
            from all the groups that they are in; NaN where it has none.
        counts: ``(G, T)`` how many rows that is.
    """

    names: list[str]
    rows: Tensor
    scores: Tensor
    shift: Tensor
    counts: Tensor

    def to_frame(self) -> "pd.DataFrame":
        """One row for each group and score that has rows: ``group, score, rows, shift``."""
        import pandas as pd

        group, score = self.counts.nonzero().T
        return pd.DataFrame(
            {
                "group": [self.names[index] for index in group.tolist()],
                "score": self.scores[score].numpy(),
                "rows": self.counts[group, score].numpy(),
                "shift": self.shift[group, score].numpy(),
            }
        )

    def plot(self) -> "Figure":
        """Each group's shift against the score."""
        from torchmc._figures.adjustments import plot_adjustments

        return plot_adjustments(self)

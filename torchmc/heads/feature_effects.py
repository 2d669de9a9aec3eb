"""What ``FeatureCorrection.explain`` returns."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from torchmc._solvers.features.cells import Cells
from torchmc._solvers.features.effects import SHARES, Effects
from torchmc.groups.encoding import Encoding
from torchmc.groups.naming import name_level, name_range

if TYPE_CHECKING:
    import pandas as pd

_MOST_PRINTED = 10
_LEAST_PRINTED_SHARE = 0.01


class Move(NamedTuple):
    """The ``share`` of the calibration rows that are ``rows``, and their mean ``shift``."""

    feature: str
    rows: str
    share: float
    shift: float


@dataclass(repr=False)
class FeatureEffects:
    """What the head did to a sample of its calibration rows, beyond the global curve.

    Attributes:
        importance: By feature, the largest first: the standard deviation of its part of the logit.
        moves: The mean change in probability, from all features together, for each level and each
            fifth of an amount.
        reach: By share of the rows, the size of the change that so many stay within.
        left_out: Why each column that is not read was left out.
    """

    importance: dict[str, float]
    moves: list[Move]
    reach: dict[float, float]
    left_out: dict[str, str]

    @classmethod
    def of(cls, encoding: Encoding, effects: Effects) -> Self:
        sizes, edges, (shares, shifts), reach = (table.tolist() for table in effects)
        first = Cells(encoding.features, effects.effect_edges).first
        importance: dict[str, float] = {}
        moves = []
        for feature, size, cuts, start in zip(encoding.features, sizes, edges, first, strict=False):
            name = feature.name if encoding.width is None else f"x{feature.name}"
            importance[name] = math.hypot(importance.get(name, 0), size)
            if feature.kind == "category":
                names = [f"{name} is rare", *(name_level(name, each) for each in feature.levels)]
            elif feature.kind != "code":  # whose ranges are listed
                cuts = cuts if feature.kind == "date" else [float(f"{cut:.6g}") for cut in cuts]
                ends = zip([-math.inf, *cuts], [*cuts, math.inf], strict=True)
                ranges = (name_range(name, *pair, feature.kind == "date") for pair in ends)
                names = [name_level(name, None), *ranges]
            else:
                continue
            cells = zip(names, shares[start:], shifts[start:], strict=False)
            moves += [Move(name, *cell) for cell in cells if cell[1]]
        ranked = dict(sorted(importance.items(), key=lambda named: -named[1]))
        moves.sort(key=lambda move: -ranked[move.feature])
        return cls(ranked, moves, dict(zip(SHARES, reach, strict=True)), encoding.left_out)

    def to_frame(self) -> "pd.DataFrame":
        """The ``moves``, with each feature's ``importance``."""
        import pandas as pd

        frame = pd.DataFrame(self.moves)
        return frame.assign(importance=frame["feature"].map(self.importance))

    def __repr__(self) -> str:
        half, most, *_ = self.reach.values()
        lines = [
            f"Half of the rows moved by under {half:.2g}, and nine in ten by under {most:.2g}."
        ]
        shown = list(self.importance)[:_MOST_PRINTED]
        width = max(len("feature"), *map(len, shown))
        lines.append(f"{'feature':{width}}  importance  moved most")
        for name in shown:
            own = (x for x in self.moves if x.feature == name and x.share >= _LEAST_PRINTED_SHARE)
            move = max(own, key=lambda move: abs(move.shift), default=None)
            where = (
                f"{move.rows} ({move.share:.0%} of the rows) by {move.shift:+.2g}" if move else ""
            )
            lines.append(f"{name:{width}}  {self.importance[name]:10.3f}  {where}".rstrip())
        lines += [f"Left out {name!r}, since {why}." for name, why in self.left_out.items()]
        return "\n".join(lines)

"""The result of an audit, with the ways to show it."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchmc._audit import printing
from torchmc._audit.results import Judged, JudgedByOutput
from torchmc._audit.summary import summary
from torchmc._inputs.tasks import TOP_LABEL

if TYPE_CHECKING:
    import pandas as pd


def as_json(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With None for NaN and infinities."""
    return [
        {
            key: None if isinstance(x, float) and not math.isfinite(x) else x
            for key, x in record.items()
        }
        for record in records
    ]


class Audit(Judged):
    """The result of :func:`torchmc.audit`. Its attributes are those of :class:`Judged`."""

    @property
    def top_label(self) -> bool:
        return self.task is TOP_LABEL

    @property
    def summary(self) -> str:
        """The verdict, and what to do about it, in plain words."""
        return summary(self)

    def to_frame(self) -> "pd.DataFrame":
        """The :meth:`records` as a table."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON: NaN becomes None."""
        *groups, overall = as_json(self.records())
        return {
            **self._verdict_as_dict(),
            "overall": overall,
            "groups": groups[: len(self.names)],
            "classes": groups[len(self.names) :],
        }

    def _verdict_as_dict(self) -> dict[str, Any]:
        keys = ("verdict", "summary", "alpha", "tolerance", "soft_labels", "top_label")
        return {
            **{key: getattr(self, key) for key in (*keys, "backwards", "rows_needed", "sampled")},
            "task": self.task.name,
            "culprits": [culprit._asdict() for culprit in self.culprits],
        }

    def beside(self, after: "Audit") -> str:
        """A table of this audit and a later one of the same rows, and both verdicts."""
        return printing.comparison(self, after)

    def to_html(self, path: str | os.PathLike[str], about: Mapping[str, str] | None = None) -> None:
        """Write one self-contained page. ``about`` says what it describes, such as which file."""
        from torchmc._audit.report import write_html

        write_html({"": self}, path, about)

    def __repr__(self) -> str:
        return printing.report(self)

    def _repr_html_(self) -> str:
        return printing.as_html(
            printing.audit_table(self, printing.MOST_IN_A_NOTEBOOK), self.summary
        )


class AuditByOutput(JudgedByOutput, Audit):
    """That of many classes or labels, with the attributes of :class:`JudgedByOutput`."""

    outputs: Mapping[str, Audit]

    def to_dict(self) -> dict[str, Any]:
        """The verdict, and under ``"outputs"`` each one's own."""
        outputs = [{"output": name, **audit.to_dict()} for name, audit in self.outputs.items()]
        return {**self._verdict_as_dict(), "worst": self.worst, "outputs": outputs}

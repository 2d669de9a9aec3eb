"""Any binary head, for a model with many labels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchmc._inputs.arguments import check_pairs
from torchmc._inputs.batch import Batch, is_labelled
from torchmc._inputs.checking import label_rows
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.tasks import BINARY, MULTILABEL
from torchmc.heads.base import Head, Tables
from torchmc.heads.storage import is_built_in


class PerLabel(Head):
    """``(N, L)`` logits to ``(N, L)`` probabilities. A label of -100 is not known.

    With ``GroupSplines``, rare labels borrow strength from the others. It and the other smooth
    heads take all labels as one batch, and the heads with steps take them in turn.

    Args:
        head: The kind of binary head that each label gets. It is left as it is.

    >>> from torchmc import TemperatureScaling
    >>> logits, target = torch.full((4, 2), 4.0), [[1, 1], [1, 1], [1, 0], [0, -100]]
    >>> PerLabel(TemperatureScaling()).fit(logits, target)(logits[:1])
    tensor([[0.7500, 0.6667]])
    """

    task = MULTILABEL
    # Its length is L. The other tables are named by the fit: "all_" and the head's name for one of
    # all labels, or else the label's number in the place of "all".
    table_names = ("labels",)
    labels: Tensor
    head: Head

    def __init__(self, head: Head) -> None:
        if not isinstance(head, Head) or head.task is not BINARY:
            raise TypeError(f"PerLabel wraps a binary head, such as GroupSplines(), not {head!r}")
        super().__init__(head=head)
        self.uses_groups, self.smooth = head.uses_groups, head.smooth
        self.uses_features = head.uses_features

    @property
    def num_classes(self) -> int:
        return self.labels.shape[0]

    def _read_logits(self, logits: Tensor) -> Tensor:
        if (labels := MULTILABEL.logits(logits).shape[1]) != self.num_classes:
            raise ValueError(f"logits has {labels} labels, but the fit had {self.num_classes}")
        return logits

    def _read_rows(self, batch: Batch) -> LogitRows:
        return label_rows(batch)

    def _batch_key(self) -> tuple[object, ...]:
        return (self.uses_groups,)

    def _solve(self, rows: LogitRows) -> Tables:
        labels = rows.logits.shape[1]
        check_pairs(labels, rows.groups.num_groups + 1)
        is_known = is_labelled(rows.target).any(0).tolist()
        as_batch = labels > 1 and is_built_in(type(self.head))  # a subclass may fit in any way
        if not (all(is_known) or (as_batch and self.head.borrows_across_labels)):
            raise ValueError(
                f"label {is_known.index(False)} is known for no row; only GroupSplines can take "
                "its correction from the other labels"
            )
        fits: dict[Any, Tables]
        if as_batch and (tables := self.head._solve_labels(rows)) is not None:
            fits = {"all": tables}
        else:
            solve = partial(self.head._solve_batch, [self.head])
            fits = {label: solve(rows.output(label))[0] for label in range(labels)}
        named = {f"{whose}_{name}": table for whose in fits for name, table in fits[whose].items()}
        return {"labels": rows.weight_or_ones().new_zeros(labels), **named}

    def _predict(self, logits: Tensor, groups: Tensor, *values: Tensor) -> Tensor:
        fits: dict[str, Any] = {}
        for key, table in self._buffers.items():
            whose, _, name = key.partition("_")
            fits.setdefault(whose, {"columns": self.columns})[name] = table
        if "all" in fits:
            return self.head._with_tables(fits["all"])._predict_labels(logits, groups)
        each = (self.head._with_tables(fits[str(label)]) for label in range(self.num_classes))
        return torch.stack(
            [x._predict(logits[:, n], groups, *values) for n, x in enumerate(each)], 1
        )

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 16 * logits.shape[1] + self.num_groups + 1024 * self.uses_features

    def _store(self, tables: Tables, rows: LogitRows) -> None:
        self._name_tables(list(tables))
        super()._store(tables, rows)

    def _load_from_state_dict(self, state_dict: Tables, prefix: str, *args: Any) -> None:
        if prefix + "labels" in state_dict:
            names = (key.removeprefix(prefix) for key in state_dict if key.startswith(prefix))
            self._name_tables([name for name in names if "." not in name and name != "encoding"])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _name_tables(self, names: list[str]) -> None:
        kept = {name: self._buffers[name] for name in ("columns", "labels")}
        blank = {name: self.columns.new_empty(0) for name in names}
        self._buffers.clear()
        self._buffers.update(blank | kept)

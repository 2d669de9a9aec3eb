"""What every head shares: checks, fitted state, and immunity to dtype casts."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchmc._inputs.rows import (
    ArrayLike,
    Rows,
    as_binary_logits,
    as_groups,
    as_tensor,
    fitting_rows,
    refuse_nan_logits,
)
from torchmc._ops.cells import row_blocks

if TYPE_CHECKING:
    from torchmc.groups import Groups

Tables = dict[str, Tensor]


class Head(nn.Module):
    """A calibration map, stored as a few tables.

    Attributes:
        settings: The constructor's arguments.
        groups: The :class:`~torchmc.Groups` that builds this head's membership, if it has one.
        metadata: Notes, as strings, that are saved with the head. A refit clears both.
    """

    multiclass: ClassVar[bool] = False
    uses_groups: bool = False
    table_names: ClassVar[tuple[str, ...]] = ()
    # Its length is the number of groups plus one, or 0 before fitting: a shape survives export.
    columns: Tensor

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.groups: Groups | None = None
        self.metadata: dict[str, str] = {}
        for name in ("columns", *self.table_names):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def is_fitted(self) -> bool:
        return self.columns.shape[0] > 0

    @property
    def num_groups(self) -> int:
        """How many columns of membership the head reads: 0 for a global head."""
        return max(self.columns.shape[0] - 1, 0)

    def fit(
        self,
        logits: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike = None,
        *,
        weight: ArrayLike = None,
    ) -> Self:
        """Fit on held-out rows, on the device of ``logits``, forgetting any earlier fit.

        Args:
            logits: ``(N,)``, ``(N, 1)`` or ``(N, 2)``; ``(N, K)`` for a multiclass head.
            target: ``(N,)`` labels, 0/1 or soft; class numbers for a multiclass head.
            groups: ``(N, G)`` membership. Global heads ignore it.
            weight: ``(N,)`` non-negative row weights.
        """
        fit_together([self], logits, target, groups, weight=weight)
        return self

    def forward(self, logits: Tensor, groups: Tensor | None = None) -> Tensor:
        """``(N,)`` probabilities: float64 for float64 logits, otherwise float32."""
        self._check_ready(logits)
        logits = self._read_logits(logits)
        rows = logits.shape[0]
        if self.uses_groups and (groups is not None or self.num_groups):
            groups = as_groups(groups, rows, self.num_groups).to(logits.device)
        else:
            groups = logits.new_zeros((rows, 0), dtype=torch.bool)
        if torch.compiler.is_compiling() or logits.requires_grad:
            return self._predict(logits.double(), groups).to(logits.dtype)
        probs = torch.empty_like(logits)
        with torch.inference_mode():  # which makes each small operation cheaper
            for block in row_blocks(rows, max(16, self.num_groups // 4), logits.device):
                probs[block] = self._predict(logits[block].double(), groups[block])
        return probs

    def confidence(self, logits: Tensor, groups: Tensor | None = None) -> Tensor:
        """The ``(N,)`` probabilities that metrics score: of label 1, or of the predicted class."""
        return self(logits, groups)

    def save(self, path: str | os.PathLike[str], *, groups: "Groups | None" = None) -> None:
        """Write one safetensors file for :func:`torchmc.load`, with ``groups`` if given."""
        from torchmc.heads.storage import save

        save(self, path, groups)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.settings.items()
            if name not in defaults or value != defaults[name].default
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def _solve(self, rows: Rows) -> Tables:
        raise NotImplementedError

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def _solve_batch(cls, heads: Sequence[Self], rows: Rows) -> list[Tables]:
        """Fit heads that share a ``_batch_key``."""
        return [head._solve(rows) for head in heads]

    def _batch_key(self) -> tuple[object, ...]:
        return ()

    def _read_logits(self, logits: Tensor) -> Tensor:
        return refuse_nan_logits(as_binary_logits(logits))

    def _read_rows(
        self, logits: Tensor, target: ArrayLike, groups: ArrayLike, weight: ArrayLike
    ) -> Rows:
        return fitting_rows(as_binary_logits(logits), target, groups, weight)

    def _store(self, tables: Tables, rows: Rows) -> None:
        for name, table in tables.items():
            setattr(self, name, table.clone(memory_format=torch.contiguous_format))
        self.columns = rows.score.new_zeros(1 + rows.groups.shape[1])

    def _check_ready(self, logits: Tensor) -> None:
        if not self.is_fitted:
            raise RuntimeError(f"{self!r} is not fitted; call fit(logits, target, groups) first")
        if not isinstance(logits, Tensor):
            raise TypeError("a head is called on tensors; pass torch.as_tensor(logits)")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(table: Tensor) -> Tensor:  # in bfloat16, 0.999 would become 1
            moved = fn(table)
            return moved if moved.dtype == table.dtype else table.to(moved.device)

        return super()._apply(move_only, recurse)

    def _load_from_state_dict(self, state_dict: Tables, prefix: str, *args: Any) -> None:
        # The size of a table depends on the fit, so take it from what is loaded.
        with torch.inference_mode(False):
            for name, table in list(self.named_buffers(recurse=False)):
                if prefix + name in state_dict:
                    loaded = state_dict[prefix + name]
                    setattr(self, name, torch.empty_like(loaded, device=table.device))
        super()._load_from_state_dict(state_dict, prefix, *args)


def fit_together(
    heads: Sequence[Head],
    logits: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    weight: ArrayLike = None,
) -> None:
    """Fit every head in place, those of one kind as a batch. An error changes none of them."""
    batches: dict[object, list[Head]] = {}
    for head in heads:
        batches.setdefault((type(head), head._batch_key()), []).append(head)
    with torch.inference_mode():
        logits = as_tensor(logits, "logits")
        solved = []
        for batch in batches.values():
            first = batch[0]
            rows = first._read_rows(logits, target, groups if first.uses_groups else None, weight)
            tables = first._solve_batch(batch, rows)
            solved += [(*pair, rows) for pair in zip(batch, tables, strict=True)]
    # Tables made in inference mode could not be trained through or loaded into later.
    with torch.inference_mode(False), torch.no_grad():
        for head, fitted, rows in solved:
            if head.is_fitted:  # these described the earlier fit
                head.groups, head.metadata = None, {}
            head._store(fitted, rows)

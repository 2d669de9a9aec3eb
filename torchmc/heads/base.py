"""What every head shares: checks, fitted state, and immunity to dtype casts."""

import copy
import inspect
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchmc._inputs.arguments import (
    ArrayLike,
    as_binary_logits,
    as_matrix,
    as_tensor,
    result_dtype,
    shaped_groups,
)
from torchmc._inputs.batch import Batch, read_labelled
from torchmc._inputs.checking import rows_to_fit
from torchmc._inputs.faults import check_values, unusable_rows
from torchmc._inputs.positions import at_every_position, is_dense, sampled
from torchmc._inputs.rows import LogitRows
from torchmc._inputs.tasks import BINARY, Task
from torchmc._ops.policy import (
    can_look,
    has_float64,
    in_blocks,
    is_traced,
    without_autocast,
    working_device,
)
from torchmc.groups import Groups
from torchmc.groups.encoding import Encoded, Encoding
from torchmc.groups.reading import members_by, read_groups
from torchmc.heads import storage
from torchmc.heads.features import refuse_dense, with_features

Tables = dict[str, Tensor]
Named = TypeVar("Named")
_SMALL_BATCH = 2**16

# For each head and device: the tables that a copy was made from, and that copy. They are kept, not
# moved, because a CUDA graph holds their addresses.
_copies: WeakKeyDictionary["Head", dict[torch.device, tuple[list[Any], Any]]]
_copies = WeakKeyDictionary()


class Head(nn.Module):
    """A calibration map, stored as a few tables.

    Attributes:
        settings: The constructor's arguments. Each is an attribute too.
        groups: The :class:`~torchmc.Groups` that builds this head's membership, if it has one.
        encoding: How it turns features into numbers, if it reads any.
        metadata: Notes, as strings, that are saved with the head. A refit clears both.
    """

    task: ClassVar[Task] = BINARY
    other_tasks: ClassVar[tuple[Task, ...]] = ()  # that it can be judged by, if asked
    uses_groups: bool = False
    uses_features: bool = False
    encoding: Encoding | None = None
    smooth: bool = False  # then rounding a score cannot move it across a step
    borrows_across_labels: ClassVar[bool] = False
    table_names: ClassVar[tuple[str, ...]] = ()
    later_tables: ClassVar[tuple[str, ...]] = ()  # which format 1 lacks, and loads as empty
    # Its length is the number of groups plus one, or 0 before fitting: a shape survives export.
    columns: Tensor

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.groups: Groups | None = None
        self.metadata: dict[str, str] = {}
        for name in ("columns", *self.table_names):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        for name, value in settings.items():
            if not hasattr(self, name):
                setattr(self, name, value)

    @property
    def is_fitted(self) -> bool:
        return self.columns.shape[0] > 0

    @property
    def num_groups(self) -> int:
        """How many columns of membership the head reads: 0 for a global head."""
        return max(self.columns.shape[0] - 1, 0)

    @property
    def num_classes(self) -> int | None:
        """K, for a head that takes only as many classes as it was fitted on."""
        return None

    def fit(
        self,
        logits: ArrayLike,
        target: ArrayLike,
        groups: ArrayLike = None,
        *,
        weight: ArrayLike = None,
        count: ArrayLike = None,
        cluster: ArrayLike = None,
        features: Any = None,
    ) -> Self:
        """Fit on held-out rows, on the device of ``logits``, forgetting any earlier fit.

        Args:
            logits: ``(N,)``, ``(N, 1)`` or ``(N, 2)``; ``(N, K)`` for many classes or labels. Of
                dense ones, ``(N, C, d1, ...)``, a bounded sample of positions is used.
            target: ``(N,)`` labels, 0/1 or soft; class numbers; or ``(N, K)`` for many labels.
                One of -100 is left out.
            groups: ``(N, G)`` membership, or a table of raw columns, whose ``Groups`` the head then
                keeps. Global heads ignore it.
            weight: ``(N,)`` how much each row counts. It may depend on the label.
            count: ``(N,)`` how many independent observations each row stands for.
            cluster: ``(N,)`` ids of any type. Rows that share one are not taken as independent.
            features: For ``FeatureCorrection``: a table of N rows, or ``(N, D)`` embeddings.
        """
        given = Batch(logits, target, groups, weight, count, cluster, features)
        fit_together([self], **given._asdict())
        return self

    def forward(self, logits: ArrayLike, groups: Any = None, *, features: Any = None) -> Tensor:
        """``(N,)`` probabilities on the device of ``logits``: float64 if they are, else float32.

        Dense logits, ``(N, C, d1, ...)``, keep their trailing sizes, and take ``(N, G)`` groups.

        It never waits for the device. So off the CPU, and in a compiled or exported program, a
        row with a NaN logit or with membership other than 0/1 gives NaN instead of an error.
        A table of ``features`` is encoded on the host; ``head.encoding(table)`` does that ahead.
        """
        logits, groups = self._ready(logits, groups)
        if self.uses_features:
            return self._forward(logits, groups, self._encoded(features, logits))
        if is_dense(logits):
            return self._densely(self.forward, logits, groups)
        if not (has_float64(device := logits.device) or self.smooth):
            return self._forward(logits.to(working_device(device)), groups).to(device)
        return self._forward(logits, groups)

    def _encoded(self, features: Any, logits: Tensor) -> Tensor:
        refuse_dense(logits)
        if features is None:
            raise ValueError(f"{self!r} was fitted with features; call it with features= too")
        assert self.encoding is not None
        values = self.encoding(features).values
        if values.shape[0] != logits.shape[0]:
            raise ValueError(f"features has {len(values):,} rows, and logits has {len(logits):,}")
        return (values if has_float64(logits.device) else values.float()).to(logits.device)

    def _densely(self, of_rows: Callable[..., Tensor], logits: Tensor, groups: ArrayLike) -> Tensor:
        groups = groups if self.uses_groups else None
        groups = shaped_groups(groups, logits.shape[0], self.num_groups, logits.device)
        return at_every_position(of_rows, logits, groups)

    def _forward(self, logits: Tensor, groups: Tensor | None, *values: Tensor) -> Tensor:
        """``values`` is the encoded features, if the head reads any."""
        logits, device = self._read_logits(logits), logits.device
        if is_traced() and self.columns.device != device:  # the copy becomes part of the program
            tables, named = self._tables_on(device), self._given(*map(Encoded, values))
            return torch.func.functional_call(self, tables, (logits, groups), named)
        groups = groups if self.uses_groups else None
        num_groups = self.num_groups
        groups = shaped_groups(groups, logits.shape[0], num_groups, device)
        if checked := can_look(logits):
            check_values(groups=groups, num_groups=num_groups, logits=logits)
        head = self._on(device)

        def predicted(logits: Tensor, groups: Tensor, *values: Tensor) -> Tensor:
            usable = logits if checked else logits.masked_fill(logits.isnan(), 0)
            usable, *features = (each.to(head.columns.dtype) for each in (usable, *values))
            probs = head._predict(usable, as_matrix(groups, num_groups), *features)
            probs = probs.to(result_dtype(logits))
            if checked:
                return probs
            unusable = unusable_rows(logits, groups, num_groups)
            return probs.masked_fill(unusable[:, None] if probs.ndim == 2 else unusable, math.nan)

        width = self._numbers_a_row(logits)
        with without_autocast(head.columns):
            if is_traced() or logits.requires_grad or logits.numel() > _SMALL_BATCH:
                return in_blocks(predicted, logits, groups, *values, width=width)
            with torch.inference_mode():  # which makes each small operation cheaper
                probs = in_blocks(predicted, logits, groups, *values, width=width)
            return probs.clone()  # an ordinary tensor, which the caller may change or train on

    def in_float32(self) -> Self:
        """A copy that computes, and exports, in float32 alone. Only smooth heads have one.

        >>> from torchmc import TemperatureScaling
        >>> TemperatureScaling(2.0).in_float32()(torch.tensor([4.0]))
        tensor([0.8808])
        """
        self._check_ready()
        if not self.smooth:
            raise ValueError(
                f"{self!r} has steps, and float32 would move scores across them; GroupSplines, "
                "GroupSoftmax and the temperature, Platt and beta heads can compute in float32"
            )
        narrow = copy.deepcopy(self)
        for head in narrow.modules():
            head._buffers.update(_converted(head._buffers, None, torch.float32))
        return narrow

    def confidence(
        self, logits: Tensor, groups: Tensor | None = None, *, features: Any = None
    ) -> Tensor:
        """The probabilities of label 1, of the model's predicted class, or of each label."""
        return self(logits, groups, **self._given(features))

    def _given(self, features: Any = None) -> dict[str, Any]:
        """The keyword, if this head reads it: a user's own methods may not take it."""
        return {"features": features} if self.uses_features else {}

    def save(self, path: str | os.PathLike[str], *, groups: Groups | None = None) -> None:
        """Write one safetensors file for :func:`torchmc.load`, with ``groups`` if given."""
        storage.save(Head, self, path, groups)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.settings.items()
            if name not in defaults or value != defaults[name].default
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def _solve(self, rows: LogitRows) -> Tables:
        raise NotImplementedError

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        """A head that reads features gets their ``(N, C)`` values too."""
        raise NotImplementedError

    @classmethod
    def _solve_batch(cls, heads: Sequence[Self], rows: LogitRows) -> list[Tables]:
        """Fit heads that share a ``_batch_key``."""
        return [head._solve(rows) for head in heads]

    @classmethod
    def _predict_batch(cls, heads: Sequence[Self], logits: Tensor, groups: Tensor) -> Tensor:
        """``(H, N)`` from heads that share a ``_serving_key``, and are on the logits' device."""
        return torch.stack([head._predict(logits, groups) for head in heads])

    def _solve_labels(self, rows: LogitRows) -> Tables | None:
        """For ``(N, L)`` logits and labels as one batch, if this kind of head can."""
        return None

    def _predict_labels(self, logits: Tensor, groups: Tensor) -> Tensor:
        """With the tables of ``_solve_labels``, whose last axis is by default the labels."""
        return self._predict(logits, groups)

    def _serving_key(self) -> tuple[object, ...]:
        return ()

    def _numbers_a_row(self, logits: Tensor) -> int:
        """About how many ``_predict`` holds at once, which sizes its blocks of rows."""
        return 16

    def _on(self, device: torch.device) -> Self:
        """This head or, if its tables are elsewhere, a shallow copy with them on ``device``."""
        if self.columns.device == device:
            return self
        tables = list(self._buffers.values())
        sources, twin = _copies.setdefault(self, {}).get(device, ([], self))
        if list(map(id, sources)) != list(map(id, tables)):
            with torch.inference_mode(False):
                twin = self._with_tables(self._tables_on(device))
            _copies[self][device] = tables, twin
        return twin

    def _tables(self, kind: type[Named]) -> Named:
        """The tables that are the fields of a named tuple."""
        return kind(*(self._buffers[name] for name in kind._fields))  # type: ignore[attr-defined]

    def _tables_on(self, device: torch.device) -> Tables:
        dtype = self.columns.dtype if has_float64(device) else torch.float32
        return _converted(self._buffers, device, dtype)

    def _with_tables(self, tables: Tables) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _buffers=tables)
        return twin

    def _batch_key(self) -> tuple[object, ...]:
        return ()

    def _read_logits(self, logits: Tensor) -> Tensor:
        return as_binary_logits(logits)

    def _read_rows(self, batch: Batch) -> LogitRows:
        logits = as_binary_logits(batch.logits)
        return rows_to_fit(batch._replace(target=BINARY.outcome(logits, batch.target)), logits)

    def _store(self, tables: Tables, rows: LogitRows) -> None:
        for name, table in tables.items():
            setattr(self, name, table.clone(memory_format=torch.contiguous_format))
        self.columns = rows.weight_or_ones().new_zeros(1 + rows.groups.num_groups)

    def _check_ready(self) -> None:
        if not self.is_fitted:
            raise RuntimeError(f"{self!r} is not fitted; call fit(logits, target, groups) first")

    def _ready(self, logits: ArrayLike, groups: Any) -> tuple[Tensor, Any]:
        self._check_ready()
        logits = logits if isinstance(logits, Tensor) else as_tensor(logits, "logits")
        if not (isinstance(groups, Tensor) or groups is None):
            groups = members_by(self.groups, groups) if self.num_groups else None
        return logits, groups

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(table: Tensor) -> Tensor:  # in bfloat16, 0.999 would become 1
            if not has_float64(fn(table.new_empty(0, dtype=torch.float32)).device):
                return table  # a call there makes its own copy
            moved = fn(table)
            return moved if moved.dtype == table.dtype else table.to(moved.device)

        return super()._apply(move_only, recurse)

    def _save_to_state_dict(self, destination: Tables, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (encoding := vars(self).get("encoding")) is not None:
            destination[prefix + "encoding"] = encoding.as_table()

    def _load_from_state_dict(self, state_dict: Tables, prefix: str, *args: Any) -> None:
        if self.uses_features and prefix + "encoding" in state_dict:
            self.encoding = Encoding.from_table(state_dict.pop(prefix + "encoding"))
        if prefix + "columns" in state_dict:
            for name in self.later_tables:
                state_dict.setdefault(prefix + name, state_dict[prefix + "columns"][:0])
        # The size of a table depends on the fit, so take it from what is loaded.
        with torch.inference_mode(False):
            for name, table in list(self.named_buffers(recurse=False)):
                if prefix + name in state_dict:
                    loaded = state_dict[prefix + name]
                    setattr(self, name, torch.empty_like(loaded, device=table.device))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _converted(tables: Any, device: torch.device | None, dtype: torch.dtype) -> Tables:
    return {
        name: (table.to(dtype) if table.is_floating_point() else table).to(device)
        for name, table in tables.items()
    }


def fit_together(
    heads: Sequence[Head],
    logits: ArrayLike,
    target: ArrayLike,
    groups: ArrayLike = None,
    *,
    weight: ArrayLike = None,
    count: ArrayLike = None,
    cluster: ArrayLike = None,
    features: Any = None,
) -> None:
    """Fit every head in place, those of one kind as a batch. An error changes none of them."""
    _check_features(heads, features)
    batches: dict[object, list[Head]] = {}
    for head in heads:
        batches.setdefault((type(head), head._batch_key(), _kept(head)), []).append(head)
    with torch.inference_mode():
        logits = as_tensor(logits, "logits")
        logits, solved = logits.to(working_device(logits.device)), []
        grouping = read_groups(groups if any(head.uses_groups for head in heads) else None)
        given = Batch(logits, target, grouping.members, weight, count, cluster, features)
        readings: dict[object, tuple[LogitRows, Encoding | None]] = {}
        for batch in batches.values():
            first = batch[0]
            reading = type(first)._read_rows, first.uses_groups, _kept(first)
            if reading not in readings:
                readings[reading] = _read(first, given)
            tables = first._solve_batch(batch, readings[reading][0])
            solved += [(*pair, *readings[reading]) for pair in zip(batch, tables, strict=True)]
    # Tables made in inference mode could not be trained through or loaded into later.
    with torch.inference_mode(False), torch.no_grad():
        for head, fitted, rows, encoding in solved:
            if head.is_fitted:  # these described the earlier fit
                head.groups, head.metadata = None, {}
            head._store(fitted, rows)
            head.encoding = encoding
            if head.uses_groups and grouping.definition is not None:
                head.groups = grouping.definition


def _check_features(heads: Sequence[Head], features: Any) -> None:
    readers = [head for head in heads if head.uses_features]
    if readers and features is None:
        raise ValueError(f"{readers[0]!r} needs features=: a table, or (N, D) embeddings")
    if not readers and features is not None:
        raise ValueError(f"{heads[0]!r} reads no features; FeatureCorrection() does")


def _kept(head: Head) -> frozenset[str] | None:
    """The columns that it reads whatever they look like; None if it reads no features."""
    names = (name for part in head.modules() for name in getattr(part, "keep", ()))
    return frozenset(names) if head.uses_features else None


def _read(head: Head, given: Batch) -> tuple[LogitRows, Encoding | None]:
    batch = given._replace(groups=given.groups if head.uses_groups else None, features=None)
    if (keep := _kept(head)) is None:
        batch = sampled(batch)[0] if is_dense(batch.logits) else batch
        return read_labelled(head._read_rows, batch), None
    return with_features(head._read_rows, batch._replace(features=given.features), keep)


def load(path: str | os.PathLike[str]) -> Head:
    """The head that ``head.save(path)`` wrote, on the CPU. Loading runs no code from the file."""
    return storage.load(Head, path)

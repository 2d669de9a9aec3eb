"""Dense outputs, ``(N, C, d1, ...)``: each position is a row, and its example is its cluster.

A fit or an audit keeps a bounded sample of them. Every position has a pseudo-random key that only
the seed, its example's number and its place decide, and the sample is those with the lowest keys.
So it is the same for any batch size or number of ranks, and samples merge into a sample.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmc._inputs.batch import Batch, is_labelled
from torchmc._ops.policy import at_a_time, is_traced, row_blocks

MOST_POSITIONS, _MOST_VALUES = 2**19, 2**26
KEYS = 2**63 - 1  # keys are integers from 0 to this
_MIXERS = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x1CE4E5B9BF58476D  # odd, with even bits


def is_dense(outputs: Tensor) -> bool:
    return outputs.ndim > 2


def _by_position(batch: Batch) -> Batch:
    """Each column as a view ``(N, P, ...)``, for P positions an example."""
    (size, classes, *sides), given = batch.logits.shape, batch.as_tensors()
    positions = batch.logits.shape[2:].numel()

    def spread(name: str, column: Tensor | None) -> Tensor | None:
        if column is None:
            return None
        shape = list(column.shape[1:])
        if name in ("logits", "target") and shape == [classes, *sides]:
            return column.flatten(2).mT
        if name != "groups" and shape in (sides, [1, *sides]):
            return column.reshape(size, positions)
        if name != "target" and len(shape) < 2:
            return column[:, None].expand(size, positions, *shape)
        raise ValueError(
            f"{name} has shape {tuple(column.shape)}, which does not go with outputs of shape "
            f"{tuple(batch.logits.shape)}. Those are read as (N, C, d1, ...), as in torch's "
            "losses; if the classes come last, pass .movedim(-1, 1)"
        )

    return Batch._make(spread(*named) for named in given._asdict().items())


def every_position(batch: Batch) -> Batch:
    """A row for each position, if the outputs are dense. It never waits for the device."""
    return _by_position(batch).map(lambda x: x.flatten(0, 1)) if is_dense(batch.logits) else batch


def sample_size(outputs: Tensor) -> int:
    return min(MOST_POSITIONS, _MOST_VALUES // max(outputs.shape[1], 1))


def lowest(keys: Tensor, size: int) -> Tensor:
    """The places, in order, of that many of the lowest keys."""
    return keys.topk(min(size, len(keys)), largest=False, sorted=False).indices.sort().values


def sampled(
    batch: Batch, seed: int = 0, numbers: Tensor | None = None, bar: int = KEYS
) -> tuple[Batch, Tensor]:
    """A row for each of at most ``sample_size`` labelled positions, and their keys.

    Args:
        numbers: ``(N,)`` tell the examples apart from those of other batches.
        bar: Keys above it are already known not to be in the sample.
    """
    device, size = batch.logits.device, sample_size(batch.logits)
    numbers = torch.arange(len(batch.logits), device=device) if numbers is None else numbers
    columns = _by_position(batch if batch.cluster is not None else batch._replace(cluster=numbers))
    positions, of_example = columns.logits.shape[1], mixed(mixed(numbers) + seed % KEYS)
    places, keys, held = [numbers[:0]], [numbers[:0]], 0
    for some, block in _blocks(len(numbers), positions, device):
        place = torch.arange(block.start, block.stop, device=device)
        key = mixed(of_example[some, None] + place)
        has_label = is_labelled(columns.target[some, block])
        has_label = has_label.any(2) if has_label.ndim == 3 else has_label
        example, place = (has_label & (key <= bar)).nonzero().T
        keys.append(key[example, place])
        places.append((example + some.start) * positions + place + block.start)
        if (held := held + len(place)) > 2 * size:
            kept = lowest(torch.cat(keys), size)
            places, keys, held = [torch.cat(places)[kept]], [torch.cat(keys)[kept]], size
            bar = int(keys[0].max())
    kept = lowest(torch.cat(keys), size)
    place = torch.cat(places)[kept]
    return columns.map(lambda x: x[place // positions, place % positions]), torch.cat(keys)[kept]


def sampled_share(keys: Tensor, outputs: Tensor) -> float:
    """About what share of all the labelled positions a sample with these keys is."""
    return 1.0 if len(keys) < sample_size(outputs) else int(keys.max()) / KEYS


def _blocks(examples: int, positions: int, device: torch.device) -> list[tuple[slice, slice]]:
    step = at_a_time(2 * positions, device)
    return [
        (slice(first, first + step), block)
        for first in range(0, examples, step)
        for block in row_blocks(positions, 2, device)
    ]


def mixed(numbers: Tensor) -> Tensor:
    """Each bit of the result depends on all of the number's, by shifts and odd products."""
    numbers = numbers * _MIXERS[0] + _MIXERS[1]
    for mixer in _MIXERS[1:]:
        numbers.bitwise_xor_(numbers >> 31).mul_(mixer)
    return numbers.bitwise_xor_(numbers >> 31).bitwise_and_(KEYS)


def at_every_position(
    function: Callable[[Tensor, Tensor | None], Tensor], logits: Tensor, groups: Tensor | None
) -> Tensor:
    """``function(logits, groups)`` of rows, for dense logits: ``(N, d1, ...)`` or with a C."""

    def of_examples(logits: Tensor, groups: Tensor | None) -> Tensor:
        by_row = logits.movedim(1, -1)
        examples, classes = by_row.shape[:-1], by_row.shape[-1]
        if groups is not None:
            spread = groups[(slice(None), *[None] * (logits.ndim - 2))]
            groups = spread.expand(*examples, *groups.shape[1:]).flatten(0, logits.ndim - 2)
        found = function(by_row.reshape(-1, classes), groups)
        found = found.reshape(*examples, *found.shape[1:])
        return found.movedim(-1, 1) if found.ndim == logits.ndim else found

    if is_traced() or len(logits) <= (step := at_a_time(logits[:1].numel(), logits.device)):
        return of_examples(logits, groups)
    result = None
    for some in (slice(first, first + step) for first in range(0, len(logits), step)):
        part = of_examples(logits[some], None if groups is None else groups[some])
        result = part.new_empty(len(logits), *part.shape[1:]) if result is None else result
        result[some] = part
    assert result is not None
    return result

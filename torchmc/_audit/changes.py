"""How later models differ from the first, in words."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torchmc._audit.lines import rounded
from torchmc._audit.results import EVERYONE

Records = list[dict[str, Any]]

VERDICTS = {
    "leave": "No correction is needed",
    "recalibrate": "One correction for everyone is needed",
    "multicalibrate": "Some groups need a correction of their own",
    "undecided": "There are too few rows to judge by",
}
_RATES = {
    "fnr": "the share of true cases that are missed",
    "fpr": "the share of other cases that are wrongly selected",
    "selected": "the share that is selected",
}
_ROUNDING = 1e-6
_NOTABLE = 0.02  # a change in a rate


def label(record: dict[str, Any]) -> str:
    return f"{record['output']}: {record['group']}" if "output" in record else record["group"]


def sure_change(record: dict[str, Any], figure: str) -> float:
    """The difference from the first model if its interval leaves out 0, and otherwise 0."""
    low, high = record[f"{figure}_diff_low"], record[f"{figure}_diff_high"]
    return record[f"{figure}_diff"] if low > _ROUNDING or high < -_ROUNDING else 0.0


def worst_records(figures: Mapping[str, Records]) -> list[int]:
    """Everyone; then the groups whose decisions change most, or that are furthest off."""

    def concern(record: dict[str, Any]) -> tuple[bool, float, bool, float]:
        change = max(abs(sure_change(record, rate)) if rate in record else 0 for rate in _RATES)
        excess = record["smece"] - record["noise_ceiling"] if record["count"] else -math.inf
        return label(record) == EVERYONE, change * (change >= _NOTABLE), record["flagged"], excess

    by_model = [list(map(concern, own)) for own in figures.values()]
    worst = [tuple(map(max, zip(*own, strict=True))) for own in zip(*by_model, strict=True)]
    return sorted(range(len(worst)), key=worst.__getitem__, reverse=True)


def changes(figures: Mapping[str, Records], threshold: float | None) -> Iterator[str]:
    (base, before), *later = figures.items()
    for name, after in later:
        pairs = list(zip(before, after, strict=True))
        yield from _of_log_loss(base, name, pairs)
        if threshold is not None:
            yield from _of_decisions(name, pairs, threshold)


def _of_log_loss(base: str, name: str, pairs: list[tuple[Any, Any]]) -> Iterator[str]:
    overall = [pair for pair in pairs if pair[0]["group"] == EVERYONE]
    if "output" in pairs[0][0]:
        gains = [sure_change(new, "log_loss") for _, new in overall]
        better, worse = sum(x < 0 for x in gains), sum(x > 0 for x in gains)
        yield (
            f'"{name}" predicts clearly better than "{base}" for {better:,} of the {len(gains):,} '
            f"outputs compared, and clearly worse for {worse:,}."
        )
    else:
        old, new = pairs[-1]
        change = sure_change(new, "log_loss")
        how = "better than" if change < 0 else "worse than" if change else "about as well as"
        losses = " against ".join(rounded(each["log_loss"], 4, digits=3) for each in (new, old))
        yield f'Over all rows, "{name}" predicts {how} "{base}" (log loss {losses}).'
    if harmed := [
        new for _, new in pairs if new["group"] != EVERYONE and sure_change(new, "log_loss") > 0
    ]:
        worst = max(harmed, key=lambda record: sure_change(record, "log_loss"))
        more = f" and {len(harmed) - 1:,} more" * bool(harmed[1:])
        yield f'It seems worse for "{label(worst)}"{more}.'


def _of_decisions(name: str, pairs: list[tuple[Any, Any]], threshold: float) -> Iterator[str]:
    found = []
    for figure, meaning in _RATES.items():
        # More errors come before fewer, since those are what must be seen before a release.
        def size(pair: tuple[Any, Any], figure: str = figure) -> tuple[bool, float]:
            change = sure_change(pair[1], figure)
            return figure != "selected" and change >= _NOTABLE, abs(change)

        old, new = worst = max(pairs, key=size)
        if size(worst)[1] >= _NOTABLE:
            whom = "everyone" if label(new) == EVERYONE else f'"{label(new)}"'
            found.append(f"for {whom}, {meaning} goes from {old[figure]:.0%} to {new[figure]:.0%}")
    start = f'At the threshold {threshold:g}, "{name}"'
    if found:
        yield f"{start} changes decisions: {'; '.join(found)}."
    else:
        yield f"{start} clearly changes no group's rates by {100 * _NOTABLE:.0f} points or more."

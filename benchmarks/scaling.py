"""Every feature on inputs of other sizes and shapes than the headline's.

python -m benchmarks.scaling [--device cuda]
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torchmc as mc
from benchmarks.printing import duration, print_heading, print_row
from benchmarks.problems import simulated
from benchmarks.timing import choose_device, once

Inputs = tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]


def inputs() -> Iterator[tuple[str, Inputs]]:
    torch.manual_seed(0)
    for rows in (1_000, 100_000, 1_000_000, 10_000_000):
        yield f"{rows:,} rows", (*simulated(rows, seed=1)[:3], {})
    logits, target, groups = simulated(100_000, seed=2)[:3]
    yield "1 group", (logits, target, groups[:, -1:], {})
    for count in (200, 1000):
        many = simulated(100_000, count, seed=3, distortion=(20 / count) ** 0.5)
        yield f"{count:,} groups", (*many[:3], {})
    code = torch.randint(3000, (100_000,))
    labels = (logits + torch.randn(3000)[code]).sigmoid().bernoulli()
    levels = code[:, None] == torch.arange(3000)
    yield "3,000 zip codes", (logits, labels, levels, {})
    yield "3,000 zip codes and 20 groups", (logits, labels, torch.cat([levels, groups], 1), {})
    yield "Dense, distinct patterns", (logits, target, torch.rand(100_000, 20) < 0.5, {})
    yield "Tied scores", (logits.round(), target, groups, {})
    order = logits.argsort()
    yield "Sorted scores", (logits[order], target[order], groups[order], {})
    yield "Extreme scores", (logits * 30, target, groups, {})
    yield "A rare outcome", (logits - 7, (logits - 6.5).sigmoid().bernoulli(), groups, {})
    yield "Soft labels", (logits, (0.7 * logits + groups[:, -1]).sigmoid(), groups, {})
    yield "Weights", (logits, target, groups, {"weight": torch.empty(100_000).log_normal_(0, 1)})
    count = torch.randint(1, 100, (100_000,)).float()
    rate = torch.binomial(count, (0.7 * logits + groups[:, -1]).sigmoid()) / count
    yield "Rates with counts", (logits, rate, groups, {"count": count})
    for size in (100_000, 10_000_000):
        cluster = torch.randint(size // 5, (size,))
        yield (
            f"{size:,} rows in clusters of 5",
            (*simulated(size, seed=2)[:3], {"cluster": cluster}),
        )


def fitting(head: mc.Head) -> Callable[..., object]:
    return lambda logits, target, groups, extras: head.fit(logits, target, groups, **extras)


def smece(logits: Tensor, target: Tensor, groups: Tensor, extras: dict[str, Tensor]) -> Tensor:
    weight = extras.get("weight", extras.get("count"))
    return mc.functional.smooth_ece(logits.sigmoid(), target, groups, weight=weight)


def main() -> None:
    device = choose_device(__doc__)
    splines = mc.GroupSplines()
    features = {
        "smECE": smece,
        "Audit": lambda logits, y, groups, extras: mc.audit(logits.sigmoid(), y, groups, **extras),
        "Platt": fitting(mc.PlattScaling()),
        "Isotonic": fitting(mc.IsotonicRegression()),
        "HKRR(0.1)": fitting(mc.HKRR(0.1)),
        "HJZ": fitting(mc.HJZ()),
        "`GroupSplines`": fitting(splines),
        "Applying it": lambda logits, _, groups, extras: splines(logits, groups),
    }
    print_heading("Input", *features)
    for name, (*columns, extras) in inputs():
        rows = [*(x.to(device) for x in columns), {key: x.to(device) for key, x in extras.items()}]
        times = []
        for feature in features.values():
            job = partial(feature, *rows)
            times.append(min(once(job) for _ in range(3)))
        print_row(name, *map(duration, times))


if __name__ == "__main__":
    main()

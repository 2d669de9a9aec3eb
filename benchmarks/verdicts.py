"""How often the audit is right, and what the default head then does, on simulated rows.

python -m benchmarks.verdicts [RUNS [PART OF A NAME]]
"""

import sys
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.printing import print_heading, print_row
from torchmc import Audit, GroupSplines, audit

SHARES = torch.tensor([0.3, *torch.logspace(-2, -0.22, 11)])  # the first group gets the error
ERROR = 5  # standard errors


@dataclass(frozen=True)
class Design:
    """How rows come about. Before any sampling, the scores are the labels' true means."""

    rate: float = 0.5
    rows: int = 6000
    keep: tuple[float, float] = (1, 1)  # the share of negatives and of positives that is kept
    keep_in_one: bool = False  # sample only within the largest group
    weights: str = ""
    cluster: tuple[int, int] = (1, 1)  # the fewest and most rows
    shared: float = 0  # the chance that a row's label has its cluster's random number
    count: int = 1  # the most observations in a row
    votes: int = 0
    smooth: float = 0  # labels from a beta distribution of this concentration
    tied: bool = False


RARE = Design(rate=0.005, rows=100_000)
PEOPLE = Design(rows=10_000, cluster=(5, 5), shared=0.6)
UNEVEN = Design(rows=30_000, cluster=(1, 50), shared=0.6)
DESIGNS = {
    "Rate 50%": Design(),
    "Rate 50%, tied scores": Design(tied=True),
    "Rate 5%": Design(rate=0.05, rows=10_000),
    "Rate 0.5%": RARE,
    "Rate 0.05%": Design(rate=0.0005, rows=1_000_000),
    "Rate 99.5%": replace(RARE, rate=0.995),
    "Rate 0.5%, 1% of negatives kept": replace(RARE, rows=400_000, keep=(0.01, 1)),
    "Rate 50%, 10% of positives kept": Design(rows=20_000, keep=(1, 0.1)),
    "Rate 5%, 10% of negatives kept in one group": Design(0.05, 30_000, (0.1, 1), True),
    "Log-normal weights": Design(weights="log-normal"),
    "Weights of 1 / uniform": Design(weights="heavy"),
    "Clusters of 5": PEOPLE,
    "Clusters of 1 to 50": UNEVEN,
    "Clusters of 50 with one label": Design(rows=50_000, cluster=(50, 50), shared=1),
    "Counts of 1 to 100": Design(rows=2000, count=100),
    "Shares of 5 votes": Design(votes=5),
    "Beta labels": Design(smooth=4),
    "Rate 0.05%, counts of 1 to 1,000": Design(rate=0.0005, rows=2000, count=1000),
    "Rate 0.5%, beta labels": replace(RARE, rows=50_000, smooth=4),
    "Rate 0.5%, clusters of 5": replace(PEOPLE, rate=0.005, rows=200_000),
    "Rate 5%, clusters of 1 to 50, 10% of negatives": replace(
        UNEVEN, rate=0.05, rows=150_000, keep=(0.1, 1)
    ),
    "Clusters of 5, votes, log-normal weights": replace(PEOPLE, votes=5, weights="log-normal"),
    "Rate 0.5%, clusters of 5, counts, 10% of negatives": replace(
        PEOPLE, rate=0.005, rows=20_000, count=100, keep=(0.1, 1)
    ),
}


class Population(NamedTuple):
    """What stays the same from run to run."""

    probs: Tensor
    groups: Tensor
    cluster: Tensor
    weight: Tensor
    count: Tensor


def population(design: Design) -> Population:
    """Half of the groups, and half of a score's variance, belong to the cluster."""
    sizes = torch.randint(design.cluster[0], design.cluster[1] + 1, (design.rows,))
    cluster = torch.repeat_interleave(sizes)[: design.rows]
    clusters = int(cluster[-1]) + 1
    groups = torch.rand(design.rows, len(SHARES)) < SHARES
    groups[:, ::2] = groups[:clusters, ::2][cluster]
    spread = torch.randn(clusters)[cluster] + torch.randn(design.rows) * (design.shared < 1)
    spread = (spread.round() if design.tied else spread).double() * 0.8
    level = goal = torch.tensor(design.rate).double().logit()
    for _ in range(3):
        level = level + goal - (level + spread).sigmoid().mean().logit()
    weights = {
        "": torch.ones_like(spread),
        "log-normal": torch.empty_like(spread).log_normal_(0, 1),
        "heavy": 1 / torch.rand_like(spread),
    }
    count = torch.randint(1, design.count + 1, spread.shape).double()
    return Population((level + spread).sigmoid(), groups, cluster, weights[design.weights], count)


def labels(design: Design, people: Population, truth: Tensor) -> Tensor:
    def uniform() -> Tensor:
        own = torch.rand_like(truth)
        if not design.shared:
            return own
        return own.where(
            torch.rand_like(own) >= design.shared, torch.rand_like(own)[people.cluster]
        )

    if design.votes:
        return torch.stack([uniform() < truth for _ in range(design.votes)]).double().mean(0)
    if design.smooth:
        beta = torch.distributions.Beta(truth * design.smooth, (1 - truth) * design.smooth)
        return beta.sample().round(decimals=9)
    if design.count > 1:
        chance = truth * (0.4 + 1.2 * uniform()) if design.shared else truth
        return torch.binomial(people.count, chance.clamp(max=1)) / people.count
    return (uniform() < truth).double()


def observed(design: Design, people: Population, truth: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Which rows are kept, and the arguments for them that follow the scores."""
    target, row = labels(design, people, truth), torch.arange(len(truth))
    weight, count, is_sampled = people.weight, people.count, design.keep != (1, 1)
    if is_sampled:  # a row for the positives and one for the negatives, and then some of each
        count = torch.cat([count * target, count * (1 - target)]).round()
        row, target = row.repeat(2), (torch.arange(len(count)) < len(truth)).double()
        row, target, count = (column[count > 0] for column in (row, target, count))
        chance = torch.tensor(design.keep).double()[target.long()]
        chance = chance.where(people.groups[row, -1], 1) if design.keep_in_one else chance
        weight, count = weight[row] / chance, torch.binomial(count, chance)
        row, target, weight, count = (column[count > 0] for column in (row, target, weight, count))
    return row, {
        "target": target,
        "groups": people.groups[row],
        "weight": weight if design.weights or is_sampled else None,
        "count": count if design.count > 1 else None,
        "cluster": people.cluster[row] if design.cluster[1] > 1 else None,
    }


def standard_error(design: Design, people: Population) -> float:
    """Of the first group's mean residual, by drawing its labels again and again."""
    first = Population(*(column[people.groups[:, 0]] for column in people))
    first, means = first._replace(cluster=first.cluster.unique(return_inverse=True)[1]), []
    for _ in range(500):
        row, rows = observed(design, first, first.probs)
        mass = torch.ones_like(rows["target"])
        for name in ("weight", "count"):
            mass = mass if rows[name] is None else mass * rows[name]
        means.append(mass @ (rows["target"] - first.probs[row]) / mass.sum())
    return torch.stack(means).std().item()


def shifted(probs: Tensor, member: Tensor, by: float) -> Tensor:
    """With the members' log odds moved so that their mean rises ``by`` that much."""
    moved = probs[member]
    for _ in range(8):
        short = probs[member].mean() + by - moved.mean()
        moved = (moved.logit() + short / (moved * (1 - moved)).mean()).sigmoid()
    return probs.masked_scatter(member, moved)


def excess_loss(probs: Tensor, truth: Tensor) -> float:
    """The log loss above that of the truth, as a share of it."""
    loss = torch.nn.functional.binary_cross_entropy
    return (loss(probs, truth) / loss(truth, truth)).item() - 1


def measure(design: Design, runs: int) -> list[str]:
    people = population(design)
    probs, first = people.probs, people.groups[:, 0]
    error = ERROR * standard_error(design, people)

    def trial(truth: Tensor, seed: int) -> tuple[Audit, Tensor | None]:
        row, rows = observed(design, people, truth)
        # With no tolerance, nothing but the test stands between noise and an alarm.
        result = audit(probs[row], **rows, tolerance=0, seed=seed, simulations=399)
        if seed % 5:
            return result, None
        return result, GroupSplines().fit(probs[row].logit(), **rows)(probs.logit(), people.groups)

    alarms, found, harm, left = 0, 0, [], []
    for seed in range(runs):
        result, mended = trial(probs, seed)
        alarms += result.verdict in ("recalibrate", "multicalibrate")
        harm += [] if mended is None else [excess_loss(mended, probs)]
    truths = [shifted(probs, first, by) for by in (error, -error)]
    for seed in range(runs // 2):
        result, mended = trial(truth := truths[seed % 2], seed)
        found += result.flagged[0].item()
        left += [] if mended is None else [(mended - truth)[first].mean().abs().item() / error]
    shares = f"{alarms / runs:.1%}", f"{found / (runs // 2):.1%}"
    return [*shares, f"{fmean(left):.0%}", f"{fmean(harm):.2%}"]


def main(runs: str = "400", only: str = "") -> None:
    print_heading("Rows", "N", "False alarms", "Found", "Left by the head", "Harm")
    for number, (name, design) in enumerate(DESIGNS.items()):
        if only in name:
            torch.manual_seed(number)
            print_row(name, f"{design.rows:,}", *measure(design, int(runs)))


if __name__ == "__main__":
    main(*sys.argv[1:])

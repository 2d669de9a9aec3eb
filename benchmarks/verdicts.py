"""How often the audit is right, on simulated models.

python -m benchmarks.verdicts
"""

from collections import Counter

import torch
from torch import Tensor

from benchmarks.printing import print_heading, print_row
from torchmc import Audit, audit

KINDS = {
    "Calibrated": 100,
    "Calibrated, 2% positives": 100,
    "Calibrated, tied scores": 100,
    "Calibrated, unequal weights": 100,
    "Doubled logits": 100,
    "One 6% group shifted by 1": 100,
    "Ten million rows, all off by 0.008": 1,
}


def trial(kind: str, seed: int) -> Audit:
    """6,000 rows, unless the kind says otherwise, in 15 groups that hold 1% to 60% of them."""
    torch.manual_seed(seed)
    rows = 10_000_000 if "million" in kind else 6000
    shares = [0.06, *torch.logspace(-2, -0.22, 14)]
    groups = torch.stack([torch.rand(rows) < share for share in shares], 1)
    logits = torch.randn(rows) * 1.5 - (5 if "positives" in kind else 0.5)
    logits = logits.round() if "tied" in kind else logits
    truth = logits.sigmoid() * (0.99 if "million" in kind else 1)
    wrong: dict[str, Tensor] = {
        "Doubled": (2 * logits).sigmoid(),
        "One": (logits + groups[:, 0]).sigmoid(),
        "Ten": truth + 0.008,
    }
    weight = torch.empty(rows).log_normal_(7, 1) if "weights" in kind else None
    return audit(wrong.get(kind.split()[0], truth), truth.bernoulli(), groups, weight=weight)


def main() -> None:
    verdicts = ("leave", "recalibrate", "multicalibrate")
    print_heading("Model", *(f"`{verdict}`" for verdict in verdicts), "Names the 6% group")
    for number, (kind, trials) in enumerate(KINDS.items()):
        results = [trial(kind, 1000 * number + seed) for seed in range(trials)]
        counts = Counter(result.verdict for result in results)
        named = sum('"group 0" (' in r.summary for r in results if r.culprits)
        print_row(kind, *(counts[verdict] for verdict in verdicts), named)


if __name__ == "__main__":
    main()

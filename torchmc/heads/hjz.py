"""The HJZ multicalibration head."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from torchmc._inputs.arguments import MAX_BINS, check_count, with_everyone
from torchmc._inputs.rows import LogitRows
from torchmc._solvers.hjz import ADVERSARIES, LEARNERS, Moves, Players, apply_hjz, fit_hjz
from torchmc.heads.base import Head, Tables
from torchmc.heads.hkrr import audited_rows

MAX_ROUNDS = 1000
MAX_CHOICES = 10_000_000  # rounds times cells


class HJZ(Head):
    """Multicalibration as a two-player game (Haghtalab, Jordan and Zhao, arXiv 2302.10863).

    In round t the adversary picks a cell (a group and a bin of the current score) and a sign
    from the cells' residual sums, and the learner moves that cell's rows with step ``decay ** t``.

    Args:
        learner: ``"hedge"``, ``"optimistic_hedge"``, ``"prod"`` or ``"gradient_descent"``.
        adversary: ``"best_response"``, ``"hedge"`` or ``"optimistic_hedge"``.
        decay: The decay of the learner's step, in (0, 1].
        adversary_decay: The decay of a sampling adversary's rate, which starts from 100.
        rounds: The number of rounds.
        n_bins: The number of equal-width bins.
        include_all: Treat the whole population as one more group.
        seed: Seeds a sampling adversary.

    >>> import torch
    >>> head = HJZ().fit(torch.zeros(4), [1, 1, 1, 0])
    >>> round(head(torch.zeros(1)).item(), 2)
    0.75
    """

    uses_groups = True
    table_names = Moves._fields
    move: Tensor

    def __init__(
        self,
        learner: str = "hedge",
        adversary: str = "best_response",
        decay: float = 0.9,
        adversary_decay: float = 0.9,
        rounds: int = 30,
        n_bins: int = 10,
        include_all: bool = True,
        seed: int = 0,
    ) -> None:
        if learner not in LEARNERS:
            raise ValueError(f"learner must be one of {LEARNERS}, not {learner!r}")
        if adversary not in ADVERSARIES:
            raise ValueError(f"adversary must be one of {ADVERSARIES}, not {adversary!r}")
        if not (0 < decay <= 1 and 0 < adversary_decay <= 1):
            raise ValueError("decay and adversary_decay must lie in (0, 1]")
        super().__init__(
            learner=learner,
            adversary=adversary,
            decay=float(decay),
            adversary_decay=float(adversary_decay),
            rounds=check_count("rounds", rounds, MAX_ROUNDS),
            n_bins=check_count("n_bins", n_bins, MAX_BINS),
            include_all=bool(include_all),
            seed=int(seed),
        )

    def _batch_key(self) -> tuple[object, ...]:
        return self.settings["rounds"], self.settings["n_bins"], self.settings["include_all"]

    @classmethod
    def _solve_batch(cls, heads: Sequence[Self], rows: LogitRows) -> list[Tables]:
        players = [Players(*(head.settings[name] for name in Players._fields)) for head in heads]
        rounds, n_bins = heads[0].settings["rounds"], heads[0].settings["n_bins"]
        if rounds * n_bins * rows.groups.num_groups > MAX_CHOICES:
            raise ValueError(f"HJZ's rounds x bins x groups must not exceed {MAX_CHOICES:,}")
        fits = fit_hjz(audited_rows(heads[0], rows), players, rounds, n_bins)
        return [moves._asdict() for moves in fits]

    def _predict(self, logits: Tensor, groups: Tensor) -> Tensor:
        return self._predict_batch([self], logits, groups)[0]

    @classmethod
    def _predict_batch(cls, heads: Sequence[Self], logits: Tensor, groups: Tensor) -> Tensor:
        fits = [Moves(*[getattr(head, name) for name in Moves._fields]) for head in heads]
        return apply_hjz(logits, with_everyone(groups), fits)

    def _serving_key(self) -> tuple[object, ...]:
        return tuple(getattr(self, name).shape for name in Moves._fields)

    def _numbers_a_row(self, logits: Tensor) -> int:
        return 2 + self.move.shape[0] // 16

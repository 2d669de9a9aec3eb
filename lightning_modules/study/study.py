"""The study: base models by calibration fractions by seeds, then every head on each."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from lightning_modules.data import GroupedDataModule
from lightning_modules.study.base_models import BaseModel, Recipe
from lightning_modules.study.figures import plot_fractions, plot_tradeoff
from lightning_modules.study.jobs import Job, run_jobs
from lightning_modules.study.scoring import (
    HeldOut,
    candidates,
    code_version,
    score,
    worst_group_floor,
)
from lightning_modules.study.store import FORMAT_VERSION, Record, Store
from lightning_modules.study.summary import RULES, summarize
from lightning_modules.study.training import check_settings, predict_held_out
from torchmc import Head
from torchmc.files import check_version, replacing
from torchmc.tables import write_results

# The fractions at which the paper searches base-model settings, and what each result replaces.
SEARCHED = {0.0: "settings", 0.4: "with_calibration"}


class Trained(NamedTuple):
    """A base model's name, how it was trained, and its logits for the held-out rows."""

    model: str
    recipe: Recipe
    predictions: Record


class Study:
    """Rerun "When is Multicalibration Post-Processing Necessary?" on one dataset.

    Args:
        data: The data module. Its own fraction and seed are not used.
        base_models: How to build each base model, by name.
        models: The names to run. All by default.
        fractions: Shares of the training rows to calibrate on. 1 leaves a constant 1/2 as model.
        seeds: Each gives another split into training and validation rows.
        out: The folder for results. Work that it already holds is not done again.
        search: First choose each model's settings from its `search` grid, on validation accuracy.
        platt_on_probabilities: Give Platt scaling probabilities, as the paper does, not logits.
        jobs: How many jobs to run at once; -1 is one for each core.
        backend: A joblib back end, such as a cluster's.
        select_by: The validation score that chooses each method's setting and fraction. The paper
            uses `max_smece`, which can prefer a constant prediction.
    """

    def __init__(
        self,
        data: GroupedDataModule,
        base_models: dict[str, BaseModel],
        models: list[str] | None = None,
        fractions: Sequence[float] = (0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1),
        seeds: Sequence[int] = (15, 25, 35, 45, 55),
        out: str = "studies/study",
        search: bool = False,
        platt_on_probabilities: bool = False,
        jobs: int = 1,
        backend: str | None = None,
        select_by: str = "log_loss",
    ) -> None:
        if select_by not in RULES:
            raise ValueError(f"select_by must be one of {RULES}, not {select_by!r}.")
        names = list(base_models) if models is None else models
        if unknown := [name for name in names if name not in base_models]:
            raise ValueError(f"There is no model {unknown[0]!r}; choose from {list(base_models)}.")
        if not (names and fractions and seeds):
            raise ValueError("A study needs at least one model, one fraction and one seed.")
        if not all(0 <= fraction <= 1 for fraction in fractions):
            raise ValueError(f"fractions must be in [0, 1], not {list(fractions)}.")
        self.data, self.out, self.search = data, Path(out), search
        self.select_by = select_by
        self.models = {n: replace(base_models[n], kind=base_models[n].kind or n) for n in names}
        self.fractions, self.seeds = sorted(set(map(float, fractions))), sorted(set(seeds))
        self.candidates = candidates(platt_on_probabilities)
        self.run_jobs = partial(run_jobs, workers=jobs, backend=backend)

    def run(self) -> pd.DataFrame:
        """Do what is not done yet, write the results into ``out``, and return the summary."""
        self.check()
        tables = {"search.csv": self._search()} if self.search else {}
        grid = product(self.models.items(), self.fractions, self.seeds)
        recipes = [(name, model.recipe(fraction, seed)) for (name, model), fraction, seed in grid]
        trained = self._train("base models", recipes)
        runs, scored = self._post_process(trained)
        summary = summarize(runs, self.select_by)
        summary["noise_floor"], floors = self._noise_floors(summary, trained)
        predictions = [base.predictions for base in trained]
        stages = {"base_models": predictions, "post_processing": scored, "floors": floors}
        self._write(tables | {"runs.parquet": runs, "summary.csv": summary}, stages)
        return summary

    def check(self) -> None:
        """Refuse now what would otherwise fail after hours of training."""
        if (manifest := self.out / "study.json").exists():
            found = json.loads(manifest.read_bytes())["format_version"]
            check_version(str(manifest), found, FORMAT_VERSION)
        if self.data.multilabel:
            raise ValueError("The study is of one binary label; this data has a list of them.")
        if self.data.num_classes != 2:
            raise ValueError(f"The study is of binary labels; these have {self.data.num_classes}.")
        for fraction in self.fractions:
            if fraction > 0:
                self.data.resplit(fraction, self.seeds[0]).rows_of("calibration")
        for model in self.models.values():
            names = [*model.settings, *model.with_calibration, *model.search]
            check_settings(str(model.kind), names, self.data)

    def _train(self, title: str, recipes: list[tuple[str, Recipe]]) -> list[Trained]:
        def arguments(recipe: Recipe) -> tuple[Any, ...]:
            return recipe.kind, recipe.settings, self.data.resplit(recipe.fraction, recipe.seed)

        jobs = [
            Job(recipe.key(self.data.fingerprint), predict_held_out, partial(arguments, recipe))
            for _, recipe in recipes
        ]
        records = self.run_jobs(title, Store(self.out / "predictions"), jobs)
        return [Trained(*named, record) for named, record in zip(recipes, records, strict=True)]

    def _post_process(self, trained: list[Trained]) -> tuple[pd.DataFrame, list[Record]]:
        """A row for each head on each model; without calibration rows, for the raw model only."""

        def tried(recipe: Recipe) -> list[tuple[str, Head]]:
            return self.candidates if recipe.fraction else self.candidates[:1]

        jobs = [self._scoring_job(score, [h for _, h in tried(t.recipe)], t) for t in trained]
        scored = self.run_jobs("post-processing", Store(self.out / "scores"), jobs)
        runs = [
            {"model": model, "fraction": recipe.fraction, "seed": recipe.seed}
            | {"method": method, "head": repr(head)}
            | {name: float(values[index]) for name, values in sorted(scores.tensors.items())}
            for (model, recipe, _), scores in zip(trained, scored, strict=True)
            for index, (method, head) in enumerate(tried(recipe))
        ]
        return pd.DataFrame(runs), scored

    def _noise_floors(
        self, summary: pd.DataFrame, trained: list[Trained]
    ) -> tuple[list[float], list[Record]]:
        """The mean floor over the seeds for each row of ``summary``."""
        heads = {repr(head): head for _, head in self.candidates}
        jobs = [
            self._scoring_job(worst_group_floor, heads[head], base)
            for model, fraction, head in summary[["model", "fraction", "head"]].to_numpy()
            for base in trained
            if (base.model, base.recipe.fraction) == (model, fraction)
        ]
        floors = self.run_jobs("noise floors", Store(self.out / "scores"), jobs)
        by_seed = torch.stack([record.tensors["noise_floor"] for record in floors])
        return by_seed.view(len(summary), -1).mean(1).tolist(), floors

    def _held_out(self, base: Trained) -> HeldOut:
        splits = self.data.resplit(base.recipe.fraction, base.recipe.seed).splits._asdict()
        return {
            name: (logits, self.data.target[splits[name]], self.data.membership[splits[name]])
            for name, logits in base.predictions.tensors.items()
        }

    @cached_property
    def _scoring_key(self) -> dict[str, str]:
        groups = hashlib.sha256(self.data.membership.numpy().tobytes()).hexdigest()
        return {"groups": groups, "scoring": code_version()}

    def _scoring_job(self, function: Any, heads: Head | list[Head], base: Trained) -> Job:
        """The job ``function(heads, held_out)``, keyed by the very logits that it is given."""
        logits = torch.cat([values for _, values in sorted(base.predictions.tensors.items())])
        key = base.recipe.key(self.data.fingerprint) | self._scoring_key
        key["logits"] = hashlib.sha256(logits.numpy().tobytes()).hexdigest()
        key["job"] = f"{function.__name__}({heads!r})"
        return Job(key, function, lambda: (heads, self._held_out(base)))

    def _search(self) -> pd.DataFrame:
        """Give each model its most accurate settings, with and without calibration rows."""
        needed = {0.4 if fraction else 0.0 for fraction in self.fractions if fraction < 1}
        trials = []
        for name, model in list(self.models.items()):
            for fraction in sorted(needed) if model.search else ():
                tried = [(self._accuracy(name, model, fraction, c), c) for c in model.search_grid()]
                _, winner = max(tried, key=lambda trial: trial[0])
                field = SEARCHED[fraction]
                chosen = {field: getattr(model, field) | winner}
                self.models[name] = replace(self.models[name], **chosen)
                trials += [(name, fraction, json.dumps(c), a, c is winner) for a, c in tried]
        columns = ["model", "fraction", "settings", "val_accuracy", "chosen"]
        return pd.DataFrame(trials, columns=columns)

    def _accuracy(self, name: str, model: BaseModel, fraction: float, settings: Any) -> float:
        recipes = [(name, model.recipe(fraction, seed, **settings)) for seed in self.seeds]
        trained = self._train(f"{name} at fraction {fraction:g} with {settings}", recipes)
        rows = [self._held_out(base)["validation"] for base in trained]
        right = torch.cat([(logits > 0) == target for logits, target, _ in rows])
        return right.double().mean().item()

    def _write(self, tables: dict[str, pd.DataFrame], stages: dict[str, list[Record]]) -> None:
        runs, summary = tables["runs.parquet"], tables["summary.csv"]
        runs.attrs["format_version"] = FORMAT_VERSION
        # Models that share a job share its record, and it is counted once.
        once = {stage: {id(r): r for r in records}.values() for stage, records in stages.items()}
        manifest = {
            "format_version": FORMAT_VERSION,
            "data": {"class": type(self.data).__name__, "fingerprint": self.data.fingerprint},
            "groups": self.data.groups.names,
            "models": {name: vars(model) for name, model in self.models.items()},
            "fractions": self.fractions,
            "seeds": self.seeds,
            "select_by": self.select_by,
            "seconds": {stage: sum(r.seconds for r in once[stage]) for stage in once},
            "cpu_seconds": {stage: sum(r.cpu_seconds for r in once[stage]) for stage in once},
        }
        # Every draft is complete before the first of them replaces an earlier result.
        with ExitStack() as drafts:

            def draft(name: str) -> Path:
                return drafts.enter_context(replacing(self.out / name))

            draft("study.json").write_text(json.dumps(manifest, indent=2))
            for name, table in tables.items():
                write_results(table, draft(name))
            plot_tradeoff(runs, summary).savefig(draft("tradeoff.png"), dpi=110)
            plot_fractions(runs, self.select_by).savefig(draft("fractions.png"), dpi=110)
        if "search.csv" not in tables:  # it would describe settings that these results do not use
            (self.out / "search.csv").unlink(missing_ok=True)

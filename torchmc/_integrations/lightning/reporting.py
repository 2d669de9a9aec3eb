"""Name the scalars, and write them, the diagrams and the audit table to the loggers."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from torchmc._audit.comparing import Comparison
from torchmc._audit.lines import worst_groups
from torchmc._audit.presenting import Audit, AuditByOutput
from torchmc._integrations.lightning import mlflow_keys
from torchmc._integrations.lightning.base import is_lightnings
from torchmc._workflow.scalars import group_tags, scalars_of, tag_part

MAX_DIAGRAMS = 20
_PAIR_DIAGRAMS = 3


class Reporter:
    """Writes under ``<prefix><stage>/...``, with a suffix for every loader but the first."""

    def __init__(self, group_names: Sequence[str], prefix: str | None) -> None:
        self._names, self._groups = group_names, group_tags(group_names)
        self._prefix = f"{tag_part(prefix)}/" if prefix else ""
        parts = mlflow_keys.key_parts(group_names, mlflow_keys.LONGEST_GROUP)
        self._group_keys = {
            tag: f"group/{part}" for tag, part in zip(self._groups, parts, strict=True)
        }
        self._prefix_key = mlflow_keys.key_parts(
            [prefix] if prefix else [], mlflow_keys.LONGEST_PREFIX
        )

    def tag(self, path: str, loader: int = 0) -> str:
        return self._prefix + path + (f"/dataloader_idx_{loader}" if loader else "")

    def _mlflow_key(self, tag: str, loader: int) -> str:
        # The loader goes first, since in a file store no key may be the start of another's path.
        place = [f"dataloader_idx_{loader}"] if loader else []
        path = tag.removeprefix(self._prefix).removesuffix(f"/{place[0]}" if place else "")
        stage, mark, group = path.partition("group/")
        return "/".join([*self._prefix_key, *place, stage + self._group_keys.get(mark + group, "")])

    def scalars(self, stage: str, errors: Mapping[str, Tensor], loader: int) -> dict[str, float]:
        tagged = scalars_of(errors, self._names).items()
        return {self.tag(f"{stage}/{path}", loader): value for path, value in tagged}

    def lay_out(self, trainer: Trainer) -> None:
        """Give TensorBoard one chart with all groups, for each stage and metric."""
        stages = "val", "test", "test/calibrated"
        layout = {
            self.tag(stage): {
                metric: [
                    "Multiline",
                    [f"^{re.escape(self.tag(f'{stage}/{metric}'))}/(overall|group/)"],
                ]
                for metric in ("smece", "ece", "log_loss")
            }
            for stage in stages
        }
        for board in _tensorboards(trainer):
            board.add_custom_scalars(layout)

    def log(
        self,
        trainer: Trainer,
        scalars: dict[str, float],
        loader: int = 0,
        through: LightningModule | None = None,
    ) -> None:
        """Hand the scalars to monitors and loggers.

        Only what goes ``through`` a module's ``log_dict`` is in the result of the Trainer's call.
        That builds a Metric for each key and walks them all after every later batch, so during a
        fit, which returns nothing, the groups go round it.
        """
        values = torch.tensor(list(scalars.values()), dtype=torch.float32).unbind()
        metrics = dict(zip(scalars, values, strict=True))
        mlflow_keys.start_renaming(trainer, {tag: self._mlflow_key(tag, loader) for tag in metrics})
        trainer.callback_metrics.update(metrics)
        trainer.logged_metrics.update(metrics)
        fitting, direct = trainer.state.fn == "fit", scalars
        if through is not None:
            of_groups = (tag for tag in scalars if "/group/" in tag.removeprefix(self._prefix))
            direct = {tag: metrics[tag].item() for tag in of_groups} if fitting else {}
            logged = {tag: value for tag, value in metrics.items() if tag not in direct}
            # Every rank has the same values, so there is nothing to reduce.
            through.log_dict(logged, batch_size=1, rank_zero_only=True, add_dataloader_idx=False)
        step = max(trainer.global_step - fitting, 0)  # in a fit, that of the batch just trained on
        for logger in trainer.loggers if direct else ():
            logger.log_metrics({**direct, "epoch": trainer.current_epoch}, step)
            logger.save()

    def write_page(self, trainer: Trainer, result: Comparison, loader: int) -> None:
        """Beside the logs, if they are in a folder of this machine."""
        folder = getattr(trainer.logger, "log_dir", None)
        if isinstance(folder, str | Path) and "://" not in str(folder):
            name = re.sub(r"[^\w%-]", "_", self.tag("calibration", loader))[-200:]
            Path(folder).mkdir(parents=True, exist_ok=True)
            about = {"Model": type(trainer.lightning_module).__name__, "Rows": "the test loader's"}
            result.to_html(Path(folder, f"{name}.html"), about)

    def text(self, trainer: Trainer, path: str, markdown: str, loader: int = 0) -> None:
        for board in _tensorboards(trainer):
            board.add_text(self.tag(path, loader), markdown, trainer.global_step)

    def show(self, trainer: Trainer, audits: Mapping[str, Audit], loader: int) -> None:
        """Give TensorBoard each audit's table, and diagrams of everyone and the worst groups.

        Many outputs get a map by group, and diagrams of the few worst pairs.
        """
        if not (boards := _tensorboards(trainer)):
            return
        from torchmc import plots  # matplotlib is slow to import
        from torchmc._audit import report

        def draw(path: str, figure: Any) -> None:
            for board in boards:
                board.add_figure(self.tag(path, loader), figure, trainer.global_step, close=False)

        many = isinstance(audits["raw"], AuditByOutput)
        shown = worst_groups(list(audits.values()), _PAIR_DIAGRAMS if many else MAX_DIAGRAMS)
        parts = [*self._groups, *map(tag_part, audits["raw"].class_names)]
        for kind, audit in audits.items():
            stage = stage_of("test", kind)
            self.text(trainer, f"{stage}/audit", report.to_markdown(audit), loader)
            if many:
                draw(f"{stage}/map", plots.plot_error_map(audit))
        raw, after = audits["raw"], audits.get("calibrated")
        if isinstance(raw, AuditByOutput):
            for place, index in enumerate(shown, start=1):
                output, group = divmod(index, len(parts) + 1)
                figure = plots.plot_reliability(
                    raw, group, output=[*raw.outputs][output], after=after
                )
                draw(f"test/reliability/worst/{place}", figure)
        else:
            draw("test/reliability/overall", plots.plot_reliability(raw, after=after))
            for group in shown:
                draw(
                    f"test/reliability/{parts[group]}",
                    plots.plot_reliability(raw, group, after=after),
                )
        if "calibrated" in audits:
            draw("test/before_after", plots.plot_before_after(audits["raw"], audits["calibrated"]))


def stage_of(stage: str, kind: str) -> str:
    return stage if kind == "raw" else f"{stage}/{kind}"


def _tensorboards(trainer: Trainer) -> list[Any]:
    return [
        logger.experiment  # type: ignore[attr-defined]
        for logger in trainer.loggers
        if trainer.is_global_zero and is_lightnings(logger, "TensorBoardLogger")
    ]

"""Name the scalars, and write them, the diagrams and the audit table to the loggers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from torchmc._audit.lines import worst_groups
from torchmc._audit.presenting import Audit, AuditByOutput
from torchmc._errors.tally import over_groups, over_outputs
from torchmc._integrations.lightning import mlflow_keys
from torchmc._integrations.lightning.base import is_lightnings

MAX_DIAGRAMS = 20
_PAIR_DIAGRAMS = 3


def tag_part(name: str) -> str:
    """Percent-encode what would split a tag. ``urllib.parse.unquote`` gives the name back.

    >>> tag_part("over 60"), tag_part("top 10%"), tag_part("a/b"), tag_part("a%2Fb")
    ('over 60', 'top 10%', 'a%2Fb', 'a%252Fb')
    """
    return re.sub(r"[/\x00-\x1f]|%(?=[0-9a-fA-F]{2})", lambda m: f"%{ord(m[0]):02X}", name)


def errors_of(audit: Audit) -> dict[str, Tensor]:
    """An audit's smECE and ECE, each ``(..., G + 1)`` with the whole population last."""
    return {
        name: torch.cat([getattr(audit, name), getattr(audit.overall, name)[..., None]], -1)
        .float()
        .cpu()
        for name in ("smece", "ece")
    }


class Reporter:
    """Writes under ``<prefix><stage>/...``, with a suffix for every loader but the first."""

    def __init__(self, group_names: Sequence[str], prefix: str | None) -> None:
        self._groups = [f"group/{tag_part(name)}" for name in group_names]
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
        """Tag each metric's ``(..., G + 1)`` values, and add the worst and the mean group.

        Of many outputs, a group gets its worst one's, and the mean is over all pairs.
        """
        scalars = {}
        for metric, values in errors.items():
            *groups, overall = (by_group := over_outputs(values)).tolist()
            named = {
                "max": over_groups(by_group, "max").item(),
                "mean": _mean_of_groups(values).item(),
            }
            named["overall"] = overall
            for name, value in (named | dict(zip(self._groups, groups, strict=True))).items():
                scalars[self.tag(f"{stage}/{metric}/{name}", loader)] = value
        return scalars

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
            if isinstance(audit, AuditByOutput):
                draw(f"{stage}/map", plots.plot_error_map(audit))
                for place, index in enumerate(shown, start=1):
                    output, group = divmod(index, len(parts) + 1)
                    figure = plots.plot_reliability(audit, group, output=[*audit.outputs][output])
                    draw(f"{stage}/reliability/worst/{place}", figure)
                continue
            draw(f"{stage}/reliability/overall", plots.plot_reliability(audit))
            for group in shown:
                path = f"{stage}/reliability/{parts[group]}"
                draw(path, plots.plot_reliability(audit, group))
        if "calibrated" in audits:
            draw("test/before_after", plots.plot_before_after(audits["raw"], audits["calibrated"]))


def _mean_of_groups(errors: Tensor) -> Tensor:
    return errors[..., : max(errors.shape[-1] - 1, 1)].nanmean()


def stage_of(stage: str, kind: str) -> str:
    return stage if kind == "raw" else f"{stage}/{kind}"


def _tensorboards(trainer: Trainer) -> list[Any]:
    return [
        logger.experiment  # type: ignore[attr-defined]
        for logger in trainer.loggers
        if trainer.is_global_zero and is_lightnings(logger, "TensorBoardLogger")
    ]

"""``torchmc-train``: fit a model, calibrate it, and audit it on test rows before and after."""

from pathlib import Path
from typing import Any, Literal

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import (
    ArgsType,
    LightningArgumentParser,
    LightningCLI,
    SaveConfigCallback,
)

from lightning_modules.data import GroupedDataModule
from lightning_modules.models.classifier import (
    FROM_DATA,
    Classifier,
    default_device,
    keep_best_epoch,
)
from lightning_modules.quiet import quiet_lightning
from torchmc import CalibrationCallback, Head
from torchmc.command import one_line_errors
from torchmc.files import replacing
from torchmc.plots import plot_before_after, plot_error_map

COMMAND = "torchmc-train"
DESCRIPTION = (
    "Fit a model, fit a calibration head on held-out rows, and audit both on test rows. "
    "Without arguments it runs a demo on a simulated population."
)


class TrainCLI(LightningCLI):
    """Builds the data, the model, the head and the Trainer from arguments and YAML files."""

    def __init__(self, args: ArgsType = None) -> None:
        super().__init__(
            Classifier,
            GroupedDataModule,
            subclass_mode_data=True,
            trainer_defaults={
                "max_epochs": 3,
                "accelerator": default_device(),
                "enable_model_summary": False,
            },
            seed_everything_default=0,
            parser_kwargs={"prog": COMMAND, "description": DESCRIPTION},
            auto_configure_optimizers=False,
            # The Classifier's arguments are primitives, so its checkpoints load without the CLI.
            load_from_checkpoint_support=False,
            run=False,
            args=args,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{k}": value for k, value in self.trainer_defaults.items()})
        parser.add_lightning_class_args(Classifier, "model")
        demo = {"class_path": "lightning_modules.data.Simulated"}
        parser.add_argument("--data", type=GroupedDataModule, default=demo, help="The data module.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--head",
            type=Head | list[Head] | None,
            help="The head, or a list to choose from on validation rows. The task has a default.",
        )
        parser.add_argument(
            "--task",
            type=Literal["binary", "top_label", "multiclass", "multilabel"] | None,
            help="What is calibrated and audited. By default, the data and the head decide.",
        )
        parser.add_argument("--resume", type=str | None, help="A checkpoint to train on from.")
        for name in FROM_DATA:
            parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        data, task = self.datamodule, self.config_init["task"]
        if task is not None and data.multilabel != (task == "multilabel"):
            raise ValueError("The task is multilabel if, and only if, the data's label is a list.")
        self.calibration = CalibrationCallback(
            self.config_init["head"],
            group_names=data.groups.names,
            task="multilabel" if data.multilabel else task,
            output_names=data.output_names,
            verbose=False,  # the command prints both audits side by side
        )
        settings = self.config_init["trainer"]
        given = settings["callbacks"] or []
        callbacks = [*(given if isinstance(given, list) else [given]), self.calibration]
        own_rule = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        if settings["enable_checkpointing"] is not False and not own_rule:
            callbacks.append(keep_best_epoch(by_loss=data.multilabel))
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)


def train(cli: TrainCLI) -> None:
    """Fit, calibrate and test; save the head and the reports beside the logs; print the result."""
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    data.calibration_dataloader()  # refuses an empty split now, not after training
    folder = Path(trainer.log_dir or ".")
    trainer.fit(model, datamodule=data, ckpt_path=cli.config["resume"])
    # The config is saved. Spawned workers would not know that, and refuse to write over it.
    trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, SaveConfigCallback)]  # type: ignore[attr-defined]
    best = getattr(trainer.checkpoint_callback, "best_model_path", None) or None
    trainer.limit_val_batches = 1.0  # the head is fitted through the validation loop, on all rows
    head = cli.calibration.calibrate(trainer, model, data, ckpt_path=best)
    if trainer.is_global_zero:
        head.save(folder / "head.safetensors", groups=data.groups)
    trainer.test(model, datamodule=data, ckpt_path=best, verbose=False)
    if not trainer.is_global_zero:
        return
    before, after = cli.calibration.audits["raw"], cli.calibration.audits["calibrated"]
    before.to_html(folder / "before.html")
    after.to_html(folder / "after.html")
    with replacing(folder / "before_after.png") as draft:
        plot_before_after(before, after).savefig(draft, dpi=150)
    if before.smece.ndim > 1:
        with replacing(folder / "map.png") as draft:
            plot_error_map(before).savefig(draft, dpi=150)
    print(f"\nThe head, the reports and the TensorBoard logs are in {folder}")
    print(f"\nTest rows, before and after {head!r}:\n")
    print(before.beside(after))


def main(args: ArgsType = None) -> None:
    with one_line_errors(COMMAND), quiet_lightning():
        train(TrainCLI(args))

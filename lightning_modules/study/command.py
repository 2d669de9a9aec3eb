"""``torchmc-study``: run a study from arguments and YAML files."""

from jsonargparse import ArgumentParser

from lightning_modules.study.study import Study
from torchmc.command import one_line_errors

COMMAND = "torchmc-study"
SHOWN = ["model", "method", "fraction", "max_smece", "noise_floor", "accuracy", "log_loss"]


def build_study(args: list[str] | None = None) -> Study:
    parser = ArgumentParser(prog=COMMAND, description="Run the paper's study on one dataset.")
    parser.add_argument("--config", action="config", help="A YAML file of these settings.")
    parser.add_class_arguments(Study, as_group=False)
    settings = parser.instantiate_classes(parser.parse_args(args))
    settings.pop("config")
    return Study(**settings)


def main(args: list[str] | None = None) -> None:
    with one_line_errors(COMMAND):
        study = build_study(args)
        print(study.run()[SHOWN].to_string(index=False, float_format="{:.3f}".format))
        print(f"\nThe tables and figures are in {study.out}")

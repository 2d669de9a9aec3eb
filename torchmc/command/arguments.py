"""The command line."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from torchmc._version import __version__


class _Parser(argparse.ArgumentParser):
    file: argparse.Action | None = None  # of a command that takes labels

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.file is None or "--label" not in args:
            return super().parse_known_args(args, namespace)
        self.file.required = False  # straight after the labels, it is taken for one of them
        options, rest = super().parse_known_args(args, namespace)
        if options.file is None:
            if len(options.label) < 2:
                self.error("the following arguments are required: FILE")
            options.file = Path(options.label.pop())
        return options, rest


def build_parser() -> argparse.ArgumentParser:
    """The parser for ``torchmc`` and its commands."""
    parser = _Parser(prog="torchmc", description="Audit and calibrate the scores of any model.")
    parser.add_argument("--version", action="version", version=f"torchmc {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, add_arguments, purpose in (
        ("audit", _audit, "say whether scores need calibration, overall or in some group"),
        ("compare", _compare, "put the scores of several models side by side, by group"),
        ("fit", _fit, "fit a head, show before and after on held-out rows, and save it"),
        ("apply", _apply, "copy a file, adding a column of calibrated probabilities"),
        ("export", _export, "write a head as an ONNX model"),
    ):
        description = f"{purpose[0].upper()}{purpose[1:]}."
        add_arguments(commands.add_parser(name, help=purpose, description=description))
    return parser


def _audit(parser: argparse.ArgumentParser) -> None:
    _labelled_file(parser)
    _features(parser, "--discover", "find the groups in which the scores are wrong")
    add = _verdict(parser)
    add("--check", action="store_true", help="exit with status 1 unless the verdict is 'leave'")
    _reports(parser)


def _compare(parser: argparse.ArgumentParser) -> None:
    _labelled_file(parser)
    parser.set_defaults(features=None, keep=[])
    add = parser.add_argument_group(
        "models", "Each --score column is a model, or else:"
    ).add_argument
    add("--against", nargs="+", action="append", metavar="COL", help="another model's columns")
    _threshold(_verdict(parser))
    _reports(parser)


def _threshold(add: Any) -> None:
    add("--threshold", type=float, metavar="P", help="also compare the decisions at this score")


def _reports(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON instead of text")
    add("--html", type=Path, metavar="PAGE", help="also write a report with diagrams")
    add("--table", type=Path, metavar="FILE", help="also write a row for each group (.xlsx, .csv)")


def _features(parser: argparse.ArgumentParser, option: str, purpose: str) -> None:
    add = parser.add_argument_group("features").add_argument
    add(
        option,
        dest="features",
        nargs="*",
        action="extend",
        metavar="COL",
        help=f"{purpose}, from these columns or, with none named, from all that have no other use",
    )
    add("--keep", **_MANY, metavar="COL", help="use these even if they look like an id or a leak")


def _verdict(parser: argparse.ArgumentParser) -> Any:
    add = parser.add_argument_group("verdict").add_argument
    add("--alpha", type=float, default=0.05, help="significance level (default: %(default)s)")
    add(
        "--tolerance",
        type=float,
        help="error to accept (default: 0.01, or a tenth of the rarer outcome's rate if less)",
    )
    add("--simulations", type=int, default=1000, metavar="N", help="(default: %(default)s)")
    add("--seed", type=int, default=0, help="for all that is random (default: %(default)s)")
    return add


def _fit(parser: argparse.ArgumentParser) -> None:
    _labelled_file(parser)
    _features(parser, "--features", "fit FeatureCorrection")
    add = parser.add_argument_group("head").add_argument
    _output(add, "HEAD", "the head file to write, such as head.safetensors")
    add(
        "--method",
        metavar="NAME",
        help="a head's class, such as PlattScaling or HKRR (default: GroupSplines, or for "
        "multiclass GroupSoftmax, or with --features FeatureCorrection)",
    )
    add("--set", **_MANY, metavar="KEY=VALUE", help="the method's settings, such as alpha=0.05")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--html", type=Path, metavar="PAGE", help="also write a report of before and after")
    holdout = parser.add_argument_group("held-out rows")
    holdout.add_argument(
        "--holdout",
        type=float,
        default=0.25,
        metavar="SHARE",
        help="rows kept out of the fit to judge it; 0 fits on all (default: %(default)s)",
    )
    add = holdout.add_mutually_exclusive_group().add_argument
    add("--holdout-by", metavar="COL", help="hold out the latest rows by this date or number")
    add("--holdout-file", type=Path, metavar="OTHER", help="fit on all of FILE, and judge on this")
    _threshold(_verdict(parser))


def _apply(parser: argparse.ArgumentParser) -> None:
    _head(parser)
    _file(parser)
    add = parser.add_argument
    _output(add, "COPY", "the file to write, in the format of FILE")
    add(
        "--column",
        default="calibrated",
        metavar="NAME",
        help="to add, or the start of several (default: %(default)s)",
    )
    add("--score", **_MANY, metavar="COL", help="the scores (default: as named at fit)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--logits", action="store_true", help="the scores are logits (default: as at fit)")
    add("--probabilities", action="store_true", help="the scores are probabilities")


def _export(parser: argparse.ArgumentParser) -> None:
    _head(parser)
    _output(parser.add_argument, "MODEL", "the file to write, such as head.onnx")
    parser.add_argument(
        "--float32", action="store_true", help="compute in float32, for runtimes without float64"
    )


_MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def _head(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("head", type=Path, metavar="HEAD", help="from torchmc fit or head.save")


def _output(add: Any, metavar: str, meaning: str) -> None:
    add("-o", "--output", type=Path, required=True, metavar=metavar, help=meaning)


def _file(parser: argparse.ArgumentParser) -> argparse.Action:
    add = parser.add_argument
    formats = "CSV, TSV, Parquet (file or folder), Feather, JSON or xlsx; - is standard input"
    file = add("file", type=Path, metavar="FILE", help=formats)
    add("--sheet", help="the sheet to read, if several have the columns")
    add("--decimal", choices=".,", metavar="MARK", help=". or , if 1,234 could mean either")
    return file


def _labelled_file(parser: Any) -> None:
    parser.file = _file(parser)
    add = parser.add_argument_group("columns").add_argument
    add(
        "--score",
        **_MANY,
        required=True,
        metavar="COL",
        help="the probability of the positive label, or one column for each class or label",
    )
    add("--logits", action="store_true", help="the scores are logits, not probabilities")
    add(
        "--label",
        nargs="+",
        required=True,
        metavar="COL",
        help="0/1, TRUE/FALSE, yes/no, shares or classes; for multilabel, one for each score",
    )
    add(
        "--task",
        choices=("binary", "top_label", "multiclass", "multilabel"),
        metavar="TASK",
        help="%(choices)s (default: binary, or top_label for three or more score columns)",
    )
    add("--positive", metavar="VALUE", help="the positive label, if it is some other word")
    add(
        "--classes",
        **_MANY,
        metavar="LABEL",
        help="the label for each score column (default: from their names, as in p_cat p_dog)",
    )
    add("--weight", metavar="COL", help="how much each row counts, as after down-sampling")
    add("--count", metavar="COL", help="how many observations each row stands for")
    add("--cluster", metavar="COL", help="ids, such as a person's, of rows that belong together")
    add("--drop-missing", action="store_true", help="leave out rows without a label")
    add("--ignore-index", type=int, metavar="N", help="a label to leave out, as -100 always is")
    add = parser.add_argument_group("groups").add_argument
    add(
        "--groups",
        **_MANY,
        metavar="COL",
        help="columns to group by: levels, or quartiles of a number with over 20 values. "
        "Choose with age:30,60 (ranges), income:q5 (quantiles), zip:levels or date:month",
    )
    add("--conditions", type=Path, metavar="JSON", help="a file of named groups")
    add("--depth", type=int, default=1, metavar="N", help="intersect up to N columns (default: 1)")
    add(
        "--min-size",
        type=float,
        default=1,
        metavar="ROWS",
        help="leave out smaller groups; below 1, a share of the rows (default: 1)",
    )

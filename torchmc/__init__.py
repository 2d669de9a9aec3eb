"""Calibration and multicalibration as batched tensor operations."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torchmc._version import __version__ as __version__

if TYPE_CHECKING:
    from torchmc import functional as functional
    from torchmc._audit.auditing import Audit as Audit, audit as audit
    from torchmc._audit.comparing import Comparison as Comparison, compare as compare
    from torchmc._audit.discovering import Discovery as Discovery, discover as discover
    from torchmc._integrations.lightning import CalibrationCallback as CalibrationCallback
    from torchmc._integrations.scikit_learn import (
        MulticalibratedClassifier as MulticalibratedClassifier,
    )
    from torchmc._workflow.sweeping import Sweep as Sweep, paper_grid as paper_grid, sweep as sweep
    from torchmc.groups import Groups as Groups
    from torchmc.heads import *  # noqa: F403
    from torchmc.metrics import GroupECE as GroupECE, GroupSmoothECE as GroupSmoothECE

# Names load on first use, so `--help` needs no torch and serving needs no Lightning.
# Any other is looked for among the heads.
_HOMES = {
    **dict.fromkeys(("Audit", "audit"), "_audit.auditing"),
    **dict.fromkeys(("Comparison", "compare"), "_audit.comparing"),
    **dict.fromkeys(("Discovery", "discover"), "_audit.discovering"),
    **dict.fromkeys(("GroupECE", "GroupSmoothECE"), "metrics"),
    **dict.fromkeys(("Sweep", "paper_grid", "sweep"), "_workflow.sweeping"),
    "CalibrationCallback": "_integrations.lightning",
    "Groups": "groups",
    "MulticalibratedClassifier": "_integrations.scikit_learn",
}


def __getattr__(name: str) -> Any:
    if name in ("export", "extras", "files", "functional", "hf", "plots", "tables"):
        return import_module(f"torchmc.{name}")
    if name == "__all__":  # `import *` must not need an extra
        return [each for each in __dir__() if each != "MulticalibratedClassifier"]
    if name not in _HOMES and (name.startswith("_") or name not in __dir__()):
        raise AttributeError(f"module 'torchmc' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"torchmc.{_HOMES.get(name, 'heads')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    heads = vars(import_module("torchmc.heads")).items()
    named = (name for name, value in heads if name[0] != "_" and not isinstance(value, ModuleType))
    return sorted([*_HOMES, *named, "functional"])

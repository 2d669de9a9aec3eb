"""The callback's head in Lightning's checkpoints."""

from collections.abc import Collection, Sequence
from typing import Any

from torchmc.files import check_version
from torchmc.heads import Head, provenance, storage

STATE_VERSION = 1
KEY = "CalibrationCallback[{}]"


def as_state(head: Head) -> dict[str, Any]:
    return {"version": STATE_VERSION, "head": storage.pack(head)}


def from_state(state: dict[str, Any], like: Sequence[Head]) -> Head:
    check_version("the checkpoint's CalibrationCallback", state["version"], STATE_VERSION)
    return storage.unpack(Head, state["head"], like).cpu()


def unclaimed_state(
    states: dict[Any, Any], claimed: Collection[str], group_names: list[str]
) -> dict[str, Any] | None:
    """The one with a head for these groups, saved by a callback that the Trainer lacks."""
    found = {
        key: state
        for key, state in states.items()
        if str(key).startswith(KEY.partition("{")[0]) and key not in claimed and "head" in state
        if provenance.group_names_in(storage.metadata_of(state["head"])) in (None, group_names)
    }
    if len(found) > 1:
        raise ValueError(
            f"The checkpoint holds several heads for these groups, under {list(found)}. Build "
            "the callback with the name, or else the head, of the one that saved yours."
        )
    return next(iter(found.values()), None)

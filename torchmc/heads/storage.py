"""Head files: safetensors tables, with a JSON description that is data and never code.

``root`` is the class of which every head is a subclass.
"""

import copy
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from torchmc.files import check_version, replacing
from torchmc.groups import Groups

FORMAT_VERSION = 2


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("torchmc.heads.")


def _name(kind: type) -> str:
    """A user's class has its module in front, so that it is never taken for one of torchmc's."""
    return kind.__name__ if is_built_in(kind) else f"{kind.__module__}.{kind.__qualname__}"


def _defined(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _defined(subclass)


def _head_class(root: type, name: str) -> type:
    """Only a class that this program has already defined: a file never causes an import."""
    if found := [kind for kind in _defined(root) if _name(kind) == name]:
        return found[-1]  # the newest, where a notebook has run its cell again
    raise ValueError(f"{name!r} is not one of torchmc's heads; if it is yours, import it first")


def _describe(head: Any) -> dict[str, Any]:
    settings = {
        key: _describe(value) if isinstance(value, nn.Module) else value
        for key, value in head.settings.items()
    }
    return {"class": _name(type(head)), "settings": settings}


def _build(root: type, description: dict[str, Any]) -> Any:
    kind = _head_class(root, description["class"])
    settings = {
        key: _build(root, value) if isinstance(value, dict) and "class" in value else value
        for key, value in description["settings"].items()
    }
    takes = inspect.signature(kind).parameters
    if not any(each.kind == each.VAR_KEYWORD for each in takes.values()):
        # A subclass may fix some of its parent's settings.
        settings = {key: settings[key] for key in settings if key in takes}
    head = kind(**settings)
    built = json.loads(json.dumps(_describe(head)))["settings"]
    if any(
        built.get(key) != value
        for key, value in description["settings"].items()
        if key not in settings
    ):
        raise ValueError(f"{description['class']} no longer has the settings that were saved")
    return head


def pack(head: Any) -> dict[str, Any]:
    """The head as CPU tensors and primitives, which a ``weights_only`` checkpoint can hold."""
    description = {
        "format_version": FORMAT_VERSION,
        "head": _describe(head),
        "groups": None if head.groups is None else head.groups.to_dict(),
        "metadata": head.metadata,
    }
    tables = {name: table.cpu().clone() for name, table in head.state_dict().items()}
    return {"description": json.dumps(description), "tables": tables}


def metadata_of(packed: dict[str, Any]) -> dict[str, str]:
    return json.loads(packed["description"])["metadata"]


def unpack(root: type, packed: dict[str, Any], like: Sequence[Any] = ()) -> Any:
    """The head that :func:`pack` was given. One ``like`` it is copied, so need not be built."""
    description = json.loads(packed["description"])
    check_version("it", description["format_version"], FORMAT_VERSION)
    same = [head for head in like if _describe(head) == description["head"]]
    head = copy.deepcopy(same[0]) if same else _build(root, description["head"])
    head.load_state_dict(packed["tables"])
    head.metadata = description["metadata"]
    head.groups = None
    if description["groups"] is not None:
        head.groups = Groups.from_dict(description["groups"])
    return head


def save(root: type, head: Any, path: str | os.PathLike[str], groups: Groups | None) -> None:
    if not head.is_fitted:
        raise RuntimeError(f"{head!r} is not fitted, so there is nothing to save")
    groups = head.groups if groups is None else groups
    if groups is not None and head.uses_groups and len(groups.names) != head.num_groups:
        raise ValueError(
            f"groups defines {len(groups.names)} groups, but the head was fitted on "
            f"{head.num_groups}"
        )
    try:  # refuse to write what could not be read back
        _build(root, json.loads(json.dumps(_describe(head))))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{head!r} could not be built again from its settings ({error}); pass each of its "
            "arguments, as plain values, on to Head.__init__"
        ) from error
    head.groups = groups
    packed = pack(head)
    content = safetensors.torch.save(packed["tables"], {"torchmc": packed["description"]})
    with replacing(path) as draft:
        draft.write_bytes(content)


def load(root: type, path: str | os.PathLike[str]) -> Any:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no head file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = (file.metadata() or {}).get("torchmc")
            if description is None:
                raise ValueError("it is a safetensors file that torchmc did not write")
            tables = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return unpack(root, {"description": description, "tables": tables})
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a torchmc head file ({error})") from error
    except ValueError as error:
        raise ValueError(f"cannot load the head in {path}: {error}") from error
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"{path} is a damaged torchmc head file ({error!r})") from error

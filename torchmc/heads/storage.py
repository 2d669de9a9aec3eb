"""Head files: safetensors tables, with a JSON description that is data and never code."""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.torch

from torchmc.atomic import replacing
from torchmc.heads.base import Head

if TYPE_CHECKING:
    from torchmc.groups import Groups

FORMAT_VERSION = 1


def _head_class(name: str) -> type[Head]:
    found = vars(import_module("torchmc.heads")).get(name)
    if not (isinstance(found, type) and issubclass(found, Head)):
        raise ValueError(f"{name!r} is not one of torchmc's heads")
    return found


def _describe(head: Head) -> dict[str, Any]:
    name = type(head).__name__
    _head_class(name)  # refuse to write what could not be read back
    settings = {
        key: _describe(value) if isinstance(value, Head) else value
        for key, value in head.settings.items()
    }
    return {"class": name, "settings": settings}


def _build(description: dict[str, Any]) -> Head:
    settings = {
        key: _build(value) if isinstance(value, dict) else value
        for key, value in description["settings"].items()
    }
    return _head_class(description["class"])(**settings)


def pack(head: Head) -> dict[str, Any]:
    """The head as CPU tensors and primitives, which a ``weights_only`` checkpoint can hold."""
    description = {
        "format_version": FORMAT_VERSION,
        "head": _describe(head),
        "groups": None if head.groups is None else head.groups.to_dict(),
        "metadata": head.metadata,
    }
    tables = {name: table.cpu().clone() for name, table in head.state_dict().items()}
    return {"description": json.dumps(description), "tables": tables}


def unpack(packed: dict[str, Any]) -> Head:
    """The head that :func:`pack` was given, on the CPU."""
    description = json.loads(packed["description"])
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {description['format_version']}, and this torchmc reads up to "
            f"{FORMAT_VERSION}; upgrade torchmc"
        )
    head = _build(description["head"])
    head.load_state_dict(packed["tables"])
    head.metadata = description["metadata"]
    if description["groups"] is not None:
        from torchmc.groups import Groups

        head.groups = Groups.from_dict(description["groups"])
    return head


def save(head: Head, path: str | os.PathLike[str], groups: "Groups | None") -> None:
    if not head.is_fitted:
        raise RuntimeError(f"{head!r} is not fitted, so there is nothing to save")
    groups = head.groups if groups is None else groups
    if groups is not None and head.uses_groups and len(groups.names) != head.num_groups:
        raise ValueError(
            f"groups defines {len(groups.names)} groups, but the head was fitted on "
            f"{head.num_groups}"
        )
    head.groups = groups
    packed = pack(head)
    content = safetensors.torch.save(packed["tables"], {"torchmc": packed["description"]})
    with replacing(path) as draft:
        draft.write_bytes(content)


def load(path: str | os.PathLike[str]) -> Head:
    """The head that ``head.save(path)`` wrote, on the CPU. Loading runs no code from the file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no head file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = (file.metadata() or {}).get("torchmc")
            if description is None:
                raise ValueError("it is a safetensors file that torchmc did not write")
            tables = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return unpack({"description": description, "tables": tables})
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a torchmc head file ({error})") from error
    except ValueError as error:
        raise ValueError(f"cannot load the head in {path}: {error}") from error
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"{path} is a damaged torchmc head file ({error!r})") from error

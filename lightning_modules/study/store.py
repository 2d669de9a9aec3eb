"""Finished work on disk, each piece under a hash of everything that it depends on."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from torchmc.files import check_version, replacing

FORMAT_VERSION = 1


class Record(NamedTuple):
    """What one job produced, and the seconds it took on the clock and on the CPU."""

    tensors: dict[str, Tensor]
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Store:
    """A folder of records. Other settings give another file name, so runs never mix."""

    folder: Path

    def path(self, key: dict[str, Any]) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return self.folder / f"{digest[:24]}.safetensors"

    def put(self, key: dict[str, Any], record: Record) -> None:
        seconds = [record.seconds, record.cpu_seconds]
        about = {"format_version": FORMAT_VERSION, "key": key, "seconds": seconds}
        tensors = {
            name: tensor.cpu().contiguous().clone() for name, tensor in record.tensors.items()
        }
        with replacing(self.path(key)) as draft:
            draft.write_bytes(save(tensors, {"torchmc": json.dumps(about)}))

    def get(self, key: dict[str, Any]) -> Record | None:
        """The record, or None if it is absent or damaged and so has to be made again."""
        path = self.path(key)
        try:
            with safe_open(path, "pt") as stored:
                about = json.loads(stored.metadata()["torchmc"])
                check_version(str(path), about["format_version"], FORMAT_VERSION)
                names = stored.keys()
                return Record({name: stored.get_tensor(name) for name in names}, *about["seconds"])
        except (FileNotFoundError, SafetensorError):
            return None

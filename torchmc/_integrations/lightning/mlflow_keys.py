"""Give MLflow keys that it can store, while monitors and other loggers keep the tags."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from pytorch_lightning import Trainer

from torchmc._integrations.lightning.base import is_lightnings
from torchmc._integrations.lightning.overriding import Override

# A key has at most 250 characters. These leave 50 for the logger's own prefix.
LONGEST_GROUP, LONGEST_PREFIX = 100, 40

# Lightning's logger deletes other characters, and a file store takes each part for a file name.
_STORABLE = re.compile(r"(?! |\.\.)[\w. -]*[\w-]", re.ASCII)
_WORDS = {
    **{"<=": "le", "≤": "le", ">=": "ge", "≥": "ge", "!=": "ne", "==": "eq"},
    **{"<": "lt", ">": "gt", "=": "eq", "+": "plus", "%": "pct", "&": "and", "|": "or"},
}


def key_parts(names: Sequence[str], longest: int) -> list[str]:
    """Each name as it is if MLflow can store it, or else spelled out, with a hash of the name.

    >>> key_parts(["over 60", "age<60", "age>=60", "Zürich", "女"], 100)
    ['over 60', 'age lt 60 299a10', 'age ge 60 98a1b6', 'Zurich 425168', 'u5973 0ab461']
    """
    parts: dict[str, str] = {}  # by lower case, since some stores ignore case
    for name in names:
        part, hashed = name, name.encode(errors="surrogatepass")
        while len(part) > longest or not _STORABLE.fullmatch(part) or part.lower() in parts:
            hashed = hashlib.sha256(hashed).digest()
            part = f"{_spelled(name)[: longest - 7]} {hashed.hex()[:6]}".lstrip()
        parts[part.lower()] = part
    return list(parts.values())


def _spelled(name: str) -> str:
    for sign, word in _WORDS.items():
        name = name.replace(sign, f" {word} ")
    name = "".join(map(_in_ascii, name))
    return re.sub(r"^(?=\.\.)", "_", " ".join(re.findall(r"[\w.-]+", name)))


def _in_ascii(character: str) -> str:
    base = unicodedata.normalize("NFD", character)[0]
    return base if base.isascii() else f"u{ord(character):04x}"


def start_renaming(trainer: Trainer, keys: Mapping[str, str]) -> None:
    """Until :func:`stop_renaming`, MLflow loggers store these tags under these keys."""
    for logger in trainer.loggers:
        if is_lightnings(logger, "MLFlowLogger"):
            current = logger.log_metrics
            (current if isinstance(current, _Renaming) else _Renaming(logger)).keys.update(keys)


def stop_renaming(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger.log_metrics, _Renaming):
            logger.log_metrics.override.remove()


class _Renaming:
    """Answers for one logger's ``log_metrics``, since Lightning hands every logger one dict."""

    def __init__(self, logger: Any) -> None:
        self.keys: dict[str, str] = {}
        self._log_metrics = logger.log_metrics
        self.override = Override(logger, "log_metrics", self)

    def __call__(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._log_metrics({self.keys.get(tag, tag): value for tag, value in metrics.items()}, step)

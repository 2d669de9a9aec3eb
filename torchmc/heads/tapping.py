"""Where a model's features come from: one of its submodules, or the batch."""

import inspect
import threading
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Self

from torch import Tensor, nn

FEATURES_FROM = "features_from"  # in a head's metadata: the submodule's name


class Tap:
    """Keeps a submodule's latest output in this thread, until it is closed."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.name, self._thread = name, threading.current_thread()
        self._output: Any = None
        wrappers = ("_orig_mod.", "_fsdp_wrapped_module.")
        parts = {_without(wrappers, key): part for key, part in model.named_modules()}
        if not name or name not in parts:
            near = get_close_matches(name, parts, n=5, cutoff=0)
            raise ValueError(f"The model has no submodule {name!r}; the nearest names are {near}.")
        self._hook = parts[name].register_forward_hook(self._keep)

    def _keep(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.current_thread() is self._thread:
            # A copy, since the next layer may work in place.
            self._output = output.detach().clone() if isinstance(output, Tensor) else output

    def take(self) -> Tensor:
        """``(N, D)``. Maps ``(N, D, H, W)`` are averaged over their positions."""
        output, self._output = self._output, None
        if output is None:
            raise RuntimeError(
                f"The submodule {self.name!r} did not run, so there are no features."
            )
        if not isinstance(output, Tensor) or output.ndim in (0, 1, 3):
            what = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"The submodule {self.name!r} gives {what}. Name one that gives (N, D) features, "
                "such as a pooling layer."
            )
        return output.flatten(2).mean(2) if output.ndim > 2 else output

    def close(self) -> None:
        self._hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _without(wrappers: tuple[str, ...], name: str) -> str:
    for wrapper in wrappers:
        name = name.replace(wrapper, "")
    return name


def for_the_model(model: nn.Module, inputs: Mapping[str, Any], others: int = 0) -> dict[str, Any]:
    """Named inputs without the head's ``features``, unless they are the model's input too.

    That is if its ``forward`` names them, or if it has none of these and no ``others``.
    """
    rest = {name: value for name, value in inputs.items() if name != "features"}
    if "features" in inputs and not (rest or others):
        return dict(inputs)
    return dict(inputs) if "features" in inspect.signature(model.forward).parameters else rest

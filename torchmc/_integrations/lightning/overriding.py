"""Stand in for one method of one object, for a while."""

from typing import Any


class Override:
    """Hides ``owner.name`` behind ``value`` until :meth:`remove`. It can be pickled."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name = owner, name
        self._hidden = {name: vars(owner)[name]} if name in vars(owner) else {}
        vars(owner)[name] = value

    def remove(self) -> None:
        vars(self._owner).pop(self._name, None)
        vars(self._owner).update(self._hidden)

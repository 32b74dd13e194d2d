"""Guards: checks, quick enough for a launch, that a value is still the one that was read earlier.

The kernels in memory use them for what Triton's front end read, and the short launch path for its memos. That path
compares by identity in C (`launch/native/shortcuts.h`), and calls `holds` only where an object has been replaced.
"""

from __future__ import annotations

import math
import types
from collections.abc import Iterable
from typing import Any

from knobs.backends.adapters import triton

ABSENT: Any = object()
"""The value of a name, attribute or item that does not exist."""

_SCALARS = (type(None), bool, int, str, bytes)


class Guard:
    """Remembers `seen`, the value of one item of a plain `dict`, or of one attribute of anything else."""

    __slots__ = ("holder", "inner", "key", "seen", "used_whole")

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key
        self.seen = read(holder, key)
        self.inner: list[Guard] = []
        """The guards on the items and attributes that were read of `seen`."""
        self.used_whole = True
        """False if `seen` only led to those, so that any object which has the same ones will do."""

    def holds(self) -> bool:
        """Return whether the guarded value is still the one that was seen, or one that compiles alike."""
        now = read(self.holder, self.key)
        return now is self.seen or self.accepts(now)

    def accepts(self, other: Any) -> bool:
        """Return whether the reader would have made the same of `other` as of the value that it saw."""
        try:
            return self._accepts(other)
        except Exception:  # A value's own code may raise anything, and an object may contain itself.
            return False

    def _accepts(self, other: Any) -> bool:
        if type(other) is not type(self.seen) or (self.used_whole and not are_alike(other, self.seen)):
            return False
        for guard in self.inner:
            if guard.holder is self.seen:
                value = read(other, guard.key)
            elif guard.holder is getattr(self.seen, "__dict__", None):
                value = getattr(other, guard.key, ABSENT)
            else:
                continue
            if value is not guard.seen and not guard._accepts(value):
                return False
        return True

    def for_c(self, exact: bool = False) -> tuple[Any, ...]:
        """Return the guard as the short launch path checks it. If it is `exact`, only the very same object will do."""
        return self.holder, self.key, self.seen, None if exact else self.holds


class Contents:
    """Gives a list, set or dictionary one attribute to guard, which stays true while its members are the same."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.members = self._list()

    def _list(self) -> tuple[Any, ...]:
        """Return the container's members now: for a dictionary, its keys and then its values."""
        container = self._container
        return (*container, *container.values()) if isinstance(container, dict) else tuple(container)

    @property
    def unchanged(self) -> bool:
        return are_alike(self._list(), self.members)


def read(holder: Any, key: Any) -> Any:
    """Return the value that a guard with this holder and key looks at."""
    if type(holder) is dict:
        return holder.get(key, ABSENT)
    try:
        return getattr(holder, key)
    except Exception:  # A property may raise anything.
        return ABSENT


def hold(guards: Iterable[Guard]) -> bool:
    """Return whether all the guards hold. Nearly every guard is on a global that is still the same object."""
    for guard in guards:
        holder = guard.holder
        if (type(holder) is not dict or holder.get(guard.key, ABSENT) is not guard.seen) and not guard.holds():
            return False
    return True


def are_alike(one: Any, other: Any) -> bool:
    """Return whether two values compile alike. Unlike `==`, it tells 100 from 100.0, 1 from True, and 0.0 from -0.0."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):
        return False
    if kind in _SCALARS:
        return bool(one == other)
    if kind is float:
        return (one == other or (one != one and other != other)) and math.copysign(1, one) == math.copysign(1, other)
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(are_alike, one, other))
    if kind is triton.language().constexpr:
        return are_alike(one.value, other.value)
    if hasattr(one, "__self__") and hasattr(one, "__func__"):  # Each read of a method makes a new object.
        return one.__func__ is other.__func__ and one.__self__ is other.__self__
    is_code = callable(one) and not hasattr(kind, "__dataclass_fields__")
    if is_code or kind is types.ModuleType or hasattr(one, "data_ptr") or getattr(one, "ndim", 0) > 0:
        return False  # The text of a function, module, tensor or array does not tell it from another.
    return repr(one) == repr(other)

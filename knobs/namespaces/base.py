"""What our own namespaces have in common: mandatory help, and a warning for a write that cannot take effect."""

from __future__ import annotations

import sys

from knobs.core.errors import KnobError, warn
from knobs.core.lean import TYPE_CHECKING
from knobs.core.namespace import base_knobs
from knobs.namespaces import release

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ClassVar, TypedDict

    from knobs.core.slots import Slot

    class _Prints(TypedDict):
        in_key: str
        recompiles: bool


# The options of a knob that makes a compile print or write something, and changes nothing else.
PRINTS: _Prints = {"in_key": "it only reports on a compile", "recompiles": True}

# By knob: a function of the new value that says why it comes too late, if it does. The bridge adds to it.
late_write_checks: dict[Slot, Callable[[Any], str | None]] = {}


def why_unsupported(slot: Slot) -> str | None:
    """Return a message if the installed Triton does not have this knob, or else `None`."""
    releases = slot.knob.releases
    if releases is None or release.has(releases) or release.version() is None:
        return None
    return (
        f"{slot.name} ({slot.knob.key or 'a hook'}) has no effect in Triton {release.full_version()}: it exists in "
        f"Triton {release.in_words(releases)}. The value is kept."
    )


class triton_namespace(base_knobs):
    """The base of the built-in namespaces.

    A variable of Triton's counts as being in every release, unless `releases` says otherwise.
    """

    _at_import: ClassVar[tuple[str, ...]] = ()  # the knobs that `import triton` reads once and for all
    _per_kernel: ClassVar[tuple[str, ...] | bool] = ()  # the knobs outside the key that a rule may set

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("knobs."):
            return
        for name, knob in cls._declared.items():
            if not knob.help or (cls._in_key and knob.in_key is False):
                raise KnobError(f"{cls.__name__}.{name} needs help, and in_key='why not' if it stays out of the key.")
            if knob.releases is None and knob.key and not knob.key.startswith(("KNOBS_", "CXX")):
                knob.releases = "3.4+"
            if knob.native and cls._in_key and name not in cls._at_import:
                knob.local = True  # A worker compiles with it, in an environment of its own.

    def _announce(self, slot: Slot, value: Any, mirrored: bool) -> None:
        """Warn if a write of `value` cannot take effect. `mirrored` says whether Triton's C++ can see it."""
        knob = slot.knob
        message = None if knob.releases == "3.4+" else why_unsupported(slot)
        if message:
            warn(message)
        elif knob.native and not mirrored:
            warn(
                f"{slot.name} = {knob.shown(value)} does not reach Triton's C++, which reads only {knob.key}, while "
                "propagate_env is False. Set the variable, or knobs.propagate_env = True."
            )
        elif knob.name in self._at_import and "triton" in sys.modules:
            warn(
                f"{slot.name} is read once, by `import triton`, so it now affects only child processes. Set it earlier."
            )
        elif slot in late_write_checks:
            message = late_write_checks[slot](value)
            if message:
                warn(message)

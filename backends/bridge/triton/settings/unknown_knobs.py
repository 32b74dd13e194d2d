"""Follows the installed Triton where it is not as its number says: a later release, a nightly build, or a fork."""

from __future__ import annotations

from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels import snapshot
from knobs.core import environ, registry
from knobs.core.descriptor import env_base
from knobs.core.namespace import base_knobs
from knobs.core.slots import Slot
from knobs.namespaces import release

_NO_CODE = ("cache", "redis", "build", "autotuning", "proton")
_KINDS = ("boolean", "integer", "text", "choice")


group = Group("unknown knobs", lost="a knob that is new in this Triton is not in the key, and a new default is ignored")


@group.setup
def _compare_the_namespaces(changes: Changes) -> None:
    """Take Triton's defaults for the knobs that we know, and put those that we do not know in the key."""
    settings, namespaces = triton.settings(), registry.by_name()
    for name, target in list(vars(settings).items()):
        if not isinstance(target, settings.base_knobs):
            continue
        known = registry.spellings(namespaces[name]) if name in namespaces else {}
        descriptors = target.knob_descriptors
        for each, slot in known.items():
            if hasattr(type(target), each) or each in descriptors:
                _follow(slot, descriptors.get(each))
        unknown = {each: _Later(target, knob) for each, knob in descriptors.items() if each not in known}
        if unknown and name not in _NO_CODE:
            backend = next((slot.backend for slot in known.values()), None)
            for slot in registry.slots(type(name, (base_knobs,), {**unknown, "_backend": backend}, in_key=True)()):
                changes.append(snapshot.unregistered, slot)


def _follow(slot: Slot, descriptor: Any) -> None:
    """Mark a knob as one that the installed Triton has, and take Triton's default for it."""
    if not release.has(slot.knob.releases):
        slot.knob.releases = "{}.{}+".format(*release.version() or release.KNOWN[0])
    optional = type(descriptor).__name__.startswith("env_opt")
    if slot.knob.kind in _KINDS and (optional or hasattr(descriptor, "default")):
        default = None if optional else descriptor.default
        default = default() if callable(default) else default
        if default != slot.default().setting():
            slot.set_default(default)


class _Later(env_base[Any, Any]):
    """A knob that only Triton knows. It may change code, so it is in the key while it is set."""

    reads_itself = key_varies = True
    stable = False

    def __init__(self, target: Any, descriptor: Any) -> None:
        super().__init__(descriptor.key)
        self._target, self._name = target, descriptor.name

    def get(self) -> Any:
        if self._name in vars(self._target) or environ.getenv(self.key):
            return str(getattr(self._target, self._name))
        return None

    def key_text(self, val: Any, holder: Any) -> str | None:
        return val  # type: ignore[no-any-return]

"""The one door to Triton's insides.

The bridge never imports Triton. It waits until the program has, and then applies the parts that `parts` lists.
"""

from __future__ import annotations

import _thread
import os
import sys

from knobs.backends.bridge import children, parts, status
from knobs.backends.bridge.importing import when_imported
from knobs.core import state
from knobs.core.errors import warn_after, warn_once
from knobs.core.lean import TYPE_CHECKING
from knobs.namespaces import release

if TYPE_CHECKING:
    from knobs.backends.bridge.patching import Patches

__all__ = ["attach", "install", "installed", "uninstall"]

_lock = _thread.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

_waiting = False  # attach() has been called
_attached: list[Patches] | None = None
_installed: list[Patches] | None = None


def attach() -> None:
    """Make Triton obey the knobs: now, or as soon as it is imported."""
    global _waiting
    with _lock:
        if not _waiting:
            _waiting = True
            when_imported("triton", lambda: warn_after(_imported))


def install() -> None:
    """Make Triton use our cache and builder, in this process and in the Python processes that it starts."""
    status.installed = True  # before attaching, which then already uses what the cache remembers
    state.using()
    with _lock:
        children.include()
        warn_after(_settle)


def uninstall() -> None:
    """Give Triton its own cache and builder back. It still obeys the knobs."""
    with _lock:
        status.installed = False
        children.exclude()
        _settle()


def installed() -> bool:
    return status.installed


def replaced() -> list[tuple[str, str]]:
    """Each thing that is replaced now, after the name of the part that did it."""
    return [(patches.part, label) for patches in (*(_attached or ()), *(_installed or ())) for label in patches.labels]


def _imported() -> None:
    global _attached
    with _lock:
        _attached = []
        _attached += _apply(parts.ATTACHED)
        _settle()
        if release.version() not in release.KNOWN:
            first, *_, last = (f"{major}.{minor}" for major, minor in release.KNOWN)
            warn_once(
                "unknown release",
                f"Triton {getattr(sys.modules['triton'], '__version__', '?')} is not one of the releases that knobs "
                f"was tested with ({first} to {last}). It drives only what it could verify.",
            )


def _settle() -> None:
    global _installed
    if status.installed and _installed is None and _attached is not None:
        _installed = []
        _installed += _apply(parts.INSTALLED)
    elif not status.installed and _installed is not None:
        applied, _installed = _installed, None
        for patches in reversed(applied):
            patches.undo()


def _apply(table: dict[str, str]) -> list[Patches]:
    """Apply each part whole or not at all."""
    from importlib import import_module

    from knobs.backends.bridge.patching import Patches

    applied = []
    for name, loss in table.items():

        def apply(patches: Patches, name: str = name) -> None:
            import_module(f"{__name__}.{name}").apply(patches)

        patches = Patches(loss, name)
        if name in parts.AWAITED:
            patches.when_imported(parts.AWAITED[name], apply)
        else:
            patches.attempt(apply)
        applied.append(patches)
    return applied

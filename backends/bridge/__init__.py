"""Attaches knobs to Triton and torch. It is the only code that replaces anything of theirs.

The bridge never imports them. It waits until the program has, and then activates the groups of patches that the modules
in `catalog` declare.
"""

from __future__ import annotations

import _thread
import os

from knobs.backends.bridge import children, status
from knobs.backends.bridge.importing import when_imported
from knobs.core import observers, state
from knobs.core.errors import warn_after, warn_once
from knobs.namespaces import release, runtime

__all__ = ["attach", "install", "installed", "uninstall"]

_lock = _thread.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

_is_waiting = False  # for Triton to be imported
_is_attached = False


def attach() -> None:
    """Make Triton obey the knobs: now, or as soon as it is imported."""
    global _is_waiting
    with _lock:
        if not _is_waiting:
            _is_waiting = True
            when_imported("triton", lambda: warn_after(_attach_now))
            observers.observe(_follow_pretend, lambda slot: slot.name in ("runtime.pretend", "runtime.skip_launches"))
            _follow_pretend()  # Unlike all else, it cannot wait for Triton: a program may ask torch for a GPU first.


def install() -> None:
    """Make Triton use the cache and builder of knobs, in this process and in the Python processes that it starts."""
    status.installed = True  # before attaching, which then already uses what the cache remembers
    state.using()
    with _lock:
        children.include()
        warn_after(_update_groups)


def uninstall() -> None:
    """Give Triton its own cache and builder back. It still obeys the knobs."""
    with _lock:
        status.installed = False
        children.exclude()
        _update_groups()


def installed() -> bool:
    """Return whether `install()` is in force in this process."""
    return status.installed


def _attach_now() -> None:
    """Apply the patches to a Triton that has been imported, and arrange for those to torch.

    It warns if the release is not a tested one.
    """
    global _is_attached
    from knobs.backends.adapters import triton
    from knobs.backends.bridge import catalog

    def declare_for_torch(names: tuple[str, ...]) -> None:
        catalog.declare("torch", names)
        warn_after(_update_groups)  # without the lock, whose holder may be waiting for this import

    with _lock:
        catalog.declare("torch", catalog.EARLY_FOR_TORCH)
        catalog.declare("triton", catalog.TRITON)
        _is_attached = True
        _update_groups()
        for module, names in catalog.TORCH.items():
            when_imported(module, lambda names=names: declare_for_torch(names))  # type: ignore[misc]
    _follow_pretend()
    if not triton.is_known_release():
        first, *_, last = (f"{major}.{minor}" for major, minor in release.KNOWN)
        warn_once(
            "unknown release",
            f"Triton {getattr(triton.package(), '__version__', '?')} is not one of the releases that knobs "
            f"was tested with ({first} to {last}). It drives only what it could verify.",
        )


def _follow_pretend(_: object = None) -> None:
    """Begin, change or end the pretence as `runtime.pretend` says. Warn of `skip_launches` without one."""
    if runtime.pretend or status.pretended_card:
        from knobs.backends.bridge import pretending

        pretending.update(has_triton=_is_attached)
    elif _is_attached and runtime.skip_launches:
        warn_once("skip_launches", "runtime.skip_launches has no effect while runtime.pretend names no card.")


def _update_groups() -> None:
    """Activate the groups that are due, and deactivate those of `install()` if that has been undone."""
    if not _is_attached:
        return
    from knobs.backends.bridge.patching import Stage, groups

    for group in list(groups):
        if group.stage is Stage.ATTACHED:
            group.set_active(True)
    of_install = [group for group in groups if group.stage is Stage.INSTALLED]
    for group in of_install if status.installed else reversed(of_install):
        group.set_active(status.installed)

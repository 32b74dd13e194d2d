"""Gives a launch its preloaded kernel, or else obeys `runtime.on_load`."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from knobs.backends.adapters import triton
from knobs.core import registry, rules
from knobs.core.errors import KnobError, warn
from knobs.namespaces import cache, runtime

if TYPE_CHECKING:
    from knobs.backends.warm.preloading.fetching import Fetch
    from knobs.backends.warm.preloading.preloaded import Handles
    from knobs.backends.warm.preloading.preloader import Preload

is_supported = False
"""Whether the bridge shows us each load."""
# From the bridge: makes the patches that only preloading needs.
before_preloading: list[Callable[[], None]] = []

preloads: list[Preload] = []
_parents: list[Preload] = []  # Freeing them would unload their kernels.
_begun: set[str] = set()
_undecided: dict[tuple[str, str], list[Fetch]] = {}  # by the warning and the key of a kernel that a launch loaded

# They inherit the knob and import Triton, but serve nothing.
_HELPERS = ("/knobs", "/knobs/__main__.py", "/compile_worker/__main__.py")


def _forget_in_child() -> None:
    """Drop the parent's preloads in a forked child. They stay alive, so that none of their kernels is unloaded."""
    _parents.extend(preloads)
    preloads.clear()
    _begun.clear()
    _undecided.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def begin(path: str, winners: bool, at_launch: bool) -> Preload:
    """Start preloading the record at `path`, and return that preload."""
    from knobs.backends.cache.local import moves
    from knobs.backends.warm.preloading.preloader import Preload

    if not is_supported:
        raise KnobError("Kernels cannot be preloaded with this Triton, as an earlier warning said.")
    if runtime.pretend:
        raise KnobError("Kernels cannot be preloaded onto a pretended card (runtime.pretend).")
    for prepare in before_preloading:
        prepare()
    moves.read_all_from_now_on()
    preload = Preload(path, winners, at_launch)
    preloads.append(preload)
    return preload


def follow_the_knob() -> None:
    """Start preloading the record that `cache.preload` names, once for each path."""
    path = cache.preload
    if not path or path in _begun or "".join(sys.argv[:1]).endswith(_HELPERS):
        return
    _begun.add(path)
    try:
        begin(path, winners=False, at_launch=True)
    except KnobError as error:
        warn(f"cache.preload has no effect: {error}")


def handles_for(kernel: triton.CompiledKernel, device: Any) -> Handles:
    """Return the device handles of the kernel's preloaded copy, or `{}` if the caller has to load it.

    That load is warned of or refused with `KnobError`, as `runtime.on_load` says.
    """
    follow_the_knob()
    name = getattr(kernel.src, "name", kernel.name)
    with rules.applied(name):
        policy = "allow" if runtime.pretend else runtime.on_load
    ours = [each for each in preloads if each.serves(device)]
    for each in ours:
        handles = each.handles_for(kernel, wait=policy == "error")
        if handles is not None:
            return handles
    if policy == "allow":
        return {}
    reason = ours[-1].why_not(kernel) if ours else "nothing is preloaded there"
    what = f"Kernel {name} was not preloaded on device {device}: {reason}."
    if policy == "error":
        raise KnobError(
            f"{what} runtime.on_load is 'error'. Add this variant with `knobs run --record` and preload that record "
            f"(cache.preload), or set runtime.on_load ({registry.find('runtime.on_load').knob.key}) to 'allow'."
        )
    # A launch does not wait to learn whether a record has its kernel.
    fetches = [each.fetch for each in ours]
    _undecided[f"{what} Its launch loaded it.", kernel.hash] = fetches
    for fetch in fetches:
        fetch.ended.add_done_callback(lambda _: _decide())
    _decide()
    return {}


def _decide() -> None:
    """Warn of each kernel that a launch loaded, once it is sure that no record has it."""
    for (message, key), fetches in list(_undecided.items()):
        over = all(each.ended.done() for each in fetches)
        if any(key in each.kernels for each in fetches):
            _undecided.pop((message, key), None)
        elif over and _undecided.pop((message, key), None) is not None:
            warn(message)


@atexit.register
def _admit_doubt() -> None:
    """Warn at exit of the loaded kernels that preloading never got to judge."""
    _decide()
    if _undecided:
        warn(
            f"runtime.on_load: launches loaded {len(_undecided)} kernels, and the program ended before preloading "
            "could tell whether its record has them."
        )

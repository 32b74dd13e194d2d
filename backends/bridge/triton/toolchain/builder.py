"""Makes Triton's drivers and launchers build through our builder: after `install()`, or while a `build` knob is set.

Another vendor's builder stays in charge: knobs would not know its compiler or its flags.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group, Misfit, Stage
from knobs.backends.bridge.replacing import Changes, without_memo
from knobs.core import registry
from knobs.core.environ import getenv
from knobs.core.errors import warn_once
from knobs.namespaces import build

_ADDED_KNOBS = ("cflags", "cxxflags", "exec_dir")
_LISTS = ("library_dirs", "include_dirs", "libraries")
_LOST = "Triton's drivers keep their own builder, and a changed build knob may be ignored"

choice = Group("choice of builder", lost=_LOST)
group = Group("builder", lost=_LOST, stage=Stage.ON_DEMAND, when=lambda: not triton.has_vendors_builder())

# For each module's name, the latest call that our builder took from Triton's.
_taken: dict[str, Callable[[], object]] = {}


@choice.setup
def _choose(changes: Changes) -> None:
    """Activate our builder; or, with another vendor's, only warn of the knobs that then have no effect."""
    if triton.has_vendors_builder():
        for knob in _ADDED_KNOBS:
            changes.follow(f"build.{knob}", _warn_of_unused_knobs)
    else:
        group.set_active(True)


def _routed(counterpart: str, known: int, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a replacement that calls `counterpart` in `build.drivers`. It has checked the first `known` parameters."""
    signature = inspect.signature(original)
    unknown = set(list(signature.parameters)[known:]) - {"ccflags", "language"}
    if unknown:
        raise Misfit(f"{original.__name__} also takes {', '.join(sorted(unknown))}")

    def route(*args: Any, **kwargs: Any) -> Any:
        is_wanted = status.installed and not status.has_loaded_artifact  # That has modules under Triton's keys.
        if not is_wanted and not _any_knob_is_set():
            return original(*args, **kwargs)
        if counterpart != "uncached" and not triton.is_from_builder(triton.builder()._build):
            _warn_of_unused_knobs()  # A library has replaced `_build`, which Triton's function is about to call.
            return original(*args, **kwargs)
        from knobs.backends.build import drivers

        arguments = signature.bind(*args, **kwargs).arguments
        built = getattr(drivers, counterpart)(arguments)
        if counterpart == "module":
            _taken[arguments["name"]] = functools.partial(original, *args, **kwargs)
        return built

    return route


for _name, _params, _counterpart, _when in (
    ("_build", ("name", "src", "srcdir", *_LISTS), "uncached", None),
    ("compile_module_from_src", ("src", "name", *_LISTS), "module", None),
    ("compile_module_from_file", ("src_path", "name", *_LISTS), "module", triton.builds_from_files),
    ("compile_so_from_src", ("src", "name", *_LISTS), "library", triton.builds_from_files),
    ("compile_so_from_file", ("src_path", "name", *_LISTS), "library", triton.builds_from_files),
):
    group.replace(f"triton.runtime.build:{_name}", _params, _when)(
        functools.partial(_routed, _counterpart, len(_params))
    )

# It may remember a CC that has been unset since.
group.replace("triton.runtime.build:_find_compiler", when=triton.remembers_c_compiler)(without_memo)


def build_again_with_tritons_builder() -> None:
    """Put the modules that we built into `cache.dir` under Triton's own keys, for a host that has no compiler."""
    for name, build_it in list(_taken.items()):
        try:
            build_it()
        except Exception as error:
            warn_once(("stock build", name), f"Triton's own builder fails on {name}, so an artifact lacks it: {error}")


def _warn_of_unused_knobs() -> None:
    for knob in _ADDED_KNOBS:
        if getattr(build, knob):
            message = f"build.{knob} may not reach Triton's drivers: another vendor's builder is in charge of them."
            warn_once(("other builder", knob), message)


def _any_knob_is_set() -> bool:
    """Return whether a `build` knob is set. A blank `CC` counts, since stock Triton would try to run it."""
    return any(slot.top().origin != "default" or getenv(slot.knob.key) is not None for slot in registry.slots(build))

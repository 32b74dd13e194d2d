"""Triton's drivers and launchers build through our builder: after `install()`, or while a `build` knob is set.

Another vendor's builder stays in charge: ours would not know its compiler or its flags.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Patches, Unverified, forgetful
from knobs.core import registry
from knobs.core.environ import getenv
from knobs.core.errors import warn_once
from knobs.namespaces import build, release

_OUR_COMPILERS = {"gcc", "g++", "clang", "clang++", "cc", "c++"}
_OUR_KNOBS = ("cflags", "cxxflags", "exec_dir")
_LISTS = ("library_dirs", "include_dirs", "libraries")
# Triton's function: its leading parameters, its counterpart in `build.drivers`, and the releases that have it.
_ENTRY_POINTS = {
    "_build": (("name", "src", "srcdir", *_LISTS), "uncached", "3.4+"),
    "compile_module_from_src": (("src", "name", *_LISTS), "module", "3.4+"),
    "compile_module_from_file": (("src_path", "name", *_LISTS), "module", "3.8+"),
    "compile_so_from_src": (("src", "name", *_LISTS), "library", "3.8+"),
    "compile_so_from_file": (("src_path", "name", *_LISTS), "library", "3.8+"),
}

# For each module's name, the latest call that our builder took from Triton's.
_taken: dict[str, Callable[[], object]] = {}


def apply(patches: Patches) -> None:
    from triton.runtime import build as stock

    if _picks_another_compiler(stock) or not _is_tritons(inspect.unwrap(stock._build)):
        for knob in _OUR_KNOBS:
            patches.follow(f"build.{knob}", _warn_of_unused_knobs)
        return
    for name, (params, counterpart, releases) in _ENTRY_POINTS.items():
        if release.has(releases):
            patches.wrap(stock, name, functools.partial(_routed, counterpart, len(params)), params=params)
    if hasattr(stock, "_find_compiler"):  # it may remember a CC that has been unset since
        patches.wrap(stock, "_find_compiler", lambda memo: forgetful(memo.__wrapped__))


def build_again_with_tritons_builder() -> None:
    """Put the modules that we built into `cache.dir` under Triton's own keys, for a host that has no compiler."""
    for name, build_it in list(_taken.items()):
        try:
            build_it()
        except Exception as error:
            warn_once(("stock build", name), f"Triton's own builder fails on {name}, so an artifact lacks it: {error}")


def _picks_another_compiler(stock: Any) -> bool:
    """Such builds of Triton, like Intel's, have its version numbers and signatures. Only their code tells."""
    with suppress(OSError):
        source = inspect.getsource(stock)
        return "icpx" in source or not _OUR_COMPILERS.issuperset(re.findall(r"""which\(\s*["']([^"']+)""", source))
    return False


def _is_tritons(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == "triton.runtime.build"


def _warn_of_unused_knobs() -> None:
    for knob in _OUR_KNOBS:
        if getattr(build, knob):
            message = f"build.{knob} may not reach Triton's drivers: another vendor's builder is in charge of them."
            warn_once(("other builder", knob), message)


def _any_knob_is_set() -> bool:
    """A blank `CC` counts: it means unset to us, but stock Triton would try to run it."""
    return any(slot.top().origin != "default" or getenv(slot.knob.key) is not None for slot in registry.slots(build))


def _routed(counterpart: str, leading: int, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)
    if unknown := set(list(signature.parameters)[leading:]) - {"ccflags", "language"}:
        raise Unverified(f"{original.__name__} also takes {', '.join(sorted(unknown))}")

    def route(*args: Any, **kwargs: Any) -> Any:
        wants_ours = status.installed and not status.has_loaded_artifact  # That has modules under Triton's keys.
        if not wants_ours and not _any_knob_is_set():
            return original(*args, **kwargs)
        if counterpart != "uncached" and not _is_tritons(sys.modules["triton.runtime.build"]._build):
            _warn_of_unused_knobs()  # A library has replaced `_build`, which Triton's function is about to call.
            return original(*args, **kwargs)
        from knobs.backends.build import drivers

        arguments = signature.bind(*args, **kwargs).arguments
        built = getattr(drivers, counterpart)(arguments)
        if counterpart == "module":
            _taken[arguments["name"]] = functools.partial(original, *args, **kwargs)
        return built

    return route

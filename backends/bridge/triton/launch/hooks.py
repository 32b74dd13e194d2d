"""Skips the work that a launch does for hooks while there are none. That pays for what other patches add to a launch.

Triton 3.4 does the same. Later releases mean to, but test for `None` where they keep an empty chain.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group

group = Group("launch hooks", lost="a launch takes a few percent longer")


@group.replace("triton.knobs:HookChain.__call__", when=triton.has_hook_chains)
def _unless_empty(original: Callable[..., None]) -> Callable[..., None]:
    """Return a `__call__` that does nothing for a chain without hooks."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.calls:
            original(self, *args, **kwargs)

    return __call__


@group.replace("triton.compiler.compiler:CompiledKernel.launch_metadata", ["grid", "stream"], triton.has_hook_chains)
def _unless_unheard(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `launch_metadata` that gives `None` for a loaded kernel while there is no launch hook."""
    settings = triton.settings()
    chain = settings.HookChain

    def launch_metadata(self: triton.CompiledKernel, *args: Any) -> Any:
        runtime = settings.runtime
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        # The original also loads the kernel, which another thread's first launch may not have finished doing.
        if type(enter) is chain is type(leave) and not (enter.calls or leave.calls) and self.function is not None:
            return None
        return original(self, *args)

    return launch_metadata

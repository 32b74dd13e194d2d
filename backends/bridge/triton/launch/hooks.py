"""Skips the work that a launch does for hooks while there are none. That pays for what the other parts add to a launch.

Triton 3.4 does the same. Later releases mean to, but test for `None` where they keep an empty chain.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches


def apply(patches: Patches) -> None:
    theirs = sys.modules["triton.knobs"]
    if (chain := getattr(theirs, "HookChain", None)) is None:
        return

    def unless_unheard(stock: Callable[..., Any]) -> Callable[..., Any]:
        def launch_metadata(self: Any, *args: Any) -> Any:
            runtime = theirs.runtime
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            # Triton's also loads the kernel, which another thread's first launch may not have finished doing.
            if type(enter) is chain is type(leave) and not (enter.calls or leave.calls) and self.function is not None:
                return None
            return stock(self, *args)

        return launch_metadata

    def unless_empty(stock: Callable[..., None]) -> Callable[..., None]:
        def __call__(self: Any, *args: Any, **kwargs: Any) -> None:
            if self.calls:
                stock(self, *args, **kwargs)

        return __call__

    patches.wrap(chain, "__call__", unless_empty)
    kernel = sys.modules["triton.compiler.compiler"].CompiledKernel
    patches.wrap(kernel, "launch_metadata", unless_unheard, params=("grid", "stream", "args"))

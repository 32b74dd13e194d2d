"""Builds a kernel's launcher while the kernel compiles. Before 3.7, Triton builds one for each signature."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import types

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels.compiling import Listener, current
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import build

_launching = contextvars.ContextVar("knobs.launching", default=0)  # the id of the function that is to be launched
_begun: set[str] = set()  # the signatures whose launcher is built, or being built

group = Group("early launchers", lost="a launcher is built only after its kernel", stage=Stage.INSTALLED)


@group.setup
def _listen(changes: Changes) -> None:
    changes.listen(_BuildsTheLauncher)
    changes.on_undo(_begun.clear)


def note_compile(function: triton.JITFunction, is_warmup: bool) -> None:
    """Note that this thread is about to compile `function`, and whether a launch will follow."""
    _launching.set(0 if is_warmup else id(getattr(function, "_knobs_original", function)))


class _BuildsTheLauncher(Listener):
    """Builds the launcher of a new signature in a thread, while a kernel that will be launched compiles.

    The end of the compile waits for that thread.
    """

    _thread: threading.Thread | None = None

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        if compiles and id(getattr(self.call.src, "fn", None)) == _launching.get() and build.impl is None:
            with contextlib.suppress(RuntimeError):  # There may be no driver, or the process may have no more threads.
                self._begin(self.call.src)

    def _begin(self, src: triton.Source) -> None:
        launcher = getattr(triton.driver(), "launcher_cls", None)
        signature = repr(list(src.signature.values()))
        # The launcher for a descriptor depends on what the compile makes of it.
        if (
            signature in _begun
            or "tensordesc" in signature
            or not triton.builds_a_launcher_for_each_signature(launcher)
        ):
            return
        _begun.add(signature)
        thread = threading.Thread(target=contextvars.copy_context().run, args=(self._build, launcher, FrozenKnobs()))
        thread.name = "knobs"
        thread.start()
        self._thread = thread

    def _build(self, launcher: type, knobs: FrozenKnobs) -> None:
        """Fill the cache with the launcher's module. What it then lacks of the kernel's metadata does not matter."""
        current.set(None)
        with contextlib.suppress(Exception), knobs:  # The launch reports a fault.
            launcher(self.call.src, types.SimpleNamespace(warp_size=self.call.target.warp_size))

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        _launching.set(0)
        if self._thread is not None:
            self._thread.join()

"""ptxas and the other programs that Triton starts to compile get no secret knob in their environment."""

from __future__ import annotations

import functools
import subprocess
import sys
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.core.secret_variables import environment_without_secrets

_MODULES = ("triton.backends.nvidia.compiler", "triton.backends.amd.compiler", "triton.runtime.build")


class _Subprocess:
    """Stands for the module `subprocess`."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(subprocess, name)
        if name not in ("run", "call", "check_call", "check_output"):
            return found
        return functools.partial(found, env=environment_without_secrets())


def apply(patches: Patches) -> None:
    def replace(name: str, later: Patches) -> None:
        if getattr(sys.modules[name], "subprocess", None) is subprocess:
            later.set(sys.modules[name], "subprocess", _Subprocess())

    for name in _MODULES:
        patches.when_imported(name, functools.partial(replace, name))

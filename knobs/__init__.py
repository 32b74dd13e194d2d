"""Typed settings, a safe compile cache and a backend builder for unmodified Triton.

PYTEST_DONT_REWRITE, or pytest warns in a process that imported this package before it started.
"""

from __future__ import annotations

import sys as _sys

from knobs.core import environ as _environ
from knobs.core import package as _package
from knobs.core import registry as _registry
from knobs.core import state as _state
from knobs.core.blocks import local, refresh_knobs, scope
from knobs.core.descriptor import env_base, env_opt_base
from knobs.core.environ import getenv, setenv, toenv
from knobs.core.errors import KnobError, KnobWarning
from knobs.core.hooks import HookChain, env_hook
from knobs.core.kinds import (
    env_bool,
    env_choice,
    env_class,
    env_float,
    env_int,
    env_list,
    env_opt_bool,
    env_opt_int,
    env_opt_str,
    env_secret,
    env_str,
    env_str_callable_default,
    getenv_bool,
)
from knobs.core.lean import TYPE_CHECKING
from knobs.core.namespace import base_knobs
from knobs.core.registry import register
from knobs.core.slots import Env, env

__version__ = "0.3.0"

# The names that load on first use, beside the namespaces and the hooks' types. Type checkers read the imports below.
_LAZY = {
    "install": "knobs.backends.bridge",
    "uninstall": "knobs.backends.bridge",
    "fingerprint": "knobs.backends.kernels.snapshot",
    "explain": "knobs.core.explaining",
    "for_kernels": "knobs.core.rules",
    **dict.fromkeys(("env_opt_path", "env_path", "env_path_list"), "knobs.core.paths"),
    **dict.fromkeys(("env_duration", "env_opt_duration", "env_opt_size", "env_size"), "knobs.core.quantities"),
    "env_typed": "knobs.core.typed",
    "env_nvidia_tool": "knobs.namespaces.inputs",
    "NvidiaTool": "knobs.namespaces.tools",
    "load": "knobs.sources.files",
    "to_model": "knobs.sources.models",
    "reference": "knobs.sources.reference",
    "from_settings": "knobs.sources.settings_namespace",
}

if TYPE_CHECKING:
    from knobs.backends.bridge import install, uninstall
    from knobs.backends.kernels.snapshot import fingerprint
    from knobs.core.explaining import explain
    from knobs.core.paths import env_opt_path, env_path, env_path_list
    from knobs.core.quantities import env_duration, env_opt_duration, env_opt_size, env_size
    from knobs.core.rules import for_kernels
    from knobs.core.typed import env_typed
    from knobs.namespaces import *
    from knobs.namespaces.inputs import env_nvidia_tool
    from knobs.namespaces.protocols import *
    from knobs.namespaces.tools import NvidiaTool
    from knobs.sources.files import load
    from knobs.sources.models import to_model
    from knobs.sources.reference import reference
    from knobs.sources.settings_namespace import from_settings
else:

    def __getattr__(name):
        from importlib import import_module

        if name == "backends":
            return import_module("knobs.backends")
        if _package.is_free(name):
            _registry.discover(only=name)
            if name in _registry.registered:
                return _registry.registered[name]
        if name not in __all__:
            raise AttributeError(f"module 'knobs' has no attribute {name!r}")
        module = _LAZY.get(name, "knobs.namespaces.protocols" if name[0].isupper() else "knobs.namespaces")
        return globals().setdefault(name, getattr(import_module(module), name))

    def __dir__():
        return sorted({*globals(), *__all__})


propagate_env: bool = True
"""Assign `False` to stop mirroring writes into the environment."""


def _attach() -> None:
    """Attach the bridge to Triton. This runs once, at the first use of a knob that Triton depends on."""
    from knobs.backends import bridge

    bridge.attach()
    with _state.lock:
        if _attach in _state.before_use:
            _state.before_use.remove(_attach)


_registry.load_builtin = lambda: __import__("knobs.namespaces")
_registry.after_register = _package.expose
_environ.propagating = lambda: propagate_env
_state.before_use.append(_attach)
_sys.modules[__name__].__class__ = _package.Package

__all__ = [
    "AutotuneListener",
    "BuildImpl",
    "CompilationListener",
    "CompileTimes",
    "Env",
    "HookChain",
    "InitHandleHook",
    "JITHook",
    "JITHookCompileInfo",
    "KernelAttr",
    "KnobError",
    "KnobWarning",
    "LaunchHook",
    "NvidiaTool",
    "PipelineStagesHook",
    "amd",
    "amd_knobs",
    "autotuning",
    "autotuning_knobs",
    "base_knobs",
    "build",
    "build_knobs",
    "cache",
    "cache_knobs",
    "compilation",
    "compilation_knobs",
    "cpu",
    "cpu_knobs",
    "env",
    "env_base",
    "env_bool",
    "env_choice",
    "env_class",
    "env_duration",
    "env_float",
    "env_hook",
    "env_int",
    "env_list",
    "env_nvidia_tool",
    "env_opt_base",
    "env_opt_bool",
    "env_opt_duration",
    "env_opt_int",
    "env_opt_path",
    "env_opt_size",
    "env_opt_str",
    "env_path",
    "env_path_list",
    "env_secret",
    "env_size",
    "env_str",
    "env_str_callable_default",
    "env_typed",
    "explain",
    "fingerprint",
    "for_kernels",
    "from_settings",
    "getenv",
    "getenv_bool",
    "install",
    "language",
    "language_knobs",
    "load",
    "local",
    "nvidia",
    "nvidia_knobs",
    "propagate_env",
    "proton",
    "proton_knobs",
    "redis",
    "redis_knobs",
    "reference",
    "refresh_knobs",
    "register",
    "runtime",
    "runtime_knobs",
    "scope",
    "setenv",
    "to_model",
    "toenv",
    "uninstall",
]

"""The configuration that this thread is in: its device model, Triton, knobs and tag."""

from __future__ import annotations

import functools
import hashlib
import platform
from contextlib import suppress
from typing import Any

from knobs.backends.autotune.results import Configuration, digest
from knobs.backends.bridge.inductor import inductors_own
from knobs.core import keys, state
from knobs.core.errors import KnobError
from knobs.namespaces import autotuning


def current() -> Configuration:
    knobs = fingerprint()
    try:
        from triton.runtime import driver

        device = device_model(driver.active)
    except KnobError:
        raise
    except (ImportError, RuntimeError) as error:
        raise KnobError(
            f"Autotune results belong to a device model, and Triton finds no device ({error}). Run this where the "
            "kernels run; without a GPU, set runtime.backend = 'cpu'."
        ) from error
    return Configuration(device, _triton(), knobs, autotuning.tag)


def fingerprint() -> str:
    """The start of `knobs.fingerprint()`, as it would be without the tools that Inductor selects.

    It does that at its first compile, which would part a program's results from those before and from other ranks'.
    """
    state.using()
    chosen = [(slot.name, text) for slot, text in keys.ingredients().items() if not inductors_own(slot)]
    return digest(sorted(chosen))[:32]


def device_model(active: Any) -> str:
    """The model of the driver's current device. An architecture alone will not do: an H100 and an H200 share one."""
    target = active.get_current_target()
    name = _processor() if target.backend == "cpu" else _gpu(active, active.get_current_device())
    return f"{name} ({target.backend} {target.arch})".lstrip()


def has_one_model(active: Any) -> bool:
    """Whether it makes no difference which of the driver's devices is the current one."""
    if active.get_current_target().backend == "cpu":
        return True
    try:
        return len({_gpu(active, device) for device in range(active.get_device_interface().device_count())}) == 1
    except (AttributeError, ImportError):
        return False


def _gpu(active: Any, device: object) -> str:
    """The count of multiprocessors tells the partitions of one card apart."""
    with suppress(AttributeError, ImportError):
        found = active.get_device_interface().get_device_properties(device)
        return f"{found.name}, {found.multi_processor_count} SMs"
    with suppress(AttributeError):  # a driver that does without torch
        return ", ".join(f"{name}={value}" for name, value in active.utils.get_device_properties(device).items())
    return ""


@functools.cache
def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            label, _, text = line.partition(":")
            if label.strip() in ("model name", "CPU part", "cpu", "uarch"):
                return text.strip()
    return platform.machine()


@functools.cache
def _triton() -> str:
    """Forks and nightly builds share version numbers, so Triton's digest of its own files is part of its name."""
    import triton
    from triton.compiler import compiler
    from triton.runtime import cache

    key = (cache if hasattr(cache, "triton_key") else compiler).triton_key()
    return f"{triton.__version__} {hashlib.sha256(key.encode()).hexdigest()[:16]}"

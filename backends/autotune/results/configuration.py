"""The configuration that this thread is in: its device model, Triton, knobs and tag."""

from __future__ import annotations

import platform
from contextlib import suppress

from knobs.backends.adapters import triton
from knobs.backends.autotune.results.model import Configuration, describe, described
from knobs.backends.kernels import identity, processor
from knobs.backends.kernels.key import HOOK, Key, Use
from knobs.backends.kernels.snapshot import Snapshot, chosen_by_inductor
from knobs.core import state
from knobs.core.errors import KnobError
from knobs.namespaces import autotuning, release


def current() -> Configuration:
    state.using()
    try:
        active = triton.driver()
        device = device_model(active)
    except KnobError:
        raise
    except (ImportError, RuntimeError) as error:
        raise KnobError(
            f"Autotune results belong to a device model, and Triton finds no device ({error}). Run this where the "
            "kernels run; without a GPU, set runtime.backend = 'cpu'."
        ) from error
    return Configuration(device, _triton(), fingerprint(Snapshot(active.get_current_target().backend)), autotuning.tag)


def fingerprint(snapshot: Snapshot) -> str:
    """Return a digest of the knobs that change a binary or its speed."""
    return describe(_settings(snapshot))


def as_first_released(configuration: Configuration) -> Configuration:
    """Return the configuration under which knobs 0.1 stored the same results.

    That release also counted the other backends' knobs and the knobs that only dump, and not the C compiler.
    """
    settings = {name: text for name, text in described[configuration.knobs].items() if name != "build.cc"}
    of_all_backends = {each.name: each.text for each in Snapshot().key if not chosen_by_inductor(each.source.slot)}
    return configuration._replace(knobs=describe(of_all_backends | settings))


def _settings(snapshot: Snapshot) -> dict[str, str]:
    """Return the key's items for tuning. Two of them are spelt as stored results have them."""
    found = {item.name: item.text for item in Key(snapshot).select(Use.TUNING)}
    files = found.pop("the file in ptx_options", None)
    if files:
        found["nvidia.ptxas_options"] += f" ({files})"
    if HOOK in found:
        found[HOOK] = found[HOOK][:12]
    return found


def _triton() -> str:
    return f"{release.full_version()} {identity.digest(triton.own_key(), 16)}"


def device_model(active: triton.Driver) -> str:
    """Return the model of the driver's current device.

    An architecture alone will not do: an H100 and an H200 share one.
    """
    target = active.get_current_target()
    name = _processor() if target.backend == "cpu" else _gpu(active, active.get_current_device())
    return f"{name} ({target.backend} {target.arch})".lstrip()


def has_one_model(active: triton.Driver) -> bool:
    """Return whether it makes no difference which of the driver's devices is the current one."""
    if active.get_current_target().backend == "cpu":
        return True
    try:
        return len({_gpu(active, device) for device in range(active.get_device_interface().device_count())}) == 1
    except (AttributeError, ImportError):
        return False


def _gpu(active: triton.Driver, device: object) -> str:
    """Return a GPU's model, with its count of multiprocessors, which tells the partitions of one card apart."""
    with suppress(AttributeError, ImportError):
        found = active.get_device_interface().get_device_properties(device)
        return f"{found.name}, {found.multi_processor_count} SMs"
    with suppress(AttributeError):  # a driver that does without torch
        return ", ".join(f"{name}={value}" for name, value in active.utils.get_device_properties(device).items())
    return ""


def _processor() -> str:
    return processor.field("model name", "CPU part", "cpu", "uarch") or platform.machine()

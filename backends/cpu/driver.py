"""Presents the CPU to Triton as a device: its driver, properties and timing events."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import torch, triton
from knobs.backends.cpu import launch
from knobs.backends.cpu.compiler import make_target
from knobs.namespaces import cpu

DEVICE = "cpu"  # The key of a kernel's `device_caches`, which must differ from every GPU's number.
_NO_LIMIT = 2**31 - 1


class Utils:
    """Loads kernels and describes the device. `displaced` is the GPU's driver that was active before, if any."""

    def __init__(self, displaced: Any) -> None:
        self._displaced = displaced

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple[int, int, int, int, int]:
        """Load a kernel. Return its module, function, registers, spills and the most threads in a block.

        The count of registers is 1, since callers divide by it.
        """
        function = launch.load(name, binary)
        return function, function, 1, 0, _NO_LIMIT

    def unload_module(self, module: Any) -> None:
        """Unload a module of the displaced driver. The CPU's own kernels are never unloaded."""
        if self._displaced is not None:
            self._displaced.utils.unload_module(module)

    def get_device_properties(self, device: Any = DEVICE) -> dict[str, int]:
        """Return the CPU's properties in a GPU's terms. Each thread counts as a multiprocessor."""
        return {
            "multiprocessor_count": cpu.threads or launch.usable_cores(),
            "max_shared_mem": 2**16,
            "max_num_regs": 2**6,
            "warpSize": 1,
        }

    def set_printf_fifo_size(self, size: int) -> None:
        """Do nothing: `tl.device_print` has no buffer to overflow here."""


class Event:
    """Stands in for `torch.cuda.Event`. It reads the clock, since a launch has ended when it returns."""

    def __init__(self, enable_timing: bool = True) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: Event) -> float:
        return (end._seconds - self._seconds) * 1000


class DeviceInterface:
    """Stands in for the part of `torch.cuda` that `triton.testing` uses."""

    Event = Event

    @staticmethod
    def synchronize(device: Any = None) -> None:
        pass

    @staticmethod
    def current_device() -> str:
        return DEVICE


class CPUDriver(triton.backends().driver.DriverBase):  # type: ignore[misc]
    """The driver that Triton uses while `runtime.backend` is "cpu"."""

    launcher_cls = staticmethod(launch.make_launcher)

    def __init__(self, displaced: Any = None) -> None:
        self.utils = Utils(displaced)

    @staticmethod
    def is_active() -> bool:
        return getattr(triton.backends().backends.get("cpu"), "driver", None) is CPUDriver

    def get_current_device(self) -> str:
        return DEVICE

    def set_current_device(self, device: Any) -> None:
        pass

    def get_current_stream(self, device: Any = DEVICE) -> int:
        return 0

    def get_current_target(self) -> Any:
        return make_target()

    def get_active_torch_device(self) -> Any:
        return torch.package().device("cpu")

    def get_device_interface(self) -> type[DeviceInterface]:
        return DeviceInterface

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.default_benchmark()

    def get_empty_cache_for_benchmark(self) -> None:
        """Return no buffer, so that kernels are timed with warm caches. To empty those would outlast most kernels."""

    def clear_cache(self, cache: None) -> None:
        pass

    def map_python_to_cpp_type(self, ty: str) -> str:
        if ty.startswith("*"):
            return "void *"
        if ty.startswith(("i", "u")):
            return f"{'uint' if ty[0] == 'u' else 'int'}{max(int(ty[1:]), 8)}_t"
        return "double"

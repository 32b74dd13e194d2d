"""The driver half of the backend, as Triton sees it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import torch, triton
from knobs.backends.cpu import launch
from knobs.backends.cpu.compiler import make_target
from knobs.namespaces import cpu

DEVICE = "cpu"  # The key of a kernel's `device_caches`, which must differ from every GPU's number.
_PLENTY = 2**31 - 1


class Utils:
    def __init__(self, displaced: Any) -> None:
        self._displaced = displaced

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple[int, int, int, int, int]:
        """The module, the function, registers (callers divide by them), spills, and the most threads a block."""
        function = launch.load(name, binary)
        return function, function, 1, 0, _PLENTY

    def unload_module(self, module: Any) -> None:
        """Our kernels never ask, so this is a GPU's, loaded before we took over."""
        if self._displaced is not None:
            self._displaced.utils.unload_module(module)

    def get_device_properties(self, device: Any = DEVICE) -> dict[str, int]:
        return {
            "multiprocessor_count": cpu.threads or launch.usable_cores(),
            "max_shared_mem": 2**16,
            "max_num_regs": 2**6,
            "warpSize": 1,
        }

    def set_printf_fifo_size(self, size: int) -> None:
        """`tl.device_print` has no buffer to overflow here."""


class Event:
    """A launch has ended when it returns, so an event is a reading of the clock."""

    def __init__(self, enable_timing: bool = True) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: Event) -> float:
        return (end._seconds - self._seconds) * 1000


class DeviceInterface:
    """The part of `torch.cuda` that `triton.testing` uses."""

    Event = Event

    @staticmethod
    def synchronize(device: Any = None) -> None:
        pass

    @staticmethod
    def current_device() -> str:
        return DEVICE


class CPUDriver(triton.backends().driver.DriverBase):  # type: ignore[misc]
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
        """Kernels are timed with warm caches: to empty a shared last level would take longer than most of them."""

    def clear_cache(self, cache: None) -> None:
        pass

    def map_python_to_cpp_type(self, ty: str) -> str:
        if ty.startswith("*"):
            return "void *"
        if ty.startswith(("i", "u")):
            return f"{'uint' if ty[0] == 'u' else 'int'}{max(int(ty[1:]), 8)}_t"
        return "double"

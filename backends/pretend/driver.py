"""The driver of a pretended card. Triton's own checks of a kernel get the card's limits, and launches go to the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from knobs.backends.adapters import torch, triton
from knobs.backends.kernels import resources
from knobs.backends.kernels.cards import Card
from knobs.backends.pretend import compiles, pretence
from knobs.backends.pretend.errors import CannotPretend
from knobs.backends.pretend.torch import places
from knobs.backends.workers.absent_device import AbsentDevice
from knobs.namespaces import runtime

_MAX_GRID = 65535  # on NVIDIA's cards, along the second and third axes

is_dry = ContextVar("knobs.dry_launch", default=False)
"""Whether a launch only shows that its kernel loads."""


class _Handle(int):
    """Stands for the address of a loaded kernel."""


class Utils:
    """Triton's `driver.utils`. `displaced` is the driver that was active before, if one was."""

    def __init__(self, card: Card, displaced: Any) -> None:
        self._card, self._displaced = card, displaced

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[int, int, int, int, int]:
        """Return the module, the function, the registers, the spills and the most threads of a program."""
        used = resources.of_kernel({"cubin" if self._card.backend == "cuda" else "hsaco": binary}, shared)
        return _Handle(1), _Handle(1), used.registers or 1, used.spills or 0, self._card.most_threads(used.registers)

    def unload_module(self, module: int) -> None:
        if self._displaced is not None and not isinstance(module, _Handle):
            self._displaced.utils.unload_module(module)

    def get_device_properties(self, device: object = 0) -> dict[str, Any]:
        card = self._card
        of_amd = {"arch": card.target, "max_threads_per_sm": card.threads_per_multiprocessor}
        return {
            "max_shared_mem": card.shared_memory,
            "max_num_regs": card.registers,
            "multiprocessor_count": card.multiprocessors,
            "warpSize": card.warp_size,
            "sm_clock_rate": card.clock_khz,
            "mem_clock_rate": card.memory_clock_khz,
            "mem_bus_width": card.memory_bus_bits,
            **(of_amd if card.backend == "hip" else {}),
        }

    def set_printf_fifo_size(self, size: int) -> None:
        pass


class Driver(AbsentDevice):
    def __init__(self, card: Card, displaced: Any) -> None:
        super().__init__(card.target)
        self.utils = Utils(card, displaced)
        self.launcher_cls = Launcher
        self._card = card

    @staticmethod
    def is_active() -> bool:
        return pretence.current is not None

    def set_current_device(self, device: object) -> None:
        places.means_the_card(device)

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return self._card.capability

    def get_device_interface(self) -> Any:
        return torch.package().cuda

    def get_benchmarker(self) -> Any:
        return triton.default_benchmark()

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        pass


class Launcher:
    """Launches one kernel. It refuses what the card's launcher would, and runs the front end's output on the CPU."""

    def __init__(self, src: triton.Source, metadata: Any) -> None:
        self._src, self._metadata = src, metadata
        self._run: Callable[..., None] | None = None
        self._refusal = ""

    def __call__(self, x: int, y: int, z: int, stream: int, function: int, packed: Any, *more: Any) -> None:
        description, enter_hook, exit_hook, *arguments = more
        card = pretence.card()
        if is_dry.get():
            return
        self._ask_for_scratch_memory(x * y * z, stream)
        self._check_pointers(arguments)
        if enter_hook is not None:
            enter_hook(description)
        if card.backend == "cuda" and x * y * z > 0 and max(y, z) > _MAX_GRID:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        if x * y * z > 0 and not runtime.skip_launches:
            run = self._runnable()
            with places.as_they_are():
                run(x, y, z, *arguments)
        if exit_hook is not None:
            exit_hook(description)

    def _ask_for_scratch_memory(self, programs: int, stream: int) -> None:
        """Call the program's allocator as the card's launcher would. Triton's own one raises."""
        metadata = self._metadata
        size = getattr(metadata, "global_scratch_size", 0)
        if size:
            triton.allocator()(programs * metadata.num_ctas * size, metadata.global_scratch_align, stream)

    def _check_pointers(self, arguments: list[Any]) -> None:
        for position, value in enumerate(_passed(tuple(self._src.signature.values()), tuple(arguments))):
            tensor = value if torch.is_tensor(value) else getattr(value, "base", None)
            if torch.is_tensor(tensor) and not places.is_reachable(tensor):
                raise ValueError(f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)")

    def _runnable(self) -> Callable[..., None]:
        """Return the kernel's code for the CPU, which its first launch builds."""
        from knobs.backends.cpu import UnsupportedError, from_ir

        metadata = self._metadata
        if self._run is None and not self._refusal:
            text = compiles.front_end_output(self._src, metadata.hash)
            try:
                if getattr(metadata, "ir_override", None) or getattr(metadata, "TRITON_KERNEL_OVERRIDE", None):
                    raise UnsupportedError("A file overrides its code, and the CPU would run its Python instead.")
                if text is None or not isinstance(self._src, triton.compiler().ASTSource):
                    raise UnsupportedError("It was not compiled from Python in this process.")
                options = {"debug": bool(metadata.debug), "enable_fp_fusion": metadata.enable_fp_fusion}
                self._run = from_ir.runnable(self._src, text, **options)
            except UnsupportedError as error:
                self._refusal = (
                    f"{metadata.name} compiles and fits the pretended {pretence.card().name}, but cannot run on the "
                    f"CPU. {error}\nRun it on the card, or set runtime.skip_launches if you only need its binary."
                )
        if self._run is None:
            assert pretence.current is not None
            pretence.current.unrun.append(self._refusal)
            raise CannotPretend(self._refusal)
        return self._run


def _passed(kind: Any, value: Any) -> Iterator[Any]:
    """Yield the values in a tuple of arguments that are not compiled in. `kind` has their types."""
    if isinstance(kind, tuple) and isinstance(value, tuple):
        for pair in zip(kind, value, strict=False):
            yield from _passed(*pair)
    elif kind != "constexpr":
        yield value


def benchmark(launch: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
    """Stand in for Triton's benchmarks: call `launch` once, and return one millisecond in the form that was asked."""
    launch()
    count = len(kwargs.get("quantiles") or ())
    return [1.0] * max(count, 1) if count > 1 or kwargs.get("return_mode") == "all" else 1.0

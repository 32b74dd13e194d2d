"""The types of Triton's hooks and of what they are given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

KernelAttr = list[str | int]


@dataclass(frozen=True)
class CompileTimes:
    """How long each step of one compile took, in microseconds."""

    ir_initialization: int
    lowering_stages: list[tuple[str, int]]
    store_results: int

    @property
    def total_lowering(self) -> int:
        return sum(duration for _, duration in self.lowering_stages)

    @property
    def total(self) -> int:
        return self.ir_initialization + self.total_lowering + self.store_results


class CompilationListener(Protocol):
    """Told of each `triton.compile`, hit or miss."""

    def __call__(
        self,
        *,
        src: Any,
        metadata: dict[str, Any],
        metadata_group: dict[str, str],
        times: CompileTimes,
        cache_hit: bool,
    ) -> None: ...


class AutotuneListener(Protocol):
    """Told of each choice that the autotuner makes."""

    def __call__(
        self,
        *,
        fn: Any,
        key: tuple[Any, ...],
        best_config: Any,
        configs_timings: dict[Any, list[float]],
        duration: float | None,
        cache_hit: bool,
    ) -> None: ...


class BuildImpl(Protocol):
    """Builds the C file `src` and returns the path of the shared object."""

    def __call__(
        self,
        name: str,
        src: str,
        srcdir: str,
        library_dirs: list[str],
        include_dirs: list[str],
        libraries: list[str],
        /,
    ) -> str: ...


class LaunchHook(Protocol):
    """Called around a launch. `metadata.get()` is a dict with the kernel's name."""

    def __call__(self, metadata: Any, /) -> None: ...


class InitHandleHook(Protocol):
    """Called around loading a binary onto the device, and before unloading it."""

    def __call__(self, module: Any, function: Any, name: str, metadata_group: dict[str, str], hash: str, /) -> None: ...


class JITHookCompileInfo(TypedDict):
    """The `compile` argument of a `JITHook`."""

    key: str
    signature: dict[Any, str]
    device: int
    constants: Any
    num_warps: int
    num_ctas: int
    num_stages: int
    enable_fp_fusion: bool
    launch_cooperative_grid: bool
    extern_libs: tuple[tuple[str, str], ...]
    configs: list[dict[tuple[int, ...], list[KernelAttr]]]
    specialization_data: str
    is_warmup: bool


class JITHook(Protocol):
    """Called when a `@triton.jit` function needs a variant that it does not hold in memory."""

    def __call__(
        self,
        *,
        key: str,
        repr: str,
        fn: Any,
        compile: JITHookCompileInfo,
        is_manual_warmup: bool,
        already_compiled: bool,
    ) -> bool | None: ...


class PipelineStagesHook(Protocol):
    """May change a backend's stages. From Triton 3.7 it is also called without arguments, for a key and its hash."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

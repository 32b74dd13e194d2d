"""Presents the CPU backend's compiler to Triton: its options, and the stages `ttir`, `c` and `so`."""

from __future__ import annotations

import dataclasses
import hashlib
import platform
from collections.abc import Callable
from types import ModuleType
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.cpu import toolchain
from knobs.backends.cpu.errors import UnsupportedError
from knobs.backends.kernels import compiling
from knobs.core.errors import KnobValueError
from knobs.namespaces import cpu


@dataclasses.dataclass(frozen=True)
class CPUOptions:
    """The options of one compile. They are also the keywords that a launch accepts."""

    arch: str = "native"
    opt_level: int = 2
    fast_math: bool = False
    check_bounds: bool | None = None
    enable_fp_fusion: bool = True
    debug: bool = False
    sanitize_overflow: bool = True
    ir_override: str | None = None

    # What Triton's front end asks every backend. Every precision of `tl.dot` is computed in full.
    backend_name: str = "cpu"
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 0

    # Accepted so that a kernel written for a GPU runs as it is. They change nothing here.
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    warp_size: int = 1
    cluster_dims: tuple[int, ...] = (1, 1, 1)
    maxnreg: int | None = None
    launch_pdl: bool = False
    launch_cooperative_grid: bool = False
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1
    extern_libs: tuple[tuple[str, str], ...] = ()
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False

    def hash(self) -> str:
        """Return a digest of the options and of the toolchain for their processor."""
        return hashlib.sha256(f"{self}-{toolchain.identity(self.arch)}".encode()).hexdigest()


def make_target(arch: str | None = None) -> Any:
    """Return a target for a processor. Without `arch`, it leaves the choice of processor to `cpu.arch`."""
    return triton.make_target("cpu", arch or platform.machine(), 1)


class CPUBackend(triton.backends().compiler.BaseBackend):  # type: ignore[misc]
    """The compiler that Triton uses for a CPU target."""

    supports_tensor_descriptors = True
    #: The toolchain's state when `hash` was last called.
    _state_in_key: tuple[str, object] | None = None

    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == "cpu")

    @property
    def binary_ext(self) -> str:
        """The name of the last stage: `so`, or under `store_binary_only` one that Triton still stores."""
        # Told to store only binaries, Triton keeps two extensions. One of them is for ELF shared objects like ours.
        return "hsaco" if triton.settings().compilation.store_binary_only else "so"

    @property
    def arch(self) -> str:
        """The processor to compile for: the one that the target names, or else `cpu.arch`."""
        return cpu.arch if self.target.arch in ("", None, platform.machine()) else str(self.target.arch)

    def hash(self) -> str:
        """Return the backend's part of a kernel's key: the toolchain and the `cpu` knobs."""
        settings = (self.arch, cpu.opt_level, cpu.fast_math, cpu.check_bounds, self.binary_ext)
        self._state_in_key = toolchain.state(self.arch)
        return f"{self._state_in_key[0]}-{settings}"

    def parse_options(self, options: dict[str, Any]) -> CPUOptions:
        """Return the options of a compile, with the knobs as defaults. Raise for one that cannot be honoured."""
        chosen = {
            "arch": self.arch,
            "opt_level": cpu.opt_level,
            "fast_math": cpu.fast_math,
            "check_bounds": cpu.check_bounds,
            "enable_fp_fusion": triton.settings().language.default_fp_fusion,
        }
        for field in dataclasses.fields(CPUOptions):
            value = options.get(field.name)
            if value is not None:
                chosen[field.name] = tuple(value) if isinstance(value, list) else value
        if getattr(triton.settings().language, "force_disable_fp_fusion", False):
            chosen["enable_fp_fusion"] = False
        chosen["extern_libs"] = ()
        if chosen["check_bounds"] not in (None, False, True):
            raise KnobValueError(
                f"The launch option check_bounds={chosen['check_bounds']!r} is not a boolean. Give True or False, or "
                "leave it out to follow cpu.check_bounds."
            )
        if chosen.get("launch_cooperative_grid"):
            raise UnsupportedError(
                "The CPU backend cannot honour launch_cooperative_grid=True: it runs only as many programs at once "
                "as it has threads. Split the kernel into two launches where it waits for the whole grid."
            )
        mode = chosen.get("instrumentation_mode")
        if mode:
            raise KnobValueError(
                f"compilation.instrumentation_mode={mode!r} instruments GPU code, and the CPU backend cannot apply it. "
                "Unset it (TRITON_INSTRUMENTATION_MODE); cpu.check_bounds checks memory accesses here."
            )
        return CPUOptions(**chosen)

    def pack_metadata(self, metadata: Any) -> tuple[int, ...]:
        return (metadata.num_warps, metadata.num_ctas, metadata.shared)

    def get_codegen_implementation(self, options: CPUOptions) -> dict[str, Callable[..., Any]]:
        return {"min_dot_size": lambda left, right: (1, 1, 1)}

    def get_module_map(self) -> dict[str, ModuleType]:
        """Return the module that stands for `libdevice`. `emit.libdevice` has the C for its functions."""
        return {"triton.language.extra.libdevice": triton.cuda_libdevice()}

    def load_dialects(self, context: Any) -> None:
        """Load nothing: the backend needs only Triton's own dialects."""

    def add_stages(self, stages: dict[str, Any], options: CPUOptions, language: Any = None) -> None:
        """Add the stages `ttir`, `c` and `so`, and call the stages hook. Raises `UnsupportedError` for Gluon."""
        refuse_gluon(language)
        stages["ttir"] = lambda module, metadata: make_ttir(module)
        stages["c"] = lambda module, metadata: make_c(module, metadata, options)
        stages[self.binary_ext] = lambda source, metadata: self._make_binary(source, options)
        hook = getattr(triton.settings().runtime, "add_stages_inspection_hook", None)
        if hook:
            hook(self, stages, options, language, None)

    def _make_binary(self, source: str, options: CPUOptions) -> bytes:
        """Compile a kernel's C. If the toolchain has changed since the key was made, mark the compile as outdated."""
        binary = toolchain.compile_kernel(source, options)
        call = compiling.current.get()
        if call is not None and self._state_in_key not in (None, toolchain.state(self.arch)):
            call.outdated = True
        return binary


def refuse_gluon(language: Any) -> None:
    """Raise `UnsupportedError` unless a kernel's language is Triton's own."""
    if getattr(language, "name", "TRITON") != "TRITON":
        raise UnsupportedError("The CPU backend does not compile Gluon, which describes a GPU's own layouts.")


def make_ttir(module: Any) -> Any:
    """Run Triton's own passes on the front end's module, and return it."""
    from knobs.backends.cpu.parse import PASSES

    manager = triton.native().ir.pass_manager(module.context)
    manager.enable_debug()
    for path in PASSES:
        group, name = path.split(".")
        add_pass = getattr(getattr(triton.native().passes, group), name, None)
        if add_pass:
            add_pass(manager)
    try:
        manager.run(module, "make_ttir")
    except TypeError:  # Before Triton 3.6, a pipeline has no name.
        manager.run(module)
    return module


def make_c(module: Any, metadata: dict[str, Any], options: CPUOptions) -> str:
    """Return the C for a module that `make_ttir` has lowered, and add what a launcher needs to `metadata`."""
    from knobs.backends.cpu import parse, simplify
    from knobs.backends.cpu.emit import fuse
    from knobs.backends.cpu.emit.bounds import Bounds, Checks
    from knobs.backends.cpu.emit.kernel import emit, may_wait

    kernel = simplify.simplify(parse.read(module))
    metadata["name"] = kernel.text("sym_name")
    metadata["source_file"] = kernel.location.file
    metadata["may_wait"] = may_wait(kernel)
    metadata["shared"] = 1  # There is no shared memory, but callers divide by this.
    return emit(kernel, fuse.TilePlan(kernel), Bounds(kernel, Checks(options.check_bounds)))

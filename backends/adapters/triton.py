"""Holds all that knobs knows of Triton's insides: its types, where its parts are, and what each release can do.

Importing this module does not import Triton; calling an accessor does. A capability looks at what is there wherever
that can tell, since forks and nightly builds share version numbers.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from knobs.namespaces import release

INTERPRETER = "triton.runtime.interpreter"
_WHICH = ("which", "LOAD_CONST")  # the bytecode of `shutil.which("...")`

# Types. They list what we use, and exist only for the type checker. A name with `_knobs_` is one that we add.

if TYPE_CHECKING:

    class Target(Protocol):
        backend: str
        arch: Any
        warp_size: int

        def __hash__(self) -> int: ...

    class Parameter(Protocol):
        name: str
        default: Any
        is_constexpr: bool
        annotation_type: str

    class JITFunction(Protocol):
        """A function that is decorated with `@triton.jit`."""

        __name__: str
        fn: types.FunctionType
        src: str
        hash: str | None
        cache_key: str
        starting_line_number: int
        signature: inspect.Signature
        arg_names: list[str]
        params: list[Parameter]
        debug: bool | None
        pre_run_hooks: list[Callable[..., object]]
        used_global_vals: dict[tuple[str, int], tuple[Any, dict[str, Any]]]
        device_caches: MutableMapping[Any, tuple[Any, ...]]
        create_binder: Callable[[], tuple[Any, ...]]
        ASTSource: Callable[..., Source]
        compile: Callable[..., CompiledKernel]
        run: Callable[..., CompiledKernel | None]
        warmup: Callable[..., CompiledKernel]
        _call_hook: Callable[..., bool | None]
        _knobs_memory: dict[str, Any]
        _knobs_plan: Any

    class Config(Protocol):
        """One candidate of an autotuned kernel."""

        kwargs: dict[str, Any]
        num_warps: int
        num_stages: int
        pre_hook: Callable[[dict[str, Any]], object] | None

        def all_kwargs(self) -> dict[str, Any]: ...

    class Autotuner(Protocol):
        """A kernel that is decorated with `@triton.autotune`."""

        fn: Any
        base_fn: types.FunctionType
        arg_names: list[str]
        configs: list[Config]
        keys: list[str]
        cache: Any
        nargs: dict[str, Any] | None
        best_config: Config
        configs_timings: dict[Config, Any]
        bench_time: float
        reset_to_zero: list[str]
        restore_value: list[str]
        user_defined_pre_hook: bool
        user_defined_post_hook: bool
        pre_hook: Callable[..., object]
        post_hook: Callable[..., object]
        do_bench: Callable[..., Any]
        prune_configs: Callable[[dict[str, Any]], list[Config]]
        check_disk_cache: Callable[..., bool]
        _bench: Callable[..., Any]
        _knobs_asked: bool
        _knobs_has_own_cache: bool
        _knobs_family: Any
        _knobs_picks: dict[str, Any]

    class Source(Protocol):
        """An `ASTSource`: one variant of a function, before it is compiled."""

        fn: JITFunction
        name: str
        ext: str
        language: Any
        signature: dict[str, Any]
        constants: dict[tuple[int, ...], Any]
        attrs: dict[tuple[int, ...], Any]
        make_ir: Callable[..., Any]

        def hash(self) -> str: ...

        def parse_options(self) -> dict[str, Any]: ...

    class CompiledKernel(Protocol):
        name: str
        hash: str
        src: Source
        metadata: Any
        packed_metadata: Any
        asm: dict[str, Any]
        kernel: bytes
        module: Any
        function: Any
        run: Any
        _init_handles: Callable[[], None]
        _knobs_borrows: bool
        _knobs_identity: str | None
        _knobs_in_vain: int
        _knobs_reads: Any

    class Driver(Protocol):
        utils: Any
        launcher_cls: Callable[[Source, Any], Any]
        get_current_target: Callable[[], Target]
        get_current_device: Callable[[], Any]
        set_current_device: Callable[[Any], None]
        get_device_interface: Callable[[], Any]
        get_benchmarker: Callable[[], Callable[..., Any]]
        get_empty_cache_for_benchmark: Callable[[], Any]
        clear_cache: Callable[[Any], None]


# Modules


def _module(name: str) -> Any:
    return sys.modules.get(name) or import_module(name)


def package() -> Any:
    """Return the module `triton`, and import it if need be."""
    return _module("triton")


def settings() -> Any:
    """Return the module `triton.knobs`."""
    return _module("triton.knobs")


def language() -> Any:
    return _module("triton.language")


def jit() -> Any:
    """Return the module `triton.runtime.jit`, not the decorator."""
    return _module("triton.runtime.jit")


def autotuner() -> Any:
    """Return the module `triton.runtime.autotuner`."""
    return _module("triton.runtime.autotuner")


def compiler() -> Any:
    """Return the module `triton.compiler.compiler`."""
    return _module("triton.compiler.compiler")


def code_generator() -> Any:
    """Return the module of the front end, which Triton imports only at its first compile."""
    return _module("triton.compiler.code_generator")


def native() -> Any:
    """Return the extension module that holds Triton's C++."""
    return _module("triton._C.libtriton")


def cache() -> Any:
    """Return the module `triton.runtime.cache`."""
    return _module("triton.runtime.cache")


def builder() -> Any:
    """Return the module `triton.runtime.build`."""
    return _module("triton.runtime.build")


def errors() -> Any:
    """Return the module `triton.runtime.errors`."""
    return _module("triton.runtime.errors")


def interpreter() -> Any:
    """Return the module of Triton's interpreter."""
    return _module(INTERPRETER)


def backends() -> Any:
    """Return the package whose `backends` are the registered ones, and whose `compiler` and `driver` have the bases."""
    return _module("triton.backends")


def nvidia_compiler() -> Any:
    return _module("triton.backends.nvidia.compiler")


def amd_compiler() -> Any:
    return _module("triton.backends.amd.compiler")


def cuda_libdevice() -> Any:
    return _module("triton.language.extra.cuda.libdevice")


def default_benchmark() -> Callable[..., Any]:
    return _module("triton.testing").do_bench  # type: ignore[no-any-return]


def if_imported(name: str) -> Any:
    """Return a module of Triton's, such as "runtime.interpreter", if the program has imported it; or else `None`."""
    return sys.modules.get(f"triton.{name}".rstrip("."))


def folder() -> str:
    """Return the folder of the `triton` package."""
    return os.path.dirname(os.path.abspath(str(package().__file__)))


# The device


def drivers() -> Any:
    """Return the object whose `active` is the driver. Reading that starts one, or raises `RuntimeError`."""
    return _module("triton.runtime.driver").driver


def driver() -> Driver:
    """Return the active driver. This starts one if there is none yet, and raises `RuntimeError` without a device."""
    return drivers().active  # type: ignore[no-any-return]


def has_default_driver() -> bool:
    """Return whether Triton has already looked for a driver of its own."""
    return vars(drivers()).get("_default") is not None


def forget_device_limits() -> None:
    """Make Triton ask its driver again how much shared memory a device has."""
    getattr(getattr(compiler(), "max_shared_mem", None), "cache_clear", bool)()


def allocator() -> Callable[[int, int, int], Any]:
    """Return the function that `triton.set_allocator` was given, or Triton's own, which raises."""
    held = _module("triton.runtime._allocation")._allocator
    return held.get() if hasattr(held, "get") else held  # type: ignore[no-any-return]


def current_target() -> Target:
    """Return the target of the current device. Like `driver`, this may start a driver or raise."""
    return driver().get_current_target()


def make_target(backend: str, arch: object, warp_size: int) -> Target:
    return backends().compiler.GPUTarget(backend, arch, warp_size)  # type: ignore[no-any-return]


def is_target(value: object) -> bool:
    return isinstance(value, backends().compiler.GPUTarget)


def is_capturing() -> bool:
    """Return whether launches go into a graph now, so that none may be timed or waited for."""
    try:
        device = getattr(driver(), "get_device_interface", object)()
    except RuntimeError:  # There is no device, as under the interpreter.
        return False
    return bool(getattr(device, "is_current_stream_capturing", bool)())


# Kernels


def is_jit(value: object) -> bool:
    """Return whether Triton hashes this value by its source, as it does a `@triton.jit` function."""
    return isinstance(value, getattr(jit(), "JITCallable", jit().JITFunction))


def wrappers_of(kernel: Any) -> Iterator[Any]:
    """Yield a kernel, and then what each of its decorators wraps, down to the `@triton.jit` function."""
    while kernel is not None:
        yield kernel
        kernel = None if isinstance(kernel, jit().JITFunction) else getattr(kernel, "fn", None)


def function_of(kernel: object) -> JITFunction | None:
    """Return the `@triton.jit` function under a kernel's decorators. Under the interpreter there is none."""
    *_, innermost = wrappers_of(kernel)
    return innermost if isinstance(innermost, jit().JITFunction) else None


def default_options(target: Target) -> Mapping[str, Any]:
    """Return the options with which a kernel that passes none is compiled for `target`."""
    return dict(vars(compiler().make_backend(target).parse_options({})))


def rejections() -> tuple[type[Exception], ...]:
    """Return the errors for which Triton's autotuner passes over a candidate."""
    return errors().OutOfResources, errors().PTXASError, _module("triton.compiler.errors").CompileTimeAssertionFailure


def is_compiling_asynchronously() -> bool:
    """Return whether an `AsyncCompileMode` is active."""
    module = if_imported("runtime._async_compile")
    return module is not None and module.active_mode.get() is not None


def own_key() -> str:
    """Return what Triton puts in every key for itself: a digest of its own files."""
    return str((cache() if has_own_key_in_cache() else compiler()).triton_key())


def instrumentation_callbacks() -> dict[tuple[str, Any], Any]:
    """Return what a profiler has registered with the later stages, from Triton 3.9."""
    return dict(getattr(if_imported("_instrumentation"), "_callbacks", {}))


# The later stages


class _Redirected:
    """A view of a module in which the attribute at the end of `path` is `value`."""

    def __init__(self, module: Any, path: list[str], value: object) -> None:
        self._module = module
        name, *rest = path
        setattr(self, name, _Redirected(getattr(module, name), rest, value) if rest else value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def llvm_stage(
    target: Target, options: Mapping[str, Any] | None, in_place_of_lowering: Callable[..., None]
) -> Callable[[Any, dict[str, Any]], Any]:
    """Return a private copy of a GPU's LLVM stage, which calls another function where it would add its main pass."""
    backend = compiler().make_backend(target)
    vendor = {"cuda": "nvidia", "hip": "amd"}[target.backend]
    function = getattr(backend.make_llir, "__func__", backend.make_llir)
    view = _Redirected(function.__globals__[vendor], ["passes", "ttgpuir", "add_to_llvmir"], in_place_of_lowering)
    copy = types.FunctionType(function.__code__, {**function.__globals__, vendor: view})
    backend.make_llir = types.MethodType(copy, backend) if inspect.ismethod(backend.make_llir) else copy
    stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(stages, backend.parse_options(dict(options or {})), backends().compiler.Language.TRITON)
    return stages["llir"]


def run_passes(passes: Any, module: Any) -> None:
    """Run a pass manager on a module. From Triton 3.6 a run has a name."""
    passes.run(module, *(["make_llir"] if release.has("3.6+") else []))


def shared_memory_of_the_device() -> int | None:
    """Return the bytes of shared memory that Triton allows a kernel here, or `None` if the driver does not say."""
    try:
        return int(compiler().max_shared_mem(driver().get_current_device()))
    except Exception:  # A driver need only name a target.
        return None


# Capabilities


def is_known_release() -> bool:
    """Return whether knobs was tested with this release."""
    return release.version() in release.KNOWN


def hashes_globals() -> bool:
    """Return whether a function's hash has its `constexpr` globals, as from Triton 3.5."""
    return hasattr(jit(), "JITCallable")


def hash_depends_on_order() -> bool:
    """Return whether a helper's globals enter its caller's hash only if the helper was hashed before."""
    return release.has("3.5-3.7")


def front_end_takes_target() -> bool:
    return "target" in inspect.signature(compiler().ASTSource.make_ir).parameters


def has_own_key_in_cache() -> bool:
    """Return whether `triton_key` is in `triton.runtime.cache`, and not in the compiler's module."""
    return hasattr(cache(), "triton_key")


def has_async_compile() -> bool:
    return hasattr(package(), "AsyncCompileMode")


def compiles_safely_in_threads() -> bool:
    return has_async_compile()


def packs_arguments_apart() -> bool:
    """Return whether a launch works out its compile's options in a method of its own."""
    return hasattr(jit().JITFunction, "_pack_args")


def calls_stages_hook() -> bool:
    """Return whether a compile calls `runtime.add_stages_inspection_hook`."""
    return release.has("3.6+")


def keys_stages_hook() -> bool:
    """Return whether `compile` also asks that hook for a key, by a call without arguments, as from Triton 3.7."""
    return "add_stages_inspection_hook" in inspect.unwrap(compiler().compile).__code__.co_names


def has_hook_chains() -> bool:
    return hasattr(settings(), "HookChain")


def has_refresh_knobs() -> bool:
    return hasattr(settings(), "refresh_knobs")


def builds_a_launcher_for_each_signature(launcher: object) -> bool:
    """Return whether a driver's `launcher_cls` is Triton's own, and builds a C module, as before Triton 3.7."""
    name = str(getattr(launcher, "__module__", ""))
    return name.startswith("triton.backends.") and hasattr(sys.modules.get(name), "make_launcher")


def unloads_kernels() -> bool:
    """Return whether a kernel that is freed takes its code off the device."""
    return hasattr(compiler().CompiledKernel, "__del__")


def keeps_llvm_switches() -> bool:
    """Return whether a switch that `compilation.disable_llvm_opt` turns on stays on for the whole process."""
    return not release.has("3.9+")


def loads_pass_plugins() -> bool:
    return hasattr(getattr(native().passes, "plugin", None), "extend_with")


def loads_dialect_plugins() -> bool:
    return hasattr(native().ir, "extend_dialects_with")


def has_second_ptxas() -> bool:
    """Return whether newer GPUs have an assembler of their own, `nvidia.ptxas_blackwell`. Triton is not imported."""
    return release.has("3.6+")


def uses_second_ptxas(capability: int) -> bool:
    return has_second_ptxas() and capability >= (90 if release.has("3.9+") else 100)


def ptxas_for(capability: int) -> Any:
    """Return the tool with which Triton assembles for a GPU."""
    find = nvidia_compiler().get_ptxas
    return find(capability) if inspect.signature(find).parameters else find()


def has_ptxas_options() -> bool:
    """Return whether this release has the knob `nvidia.ptxas_options`."""
    return hasattr(type(settings().nvidia), "ptxas_options")


def hashes_amd_libraries() -> bool:
    """Return whether the AMD backend keys a library by its content, and not by its path."""
    return hasattr(amd_compiler(), "file_hash")


def builds_from_files() -> bool:
    """Return whether the builder also takes files, and makes plain libraries, as from Triton 3.8."""
    return hasattr(builder(), "compile_module_from_file")


def remembers_c_compiler() -> bool:
    """Return whether Triton's builder looks for the C compiler only once."""
    return hasattr(builder(), "_find_compiler")


def is_from_builder(function: object) -> bool:
    """Return whether Triton's own builder defines this function, and no library has put it there."""
    return getattr(function, "__globals__", None) is vars(builder())


def has_vendors_builder() -> bool:
    """Return whether the builder is another vendor's, which uses a compiler that we do not know.

    Such a build of Triton, like Intel's, has the same version numbers and signatures. Only the programs that its
    functions look for tell it apart.
    """
    if not is_from_builder(inspect.unwrap(builder()._build)):
        return True
    functions = [inspect.unwrap(each) for each in vars(builder()).values() if callable(each)]
    codes = [each.__code__ for each in functions if is_from_builder(each) and "which" in each.__code__.co_names]
    steps = [step for code in codes for step in dis.get_instructions(code) if isinstance(step.argval, str)]
    sought = {then.argval for step, then in itertools.pairwise(steps) if (step.argval, then.opname) == _WHICH}
    return not sought <= {"gcc", "g++", "clang", "clang++", "cc", "c++"}


def has_known_remote_manager() -> bool:
    """Return whether `RemoteCacheManager` has just the fields that the bridge sets."""
    names = inspect.unwrap(cache().RemoteCacheManager.__init__).__code__.co_names
    return {name for name in names if name[0] == "_"} == {"_backend", "_override", "_dump", "_file_cache_manager"}


def links_amd_kernels_by_a_program() -> bool:
    """Return whether the AMD backend starts a linker as a process of its own."""
    return hasattr(amd_compiler(), "subprocess")

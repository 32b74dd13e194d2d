"""How kernels are compiled, whatever the target."""

from __future__ import annotations

from knobs.core import registry
from knobs.core.hooks import env_hook
from knobs.core.kinds import env_bool, env_bool_or_str, env_opt_bool, env_opt_int, env_opt_str, env_str
from knobs.core.lean import TYPE_CHECKING
from knobs.core.paths import env_opt_path
from knobs.namespaces.base import PRINTS, triton_namespace
from knobs.namespaces.inputs import content, env_input, env_inputs

if TYPE_CHECKING:
    from typing import Any

    from knobs.namespaces.protocols import CompilationListener


class _override(env_bool):
    """A switch that puts the override folder's content in the key, so an overridden binary serves no one else."""

    def key_text(self, val: bool, holder: Any) -> str | None:
        return content(registry.find("cache.override_dir").read()) if val else None


class compilation_knobs(triton_namespace, in_key=True):
    """How kernels are compiled, whatever the target."""

    _at_import = ("plugin_paths", "plugin_version_check", "enable_python_stacktrace")
    _per_kernel = ("front_end_debugging", "listener", "mlir_dump_path", "mlir_disable_multithreading", "jobs")

    override = _override(
        "TRITON_KERNEL_OVERRIDE",
        help="Replace a stage of a kernel by the file of the same name in `cache.override_dir`.",
    )
    dump_ir = env_bool(
        "TRITON_KERNEL_DUMP",
        recompiles=True,
        help="Write every stage of each kernel to `cache.dump_dir`. Triton 3.9 also stamps its version into the code.",
    )
    dump_ir_extract_di_local_variables = env_bool(
        "LLVM_EXTRACT_DI_LOCAL_VARIABLES",
        releases="3.6+",
        native=True,
        help="Describe a kernel's local variables in its debug information.",
    )
    store_binary_only = env_bool(
        "TRITON_STORE_BINARY_ONLY",
        help="Cache the binary without the stages before it. Such an entry is kept apart from a full one.",
    )
    always_compile = env_bool(
        "TRITON_ALWAYS_COMPILE",
        in_key="the code is the same",
        recompiles=True,
        help="Compile a kernel even if the cache has it.",
    )
    use_ir_loc = env_opt_str(
        "USE_IR_LOC",
        help="A stage (ttir or ttgir) whose lines the binary's line information names, in place of the Python "
        "source's.",
    )
    enable_asan = env_bool(
        "TRITON_ENABLE_ASAN", native=True, help="Build kernels with AddressSanitizer. Only AMD targets support it."
    )
    disable_line_info = env_bool(
        "TRITON_DISABLE_LINE_INFO",
        native=True,
        help="Leave source lines out of binaries. Profilers then cannot name them.",
    )
    front_end_debugging = env_bool(
        "TRITON_FRONT_END_DEBUGGING",
        in_key="it changes only tracebacks",
        help="Keep the compiler's own frames in the traceback of a compile error.",
    )
    allow_non_constexpr_globals = env_bool(
        "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", help="Let a kernel read a global that is not a `tl.constexpr`."
    )
    instrumentation_mode = env_str(
        "TRITON_INSTRUMENTATION_MODE",
        releases="3.6+",
        help="The instrumentation to build into kernels, such as consan, the concurrency sanitizer.",
    )
    enable_experimental_consan = env_bool(
        "TRITON_ENABLE_EXPERIMENTAL_CONSAN",
        releases="3.5",
        help="Build the concurrency sanitizer into kernels. Later releases use `instrumentation_mode`.",
    )
    fpsan_homomorphic_casts = env_bool(
        "TRITON_FPSAN_HOMOMORPHIC_CASTS",
        releases="3.9+",
        help="Under the floating-point sanitizer, model casts between float types so that they commute with "
        "arithmetic.",
    )
    jobs = env_opt_int(
        "KNOBS_COMPILATION_JOBS",
        min=1,
        max=256,
        in_key="the code is the same",
        help="How many candidates of an autotuned kernel compile at once, in worker processes; 1 turns that off. "
        "Unset, the cores that this process may use, shared among the host's ranks and bounded by free memory.",
    )
    listener: env_hook[CompilationListener] = env_hook(
        releases="3.4+",
        help="Called after each `triton.compile` with the source, the metadata, the times and whether the cache "
        "had it.",
    )

    # Triton reads these in C++ alone, and has no knob for them.
    disable_llvm_opt = env_bool_or_str(
        "DISABLE_LLVM_OPT",
        native=True,
        help="Skip LLVM's optimisation; or LLVM switches to turn on, between commas, such as disable-lsr.",
    )
    disable_fast_reduction = env_bool(
        "DISABLE_FAST_REDUCTION",
        releases="3.4",
        native=True,
        help="A former switch for the fast path of reductions. Triton only lists it in its key.",
    )
    disable_reshape_encoding_inference = env_bool(
        "TRITON_DISABLE_RESHAPE_ENCODING_INFERENCE",
        releases="3.4",
        native=True,
        help="A former switch for inferring the layout of a reshape. Triton only lists it in its key.",
    )
    consan_init_allocations = env_opt_bool(
        "TRITON_CONSAN_INIT_ALLOCATIONS",
        releases="3.8+",
        native=True,
        help="Whether the concurrency sanitizer fills new shared and tensor memory before use. Unset, Triton decides.",
    )
    llvm_pass_plugin_path = env_input(
        "LLVM_PASS_PLUGIN_PATH",
        runs_code=True,
        native=True,
        help="A shared library with an LLVM pass to run on each kernel.",
    )
    plugin_paths = env_inputs(
        "TRITON_PLUGIN_PATHS",
        runs_code=True,
        releases="3.7+",
        native=True,
        help="Shared libraries that add passes and dialects to Triton. Read by `import triton`.",
    )
    plugin_version_check = env_opt_bool(
        "TRITON_PLUGIN_VERSION_CHECK",
        releases="3.7+",
        native=True,
        in_key="it decides only whether a plugin is refused",
        help="How strictly a plugin's version must match Triton's: on, the commit; unset, the release; off, not at "
        "all.",
    )
    mlir_enable_dump = env_bool_or_str(
        "MLIR_ENABLE_DUMP",
        native=True,
        **PRINTS,
        help="Print the IR before each MLIR pass; or a kernel's name, to print only that kernel's.",
    )
    mlir_dump_path = env_opt_path(
        "MLIR_DUMP_PATH",
        native=True,
        in_key="it names only where output goes",
        help="The file that takes the output of `mlir_enable_dump`, in place of standard error.",
    )
    mlir_enable_diagnostics = env_opt_str(
        "MLIR_ENABLE_DIAGNOSTICS",
        native=True,
        **PRINTS,
        help="What MLIR reports beyond errors, between commas: warnings, remarks, stacktraces, operations.",
    )
    mlir_enable_timing = env_bool("MLIR_ENABLE_TIMING", native=True, **PRINTS, help="Print the time of each MLIR pass.")
    mlir_disable_multithreading = env_bool(
        "MLIR_DISABLE_MULTITHREADING",
        native=True,
        in_key="the code is the same",
        help="Run MLIR's passes on one thread.",
    )
    llvm_ir_enable_dump = env_bool(
        "LLVM_IR_ENABLE_DUMP", native=True, **PRINTS, help="Print the IR after each LLVM pass."
    )
    llvm_enable_timing = env_bool("LLVM_ENABLE_TIMING", native=True, **PRINTS, help="Print the time of each LLVM pass.")
    enable_llvm_debug = env_bool(
        "TRITON_ENABLE_LLVM_DEBUG",
        native=True,
        **PRINTS,
        help="Print all of LLVM's and MLIR's debug output. It is very long.",
    )
    llvm_debug_only = env_opt_str(
        "TRITON_LLVM_DEBUG_ONLY",
        native=True,
        **PRINTS,
        help="Print the debug output of these passes or components alone, between commas.",
    )
    reproducer_path = env_opt_path(
        "TRITON_REPRODUCER_PATH",
        native=True,
        **PRINTS,
        help="The file to which MLIR writes the input and pipeline of a stage, so that a crash can be replayed.",
    )
    enable_python_stacktrace = env_bool(
        "TRITON_ENABLE_PYTHON_STACKTRACE",
        native=True,
        in_key="it acts only on a crash",
        help="Print Python's stack too when the compiler crashes. Read by `import triton`.",
    )

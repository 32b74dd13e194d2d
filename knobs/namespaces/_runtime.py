"""How kernels are launched."""

from __future__ import annotations

from knobs.core.hooks import env_hook, env_hook_chain
from knobs.core.kinds import env_bool, env_choice, env_opt_str
from knobs.core.lean import TYPE_CHECKING
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from knobs.namespaces.protocols import InitHandleHook, JITHook, LaunchHook, PipelineStagesHook


class runtime_knobs(triton_namespace):
    """How kernels are launched, and the hooks around that."""

    _at_import = ("backends_in_tree",)
    _per_kernel = ("on_load", "jit_cache_hook", "jit_post_compile_hook", "add_stages_inspection_hook")

    debug = env_bool("TRITON_DEBUG", in_key=True, help="Compile `tl.device_assert` and overflow checks into kernels.")
    interpret = env_bool(
        "TRITON_INTERPRET",
        for_workers=False,
        help="Run kernels in Triton's interpreter. It is read when `@triton.jit` decorates a function.",
    )
    override_arch = env_opt_str(
        "TRITON_OVERRIDE_ARCH",
        in_key=True,
        help="Compile for this architecture, such as sm80 or gfx942, in place of the device's.",
    )
    backend = env_choice(
        "KNOBS_RUNTIME_BACKEND",
        "auto",
        ("auto", "cpu"),
        local=False,
        help="Where kernels run: auto leaves it to Triton, cpu selects our CPU backend.",
    )
    pretend = env_opt_str(
        "KNOBS_RUNTIME_PRETEND",
        local=False,
        for_workers=False,
        help="Pretend to have this card, such as h100, or the one in this file. Tensors say cuda and live on the CPU; "
        "kernels are compiled for the card and run on the CPU.",
    )
    skip_launches = env_bool(
        "KNOBS_RUNTIME_SKIP_LAUNCHES",
        local=False,
        for_workers=False,
        help="While a card is pretended, compile each kernel and run none. Their outputs are zeros.",
    )
    on_load = env_choice(
        "KNOBS_RUNTIME_ON_LOAD",
        "allow",
        ("allow", "warn", "error"),
        help="What to do when a launch must load its kernel onto the device. A preloaded kernel is no load.",
    )
    fast_launch = env_bool(
        "KNOBS_RUNTIME_FAST_LAUNCH",
        True,
        local=False,
        help="After `install()`, launch a variant that is already loaded by a short path, in about half the time.",
    )
    log = env_choice(
        "KNOBS_LOG",
        "off",
        ("off", "info", "debug"),
        local=False,
        for_workers=False,
        help="Print the `knobs` logger to standard error: info has misses, waits and remote faults; debug adds hits "
        "and each key's entries.",
    )
    default_backend = env_opt_str(
        "TRITON_DEFAULT_BACKEND",
        releases="3.7+",
        native=True,
        help="The driver that Triton takes when several could run, such as nvidia. It is read at the first launch.",
    )
    backends_in_tree = env_bool(
        "TRITON_BACKENDS_IN_TREE",
        releases="3.6+",
        native=True,
        help="Look for backends in Triton's own folder, not among entry points. Read by `import triton`.",
    )

    launch_enter_hook: env_hook_chain[LaunchHook] = env_hook_chain(releases="3.4+", help="Called before each launch.")
    launch_exit_hook: env_hook_chain[LaunchHook] = env_hook_chain(
        True, releases="3.4+", help="Called after each launch, last added first."
    )
    kernel_load_start_hook: env_hook_chain[InitHandleHook] = env_hook_chain(
        releases="3.5+", help="Called before a binary is loaded onto the device."
    )
    kernel_load_end_hook: env_hook_chain[InitHandleHook] = env_hook_chain(
        True, releases="3.5+", help="Called after a binary is loaded, last added first."
    )
    kernel_unload_hook: env_hook_chain[InitHandleHook] = env_hook_chain(
        releases="3.8+", help="Called before a binary is unloaded."
    )
    jit_cache_hook: env_hook[JITHook] = env_hook(
        releases="3.4+",
        help="Called when a kernel needs a variant that is not in memory. Returning true skips the compile and the "
        "launch.",
    )
    jit_post_compile_hook: env_hook[JITHook] = env_hook(
        releases="3.4+", help="Called once that variant has been compiled or read from the cache."
    )
    add_stages_inspection_hook: env_hook[PipelineStagesHook] = env_hook(
        releases="3.6+", help="Called with a backend's stages, which it may change."
    )

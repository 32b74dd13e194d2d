"""All that the functions which the short path stands in for use, in the releases that it was written for.

A build of Triton that does more at a launch uses more, and keeps its own way.
"""

from __future__ import annotations

from types import CodeType
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

UNSHARED = (tuple, ())
"""The `__reduce__` of what we keep on a kernel: a copy starts without it, and unpickling needs no knobs."""

# The three `run` methods, in the order of `enum method` in work.h.
RUNS = {
    "JITFunction": """ASTSource KeyError RuntimeError __dict__ _call_hook _do_compile _pack_args active
add_stages_inspection_hook append callable compilation compile compute_cache_key debug device_caches driver
find_paths_if fpsan_homomorphic_casts function get get_current_device get_current_stream get_iterable_path hasattr
instrumentation_mode isinstance items jit_cache_hook jit_post_compile_hook knobs launch_enter_hook launch_exit_hook
launch_metadata len list name object packed_metadata params parse_attr parse_options pre_run_hooks result run runtime
str used_global_vals values zip""",
    "Autotuner": """JITFunction __name__ _bench all_kwargs append arg_names autotuning base_fn bench_time best_config
builtins cache cache_results check_disk_cache configs configs_timings dict dtype fn get getattr hasattr isinstance items
keys knobs len listener min nargs pre_hook print prune_configs run str time tuple zip""",
    "Heuristics": "arg_names dict fn items run values zip",
}
FUNCTION, AUTOTUNER, _ = range(len(RUNS))

# The `__call__` of NVIDIA's and AMD's launchers.
LAUNCHER = """GSAN_PER_DEVICE_STATE_STRIDE RuntimeError _allocation _allocator _profile_allocator _stream_sync active
allocate_default_profile_scratch arg_annotations driver experimental get get_current_device get_device_rank
get_global_state_pointer get_launch_state global_scratch_align global_scratch_size gsan gsan_enabled
has_profile_allocator is_stream_capturing kernel_signature launch launch_cooperative_grid launch_pdl num_ctas
profile_scratch_align profile_scratch_size runtime synchronize_launch_stream triton triton.experimental.gsan._allocator
triton.experimental.gsan._stream_sync utils warp_size"""

KNOB_OPTIONS = ("instrumentation_mode", "fpsan_homomorphic_casts")  # the `compilation` knobs that a `run` may pass on
CONFIG_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")  # what `Config.all_kwargs` adds


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that a function uses."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if isinstance(each, CodeType)))

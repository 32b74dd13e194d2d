"""The AMD backend."""

from __future__ import annotations

from knobs.core.kinds import env_bool, env_int, env_opt_bool
from knobs.core.paths import env_opt_path
from knobs.namespaces import release
from knobs.namespaces.base import PRINTS, triton_namespace
from knobs.namespaces.inputs import env_input


class amd_knobs(triton_namespace, in_key=True):
    """The tools and passes for AMD targets."""

    _backend = "hip"

    use_buffer_ops = env_bool(
        "AMDGCN_USE_BUFFER_OPS",
        lambda: release.has("3.6+"),
        help="Use buffer instructions for loads and stores in tensors under 2 GiB. On by default from Triton 3.6.",
    )
    use_buffer_atomics = env_bool(
        "AMDGCN_USE_BUFFER_ATOMICS",
        True,
        releases="3.5+",
        help="With `use_buffer_ops`, use buffer instructions for atomics too.",
    )
    buffer_ops_analyze_small_tensor_range = env_bool(
        "AMDGCN_ANALYZE_SMALL_TENSOR_RANGE",
        releases="3.6+",
        help="With `use_buffer_ops`, prove the range of offsets even for a tensor known to be under 2 GiB.",
    )
    use_block_pingpong = env_opt_bool(
        "TRITON_HIP_USE_BLOCK_PINGPONG",
        help="Make two warps take turns at memory and matrix work. Unset, the target decides.",
    )
    use_in_thread_transpose = env_opt_bool(
        "TRITON_HIP_USE_IN_THREAD_TRANSPOSE",
        help="Transpose operands of `tl.dot` in registers on their way to shared memory. Unset, the target decides.",
    )
    use_async_copy = env_opt_bool(
        "TRITON_HIP_USE_ASYNC_COPY",
        lambda: None if release.has("3.7+") else False,
        help="Copy from global to shared memory asynchronously. Unset, it is off up to Triton 3.6; later the "
        "target decides.",
    )
    use_coexec_scheduler = env_opt_bool(
        "TRITON_HIP_USE_COEXEC_SCHEDULER",
        releases="3.8+",
        help="Use LLVM's co-execution instruction scheduler. Unset, the target decides.",
    )
    use_expert_scheduling = env_opt_bool(
        "TRITON_HIP_USE_EXPERT_SCHEDULING",
        releases="3.8+",
        help="Use the hardware's expert scheduling mode. Unset, the target decides.",
    )
    global_prefetch = env_int(
        "TRITON_HIP_GLOBAL_PREFETCH",
        min=0,
        releases="3.4-3.5",
        help="How many stages ahead a pipelined loop loads from global memory.",
    )
    local_prefetch = env_int(
        "TRITON_HIP_LOCAL_PREFETCH",
        min=0,
        releases="3.4-3.5",
        help="How many stages ahead a pipelined loop loads from shared memory.",
    )
    scalarize_packed_fops = env_bool(
        "AMDGCN_SCALARIZE_PACKED_FOPS",
        help="Split packed float arithmetic into scalar instructions beside matrix instructions.",
    )
    dump_amdgcn = env_bool("AMDGCN_ENABLE_DUMP", **PRINTS, help="Print each kernel's assembly.")
    dump_mir = env_opt_path(
        "TRITON_DUMP_MIR",
        releases="3.7+",
        native=True,
        recompiles=True,
        help="The folder to which each kernel's machine IR is written. Triton may then generate code by another route.",
    )
    swap_mir = env_input(
        "TRITON_SWAP_MIR",
        releases="3.7+",
        help="A folder of machine IR, as `dump_mir` writes it, to assemble in place of the generated one.",
    )
    swap_mir_enable_misched = env_bool(
        "TRITON_SWAP_MIR_ENABLE_MISCHED",
        releases="3.8+",
        help="With `swap_mir`, run the instruction scheduler on the swapped code.",
    )
    codegen_path = env_input(
        "TRITON_AMD_CODEGEN_PATH",
        "backends/amd/lib/libtriton_amd_codegen.so",
        runs_code=True,
        releases="3.9+",
        help="The library that generates AMD code, in place of the one that Triton bundles.",
    )
    lld_path = env_input(
        "TRITON_HIP_LLD_PATH", runs_code=True, releases="3.4", help="The `ld.lld` that links a kernel."
    )
    libhip_path = env_opt_path(
        "TRITON_LIBHIP_PATH", runs_code=True, in_key="only the driver loads it", help="The path of `libamdhip64.so`."
    )

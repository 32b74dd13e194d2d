"""The NVIDIA backend."""

from __future__ import annotations

from knobs.core.kinds import env_bool, env_opt_str
from knobs.core.paths import env_opt_path
from knobs.namespaces.base import PRINTS, triton_namespace
from knobs.namespaces.inputs import env_input, env_nvidia_tool


class nvidia_knobs(triton_namespace, in_key=True):
    """The tools and passes for NVIDIA targets."""

    _backend = "cuda"
    _per_kernel = ("cuobjdump",)

    ptxas = env_nvidia_tool(
        "ptxas",
        help="The assembler from PTX to a binary. Once set, it serves every target for which `ptxas_blackwell` is "
        "not set.",
    )
    ptxas_blackwell = env_nvidia_tool(
        "ptxas-blackwell",
        follows="ptxas",
        releases="3.6+",
        help="The assembler for sm100 and up; in Triton 3.9, for sm90 and up.",
    )
    cuobjdump = env_nvidia_tool(
        "cuobjdump",
        in_key="it only reads binaries",
        help="The program that turns a binary into SASS, for dumps and `asm['sass']`.",
    )
    nvdisasm = env_nvidia_tool(
        "nvdisasm",
        in_key="it only reads binaries",
        help="NVIDIA's disassembler, for tools that ask Triton where it is.",
    )
    ptxas_options = env_opt_str(
        "PTXAS_OPTIONS",
        releases="3.6+",
        help="More arguments for ptxas, between spaces, unless a launch passes `ptx_options`.",
    )
    disable_ptxas_opt = env_bool("DISABLE_PTXAS_OPT", help="Run ptxas without optimisation, for debugging.")
    mock_ptx_version = env_opt_str(
        "TRITON_MOCK_PTX_VERSION", help="Text that stands for ptxas's version in the cache key, for tests."
    )
    dump_nvptx = env_bool("NVPTX_ENABLE_DUMP", **PRINTS, help="Print each kernel's PTX.")
    dump_ptxas_log = env_bool(
        "TRITON_DUMP_PTXAS_LOG",
        releases="3.5+",
        **PRINTS,
        help="Print ptxas's report of registers, spills and shared memory.",
    )
    libdevice_path = env_input(
        "TRITON_LIBDEVICE_PATH",
        "backends/nvidia/lib/libdevice.10.bc",
        help="The bitcode of CUDA's math library, in place of the one that Triton bundles.",
    )
    libcuda_path = env_opt_path(
        "TRITON_LIBCUDA_PATH",
        runs_code=True,
        in_key="only launchers link to it",
        help="The folder of the driver's `libcuda.so.1`.",
    )

    # Triton reads these in C++ alone, and has no knob for them.
    disable_mma_v3 = env_bool(
        "DISABLE_MMA_V3", native=True, help="Do not use Hopper's warp-group matrix instructions for `tl.dot`."
    )
    disable_mma_v5 = env_bool(
        "DISABLE_MMA_V5", native=True, help="Do not use Blackwell's tensor-memory matrix instructions for `tl.dot`."
    )
    allow_lhs_tmem_layout_conversion = env_bool(
        "ALLOW_LHS_TMEM_LAYOUT_CONVERSION",
        native=True,
        help="On Blackwell, move the left operand of a `tl.dot` to tensor memory even if that takes a change of "
        "layout.",
    )
    store_tmem_to_global_bypass_smem = env_bool(
        "STORE_TMEM_TO_GLOBAL_BYPASS_SMEM",
        releases="3.4",
        native=True,
        help="On Blackwell, store results from tensor memory without passing through shared memory.",
    )
    partition_scheduling_enable_dump_dot = env_bool(
        "TRITON_PARTITION_SCHEDULING_ENABLE_DUMP_DOT",
        releases="3.7+",
        native=True,
        **PRINTS,
        help="Write the graphs of warp specialisation's partition scheduling as Graphviz files.",
    )
    partition_scheduling_dump_data_only = env_bool(
        "TRITON_PARTITION_SCHEDULING_DUMP_DATA_ONLY",
        releases="3.7+",
        native=True,
        **PRINTS,
        help="Keep those graphs to the operations that carry data.",
    )
    partition_scheduling_dump_loop_only = env_bool(
        "TRITON_PARTITION_SCHEDULING_DUMP_LOOP_ONLY",
        releases="3.7+",
        native=True,
        **PRINTS,
        help="Keep those graphs to the operations in loops.",
    )

"""Proton, Triton's profiler."""

from __future__ import annotations

from knobs.core.kinds import env_bool, env_opt_str, env_str
from knobs.core.paths import env_opt_path, env_path
from knobs.core.quantities import env_size
from knobs.namespaces import release
from knobs.namespaces.base import triton_namespace


class proton_knobs(triton_namespace):
    """Proton, Triton's profiler. Its C++ reads these variables when a session starts."""

    disable = env_bool("TRITON_PROTON_DISABLE", releases="3.6+", help="Make `proton.start` do nothing.")
    cupti_lib_dir = env_opt_path(
        "TRITON_CUPTI_LIB_PATH",
        lambda: release.bundled("backends/nvidia/lib/cupti") if release.has("3.6+") else None,
        aliases=("cupti_dir",),
        native=True,
        help="The folder of NVIDIA's CUPTI library. Up to Triton 3.5 it is called `cupti_dir`.",
    )
    cupti_lib_blackwell_dir = env_path(
        "TRITON_CUPTI_LIB_BLACKWELL_PATH",
        lambda: release.bundled("backends/nvidia/lib/cupti-blackwell"),
        releases="3.8+",
        native=True,
        help="The folder of the CUPTI library for sm100 and up.",
    )
    enable_nvtx = env_bool(
        "TRITON_ENABLE_NVTX", True, releases="3.6+", native=True, help="Record NVTX ranges as scopes."
    )
    enable_hw_trace = env_bool(
        "TRITON_ENABLE_HW_TRACE",
        releases="3.7+",
        native=True,
        help="Time kernels by hardware trace on Blackwell. Start the session before the CUDA context exists.",
    )
    profile_buffer_size = env_size(
        "TRITON_PROFILE_BUFFER_SIZE",
        64 << 20,
        releases="3.7+",
        native=True,
        help="The size of a buffer for activity records.",
    )
    profile_metric_buffer_size = env_size(
        "TRITON_PROFILE_METRIC_BUFFER_SIZE",
        64 << 20,
        releases="3.8+",
        native=True,
        help="The size of the buffer for metrics that kernels report.",
    )
    hsa_runtime_path = env_opt_path(
        "TRITON_HSA_RUNTIME_PATH", releases="3.9+", native=True, help="The folder of AMD's HSA runtime."
    )
    hsa_runtime_library = env_opt_str(
        "TRITON_HSA_RUNTIME_LIBRARY", releases="3.9+", native=True, help="The file name of AMD's HSA runtime."
    )
    rocprofiler_sdk_include_path = env_opt_path(
        "TRITON_ROCPROFILER_SDK_INCLUDE_PATH",
        releases="3.8+",
        native=True,
        help="The folder of rocprofiler-sdk's headers.",
    )
    rocprofiler_sdk_lib_path = env_opt_path(
        "TRITON_ROCPROFILER_SDK_LIB_PATH",
        releases="3.8+",
        native=True,
        help="The folder of the rocprofiler-sdk library.",
    )
    rocprofiler_sdk_library = env_opt_str(
        "TRITON_ROCPROFILER_SDK_LIBRARY",
        releases="3.9+",
        native=True,
        help="The file name of the rocprofiler-sdk library.",
    )
    roctracer_lib_path = env_opt_path(
        "TRITON_ROCTRACER_LIB_PATH", releases="3.9+", native=True, help="The folder of the roctracer library."
    )
    roctracer_library = env_opt_str(
        "TRITON_ROCTRACER_LIBRARY", releases="3.9+", native=True, help="The file name of the roctracer library."
    )
    roctx_lib_path = env_opt_path(
        "TRITON_ROCTX_LIB_PATH",
        releases="3.9+",
        native=True,
        help="The folder of the ROCTx library, which marks ranges.",
    )
    roctx_library = env_str(
        "TRITON_ROCTX_LIBRARY",
        "libroctx64.so",
        releases="3.9+",
        native=True,
        help="The file name of the ROCTx library.",
    )

# Written by `python scripts/stubs.py` from the declarations. Do not edit.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal

from knobs.core.blocks import Local, Scope
from knobs.core.hooks import HookChain
from knobs.core.slots import Env
from knobs.namespaces._amd import amd_knobs as amd_knobs
from knobs.namespaces._autotuning import autotuning_knobs as autotuning_knobs
from knobs.namespaces._build import build_knobs as build_knobs
from knobs.namespaces._cache import cache_knobs as cache_knobs
from knobs.namespaces._compilation import compilation_knobs as compilation_knobs
from knobs.namespaces._cpu import cpu_knobs as cpu_knobs
from knobs.namespaces._language import language_knobs as language_knobs
from knobs.namespaces._nvidia import nvidia_knobs as nvidia_knobs
from knobs.namespaces._proton import proton_knobs as proton_knobs
from knobs.namespaces._redis import redis_knobs as redis_knobs
from knobs.namespaces._runtime import runtime_knobs as runtime_knobs
from knobs.namespaces.protocols import (
    AutotuneListener,
    BuildImpl,
    CompilationListener,
    InitHandleHook,
    JITHook,
    LaunchHook,
    PipelineStagesHook,
)
from knobs.namespaces.tools import NvidiaTool

class _cache_knobs(cache_knobs):
    def scope(
        self,
        /,
        *,
        home_dir: str | os.PathLike[str] | Env = ...,
        dir: str | os.PathLike[str] | Env = ...,
        dump_dir: str | os.PathLike[str] | Env = ...,
        override_dir: str | os.PathLike[str] | Env = ...,
        manager_class: type[Any] | str | Env | None = ...,
        remote_manager_class: type[Any] | str | Env | None = ...,
        remote: str | Env | None = ...,
        transfer_timeout: float | str | timedelta | Env = ...,
        layers: Sequence[str | os.PathLike[str]] | Env = ...,
        max_size: int | str | Env | None = ...,
        max_entries: int | Env | None = ...,
        lock_timeout: float | str | timedelta | Env = ...,
        per_process: bool | Env = ...,
        signing_key: str | Env | None = ...,
        allow_unsigned: bool | Env = ...,
        max_bundle_size: int | str | Env = ...,
        on_miss: Literal["compile", "warn", "error"] | Env = ...,
        inductor: bool | Env = ...,
        record: str | os.PathLike[str] | Env | None = ...,
        preload: str | os.PathLike[str] | Env | None = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        home_dir: str | os.PathLike[str] | Env = ...,
        dir: str | os.PathLike[str] | Env = ...,
        dump_dir: str | os.PathLike[str] | Env = ...,
        override_dir: str | os.PathLike[str] | Env = ...,
        manager_class: type[Any] | str | Env | None = ...,
        remote_manager_class: type[Any] | str | Env | None = ...,
        remote: str | Env | None = ...,
        transfer_timeout: float | str | timedelta | Env = ...,
        layers: Sequence[str | os.PathLike[str]] | Env = ...,
        max_size: int | str | Env | None = ...,
        max_entries: int | Env | None = ...,
        lock_timeout: float | str | timedelta | Env = ...,
        per_process: bool | Env = ...,
        signing_key: str | Env | None = ...,
        allow_unsigned: bool | Env = ...,
        max_bundle_size: int | str | Env = ...,
        on_miss: Literal["compile", "warn", "error"] | Env = ...,
        inductor: bool | Env = ...,
    ) -> Local: ...

cache: _cache_knobs

class _redis_knobs(redis_knobs):
    def scope(
        self,
        /,
        *,
        host: str | Env = ...,
        port: int | Env = ...,
        key_format: str | Env = ...,
        url: str | Env | None = ...,
        ttl: float | str | timedelta | Env | None = ...,
        timeout: float | str | timedelta | Env = ...,
        lease: float | str | timedelta | Env = ...,
        read_only: bool | Env = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        host: str | Env = ...,
        port: int | Env = ...,
        key_format: str | Env = ...,
        url: str | Env | None = ...,
        ttl: float | str | timedelta | Env | None = ...,
        timeout: float | str | timedelta | Env = ...,
        lease: float | str | timedelta | Env = ...,
        read_only: bool | Env = ...,
    ) -> Local: ...

redis: _redis_knobs

class _build_knobs(build_knobs):
    def scope(
        self,
        /,
        *,
        cc: str | Env | None = ...,
        cxx: str | Env | None = ...,
        cflags: str | Env | None = ...,
        cxxflags: str | Env | None = ...,
        timeout: float | str | timedelta | Env = ...,
        exec_dir: str | os.PathLike[str] | Env | None = ...,
        cudacrt_path: str | os.PathLike[str] | Env | None = ...,
        cudart_path: str | os.PathLike[str] | Env | None = ...,
        impl: BuildImpl | Env | None = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        cc: str | Env | None = ...,
        cxx: str | Env | None = ...,
        cflags: str | Env | None = ...,
        cxxflags: str | Env | None = ...,
        timeout: float | str | timedelta | Env = ...,
        exec_dir: str | os.PathLike[str] | Env | None = ...,
        cudacrt_path: str | os.PathLike[str] | Env | None = ...,
        cudart_path: str | os.PathLike[str] | Env | None = ...,
        impl: BuildImpl | Env | None = ...,
    ) -> Local: ...

build: _build_knobs

class _compilation_knobs(compilation_knobs):
    def scope(
        self,
        /,
        *,
        override: bool | Env = ...,
        dump_ir: bool | Env = ...,
        dump_ir_extract_di_local_variables: bool | Env = ...,
        store_binary_only: bool | Env = ...,
        always_compile: bool | Env = ...,
        use_ir_loc: str | Env | None = ...,
        enable_asan: bool | Env = ...,
        disable_line_info: bool | Env = ...,
        front_end_debugging: bool | Env = ...,
        allow_non_constexpr_globals: bool | Env = ...,
        instrumentation_mode: str | Env = ...,
        enable_experimental_consan: bool | Env = ...,
        fpsan_homomorphic_casts: bool | Env = ...,
        jobs: int | Env | None = ...,
        listener: CompilationListener | Env | None = ...,
        disable_llvm_opt: bool | str | Env = ...,
        disable_fast_reduction: bool | Env = ...,
        disable_reshape_encoding_inference: bool | Env = ...,
        consan_init_allocations: bool | Env | None = ...,
        llvm_pass_plugin_path: str | os.PathLike[str] | Env | None = ...,
        plugin_paths: Sequence[str | os.PathLike[str]] | Env = ...,
        plugin_version_check: bool | Env | None = ...,
        mlir_enable_dump: bool | str | Env = ...,
        mlir_dump_path: str | os.PathLike[str] | Env | None = ...,
        mlir_enable_diagnostics: str | Env | None = ...,
        mlir_enable_timing: bool | Env = ...,
        mlir_disable_multithreading: bool | Env = ...,
        llvm_ir_enable_dump: bool | Env = ...,
        llvm_enable_timing: bool | Env = ...,
        enable_llvm_debug: bool | Env = ...,
        llvm_debug_only: str | Env | None = ...,
        reproducer_path: str | os.PathLike[str] | Env | None = ...,
        enable_python_stacktrace: bool | Env = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        override: bool | Env = ...,
        dump_ir: bool | Env = ...,
        dump_ir_extract_di_local_variables: bool | Env = ...,
        store_binary_only: bool | Env = ...,
        always_compile: bool | Env = ...,
        use_ir_loc: str | Env | None = ...,
        enable_asan: bool | Env = ...,
        disable_line_info: bool | Env = ...,
        front_end_debugging: bool | Env = ...,
        allow_non_constexpr_globals: bool | Env = ...,
        instrumentation_mode: str | Env = ...,
        enable_experimental_consan: bool | Env = ...,
        fpsan_homomorphic_casts: bool | Env = ...,
        jobs: int | Env | None = ...,
        listener: CompilationListener | Env | None = ...,
        disable_llvm_opt: bool | str | Env = ...,
        disable_fast_reduction: bool | Env = ...,
        disable_reshape_encoding_inference: bool | Env = ...,
        consan_init_allocations: bool | Env | None = ...,
        llvm_pass_plugin_path: str | os.PathLike[str] | Env | None = ...,
        mlir_enable_dump: bool | str | Env = ...,
        mlir_dump_path: str | os.PathLike[str] | Env | None = ...,
        mlir_enable_diagnostics: str | Env | None = ...,
        mlir_enable_timing: bool | Env = ...,
        mlir_disable_multithreading: bool | Env = ...,
        llvm_ir_enable_dump: bool | Env = ...,
        llvm_enable_timing: bool | Env = ...,
        enable_llvm_debug: bool | Env = ...,
        llvm_debug_only: str | Env | None = ...,
        reproducer_path: str | os.PathLike[str] | Env | None = ...,
    ) -> Local: ...

compilation: _compilation_knobs

class _autotuning_knobs(autotuning_knobs):
    def scope(
        self,
        /,
        *,
        cache: bool | Env = ...,
        print: bool | Env = ...,
        listener: AutotuneListener | Env | None = ...,
        dir: str | os.PathLike[str] | Env | None = ...,
        tag: str | Env = ...,
        presets: Sequence[str | os.PathLike[str]] | Env = ...,
        presets_enabled: bool | Env = ...,
        on_miss: Literal["tune", "warn", "error", "first", "nearest", "background"] | Env = ...,
        search: Literal["race", "exhaustive"] | Env = ...,
        progress: bool | Env = ...,
        restore: bool | Env = ...,
        check: bool | Env | None = ...,
        together: Literal["off", "share", "lockstep"] | Env = ...,
        group: Callable[[], object] | Env | None = ...,
        timeout: float | str | timedelta | Env = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        cache: bool | Env = ...,
        print: bool | Env = ...,
        listener: AutotuneListener | Env | None = ...,
        dir: str | os.PathLike[str] | Env | None = ...,
        tag: str | Env = ...,
        presets: Sequence[str | os.PathLike[str]] | Env = ...,
        presets_enabled: bool | Env = ...,
        on_miss: Literal["tune", "warn", "error", "first", "nearest", "background"] | Env = ...,
        search: Literal["race", "exhaustive"] | Env = ...,
        progress: bool | Env = ...,
        restore: bool | Env = ...,
        check: bool | Env | None = ...,
        together: Literal["off", "share", "lockstep"] | Env = ...,
        group: Callable[[], object] | Env | None = ...,
        timeout: float | str | timedelta | Env = ...,
    ) -> Local: ...

autotuning: _autotuning_knobs

class _runtime_knobs(runtime_knobs):
    def scope(
        self,
        /,
        *,
        debug: bool | Env = ...,
        interpret: bool | Env = ...,
        override_arch: str | Env | None = ...,
        backend: Literal["auto", "cpu"] | Env = ...,
        pretend: str | Env | None = ...,
        skip_launches: bool | Env = ...,
        on_load: Literal["allow", "warn", "error"] | Env = ...,
        fast_launch: bool | Env = ...,
        log: Literal["off", "info", "debug"] | Env = ...,
        default_backend: str | Env | None = ...,
        backends_in_tree: bool | Env = ...,
        launch_enter_hook: LaunchHook | HookChain[LaunchHook] | Env | None = ...,
        launch_exit_hook: LaunchHook | HookChain[LaunchHook] | Env | None = ...,
        kernel_load_start_hook: InitHandleHook | HookChain[InitHandleHook] | Env | None = ...,
        kernel_load_end_hook: InitHandleHook | HookChain[InitHandleHook] | Env | None = ...,
        kernel_unload_hook: InitHandleHook | HookChain[InitHandleHook] | Env | None = ...,
        jit_cache_hook: JITHook | Env | None = ...,
        jit_post_compile_hook: JITHook | Env | None = ...,
        add_stages_inspection_hook: PipelineStagesHook | Env | None = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        debug: bool | Env = ...,
        interpret: bool | Env = ...,
        override_arch: str | Env | None = ...,
        on_load: Literal["allow", "warn", "error"] | Env = ...,
        launch_enter_hook: LaunchHook | HookChain[LaunchHook] | Env | None = ...,
        launch_exit_hook: LaunchHook | HookChain[LaunchHook] | Env | None = ...,
        kernel_load_start_hook: InitHandleHook | HookChain[InitHandleHook] | Env | None = ...,
        kernel_load_end_hook: InitHandleHook | HookChain[InitHandleHook] | Env | None = ...,
        kernel_unload_hook: InitHandleHook | HookChain[InitHandleHook] | Env | None = ...,
        jit_cache_hook: JITHook | Env | None = ...,
        jit_post_compile_hook: JITHook | Env | None = ...,
        add_stages_inspection_hook: PipelineStagesHook | Env | None = ...,
    ) -> Local: ...

runtime: _runtime_knobs

class _language_knobs(language_knobs):
    def scope(
        self,
        /,
        *,
        fp32_default: Literal["tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"] | Env | None = ...,
        default_fp_fusion: bool | Env = ...,
        force_disable_fp_fusion: bool | Env = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        fp32_default: Literal["tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"] | Env | None = ...,
        default_fp_fusion: bool | Env = ...,
        force_disable_fp_fusion: bool | Env = ...,
    ) -> Local: ...

language: _language_knobs

class _nvidia_knobs(nvidia_knobs):
    def scope(
        self,
        /,
        *,
        ptxas: str | os.PathLike[str] | NvidiaTool | Env = ...,
        ptxas_blackwell: str | os.PathLike[str] | NvidiaTool | Env = ...,
        cuobjdump: str | os.PathLike[str] | NvidiaTool | Env = ...,
        nvdisasm: str | os.PathLike[str] | NvidiaTool | Env = ...,
        ptxas_options: str | Env | None = ...,
        disable_ptxas_opt: bool | Env = ...,
        mock_ptx_version: str | Env | None = ...,
        dump_nvptx: bool | Env = ...,
        dump_ptxas_log: bool | Env = ...,
        libdevice_path: str | os.PathLike[str] | Env | None = ...,
        libcuda_path: str | os.PathLike[str] | Env | None = ...,
        disable_mma_v3: bool | Env = ...,
        disable_mma_v5: bool | Env = ...,
        allow_lhs_tmem_layout_conversion: bool | Env = ...,
        store_tmem_to_global_bypass_smem: bool | Env = ...,
        partition_scheduling_enable_dump_dot: bool | Env = ...,
        partition_scheduling_dump_data_only: bool | Env = ...,
        partition_scheduling_dump_loop_only: bool | Env = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        ptxas: str | os.PathLike[str] | NvidiaTool | Env = ...,
        ptxas_blackwell: str | os.PathLike[str] | NvidiaTool | Env = ...,
        cuobjdump: str | os.PathLike[str] | NvidiaTool | Env = ...,
        nvdisasm: str | os.PathLike[str] | NvidiaTool | Env = ...,
        ptxas_options: str | Env | None = ...,
        disable_ptxas_opt: bool | Env = ...,
        mock_ptx_version: str | Env | None = ...,
        dump_nvptx: bool | Env = ...,
        dump_ptxas_log: bool | Env = ...,
        libdevice_path: str | os.PathLike[str] | Env | None = ...,
        libcuda_path: str | os.PathLike[str] | Env | None = ...,
        disable_mma_v3: bool | Env = ...,
        disable_mma_v5: bool | Env = ...,
        allow_lhs_tmem_layout_conversion: bool | Env = ...,
        store_tmem_to_global_bypass_smem: bool | Env = ...,
        partition_scheduling_enable_dump_dot: bool | Env = ...,
        partition_scheduling_dump_data_only: bool | Env = ...,
        partition_scheduling_dump_loop_only: bool | Env = ...,
    ) -> Local: ...

nvidia: _nvidia_knobs

class _amd_knobs(amd_knobs):
    def scope(
        self,
        /,
        *,
        use_buffer_ops: bool | Env = ...,
        use_buffer_atomics: bool | Env = ...,
        buffer_ops_analyze_small_tensor_range: bool | Env = ...,
        use_block_pingpong: bool | Env | None = ...,
        use_in_thread_transpose: bool | Env | None = ...,
        use_async_copy: bool | Env | None = ...,
        use_coexec_scheduler: bool | Env | None = ...,
        use_expert_scheduling: bool | Env | None = ...,
        global_prefetch: int | Env = ...,
        local_prefetch: int | Env = ...,
        scalarize_packed_fops: bool | Env = ...,
        dump_amdgcn: bool | Env = ...,
        dump_mir: str | os.PathLike[str] | Env | None = ...,
        swap_mir: str | os.PathLike[str] | Env | None = ...,
        swap_mir_enable_misched: bool | Env = ...,
        codegen_path: str | os.PathLike[str] | Env | None = ...,
        lld_path: str | os.PathLike[str] | Env | None = ...,
        libhip_path: str | os.PathLike[str] | Env | None = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        use_buffer_ops: bool | Env = ...,
        use_buffer_atomics: bool | Env = ...,
        buffer_ops_analyze_small_tensor_range: bool | Env = ...,
        use_block_pingpong: bool | Env | None = ...,
        use_in_thread_transpose: bool | Env | None = ...,
        use_async_copy: bool | Env | None = ...,
        use_coexec_scheduler: bool | Env | None = ...,
        use_expert_scheduling: bool | Env | None = ...,
        global_prefetch: int | Env = ...,
        local_prefetch: int | Env = ...,
        scalarize_packed_fops: bool | Env = ...,
        dump_amdgcn: bool | Env = ...,
        dump_mir: str | os.PathLike[str] | Env | None = ...,
        swap_mir: str | os.PathLike[str] | Env | None = ...,
        swap_mir_enable_misched: bool | Env = ...,
        codegen_path: str | os.PathLike[str] | Env | None = ...,
        lld_path: str | os.PathLike[str] | Env | None = ...,
        libhip_path: str | os.PathLike[str] | Env | None = ...,
    ) -> Local: ...

amd: _amd_knobs

class _cpu_knobs(cpu_knobs):
    def scope(
        self,
        /,
        *,
        threads: int | Env | None = ...,
        opt_level: int | Env = ...,
        arch: str | Env = ...,
        fast_math: bool | Env = ...,
        check_bounds: bool | Env | None = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        threads: int | Env | None = ...,
        opt_level: int | Env = ...,
        arch: str | Env = ...,
        fast_math: bool | Env = ...,
        check_bounds: bool | Env | None = ...,
    ) -> Local: ...

cpu: _cpu_knobs

class _proton_knobs(proton_knobs):
    def scope(
        self,
        /,
        *,
        disable: bool | Env = ...,
        cupti_lib_dir: str | os.PathLike[str] | Env | None = ...,
        cupti_dir: str | os.PathLike[str] | Env | None = ...,
        cupti_lib_blackwell_dir: str | os.PathLike[str] | Env = ...,
        enable_nvtx: bool | Env = ...,
        enable_hw_trace: bool | Env = ...,
        profile_buffer_size: int | str | Env = ...,
        profile_metric_buffer_size: int | str | Env = ...,
        hsa_runtime_path: str | os.PathLike[str] | Env | None = ...,
        hsa_runtime_library: str | Env | None = ...,
        rocprofiler_sdk_include_path: str | os.PathLike[str] | Env | None = ...,
        rocprofiler_sdk_lib_path: str | os.PathLike[str] | Env | None = ...,
        rocprofiler_sdk_library: str | Env | None = ...,
        roctracer_lib_path: str | os.PathLike[str] | Env | None = ...,
        roctracer_library: str | Env | None = ...,
        roctx_lib_path: str | os.PathLike[str] | Env | None = ...,
        roctx_library: str | Env = ...,
    ) -> Scope: ...
    def local(
        self,
        /,
        *,
        disable: bool | Env = ...,
    ) -> Local: ...

proton: _proton_knobs

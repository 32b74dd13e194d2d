"""Holds all that knobs knows of torch's insides: where its parts are, and what each release can do.

Importing this module does not import torch. An accessor does, unless it says what it gives without torch.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from knobs.core.environ import getenv

if TYPE_CHECKING:

    class GraphDetails(Protocol):
        """An `FxGraphHashDetails`: what torch makes a graph's key of. It pickles each attribute, even added ones."""

        gm: Any
        example_inputs: list[Any]
        fx_kwargs: dict[str, Any]
        inductor_config: dict[str, Any]
        system_info: dict[str, Any]
        torch_version: bytes
        user_defined_triton_source: list[Any]
        triton_knobs: str
        triton_knobs_operators: str

    class InductorTuner(Protocol):
        """A `CachingAutotuner`: one generated kernel with its candidates."""

        fn: Any
        filename: str | None
        inductor_meta: dict[str, Any]
        launchers: list[Any]

    class StaticKernel(Protocol):
        """A kernel that Inductor loads and launches without Triton."""

        name: str
        hash: str
        cubin_path: str | None
        cubin_raw: bytes | None


# Modules


def _module(name: str) -> Any:
    return sys.modules.get(name) or import_module(name)


def package() -> Any:
    """Return the module `torch`, and import it if need be."""
    return _module("torch")


def if_imported(name: str = "") -> Any:
    """Return torch, or its module `name`, if the program has imported that; or else `None`."""
    return sys.modules.get(f"torch.{name}".rstrip("."))


def version() -> tuple[int, int]:
    major, minor = package().__version__.split(".")[:2]
    return int(major), int(minor)


def inductor_config() -> Any:
    return _module("torch._inductor.config")


def autograd_config() -> Any:
    return _module("torch._functorch.config")


def codecache() -> Any:
    return _module("torch._inductor.codecache")


def artifact_packer() -> Any:
    """Return the module that packs Triton's folder into an artifact of `torch.compiler.precompile`."""
    return _module("torch.compiler._triton_runtime_cache")


# Tensors and devices


def is_tensor(value: object) -> bool:
    """Return whether this is a tensor. Without torch, nothing is."""
    return isinstance(value, getattr(if_imported(), "Tensor", ()))


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """Pause `torch.jit.trace` for the block."""
    native = package()._C
    tracing = native._get_tracing_state()
    native._set_tracing_state(None)
    try:
        yield
    finally:
        native._set_tracing_state(tracing)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's work on tensors from the program's tracers and modes, such as selective checkpointing."""
    torch = package()
    with _untraced(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@_untraced()
def shape_of(tensor: Any) -> tuple[int, ...]:
    """Return a tensor's shape as integers. Under `torch.jit.trace`, its own `shape` holds tensors."""
    return tuple(tensor.shape)


@unobserved()
def buffer_of(nested: Any) -> Any:
    """Return the flat tensor that holds a nested tensor's elements. A nested tensor itself has no shape."""
    return nested.values()


def is_shared(tensor: Any) -> bool:
    """Return whether a tensor is in symmetric memory, or shared between processes."""
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # It has none of its own.
        return False
    if tensor.is_cpu:
        return bool(storage.is_shared())
    sent_or_received = getattr(if_imported("multiprocessing.reductions"), "shared_cache", {})
    if any(each.cdata == storage._cdata for each in list(sent_or_received.values())):
        return True
    is_symmetric = getattr(if_imported("distributed._symmetric_memory"), "is_symm_mem_tensor", None)
    if is_symmetric is not None and is_symmetric(tensor):
        return True
    # Symmetric memory, and what a library has mapped from another rank, does not come from torch's allocator.
    return has_ranks() and not storage.resizable()


def has_ranks() -> bool:
    """Return whether this process is a rank of a distributed job."""
    ranks = distributed()
    return (ranks is not None and ranks.is_initialized()) or getenv("WORLD_SIZE") not in (None, "", "1")


def distributed() -> Any:
    """Return `torch.distributed` if a group could exist, or else `None`."""
    module = if_imported("distributed")
    return module if module is not None and module.is_available() else None


def started_cuda() -> Any:
    """Return `torch.cuda` if the program has begun to use a GPU, or else `None`."""
    cuda = if_imported("cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def current_device_in_c() -> Any:
    """Return the function behind `torch.cuda.current_device`, which also starts CUDA; or `None` in a CPU build."""
    return getattr(package()._C, "_cuda_getDevice", None)


def has_context(device: int) -> bool:
    """Return whether this process already has a CUDA context on the device. Asking makes none."""
    return bool(package()._C._cuda_hasPrimaryContext(device))


def forget_triton() -> None:
    """Make torch ask again whether Triton has a device, and which backend's hash goes into its keys."""
    for name in ("has_triton", "triton_backend", "triton_hash_with_backend"):
        getattr(getattr(if_imported("utils._triton"), name, None), "cache_clear", bool)()


# torch.compile


def inductor_folder() -> str:
    """Return the folder of Inductor's own caches, without making it."""
    default = _module("torch._inductor.runtime.cache_dir_utils").default_cache_dir
    return getenv("TORCHINDUCTOR_CACHE_DIR") or str(default())


def system() -> dict[str, Any]:
    """Return Inductor's own description of the device and of Triton, without the knobs that the bridge adds."""
    describe = codecache().CacheBase.get_system
    return dict(getattr(describe, "unsalted", describe)())


def matmul_precision() -> str:
    """Return the precision as Inductor's timings of matmuls key it. torch 2.15 brought a function for that."""
    return str(getattr(codecache(), "fp32_matmul_precision_key", package().get_float32_matmul_precision)())


def bundles_kernels() -> bool:
    """Return whether Inductor packs the files of a graph's kernels into the graph."""
    return bool(_module("torch._inductor.triton_bundler").TritonBundler.is_enabled())


def is_shape_env(value: object) -> bool:
    return isinstance(value, _module("torch.fx.experimental.symbolic_shapes").ShapeEnv)


def traced_code() -> list[Any]:
    """Return the code objects that Dynamo has traced for the graph that is being compiled."""
    return list(getattr(package()._guards.TracingContext.try_get(), "traced_code", ()))


def operator_tables() -> list[dict[Any, Any]]:
    """Return the tables, by operator, of Inductor's lowerings and of the decompositions."""
    tables = (
        ("_inductor.lowering", "lowerings"),
        ("_inductor.decomposition", "decompositions"),
        ("_decomp", "decomposition_table"),
    )
    return [getattr(if_imported(module), name, {}) for module, name in tables]


def overloads_of(value: Any) -> list[Any]:
    """Return the operators that a value stands for, if any."""
    torch = package()
    if isinstance(value, torch._library.custom_ops.CustomOpDef):
        return [value._opoverload]
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [getattr(value, name) for name in value.overloads()]
    return [value] if isinstance(value, torch._ops.OpOverload) else []


def is_namespace_of_operators(value: object) -> bool:
    return isinstance(value, package()._ops._OpNamespace | package()._ops._Ops)


def definition_of(operator: Any) -> Any:
    """Return what `torch.library.custom_op` made for an operator, or `None` if it was registered another way."""
    return package()._library.custom_ops.OPDEFS.get(operator._schema.name)


def map_leaves(function: Callable[[Any], Any], tree: object) -> Any:
    """Return nested tuples, lists and dictionaries with `function` applied to each value in them."""
    return _module("torch.utils._pytree").tree_map(function, tree)


class CompileReport(NamedTuple):
    """What Dynamo says of one finished compile."""

    number: object
    """Dynamo's number for the function."""
    function: str
    """Empty for a backward, and where Dynamo gave up before it began."""
    defined_at: str
    is_backward: bool
    failed_guard: str
    """For a recompile, Dynamo's text of why the earlier code does not fit."""


def compile_report(metrics: dict[str, Any]) -> CompileReport | None:
    """Return the report in Dynamo's metrics, or `None` if they are of work at run time, such as tuning."""
    if metrics.get("is_runtime"):
        return None
    compile_id = metrics.get("compile_id") or package()._guards.CompileContext.current_compile_id()
    return CompileReport(
        number=getattr(compile_id, "frame_id", None),
        function=metrics.get("co_name") or "",
        defined_at=f"{metrics.get('co_filename')}:{metrics.get('co_firstlineno')}",
        is_backward=metrics.get("is_forward") is False,
        failed_guard=metrics.get("recompile_reason") or "",
    )


class FailedGuard(NamedTuple):
    """What changed of which argument. A field is empty where Dynamo's text does not say."""

    aspect: str = ""
    argument: str = ""
    dimension: str = ""
    before: str = ""
    after: str = ""


_ARGUMENT = r"(?P<argument>[A-Za-z_]\w*(?:\.\w+|\[[^\]]*\])*?)"
_AT_INDEX = r"at index (?P<dimension>\d+)"
_VALUES = r"expected (?P<before>\w+), actual (?P<after>\w+)"
_GUARDS = (  # each aspect, with a way in which Dynamo's text for it begins
    ("size", rf"tensor '{_ARGUMENT}' size mismatch {_AT_INDEX}\. {_VALUES}"),
    ("size", rf"[-+*/%<=>\d\s(]*{_ARGUMENT}\.size\(\)\[(?P<dimension>\d+)\]"),
    ("stride", rf"tensor '{_ARGUMENT}' stride mismatch {_AT_INDEX}\. {_VALUES}"),
    ("rank", rf"tensor '{_ARGUMENT}' rank mismatch\. {_VALUES}"),
    ("dtype", rf"tensor '{_ARGUMENT}' dtype mismatch\. {_VALUES}"),
    ("length", rf"len\({_ARGUMENT}\) [=!]= "),
    ("value", rf"{_ARGUMENT} == "),
)


def parse_failed_guard(text: str) -> FailedGuard:
    """Return what Dynamo's reason for a recompile says. Of values it takes only sizes, strides, ranks and dtypes."""
    reason = text[:1000].partition(": ")[2]  # The number of the earlier compile comes first.
    for aspect, pattern in _GUARDS:
        match = re.match(pattern, reason)
        if match:
            return FailedGuard(aspect, **match.groupdict())
    return FailedGuard()


# Capabilities


def has_precompile_artifacts() -> bool:
    return version() >= (2, 15)


def has_accelerator_graphs() -> bool:
    return hasattr(package().accelerator, "Graph")


def has_tracked_process_pool() -> bool:
    return hasattr(_module("torch._inductor.async_compile"), "TrackedProcessPoolExecutor")


def has_pipelined_tuning_pool() -> bool:
    return hasattr(_module("torch._inductor.autotune_process"), "AutotuneProcessPool")

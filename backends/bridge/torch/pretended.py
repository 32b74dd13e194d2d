"""Shows torch a pretended card. All else that would reach a GPU passes `_lazy_init`, which raises."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from importlib import import_module, machinery
from typing import Any

from knobs.backends.adapters import torch, torch_modes
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.pretend import pretence
from knobs.backends.pretend.errors import refusal


def _group(name: str, lost: str, after: str) -> Group:
    """Declare a group that is applied only while a card is pretended, once the module `after` is imported."""
    return Group(name, lost=lost, stage=Stage.ON_DEMAND, after=after, when=lambda: pretence.current is not None)


card = _group("pretended card", "runtime.pretend does not reach torch", "torch")
eager = _group("pretended compile", "torch.compile writes code for the CPU under runtime.pretend", "torch._dynamo")
building = _group("pretended nvcc", "a missing nvcc is not explained", "torch.utils.cpp_extension")
profiling = _group("pretended profiler", "torch's profiler looks for a GPU under runtime.pretend", "torch")
GROUPS = (card, eager, building, profiling)


def _ours(path: str) -> Any:
    """Return `module.name` of the folder `pretend/torch`, which can be imported only after torch."""
    module, _, name = path.partition(".")
    return getattr(import_module(f"knobs.backends.pretend.torch.{module}"), name)


def _returning(value: object) -> Callable[..., Any]:
    """Return a function that takes any arguments and returns `value`."""
    return lambda *_, **__: value


def _generator() -> Any:
    """Return the pretended card's default generator of random numbers."""
    return _ours("random.default")


# For each module, its functions and what stands in for them: a function, or the name of one for `_ours`.
_FUNCTIONS: dict[str, dict[str, Any]] = {
    "torch.cuda": {
        "_lazy_init": "cuda.start_cuda",
        "is_available": _returning(True),
        "device_count": _returning(1),
        "get_device_properties": "cuda.properties",
        "get_arch_list": lambda: [pretence.card().target.replace("sm", "sm_")],
        "is_bf16_supported": lambda including_emulation=True: including_emulation or pretence.card().capability[0] > 7,
        **dict.fromkeys(("current_device", "set_device"), "cuda.select"),
        **{name: f"cuda.{name}" for name in ("current_stream", "default_stream", "set_stream")},
        **dict.fromkeys(("init", "synchronize", "ipc_collect", "set_sync_debug_mode", "_sleep"), "cuda.nothing"),
    },
    "torch.cuda.memory": {
        "mem_get_info": "cuda.free_and_total_memory",
        "memory_stats": "cuda.memory_statistics",
        "memory_summary": _returning("The memory of a pretended card is not counted."),
        "memory_stats_as_nested_dict": lambda device=None: {},
        **dict.fromkeys(("empty_cache", "set_per_process_memory_fraction"), "cuda.nothing"),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats"), "cuda.nothing"),
    },
    "torch.cuda.random": {
        "get_rng_state": lambda device="cuda": _generator().get_state(),
        "initial_seed": lambda: _generator().initial_seed(),
    },
    "torch.cuda.graphs": {"is_current_stream_capturing": _returning(False), "graph_pool_handle": _returning((0, 0))},
    "torch.cuda.nvtx": dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), "cuda.nothing"),
    "torch.backends.cudnn": {"m.is_acceptable": _returning(False)},  # `m` is the module behind a proxy.
}

# The same for classes and for functions written in C, some of which a build for the CPU lacks.
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "torch": {"Generator": "random.Generator"},
    "torch.cuda": {
        **{name: f"cuda.{name}" for name in ("Stream", "ExternalStream", "Event")},
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), "cuda.select"),
        "CUDAGraph": "cuda.Graph",
        "_initialized": True,
    },
    "torch._C": {
        "_cuda_getCurrentRawStream": lambda device: _ours("cuda.current_stream")().cuda_stream,
        **dict.fromkeys(("_get_accelerator", "_accelerator_getAccelerator"), lambda *_: torch.package().device("cuda")),
        **dict.fromkeys(("_accelerator_getDeviceIndex", "_accelerator_setDeviceIndex"), "cuda.select"),
        **dict.fromkeys(("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"), "cuda.select"),
        **dict.fromkeys(("_accelerator_synchronizeDevice", "_host_emptyCache"), "cuda.nothing"),
        "_scatter": "cuda.scatter",
        "_gather": "cuda.gather",
        "_accelerator_getStream": "cuda.current_stream",
        "_accelerator_setStream": "cuda.set_stream",
        "_accelerator_getMemoryInfo": "cuda.free_and_total_memory",
        "_accelerator_isAllocatorInitialized": _returning(False),
    },
}


def _resolved(stand_in: Any) -> Any:
    """Return a stand-in from the tables above. One that is a text is looked up by `_ours`."""
    return _ours(stand_in) if isinstance(stand_in, str) else stand_in


def _fresh(stand_in: Any) -> Callable[[Any], Callable[..., Any]]:
    """Return the maker of a replacement. Each gets a function of its own, since it takes the original's name."""
    return lambda _: lambda *args, **kwargs: _resolved(stand_in)(*args, **kwargs)


def _while_pretending(stand_in: Any, real: Any) -> Any:
    """Return a stand-in. A function calls the `real` one after the pretence, for a module that imported it by name."""
    ours = _resolved(stand_in)
    if real is None or not inspect.isfunction(ours):
        return ours
    return lambda *args, **kwargs: (real if pretence.current is None else ours)(*args, **kwargs)


for _module, _stand_ins in _FUNCTIONS.items():
    for _name, _stand_in in _stand_ins.items():
        card.replace(f"{_module}:{_name}")(_fresh(_stand_in))
for _module, _stand_ins in _ATTRIBUTES.items():
    for _name, _stand_in in _stand_ins.items():
        card.assign(f"{_module}:{_name}", functools.partial(_while_pretending, _stand_in), is_new=True)

for _name in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
    card.assign(f"torch.cuda:{_name}Tensor", lambda real: _ours("cuda.tensor_type")(real.__name__))
for _name in ("Stream", "Event"):
    card.assign(f"torch:{_name}", lambda real: _ours("cuda.for_any_device")(real, _ours(f"cuda.{real.__name__}")))

card.assign("torch.cuda:default_generators", lambda _: (_generator(),))
card.assign("torch.version:cuda", lambda real: _ours("cuda.version_of_cuda")(real))
card.assign("torch.version:hip", lambda real: _ours("cuda.version_of_hip")(real))

for _target, _name in (
    ("torch.autograd.graph:_engine_run_backward", "calls.run_backward"),
    ("torch._C:_autograd._push_saved_tensors_default_hooks", "calls.push_hooks_for_saved_tensors"),
    ("torch.serialization:location_tag", "calls.location_of"),
    ("torch.serialization:default_restore_location", "calls.restore"),
):
    card.wrap(_target)(lambda *args, _name=_name, **kwargs: _ours(_name)(*args, **kwargs))


@card.wrap("torch.distributed.distributed_c10d:_new_process_group_helper", when=lambda: bool(torch.distributed()))
def _with_gloo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make a group that would use NCCL with gloo, which takes tensors on the CPU."""
    bound = inspect.signature(original).bind(*args, **kwargs).arguments
    if "nccl" in bound["backend"] or bound["backend"] == "undefined":
        bound["backend"] = torch.distributed().Backend("gloo")
        bound.pop("backend_options", None)
    bound.pop("device_id", None)
    return original(**bound)


def _enter_the_modes() -> None:
    """Put this thread under the pretence's function mode and dispatch mode, if a card is pretended."""
    owner = pretence.current
    if owner is not None:
        torch_modes.enter_modes(_ours("calls.Calls")(owner), _ours("operators.Operators")(owner))


@card.wrap("threading:Thread._bootstrap_inner")
def _also_in_new_threads(original: Callable[..., None], thread: Any) -> None:
    """Run a new thread under the modes, which belong to one thread each."""
    if thread.name.startswith("knobs"):
        return original(thread)
    _enter_the_modes()
    try:
        return original(thread)
    finally:
        torch_modes.leave_modes(_ours("calls.Calls"), _ours("operators.Operators"))


@card.wrap("importlib.machinery:ExtensionFileLoader.exec_module")
def _guarding_extensions(original: Callable[..., None], loader: object, module: types.ModuleType) -> None:
    """Import a C extension, and guard its functions against tensors on the pretended card."""
    original(loader, module)
    _ours("extensions.guard")(module)


@card.setup
def _pretend_in_this_thread(changes: Changes) -> None:
    """Guard the loaded C extensions, clear what torch remembers of devices, and enter the modes.

    It also prints the announcement of the pretence.
    """
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and isinstance(
            vars(module).get("__loader__"), machinery.ExtensionFileLoader
        ):
            _ours("extensions.guard")(module)
    for forget in (torch_modes.forget_the_device_module, torch.forget_triton):
        forget()
        changes.on_undo(forget)
    _enter_the_modes()
    changes.on_undo(lambda: torch_modes.leave_modes(_ours("calls.Calls"), _ours("operators.Operators")))
    assert pretence.current is not None
    pretence.current.announce()


@profiling.wrap("torch.autograd.profiler:profile.__init__")
def _profiling_the_cpu(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Make a profiler that records only the CPU, where all the work is done."""
    kwargs.pop("use_cuda", None)
    original(*args, **{**kwargs, "use_device": None, "use_cpu": True})


eager.assign("torch._dynamo.eval_frame:_stance", lambda _: torch_modes.eager_stance())


@eager.wrap("torch._dynamo.eval_frame:_callback_from_stance", ["callback"])
def _never_compiling(original: Callable[..., Any], callback: Any) -> None:
    """Give Dynamo no callback, so that compiled functions run eagerly, and say so once."""
    if callback:
        pretence.say_once(
            "functions under torch.compile run eagerly while pretending; their graphs still need the card"
        )


@building.wrap("torch.utils.cpp_extension:_join_cuda_home")
def _refusing_to_build(original: Callable[..., str], *paths: str) -> str:
    """Return a path in the CUDA toolkit, or raise `CannotPretend` if there is no toolkit."""
    try:
        return original(*paths)
    except OSError:
        raise refusal("Building a CUDA extension") from None

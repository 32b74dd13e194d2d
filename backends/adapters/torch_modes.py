"""torch's insides that pretending needs: the two stacks of modes, storages, and the kernels of an operator.

Importing this module does not import torch. Calling a function does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from knobs.backends.adapters.torch import package

# Modes. Each thread has a stack of function modes, and one of dispatch modes.


def function_mode_class() -> Any:
    return package().overrides.TorchFunctionMode


def dispatch_mode_class() -> Any:
    """Return a base for a dispatch mode that also takes operators of higher order, and does not import Dynamo."""
    base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    settings = {"supports_higher_order_operators": True, "_should_skip_dynamo": classmethod(lambda _: False)}
    return type("DispatchMode", (base,), settings)


def function_modes() -> list[Any]:
    """Return this thread's function modes, outermost first."""
    return package().overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def enter_modes(function_mode: Any, dispatch_mode: Any) -> None:
    """Put this thread under two modes. They go outside the program's own, whose blocks may end first."""
    context = import_module("torch.utils._device").DeviceContext  # It insists on being the outermost.
    functions, dispatches = _take_modes()
    functions.insert(sum(isinstance(mode, context) for mode in functions[:1]), function_mode)
    _put_modes(functions, [dispatch_mode, *dispatches])


def leave_modes(*classes: type) -> None:
    """Take the modes of these classes from this thread, wherever they are in its stacks."""
    _put_modes(*([mode for mode in stack if not isinstance(mode, classes)] for stack in _take_modes()))


def _take_modes() -> tuple[list[Any], list[Any]]:
    """Empty this thread's two stacks, and return its function modes and its dispatch modes, outermost first."""
    native = package()._C
    functions = [native._pop_torch_function_stack() for _ in range(native._len_torch_function_stack())]
    dispatches = [native._pop_torch_dispatch_stack(None) for _ in range(native._len_torch_dispatch_stack())]
    return functions[::-1], dispatches[::-1]


def _put_modes(functions: list[Any], dispatches: list[Any]) -> None:
    """Push modes onto this thread's two stacks, outermost first."""
    for mode in functions:
        package()._C._push_on_torch_function_stack(mode)
    for mode in dispatches:
        package()._C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def dispatch_mode_pushed(mode: Any) -> Iterator[None]:
    package()._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        package()._C._pop_torch_dispatch_stack(None)


def is_tracing() -> bool:
    """Return whether torch is running the program's code on fake tensors, or making a graph of it."""
    native = package()._C
    keys = native._TorchDispatchModeKey
    return any(native._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    """Return a block in which neither a function mode nor a subclass of `Tensor` sees a call."""
    return package()._C.DisableTorchFunction()  # type: ignore[no-any-return]


# Devices and tensors


def factories() -> set[Any]:
    """Return the functions that make a tensor on the default device, if one is set."""
    return set(import_module("torch.utils._device")._device_constructors()) - {parser_of_to()}


def default_device() -> Any:
    """Return the device of `torch.set_default_device` or `with torch.device(...)`, or `None`."""
    context = import_module("torch.utils._device").DeviceContext
    return next((mode.device for mode in reversed(function_modes()) if isinstance(mode, context)), None)


def parser_of_to() -> Any:
    """Return the function by which `Module.to` reads its arguments."""
    return package()._C._nn._parse_to


def packers_of_sequences() -> tuple[Any, ...]:
    """Return the functions whose second result, the lengths of sequences, is on the CPU whatever their input."""
    return package()._pack_padded_sequence, package()._pad_packed_sequence


def memory_of(tensor: Any) -> Any:
    """Return an object that takes attributes, and that a tensor shares with its views: its storage, if it has one."""
    native = package()._C
    with native.DisableTorchFunction():
        while native._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = native._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if native._has_storage(tensor) else tensor


def is_really_on_cpu(tensor: Any) -> bool:
    """Return whether a tensor's memory is on the CPU, whatever device a function mode pretends for it."""
    with without_function_modes():
        return bool(tensor.is_cpu)


def text_of(tensor: Any, **options: Any) -> str:
    """Return a tensor's `repr`, without showing that call to the function modes."""
    return str(package()._tensor_str._str(tensor, **options))


def forget_the_device_module() -> None:
    """Make `torch.get_device_module` look again, where it remembers its answer."""
    getattr(package().get_device_module, "cache_clear", bool)()


def eager_stance() -> Any:
    """Return the value of Dynamo's `_stance` under which compiled functions run as plain Python."""
    return import_module("torch._dynamo.eval_frame").DynamoStance("force_eager")


# Operators


def is_operator(function: Any) -> bool:
    """Return whether a function or method has the name of one of torch's operators that returns a tensor."""
    name = getattr(function, "__name__", "").strip("_").partition(".")[0]
    schemas = package()._C._jit_get_schemas_for_operator(f"aten::{name}")
    return name != "detach" and any("Tensor" in str(each.type) for schema in schemas for each in schema.returns)


def is_custom_operator(value: object) -> bool:
    """Return whether this is an operator that a library has defined, or all overloads of one."""
    operators = package()._ops
    if isinstance(value, operators.OpOverloadPacket):
        return not value._qualified_op_name.startswith("aten::")
    return isinstance(value, operators.OpOverload) and value.namespace != "aten"


def composite_overload(operator: Any) -> Any:
    """Return the overload that a call of an operator means, if that is certain and it only calls other operators."""
    if isinstance(operator, package()._ops.OpOverloadPacket):
        names = operator.overloads()
        if len(names) != 1:
            return None
        operator = getattr(operator, names[0])
    name = operator.name()
    return operator if _is_registered(name, "CompositeImplicitAutograd") and not _is_registered(name, "CUDA") else None


def _is_registered(name: str, key: str) -> bool:
    """Return whether the dispatcher knows an operator, unlike TorchScript's own, and has a kernel under this key."""
    native = package()._C
    return bool(native._dispatch_has_kernel(name) and native._dispatch_has_kernel_for_dispatch_key(name, key))


def has_kernel(operator: Any, device: str) -> bool:
    """Return whether an operator can run on "CPU" or "CUDA", also by a kernel for all devices."""
    keys = (device, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return any(_is_registered(operator.name(), key) for key in keys)


def is_written_for_each_device(operator: Any) -> bool:
    """Return whether this is one of torch's own operators, with a kernel that is only for the CPU."""
    is_torchs = isinstance(operator, package()._ops.OpOverload) and operator.namespace == "aten"
    return is_torchs and _is_registered(operator.name(), "CPU")


def has_native_kernel(operator: Any, device: str) -> bool:
    """Return whether an operator has a kernel for just this device, and that was not registered from Python."""
    has_own = _is_registered(operator.name(), device)
    name = operator.name().replace("::", "/")
    return has_own and not {f"{name}/{device}", f"{name}.default/{device}"} & package().library._impls


@functools.cache
def is_left_alone_by_autocast(name: str) -> bool:
    """Return whether torch has an operator of this name, and CUDA's autocast has no rule for any overload of it."""
    native = package()._C
    overloads = [
        f"{schema.name}.{schema.overload_name}" for schema in native._jit_get_schemas_for_operator(f"aten::{name}")
    ]
    known = [each.rstrip(".") for each in overloads if native._dispatch_has_kernel(each.rstrip("."))]
    return bool(known) and not any(_is_registered(each, "AutocastCUDA") for each in known)


def call_cuda_kernel(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the kernel that an operator has for CUDA, wherever its tensors are."""
    native = package()._C
    return operator.redispatch(native.DispatchKeySet(native.DispatchKey.CUDA), *args, **kwargs)

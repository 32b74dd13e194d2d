"""Sees the program's calls of torch's functions and of tensors' methods, as a `TorchFunctionMode`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import torch, torch_modes
from knobs.backends.pretend import pretence
from knobs.backends.pretend.errors import refusal
from knobs.backends.pretend.torch import autocast, places
from knobs.backends.pretend.torch.places import Place, call_in, is_on_card, means_the_card, tensors_in

_torch = torch.package()
Tensor = _torch.Tensor
CPU, CARD = _torch.device("cpu"), _torch.device("cuda", 0)
_FACTORIES = torch_modes.factories()
_FROM_DATA = (_torch.tensor, _torch.as_tensor, _torch.asarray)
_ON_THE_HOST = {each for each in _FACTORIES if each not in _FROM_DATA and not each.__name__.startswith("sparse_")}
"""The functions whose result is on the host unless a device is given, wherever their arguments are."""

Handler = Callable[..., Any]
_handlers: dict[object, Handler] = {}  # Each gets the function, and then its arguments.


class Calls(torch_modes.function_mode_class()):  # type: ignore[misc]
    """It does nothing once its pretence is over, since another thread's modes cannot be taken from it."""

    def __init__(self, owner: pretence.Pretence) -> None:
        self._owner = owner

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._owner is not pretence.current:
            return function(*args, **kwargs or {})
        return _handlers.get(function, _call)(function, *args, **kwargs or {})


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that needs no handler of its own, with the place that its arguments imply."""
    if getattr(function, "__name__", None) == "__get__":
        return function(*args)
    is_custom = torch_modes.is_custom_operator(function)
    composite = torch_modes.composite_overload(function) if is_custom else None
    if composite is not None:  # It is the program's code, which must not be told that its tensors are on the CPU.
        return with_calls_seen(torch_modes.call_cuda_kernel, composite, args, kwargs)
    device = None if is_custom else _device_argument(function, kwargs)
    if device is None and function in _ON_THE_HOST:
        place = Place.HOST
    elif device is None:
        has_one_on_card = any(map(is_on_card, tensors_in((*args, *kwargs.values()))))
        place = Place.CARD if has_one_on_card else Place.OF_INPUTS
    elif means_the_card(device):
        place, kwargs["device"] = Place.CARD, CPU
    else:
        place = Place.HOST
    if place is Place.CARD:
        _check_generator(kwargs.get("generator"), "cuda")
        args, kwargs = autocast.cast(function, _with_scalars_that_learn(args), kwargs)
    elif place is Place.HOST and str(device) != "meta":
        _check_generator(kwargs.get("generator"), "cpu")
    elif torch_modes.is_tracing():
        _check_fake_tensors(function, args, kwargs)
    wants_pinned = kwargs.pop("pin_memory", False)
    if place is Place.CARD and _torch.is_autocast_enabled("cpu"):
        function = _torch.autocast("cpu", enabled=False)(function)
    result = call_in(place, function, *args, **kwargs)
    if wants_pinned:
        places.pin(result)
    return result


def _device_argument(function: Any, kwargs: dict[str, Any]) -> Any:
    """Return the device that a call names, or that `torch.set_default_device` or `with torch.device` gives it."""
    device = kwargs.get("device")
    return torch_modes.default_device() if device is None and function in _FACTORIES else device


def _check_generator(generator: Any, kind: str) -> None:
    if generator is not None and generator.device.type != kind:
        raise RuntimeError(f"Expected a '{kind}' device type for generator but found '{generator.device.type}'")


def _check_fake_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse an operator on fake tensors for which autograd would ask the GPU for a stream, and abort the process."""
    tensors = tensors_in((*args, *kwargs.values()))
    is_recorded = _torch.is_grad_enabled() and any(each.requires_grad and each.is_cuda for each in tensors)
    if is_recorded and torch_modes.is_operator(function):
        raise refusal("Tracing with gradients on cuda, as torch.export does outside torch.no_grad(),")


def _with_scalars_that_learn(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments of a call on the card, such that a scalar on the host gets its gradient there."""
    return tuple(_keeping_its_gradient(each) if _learns(each, False) and not each.dim() else each for each in args)


def _learns(value: Any, on_card: bool) -> bool:
    """Return whether this is a tensor that a call would give a gradient, and is on the card or is not."""
    return (
        isinstance(value, Tensor) and value.requires_grad and _torch.is_grad_enabled() and is_on_card(value) == on_card
    )


def _keeping_its_gradient(tensor: Any) -> Any:
    """Return a view of a tensor, whose gradient is moved to where the tensor is."""
    view, to_card = call_in(Place.OF_INPUTS, Tensor.view_as, tensor, tensor), is_on_card(tensor)
    if view.requires_grad:
        view.register_hook(lambda gradient: _copy(gradient, to_card))
    return view


def _handles(*functions: object) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return declare


def _answer_on_card(function: object, answer: Callable[..., Any]) -> None:
    """Declare what a method or property gives for a tensor on the card. `answer` gets the call's arguments."""

    def handler(function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (answer if is_on_card(tensor) else function)(tensor, *args, **kwargs)

    _handlers[function] = handler


def _refuse_numpy(*_: Any, **__: Any) -> None:
    raise TypeError(
        "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
    )


def _refuse_dlpack(*_: Any, **__: Any) -> None:
    raise refusal("Handing a tensor on cuda to another library, by DLPack,")


_answer_on_card(Tensor.device.__get__, lambda _: CARD)
_answer_on_card(Tensor.is_cuda.__get__, lambda _: True)
_answer_on_card(Tensor.is_cpu.__get__, lambda _: False)
_answer_on_card(Tensor.get_device, lambda _: 0)
_answer_on_card(_torch.get_device, lambda _: 0)
_answer_on_card(Tensor.record_stream, lambda *_, **__: None)
_answer_on_card(Tensor.numpy, lambda tensor, force=False: tensor.numpy(force=True).copy() if force else _refuse_numpy())
_answer_on_card(Tensor.__array__, _refuse_numpy)
_answer_on_card(Tensor.__dlpack__, _refuse_dlpack)
_answer_on_card(Tensor.__repr__, lambda tensor, **kwargs: with_calls_seen(torch_modes.text_of, tensor, **kwargs))
_handlers[Tensor.is_pinned] = lambda function, tensor, *_, **__: places.is_pinned(tensor)


@_handles(Tensor.__format__)
def _format(function: Any, tensor: Any, /, spec: str) -> Any:
    return with_calls_seen(object.__format__, tensor, spec) if tensor.dim() else function(tensor, spec)


def with_calls_seen(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under our mode. torch takes a mode away while that handles a call."""
    owner = pretence.current
    if (
        owner is None
        or torch_modes.is_tracing()
        or any(isinstance(mode, Calls) for mode in torch_modes.function_modes())
    ):
        return function(*args, **kwargs)
    with Calls(owner):
        return function(*args, **kwargs)


def run_backward(engine: Any, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run torch's backward pass, in which hooks and the `backward` of a custom function are the program's code."""
    tensors = list(tensors_in(outputs))
    place = Place.BACKWARD if not tensors or any(map(is_on_card, tensors)) else Place.OF_INPUTS
    return with_calls_seen(call_in, place, engine, outputs, *args, **kwargs)


def push_hooks_for_saved_tensors(push: Any, *hooks: Any) -> None:
    """Have these hooks of the program's run under our mode, although torch calls them while that handles a call."""
    push(*(functools.partial(with_calls_seen, hook) for hook in hooks))


@_handles(_torch.device, torch_modes.parser_of_to())
def _name_a_device(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave `cuda` in a call that makes no tensor. A bare number is a GPU's, which a CPU build does not know."""
    if args and type(args[0]) is int:
        args = (_torch.device("cuda", args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _torch.device("cuda", kwargs["device"])
    return function(*args, **kwargs)


@_handles(_torch.nn.functional.scaled_dot_product_attention)
def _attend(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let torch fall back to plain operators, also where the program allows only kernels that the CPU lacks."""
    switches = _torch.backends.cuda
    was_allowed = switches.math_sdp_enabled()
    switches.enable_math_sdp(True)
    try:
        return _call(function, *args, **kwargs)
    finally:
        switches.enable_math_sdp(was_allowed)


@_handles(*torch_modes.packers_of_sequences())
def _with_lengths_on_the_host(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    data, lengths = _call(function, *args, **kwargs)
    return data, _copy(lengths, False)


# Moving tensors


def _moved(tensor: Any, to_card: bool, convert: Callable[[], Any]) -> Any:
    """Return what `convert` makes of a tensor, on the card or the host. Its gradient takes the way back."""
    was_on_card, place = is_on_card(tensor), Place.CARD if to_card else Place.HOST
    result = call_in(place, convert)
    if not torch_modes.is_really_on_cpu(result):
        return result
    if is_on_card(result) != to_card:
        result = call_in(place, Tensor.to, result, copy=True)
    if was_on_card != to_card and result.grad_fn is not None:
        result.grad_fn.register_hook(lambda gradients, _: tuple(_copy(each, was_on_card) for each in gradients))
    return result


def _copy(tensor: Any, to_card: bool) -> Any:
    with places.as_they_are():
        return None if tensor is None else _moved(tensor, to_card, lambda: tensor)


@_handles(Tensor.to)
def _to(function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if isinstance(device, Tensor):
        to_card = is_on_card(device)
    elif isinstance(device, str | _torch.device) or type(device) is int:
        to_card = means_the_card(device)
        if to_card and args:
            args = (CPU, *args[1:])
        elif to_card:
            kwargs["device"] = CPU
    else:
        return call_in(Place.OF_INPUTS, function, tensor, *args, **kwargs)
    return _moved(tensor, to_card, lambda: function(tensor, *args, **kwargs))


@_handles(Tensor.cuda)
def _cuda(function: Any, tensor: Any, /, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    if device is not None and not means_the_card(device):
        raise RuntimeError("Invalid device, must be cuda device")
    return _moved(tensor, True, lambda: tensor.to(CPU, **kwargs))


@_handles(Tensor.cpu)
def _cpu(function: Any, tensor: Any, /, **kwargs: Any) -> Any:
    return _moved(tensor, False, lambda: function(tensor, **kwargs))


@_handles(Tensor.copy_, Tensor.__setitem__)
def _write(function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Write into a tensor. A source in the other place gets its gradient there."""
    sources = [_keeping_its_gradient(each) if _learns(each, not is_on_card(tensor)) else each for each in args]
    return _call(function, tensor, *sources, **kwargs)


@_handles(Tensor.type_as)
def _type_as(function: Any, tensor: Any, /, other: Any) -> Any:
    return _moved(tensor, is_on_card(other), lambda: function(tensor, other))


@_handles(Tensor.type)
def _type(function: Any, tensor: Any, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Return a tensor's old name of its type, such as `torch.cuda.FloatTensor`, or convert it to such a type."""
    if dtype is None:
        return function(tensor).replace("torch.", "torch.cuda.") if is_on_card(tensor) else function(tensor)
    if isinstance(dtype, _torch.dtype):
        return call_in(Place.OF_INPUTS, function, tensor, dtype, *args, **kwargs)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return _moved(tensor, ".cuda." in name, lambda: function(tensor, name.replace(".cuda.", ".")))


@_handles(*_FROM_DATA)
def _from_data(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a tensor of data, which may be a tensor or may lend its memory, as a numpy array does."""
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if len(args) > 2:  # as_tensor(data, dtype, device)
        args, kwargs["device"] = args[:2], args[2]
    device = _device_argument(function, kwargs)
    if isinstance(data, Tensor):
        to_card = is_on_card(data) if device is None else means_the_card(device)
    else:
        to_card = device is not None and means_the_card(device)
    if function is _torch.tensor and (to_card or device is not None or not isinstance(data, Tensor)):
        return _call(function, *args, **{**kwargs, "device": CARD if to_card else device or CPU})
    if to_card:
        kwargs["device"] = CPU
    if isinstance(data, Tensor):
        return _moved(data, to_card, lambda: function(*args, **kwargs))
    made = call_in(Place.HOST, function, *args, **kwargs)
    if to_card:
        return call_in(Place.CARD, Tensor.clone, made.detach()).requires_grad_(made.requires_grad)
    return made


@_handles(Tensor.pin_memory)
def _pin_memory(function: Any, tensor: Any, /, *_: Any, **__: Any) -> Any:
    if is_on_card(tensor):
        raise RuntimeError(f"cannot pin '{_type(Tensor.type, tensor)}' only dense CPU tensors can be pinned")
    pinned = tensor if places.is_pinned(tensor) else call_in(Place.HOST, Tensor.clone, tensor)
    places.pin(pinned)
    return pinned


@_handles(Tensor.__deepcopy__)
def _deep_copy(function: Any, tensor: Any, /, *args: Any) -> Any:
    """Copy a tensor and its gradient. torch copies their storages, which no operator shows."""
    copy = call_in(Place.OF_INPUTS, function, tensor, *args)
    if is_on_card(tensor):
        for each in tensors_in([copy, copy.grad]):
            places.put_on_card(each)
    return copy


# Saving and loading


def location_of(original: Callable[[Any], str], storage: Any) -> str:
    """Return the device that `torch.save` writes down for a storage."""
    return str(CARD) if places.is_marked(storage) else original(storage)


def restore(original: Callable[[Any, str], Any], storage: Any, location: str) -> Any:
    """Return a storage that `torch.load` has read, on the device `location`."""
    if not (location.startswith("cuda") and means_the_card(location)):
        return original(storage, location)
    places.mark(storage)
    return storage

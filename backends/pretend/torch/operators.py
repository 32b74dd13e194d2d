"""Sees each operator that torch runs, as a `TorchDispatchMode`, and puts its results where the card would have them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from knobs.backends.adapters import torch, torch_modes
from knobs.backends.pretend import pretence
from knobs.backends.pretend.errors import refusal
from knobs.backends.pretend.torch import arithmetic, calls, places, random
from knobs.backends.pretend.torch.places import Place, is_on_card, tensors_in
from knobs.namespaces import runtime

_torch = torch.package()
_MADE_OF_PRODUCTS = ("linear", "matmul", "einsum")  # Only under inference mode do they get here whole.
# torch checks the devices of a public operator that has code for each device. These are the exceptions, either way.
_ON_ANY_DEVICES = ("index", "set", "is_set_to", "bernoulli", "copy")
_ON_ONE_DEVICE = (
    *("stack", "mv", "embedding", "convolution", "allclose", "binary_cross_entropy_with_logits"),
    "_scaled_dot_product_flash_attention_for_cpu",
)
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


class _Traits(NamedTuple):
    """What decides how an operator is run."""

    name: str
    is_custom: bool
    is_made_of_products: bool
    is_random: bool
    wants_one_device: bool


@functools.cache
def _traits(operator: Any) -> _Traits:
    name, tags = operator.__name__.partition(".")[0], getattr(operator, "tags", ())
    return _Traits(
        name,
        torch_modes.is_custom_operator(operator),
        name in _MADE_OF_PRODUCTS and torch_modes.composite_overload(operator) is not None,
        _torch.Tag.nondeterministic_seeded in tags,
        _wants_one_device(operator, name, tags),
    )


def _wants_one_device(operator: Any, name: str, tags: Any) -> bool:
    """Return whether the card refuses a call of this operator that also has a CPU tensor, other than a scalar."""
    if name.removesuffix("_") in _ON_ANY_DEVICES:
        return False
    if name in _ON_ONE_DEVICE or _torch.Tag.pointwise in tags:
        return True
    return not name.startswith("_") and torch_modes.is_written_for_each_device(operator)


class Operators(torch_modes.dispatch_mode_class()):  # type: ignore[misc]
    """It does nothing once its pretence is over, like `calls.Calls`."""

    def __init__(self, owner: pretence.Pretence) -> None:
        super().__init__()
        self._owner = owner

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with places.as_they_are():
            if self._owner is not pretence.current or torch_modes.is_tracing():
                return operator(*args, **kwargs)
            traits = _traits(operator)
            tensors = list(tensors_in((*args, *kwargs.values())))
            on_host = [each for each in tensors if not is_on_card(each)]
            is_for_card = _runs_on_card(traits, tensors, on_host)
            is_the_programs = traits.is_custom and (is_for_card or not tensors) and _has_portable_kernel(operator)
            if not (is_the_programs or is_for_card):
                with random.drawing if traits.is_random else contextlib.nullcontext():
                    return operator(*args, **kwargs)
            if not (is_the_programs or traits.is_made_of_products):
                return _run_on_cpu(operator, traits, args, kwargs, on_host)
        with torch_modes.dispatch_mode_pushed(self):
            return calls.with_calls_seen(torch_modes.call_cuda_kernel, operator, args, kwargs)


def _runs_on_card(traits: _Traits, tensors: list[Any], on_host: list[Any]) -> bool:
    """Return whether the card would run this call. Raise what torch raises if its tensors are in both places."""
    place = places.this_thread.place
    if place is Place.HOST:
        return False
    if len(on_host) == len(tensors):
        return place is Place.CARD or (place is Place.BACKWARD and not tensors)
    if place is Place.CARD and traits.wants_one_device and any(each.dim() and each.is_cpu for each in on_host):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
        )
    if place is Place.CARD and traits.name == "index" and not is_on_card(tensors[0]):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    return True


def _has_portable_kernel(operator: Any) -> bool:
    """Return whether a library's operator has code for `cuda` that only calls torch and Triton.

    Raise if all that it has is a CUDA extension's.
    """
    if torch_modes.has_native_kernel(operator, "CUDA"):
        if not torch_modes.has_kernel(operator, "CPU"):
            raise refusal(f"The operator {operator}, which a CUDA extension implements,")
        return False
    return torch_modes.has_kernel(operator, "CUDA")


def _run_on_cpu(operator: Any, traits: _Traits, args: Any, kwargs: dict[str, Any], on_host: list[Any]) -> Any:
    """Run an operator, and mark its results, unless they are views of its inputs that are `on_host`."""
    try:
        if traits.name in arithmetic.PRODUCTS and not traits.is_custom:
            result = arithmetic.multiply(operator, traits.name, args, kwargs)
        elif traits.name in arithmetic.SOFTMAXES and not traits.is_custom:
            result = arithmetic.softmax(operator, traits.name, args, kwargs)
        elif traits.is_random and kwargs.get("generator") is None:
            with random.drawing_from_the_card():
                result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
    except NotImplementedError as error:
        cause = str(error).split(". ")[0]
        raise refusal(f"The operator {operator}, which torch cannot run on the CPU ({cause}),") from None
    is_from_data = traits.name == "lift_fresh"  # It returns its input, which `torch.tensor` has just filled.
    of_host = [] if is_from_data else list(map(torch_modes.memory_of, on_host))
    for tensor in tensors_in([result]):
        if not any(torch_modes.memory_of(tensor) is memory for memory in of_host):
            places.put_on_card(tensor)
    if traits.name in _UNINITIALISED and runtime.skip_launches and is_on_card(result):
        result.untyped_storage().fill_(0)  # No kernel will write it.
    return result

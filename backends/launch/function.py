"""The Python half of the short path through a `@triton.jit` function: all that is not done at every launch."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.kernels.guards import ABSENT
from knobs.backends.kernels.in_memory import Kernels
from knobs.backends.launch.known import KNOB_OPTIONS, UNSHARED, Args, Kwargs
from knobs.backends.launch.launcher import Variant, variant_of
from knobs.backends.launch.reasons import say

SPARE_VARIANTS = 4096  # for one function, beyond four for each of its kernels
MAX_PARAMETERS = 500
MAX_TYPES = 256
_SCALARS = (int, float, bool, str, type(None))


class Plan(NamedTuple):
    """What the C half knows of one function."""

    params: Any
    refusal: str | None
    places: dict[str, int]
    roles: bytes
    defaults: Args
    variants: dict[Args, Variant]
    """By the facts of a call."""
    latest: list[Variant | None]
    surroundings: list[Any]
    """The memo of what the bridge's `surroundings` reads."""

    def __reduce__(self) -> Any:
        return UNSHARED


def plan_for(function: triton.JITFunction) -> Plan:
    """Make the `Plan` of a function, and keep it on the function."""
    parameters, params = function.signature.parameters.values(), function.params
    odd = [
        f"it has the parameter {str(each).partition(':')[0]}"
        for each in parameters
        if each.name in (*KNOB_OPTIONS, "debug", "grid", "warmup", "self")
        or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.POSITIONAL_ONLY)
    ]
    if len(params) > MAX_PARAMETERS:
        odd.append("too_many")
    function._knobs_plan = plan = Plan(
        params,
        odd[0] if odd else None,
        {each.name: place for place, each in enumerate(params)},
        b"".join(b"c" if each.is_constexpr else b"p" if each.annotation_type[:1] in "*" else b"v" for each in params),
        tuple(ABSENT if each.default is inspect.Parameter.empty else each.default for each in params),
        {},
        [None],
        [None],
    )
    return plan


class FactMakers(dict[type, Any]):
    """Maps each rarer type to the function that gives a value's fact, or to `None` if its variant cannot be told."""

    def __init__(self, *, are_constants: bool) -> None:
        self._are_constants = are_constants
        self._known: dict[type, Callable[[Any], Args | None]] = {
            triton.language().dtype: lambda value: (type(value), value.name),
            triton.language().constexpr: self._wrapped,
            triton.jit().JITFunction: lambda value: (value, value.cache_key),
            int: lambda value: (int, value < 0, value >= 2**64, value % 16 == 0),  # It has more than 63 bits.
        }

    def __missing__(self, kind: type) -> Any:
        if len(self) >= MAX_TYPES:
            self.clear()
        if not self._are_constants and _is_descriptor(kind):
            return self.setdefault(kind, _descriptor_facts(kind))
        if not self._are_constants and _is_like_a_tensor(kind):
            return self.setdefault(kind, lambda value: (kind, value.dtype, value.data_ptr() % 16 == 0))
        is_named = issubclass(kind, enum.Enum) or (kind.__module__, kind.__name__) == ("torch", "dtype")
        return self.setdefault(kind, (lambda value: (kind, value)) if is_named else self._known.get(kind))

    def _wrapped(self, value: Any) -> Args | None:
        """Return the fact of a `tl.constexpr`, from that of the value in it."""
        inner = value.value
        kind = type(inner)
        if kind in _SCALARS:
            return type(value), (kind, repr(inner))
        make = self[kind]
        fact = make and make(inner)
        return fact and (type(value), fact)


def _is_like_a_tensor(kind: type) -> bool:
    """Return whether a type is a subclass of torch's tensor, or what `triton.reinterpret` gives."""
    names = {base.__name__ for base in kind.__mro__}
    return callable(getattr(kind, "data_ptr", None)) and bool(names & {"Tensor", "TensorWrapper"})


def _is_descriptor(kind: type) -> bool:
    """Return whether a type is one of Triton's tensor descriptors."""
    is_tritons = kind.__module__.startswith("triton.") and kind.__name__.startswith("TensorDescriptor")
    return is_tritons and dataclasses.is_dataclass(kind)


def _descriptor_facts(kind: type) -> Callable[[Any], Args]:
    """Return the function that gives the facts of a tensor descriptor.

    Its memory, extents and strides go to the launcher. All else may decide the variant.
    """
    others = sorted({field.name for field in dataclasses.fields(kind)} - {"base", "shape", "strides", "block_shape"})
    read = operator.attrgetter("__class__", "base.dtype", *others)
    if set(others) <= {"padding", "round_f32_to_tf32"}:
        return lambda value: (read(value), *value.block_shape)
    return lambda value: (repr(read(value)), len(value.shape), *value.block_shape)  # Gluon's, with a layout


class OwnRules(dict[type, Any]):
    """Maps a backend's type to its rules for a tensor and for an integer, or to `None` if it has Triton's base rules.

    AMD's has a rule of its own, for tensors under 2 GiB.
    """

    def __missing__(self, backend: type) -> Any:
        rules = _rule(backend, "tensor"), _rule(backend, "int")
        return self.setdefault(backend, rules if any(rules) else None)


def _rule(backend: type, kind: str) -> Any:
    """Return a backend's own rule for specialising a "tensor" or an "int", or `None` if it has only Triton's."""
    for name, more in (("get_arg_specialization", (kind,)), (f"get_{kind}_specialization", ())):  # the second from 3.6
        if hasattr(backend, name) and getattr(backend, name).__module__ != "triton.backends.compiler":
            return lambda backend, value: getattr(backend, name)(value, *more, align=True)
    return None


def changed(constexpr: Any, used: dict[tuple[str, int], tuple[Any, Kwargs]]) -> bool:
    """Return whether a global has changed since the compile, which Triton then reports.

    Comparing two constexprs is slow, so their values are compared.
    """
    for (name, _), (then, scope) in used.items():
        now = scope.get(name, ABSENT)
        if now.value != then.value if type(now) is constexpr is type(then) else now != then:
            return True
    return False


def learn(function: triton.JITFunction, compiled: triton.CompiledKernel, plan: Plan, facts: Args, table: Args) -> None:
    """Note under which key Triton keeps the kernel that it has just launched for a call with these facts."""
    kernels, rule = table[0], getattr(table[-1], "__globals__", {}).get("specialize_impl")
    if not all(str(getattr(each, "__module__", "")).startswith("triton.") for each in (rule, function.create_binder)):
        return say(function, "its arguments are specialised by code that is not Triton's")
    if type(compiled) is not triton.compiler().CompiledKernel or not isinstance(kernels, Kernels):
        if compiled is not None:
            say(function, f"its kernel is a {type(compiled).__name__}")
        return None
    key = kernels.key_of(compiled)
    if key is not None:
        if len(plan.variants) >= SPARE_VARIANTS + 4 * len(kernels):
            plan.variants.clear()
        guards = tuple(each.for_c() for each in kernels.guards_of(key, compiled))
        plan.variants[facts] = plan.latest[0] = variant_of(facts, key, compiled, guards)
    return None

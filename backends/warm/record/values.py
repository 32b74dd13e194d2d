"""A launch's values as JSON, and back.

A constant is kept exactly, since Triton keys on its text; but no object is kept whole, since the kernel may not read
all of its fields. Of any other argument only the traits that some backend
specialises on are kept, and it comes back as a stand-in with those traits.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import importlib
import math
import sys
import types
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels.functions import is_tritons
from knobs.backends.kernels.identity import digest
from knobs.backends.kernels.reads import has_text_in_a_tuple, is_plain
from knobs.backends.kernels.replacements import is_stock
from knobs.core.errors import KnobError
from knobs.core.printable import has_password

MAX_DEPTH = 32
SCRIPTS = ("__main__", "__mp_main__")

_INTEGERS = {"i32": 0, "i64": 1 << 31, "u64": 1 << 63}  # the least multiple of 16 that Triton gives each type


class Irreproducible(KnobError):
    """A variant cannot be compiled as it was recorded. The text says why."""


def reference(value: Any) -> str | None:
    """Return `module:name` if importing that gives this very object, or else `None`."""
    if isinstance(value, types.ModuleType):
        return value.__name__ if is_importable(value.__name__) else None
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).replace(".", ":")
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if triton.is_jit(value):
        name = value.fn.__qualname__
    if isinstance(module, str) and isinstance(name, str) and is_importable(module):
        found = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part, None)  # type: ignore[assignment]
        if found is value or (triton.is_jit(value) and unwrapped(found) is value):
            return f"{module}:{name}"
    return None


def is_importable(module: str) -> bool:
    """Return whether another process could import this loaded module by its name. A script cannot be."""
    return module not in SCRIPTS and getattr(sys.modules.get(module), "__spec__", None) is not None


def resolve(text: str) -> Any:
    """Import the object that `reference` named. Raises `Irreproducible`."""
    module, _, name = text.partition(":")
    if module in SCRIPTS:
        raise Irreproducible(f"{text} belongs to a script")
    found = _imported(module, tuple(sys.path))
    if isinstance(found, str):
        raise Irreproducible(f"a module of {module.partition('.')[0]} cannot be imported ({found})")
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
        if found is None:
            raise Irreproducible(f"{module} no longer has {name}")
    return found


@functools.cache
def _imported(module: str, path: tuple[str, ...]) -> Any:
    """Return the module, or the text of its error. One that fails is run only once."""
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


def unwrapped(kernel: Any) -> Any:
    """Return the `@triton.jit` function beneath autotuners and heuristics, or `None`."""
    for _ in range(MAX_DEPTH):
        if triton.is_jit(kernel):
            return kernel
        kernel = getattr(kernel, "fn", None)
    return None


def is_large(tensor: Any) -> bool:
    """Return whether AMD's backend would not address the tensor by 32 bits. That goes by its whole storage."""
    if hasattr(tensor, "ptr_range"):
        return bool(tensor.ptr_range() >= 1 << 31)
    return not hasattr(tensor, "untyped_storage") or bool(tensor.untyped_storage().size() >= 1 << 31)


def _integer_type(value: int) -> str:
    """Return the type that Triton gives an integer argument: i32, i64 or u64."""
    if -(1 << 31) <= value < 1 << 31:
        return "i32"
    return "u64" if value >= 1 << 63 else "i64"


class Encoder:
    """Turns values into JSON. `function` gives the index of a `@triton.jit` function in the definition."""

    def __init__(self, function: Callable[[Any], int]) -> None:
        self._function = function
        self.modules: set[str] = set()
        """The modules that decoding will import."""
        self.is_complete = True
        """False once it has left a value out."""

    def opaque(self, what: str) -> Any:
        """Return what stands for a value that a record cannot or must not hold."""
        self.is_complete = False
        return {"opaque": what}

    def _hidden(self, what: str, value: Any) -> Any:
        """Return what stands for a value with text that may be a secret. A digest tells plain values apart."""
        return self.opaque(what) | ({"digest": digest(repr(value))} if is_plain(value) else {})

    def table(self, items: dict[Any, Any] | None) -> Any:
        """Encode a dictionary of Triton's, such as a signature, of which all is read."""
        if items is None:
            return None
        return {"dict": [[self.constant(key), self.constant(member)] for key, member in items.items()]}

    def option(self, value: Any) -> Any:
        """Encode the value of a compile option exactly. It may be a dictionary."""
        return self.table(value) if type(value) is dict else self.constant(value)

    def reference(self, value: Any) -> str | None:
        """Return `module:name` for an importable object, and note its module; or else `None`."""
        name = reference(value)
        if name:
            self.modules.add(name.partition(":")[0])
        return name

    def argument(self, value: Any, depth: int = 0) -> Any:
        """Encode the traits of a run-time argument that some backend specialises on."""
        if isinstance(value, bool | float):
            return {"any": "bool" if isinstance(value, bool) else "float"}
        if isinstance(value, int):
            return 1 if value == 1 else {"integer": _integer_type(value), "aligned": value % 16 == 0}
        if hasattr(value, "data_ptr"):
            return {"tensor": str(value.dtype), "aligned": value.data_ptr() % 16 == 0, "over_2gib": is_large(value)}
        if hasattr(value, "tma_desc_cpu_ptr"):
            return {"any": "tma"}
        if isinstance(value, tuple) and depth < MAX_DEPTH:
            return self.sequence(value, [self.argument(member, depth + 1) for member in value])
        if dataclasses.is_dataclass(value) and hasattr(value, "block_shape") and hasattr(value, "base"):
            return self._descriptor(value)
        return self.constant_or_hidden(value, depth, is_member=depth > 0)

    def constant_or_hidden(self, value: Any, depth: int, *, is_member: bool = False) -> Any:
        """Encode a value as a constant, unless it has a text inside a tuple. `is_member` says that it is in one."""
        if has_text_in_a_tuple(value, is_member):
            return self._hidden("a text inside a tuple", value)
        return self.constant(value, depth)

    def constant(self, value: Any, depth: int = 0) -> Any:
        """Encode a value exactly, or as opaque if that cannot be done."""
        language = triton.language()

        def inner(member: Any) -> Any:
            return self.constant(member, depth + 1)

        if type(value) is str and has_password(value):
            return self._hidden("a URL with a password", value)
        if value is None or type(value) in (bool, int, str):
            return value
        if depth >= MAX_DEPTH:
            return self.opaque(f"nesting deeper than {MAX_DEPTH}")
        if isinstance(value, enum.Enum):
            return self._member(value, inner)
        if type(value) is float:
            return float(value) if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, language.constexpr):
            return {"constexpr": inner(value.value)}
        if type(value) is language.dtype:
            return {"dtype": value.name}
        if type(value) is language.pointer_type:
            return {"pointer": inner(value.element_ty), "const": value.const}
        if triton.is_jit(value) and not (is_tritons(value) and reference(value)):
            return {"function": self._function(value)}
        if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
            return self.sequence(value, list(map(inner, value)))
        name = self.reference(value)
        if name:
            return {"import": name}
        if dataclasses.is_dataclass(value) and is_tritons(type(value)):
            name = self.reference(type(value))
            if name:
                return {"object": name, "fields": {field: inner(member) for field, member in vars(value).items()}}
        what = f"the class {value.__name__}" if isinstance(value, type) else f"an object of type {type(value).__name__}"
        return self.opaque(what)

    def sequence(self, value: Any, members: list[Any]) -> Any:
        """Encode a tuple, list or subclass of those, given its members already encoded."""
        kind = type(value)
        if kind in (tuple, list):
            return {kind.__name__: members}
        if hasattr(value, "_fields"):
            fields = dict(zip(value._fields, members, strict=True))
            return {"namedtuple": kind.__name__, "class": self.reference(kind), "fields": fields}
        name = self.reference(kind)
        return {"sequence": members, "class": name} if name else self.opaque(f"an object of type {kind.__name__}")

    def _member(self, value: enum.Enum, inner: Callable[[Any], Any]) -> Any:
        """Encode a member of an enum. An enum that cannot be imported is spelt out, unless it has code of its own."""
        kind = type(value)
        name = self.reference(kind)
        if name:
            return {"enum": name, "value": inner(value.value)}
        base = next(base for base in kind.__mro__ if base.__module__ == "enum")
        members = [each for own in kind.__mro__[: kind.__mro__.index(base)] for each in vars(own).values()]
        if any(map(_is_code_of_its_own, members)) or vars(kind)["_member_type_"] is not base._member_type_:  # type: ignore[attr-defined]
            return self.opaque(f"the enum {kind.__name__}, which has code of its own")
        values = {name: inner(member.value) for name, member in kind.__members__.items()}
        return {"enum": kind.__name__, "value": inner(value.value), "base": base.__name__, "members": values}

    def _descriptor(self, value: Any) -> Any:
        """Encode a tensor descriptor. Its extent and strides are passed at launch, and are no part of the key."""
        fields = {
            name: {"list": [16] * len(member)} if name in ("shape", "strides") else self.constant(member)
            for name, member in vars(value).items()
            if name != "base"
        }
        name = self.reference(type(value))
        base = {"tensor": str(value.base.dtype), "aligned": True, "over_2gib": False}
        return {"object": name, "fields": {"base": base, **fields}} if name else self.opaque("a descriptor")


def _is_code_of_its_own(member: Any) -> bool:
    """Return whether this member of an enum's class is a method or property that the program wrote."""
    return isinstance(member, types.FunctionType | property | classmethod | staticmethod) and not is_stock(member)


class _Fields:
    """An object of which only some attributes were read."""

    def __init__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)


_enums: dict[str, Any] = {}  # Members are equal only if they are of the very same class.


class _Tensor:
    """A stand-in for a tensor, with only the traits that a backend specialises on."""

    def __init__(self, dtype: str, aligned: bool, large: bool) -> None:
        self.dtype = dtype
        self.data_ptr = lambda: 16 if aligned else 8
        self.ptr_range = lambda: 1 << 31 if large else 0


def decode(data: Any, function: Callable[[int], Any]) -> Any:
    """Return the value, or the stand-in, that `Encoder` described. `function` gives the function at an index."""
    language = triton.language()

    def inner(member: Any) -> Any:
        return decode(member, function)

    match data:
        case None | bool() | int() | float() | str():
            return data
        case {"tensor": str(dtype), "aligned": bool(aligned), "over_2gib": bool(large)}:
            return _Tensor(dtype, aligned, large)
        case {"integer": "i32" | "i64" | "u64" as kind, "aligned": bool(aligned)}:
            return _INTEGERS[kind] + (16 if aligned else 3)
        case {"any": "bool" | "float" | "tma" as kind}:
            return {"bool": True, "float": 0.5, "tma": types.SimpleNamespace(tma_desc_cpu_ptr=None)}[kind]
        case {"float": str(text)}:
            return float(text)
        case {"constexpr": value}:
            return language.constexpr(inner(value))
        case {"dtype": str(name)}:
            return getattr(language, language.dtype(name).codegen_name())  # the one that `is` compares with
        case {"pointer": element, "const": bool(const)}:
            return language.pointer_type(inner(element), const=const)
        case {"function": int(index)}:
            return function(index)
        case {"import": str(name)}:
            return resolve(name)
        case {"tuple": list(members)} | {"list": list(members)}:
            return (tuple if "tuple" in data else list)(map(inner, members))
        case {"sequence": list(members), "class": str(name)}:
            return _class(name, (tuple, list))(map(inner, members))
        case {"namedtuple": str(name), "class": origin, "fields": dict(fields)}:
            maker = _class(origin, tuple) if origin else collections.namedtuple(name, list(fields))
            return maker(*map(inner, fields.values()))
        case {"dict": list(pairs)}:
            return {inner(key): inner(member) for key, member in pairs}
        case {"enum": str(name), "value": value, "base": str(base), "members": dict(members)}:
            values = {member: inner(each) for member, each in members.items()}
            made = _class(f"enum:{base}", enum.Enum)(name, values)
            return _enums.setdefault(repr((name, base, members)), made)(inner(value))
        case {"enum": str(name), "value": value}:
            return _class(name, enum.Enum)(inner(value))
        case {"object": str(name), "fields": dict(fields)}:
            made = object.__new__(_class(name, object))
            vars(made).update({field: inner(member) for field, member in fields.items()})
            return made
        case {"attributes": dict(fields), "module": str(name)}:
            made = types.ModuleType(name)
            vars(made).update({field: inner(member) for field, member in fields.items()})
            return made
        case {"attributes": dict(fields)}:
            return _Fields({field: inner(member) for field, member in fields.items()})
        case {"opaque": str(what)}:
            raise Irreproducible(f"a record cannot hold {what}")
    raise Irreproducible(f"{str(data)[:80]} is no value of a record")


def _class(name: str, base: type | tuple[type, ...]) -> Any:
    """Import the named class. Raises `Irreproducible` unless it derives from `base`."""
    found = resolve(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise Irreproducible(f"{name} is no longer the class that it was")
    return found

"""Any Python value as text that changes whenever what a kernel could make of it does, and is equal across processes."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels.functions import closure_of

MAX_DEPTH = 12
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))

_LIBRARIES = frozenset({"triton", "torch", "numpy", "knobs", *sys.stdlib_module_names})
# An operator, or the class itself, calls these without naming them.
UNNAMED = re.compile(r"__(?!(init|new|post_init|repr|hash|del|reduce|reduce_ex|[gs]etstate|(del|set)attr)__)\w+__")


def python_function(value: Any) -> types.FunctionType | None:
    """Return the Python function under a value's decorators, or `None`.

    Triton 3.4's `constexpr_function` is such a decorator, and even takes on Triton's module name.
    """
    inner = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else None
    return inner if isinstance(inner, types.FunctionType) else None


def home_of(value: Any) -> str:
    """Return the name of the module that defined a function, a class or an object's class; for a module, its own."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    function = python_function(value.fn if triton.is_jit(value) else value)
    if function:
        return str(function.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or type(value).__module__)


def is_library(value: Any) -> bool:
    """Return whether a module, class or function belongs to Triton, torch, numpy, knobs or Python.

    Triton's own key covers the first, and the others are taken to be fixed.
    """
    module = home_of(value)
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("torch._inductor")


class Describer:
    """Gives the text of values. An object is described by its attributes in `names`, since code reads no others.

    Each function on the way goes to `meet`, which gives its text and may add to `names`.
    """

    def __init__(self, names: set[str], meet: Callable[[Any], str]) -> None:
        self._names, self._meet = names, meet
        self._open: list[int] = []
        self.used_names = False
        self.doubts: list[str] = []
        """What it met and could not describe."""
        self.library_objects: list[Any] = []
        """What it described by a name or by its `repr` alone."""
        language = triton.language()
        self._constexpr, self._dtype, self._tuple = language.constexpr, language.dtype, language.tuple

    def outermost(self, value: Any) -> Any:
        """Return what is described in place of a value that code names."""
        return value

    def text(self, value: Any) -> str:
        """Return the text of a value."""
        if type(value) in PLAIN or isinstance(value, self._dtype):
            return str(value) if isinstance(value, self._dtype) else repr(value)
        if id(value) in self._open or len(self._open) > MAX_DEPTH or type(value).__name__ == "_Environ":
            if id(value) not in self._open:
                self.doubts.append(f"it uses a whole {type(value).__name__}")
            return "..."
        self._open.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._open.pop()

    def _compound(self, value: Any) -> str:
        """Return the text of a value that is not plain: a container, function, class, module or other object."""
        text, kind = self.text, type(value)
        if isinstance(value, self._constexpr):
            return text(value.value)
        if isinstance(value, self._tuple):
            return text(tuple(value.values))
        if isinstance(value, functools.partial):
            return text((value.func, value.args, value.keywords))
        if inspect.isroutine(value) and not isinstance(getattr(value, "__self__", None), types.ModuleType | None):
            return f"{text(value.__self__)}.{text(getattr(value, '__func__', value.__name__))}"  # type: ignore[union-attr]
        if (
            isinstance(value, type | types.ModuleType)
            or inspect.isroutine(value)
            or triton.is_jit(value)
            or python_function(value)
        ):
            name = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}".lstrip(".")
            if is_library(value):
                self.library_objects.append(value)
                return name
            if isinstance(value, type | types.ModuleType):
                return f"{value.__name__}{self._members(value, '__init__', '_fields')}"
            if not (triton.is_jit(value) or python_function(value)):
                self.doubts.append(f"it calls {name}, which is not Python")
            return self._meet(value) if triton.is_jit(value) or python_function(value) else name
        if isinstance(value, Mapping):
            items = "{" + ", ".join(f"{text(key)}: {text(each)}" for key, each in value.items()) + "}"
        elif isinstance(value, set | frozenset):
            items = "{" + ", ".join(sorted(map(text, value))) + "}"
        elif isinstance(value, tuple | list):
            items = "(" + ", ".join(map(text, value)) + ")"
        elif isinstance(value, PLAIN) or (is_library(kind) and kind is not types.SimpleNamespace):
            self.library_objects.append(value)
            items = "" if hasattr(value, "data_ptr") else _stable(value.tolist() if hasattr(value, "tolist") else value)
        else:
            items = ""
        if is_library(kind) and items:
            return items
        return f"{kind.__name__}{items}{self._members(value)}"

    def _members(self, value: Any, *also: str) -> str:
        """Return the text of `members`, as `[name=text, ...]`."""
        return "[" + ", ".join(f"{name}={self.text(each)}" for name, each in self.members(value, *also).items()) + "]"

    def members(self, value: Any, *also: str) -> dict[str, Any]:
        """Return the attributes that code may read, and a dataclass's fields, which it may compare."""
        self.used_names = True
        kind = value if isinstance(value, type) else type(value)
        names = {*self._names, *also, *(field.name for field in getattr(kind, "__dataclass_fields__", {}).values())}
        own = [vars(base) for base in kind.__mro__ if not is_library(base)]
        names.update(
            name for each in own for name in each if UNNAMED.fullmatch(name) and inspect.isfunction(each[name])
        )
        found = {}
        for name in sorted(names):
            try:
                member = getattr(value, name)
            except Exception:  # as it would for the kernel
                continue
            if not (inspect.isroutine(member) and is_library(getattr(member, "__func__", member))):
                found[name] = getattr(member, "__func__", member) if getattr(member, "__self__", 0) is value else member
        return {name: member for name, member in found.items() if not inspect.isbuiltin(member)}

    def shows_whole(self, value: Any) -> bool:
        """Return whether `str(value)`, which is all that Triton puts in its key, tells it from every other value."""
        if isinstance(value, str) and type(value) is str:
            return not _LOOKS_OTHERWISE.fullmatch(value)
        return self._repr_is_whole(value)

    def _repr_is_whole(self, value: Any) -> bool:
        """Return whether a value's `repr` shows all that code could read of it."""
        kind = type(value)
        if kind in PLAIN or isinstance(value, self._dtype):
            return True
        if isinstance(value, self._constexpr):
            return self.shows_whole(value.value)
        if kind in (tuple, list, dict, self._tuple):
            return all(map(self._repr_is_whole, value.items() if kind is dict else value))
        if is_library(kind) and not (callable(value) or isinstance(value, types.ModuleType)):
            return kind is not types.SimpleNamespace or self._repr_is_whole(vars(value))
        if isinstance(value, enum.Enum):
            return self.members(value).keys() <= {"name"}
        shown = getattr(value, "_fields", None) or [each.name for each in _fields(value) if each.repr]
        if not shown or _is_handwritten(kind.__str__) or _is_handwritten(kind.__repr__):
            return False
        members = {name: each for name, each in self.members(value).items() if not _is_generated(each)}
        return members.keys() <= set(shown) and all(self._repr_is_whole(getattr(value, name)) for name in shown)


class WholeDescriber(Describer):
    """Also describes what a library may run without the code naming it: wrappers, closures and overriding methods."""

    def __init__(self, names: set[str], meet: Callable[[Any], str]) -> None:
        super().__init__(names, meet)
        self._bare: dict[Any, types.FunctionType] = {}

    def outermost(self, value: Any) -> Any:
        """Return a program's wrapper without the name that `functools.wraps` gave it, or a method with its owner."""
        if isinstance(value, types.MethodType) and not is_library(value.__self__):
            return value.__self__, value.__func__
        if type(value) is not types.FunctionType or "__wrapped__" not in vars(value):
            return value
        if value not in self._bare:
            bare = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
            bare.__kwdefaults__, self._bare[value] = value.__kwdefaults__, bare
        return value if is_library(self._bare[value]) else self._bare[value]

    def _compound(self, value: Any) -> str:
        value = self.outermost(value)
        text = super()._compound(value)
        if type(value) is types.FunctionType:
            if is_library(self._bare.get(value, value)) and not value.__module__.startswith("triton"):
                return text + self.text([each for each in closure_of(value).values() if _may_steer(each)])
        elif python_function(value) and not is_library(type(value)):  # a wrapper that is an object
            return text + self._members(value)
        return text

    def members(self, value: Any, *also: str) -> dict[str, Any]:
        *bases, _ = (value if isinstance(value, type) else type(value)).__mro__
        if any(is_library(base) and base.__module__.partition(".")[0] not in sys.stdlib_module_names for base in bases):
            own = [vars(base) for base in bases if not is_library(base)]
            also += tuple(name for each in own for name, member in each.items() if inspect.isroutine(member))
        return super().members(value, *also)


class StatelessDescriber(WholeDescriber):
    """Leaves out what is in lists, sets and dictionaries."""

    def _compound(self, value: Any) -> str:
        if isinstance(value, functools.partial):
            return self.text((value.func, value.args, tuple(value.keywords.items())))
        return type(value).__name__ if isinstance(value, list | set | dict) else super()._compound(value)


def _may_steer(value: Any) -> bool:
    """Return whether a variable in a library's closure came from the program."""
    return type(value) in PLAIN or inspect.isfunction(value) or type(value).__name__ == "dtype" or not is_library(value)


# Text that Triton's key would not tell from a number, a constant, a dtype, or two texts in a row.
_LOOKS_OTHERWISE = re.compile(r"None|True|False|inf|nan|b['\"].*|\d[\d.e+]*|(u?int|fp|bf)\d\w*|.*-.*|\(.*\)", re.DOTALL)


def _fields(value: Any) -> tuple[dataclasses.Field[Any], ...]:
    """Return the fields of a dataclass's instance; none for any other value."""
    return dataclasses.fields(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else ()


def _is_generated(value: Any) -> bool:
    """Return whether a function has no source file, as with those that `dataclasses` writes."""
    function = python_function(value)
    return function is not None and function.__code__.co_filename.startswith("<")


def _is_handwritten(method: Any) -> bool:
    """Return whether the program's author wrote this method, and no library or generator did."""
    return not (_is_generated(method) or is_library(method))


def _stable(value: Any) -> str:
    """Return a `repr` without the address, which would make each process's key its own."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))

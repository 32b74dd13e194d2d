"""Finds the parts of Triton's compiler that the program has replaced, such as a pass or a function of `tl`.

A program may do so before knobs attaches, so there is no earlier state to compare with. A function counts as Triton's
if it was defined in Triton, and stands under its own name.
"""

from __future__ import annotations

import enum
import functools
import inspect
import linecache
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from knobs.backends.adapters import triton

_FRONT_END = ("triton.language", "triton.compiler.code_generator", "triton.experimental.gluon")
_NATIVE = "triton._C.libtriton"
# The modules of the later stages, by the start of their names, with the only backend that each serves.
_LATER_STAGES = {
    "triton.backends.compiler": None,
    "triton.backends.nvidia.compiler": "cuda",
    "triton.backends.amd.compiler": "hip",
    f"{_NATIVE}.nvidia": "cuda",
    f"{_NATIVE}.amd": "hip",
    f"{_NATIVE}.ir": None,
    f"{_NATIVE}.llvm": None,
    f"{_NATIVE}.passes": None,
}
_BACKEND_OF_FOLDER = {"nvidia": "cuda", "amd": "hip"}
_PACKAGES = frozenset({"triton", "knobs", *sys.stdlib_module_names}) - {"unittest", "__main__"}
_NATIVE_FUNCTIONS = ("builtin_function_or_method", "instancemethod", "nb_func", "nb_method")
_ALSO_CODE = (property, classmethod, functools.partialmethod, types.ModuleType)
_PLAIN_DATA = frozenset({type(None), bool, int, str, tuple, list, dict})
_MAX_WRAPPERS = 32

SOURCE_METHODS = ("parse", "repr", "get_capture_scope")
"""The methods of a `@triton.jit` function through which the front end gets its code, its name and its globals."""

Replaced = dict[str, Any]
"""What stands in the place of Triton's own, by the full name of what it replaces."""


class _Owner:
    """A module or class of Triton's. It is searched again only after one of its attributes has changed."""

    def __init__(self, owner: Any, module: str) -> None:
        self._owner, self._module, self._attributes = owner, module, vars(owner)
        self._searched: tuple[dict[str, Any], Replaced] = ({}, {})

    def replaced(self) -> Replaced:
        """Return what the program has replaced here, by its full name."""
        try:
            if self._attributes == self._searched[0]:
                return self._searched[1]
        except Exception:  # The `==` of a new value may raise anything.
            pass
        now = dict(self._attributes)
        prefix = self._module if inspect.ismodule(self._owner) else f"{self._module}.{self._owner.__name__}"
        found = {f"{prefix}.{name}": value for name, value in now.items() if self._is_foreign(name, value)}
        self._searched = (now, found)
        return found

    def _is_foreign(self, name: str, value: Any) -> bool:
        """Return whether the attribute `name` holds something other than what Triton put there."""
        kind = type(value)
        if kind in _PLAIN_DATA:
            return False
        if kind is types.FunctionType:  # by far the most frequent
            if self._is_plainly_tritons(name, value):
                return False
        elif kind is triton.language().dtype:
            return inspect.ismodule(self._owner) and not name.startswith("_") and value.codegen_name() != name
        elif kind.__name__ in _NATIVE_FUNCTIONS and self._module.startswith(_NATIVE):
            return not name.startswith("_") and getattr(value, "__name__", name) != name
        if not (callable(value) or isinstance(value, _ALSO_CODE)):
            return self._is_another_constant(name, value)
        if isinstance(value, functools.partial) and _source_has(self._module, rf"\b{name} = (functools\.)?partial\("):
            value = value.func
        if not is_stock(value):
            return name not in ("__loader__", "__spec__")
        inner = list(_wrappers(value))[-1]
        if not isinstance(inner, types.FunctionType) or "<locals>" in inner.__qualname__:
            return False
        home = str(inner.__globals__.get("__name__"))
        if home.startswith("knobs."):
            return False
        if home.startswith("triton.language") and home.endswith("libdevice") != self._module.endswith("libdevice"):
            return True
        if inner.__name__.strip("_") == name.strip("_") or not self._defines(name):
            return False
        value_in_the_source = r"property\(lambda" if inner.__name__ == "<lambda>" else rf"{inner.__name__}$"
        triton_put_it_here = _source_has(home, rf"(?m)^(\w+\.)?{name} = {value_in_the_source}")
        return not triton_put_it_here

    def _is_plainly_tritons(self, name: str, function: types.FunctionType) -> bool:
        """Return quickly whether Triton defined a function under this name, and wrapped it at most once itself."""
        inner = vars(function).get("__wrapped__", function)
        if type(inner) is not types.FunctionType or inner.__name__ != name or "__wrapped__" in vars(inner):
            return False
        outer_home, home = str(function.__globals__.get("__name__")), str(inner.__globals__.get("__name__"))
        is_tritons = outer_home.startswith("triton.") and home.startswith("triton.")
        return is_tritons and home.endswith("libdevice") == self._module.endswith("libdevice")

    def _is_another_constant(self, name: str, value: Any) -> bool:
        """Return whether one of C++'s constants, such as a level of optimisation, stands under another's name."""
        if not type(value).__module__.startswith(_NATIVE):
            return False
        if hasattr(value, "name"):
            return bool(value.name != name)
        return sum(each is value for each in self._attributes.values()) > 1

    def _defines(self, name: str) -> bool:
        """Return whether Triton has a function of this name here, so that another in its place is no alias."""
        if self._module.startswith(_NATIVE) or name in getattr(self._owner, "__all__", ()):
            return True
        return _source_has(self._module, rf"\bdef {name}\(")


def _source_has(module: str, pattern: str) -> bool:
    """Return whether the source file of a loaded module matches the pattern."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.endswith(".py") and bool(re.search(pattern, "".join(linecache.getlines(file))))


def _wrappers(value: Any) -> Iterator[Any]:
    """Yield the value, and then each function that it wraps."""
    for _ in range(_MAX_WRAPPERS):
        yield value
        if isinstance(value, type | types.ModuleType):
            return
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            value = value.__func__
        elif "fn" in getattr(value, "__dict__", ()) and hasattr(type(value), "cache_key"):  # @triton.jit
            value = value.fn
        else:
            value = getattr(value, "__dict__", {}).get("__wrapped__")
        if value is None:
            return


def is_stock(value: Any) -> bool:
    """Return whether a function, class or module comes from Triton, knobs or Python, with all that it wraps."""
    return all(_home(each).partition(".")[0] in _PACKAGES for each in _wrappers(value))


def _home(value: Any) -> str:
    """Return the name of the module that defined a value. A function's `__module__` may be a copy by `wraps`."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    if isinstance(value, functools.partial | functools.partialmethod):  # Anyone may have bound its arguments.
        return ""
    if type(value).__name__ in _NATIVE_FUNCTIONS:
        return "builtins"
    module = str((value if isinstance(value, type) else type(value)).__module__)
    return "builtins" if module.startswith(("nanobind", "pybind11")) else module


def _owners_in(name: str, module: Any) -> list[_Owner]:
    """Return a module and the classes that it defines, other than enums, each ready to be searched."""
    members = list(vars(module).values())
    classes = [each for each in members if isinstance(each, type) and each.__module__ == name]
    return [_Owner(each, name) for each in (module, *classes) if not isinstance(each, enum.EnumMeta)]


class _Search:
    """The loaded modules whose names start with one of `prefixes`."""

    def __init__(self, *prefixes: str) -> None:
        self._prefixes = prefixes
        self._modules: dict[str, list[_Owner]] = {}
        self._owners: tuple[int, list[_Owner]] = (0, [])  # and how many modules Python had when they were listed

    def replaced(self) -> Replaced:
        """Return what the program has replaced here, by its full name."""
        if self._owners[0] != len(sys.modules):
            self._list_owners()
        found: Replaced = {}
        for owner in self._owners[1]:
            replaced = owner.replaced()
            if replaced:
                found.update(replaced)
        return found

    def _list_owners(self) -> None:
        """Add the modules that have been loaded since. One that is still being imported is left for the next time."""
        modules = sys.modules.copy()
        count = len(modules)
        for name in modules:
            if name.startswith(self._prefixes) and name not in self._modules and modules[name] is not None:
                if getattr(modules[name].__spec__, "_initializing", False):
                    count = 0  # It is listed once its import has ended.
                else:
                    self._modules[name] = _owners_in(name, modules[name])
        self._owners = (count, [owner for owners in list(self._modules.values()) for owner in owners])


_front_end = _Search(*_FRONT_END)
_later_stages = {
    backend: _Search(*(prefix for prefix, its_backend in _LATER_STAGES.items() if its_backend == backend))
    for backend in (None, "cuda", "hip")
}


def in_front_end() -> Replaced:
    """Return what the program has replaced in Triton's language and front end."""
    found, compiler = _front_end.replaced(), triton.compiler()
    function = triton.jit().JITFunction
    for owner, name in ((compiler.ASTSource, "make_ir"), *((function, name) for name in SOURCE_METHODS)):
        method = getattr(owner, name, None)
        if not is_stock(method):
            found[f"triton.{owner.__name__}.{name}"] = method
    return found


def in_later_stages(backend: str | None) -> Replaced:
    """Return what the program has replaced in the stages that turn IR into a binary for `backend`."""
    found = _later_stages[None].replaced()
    if backend in ("cuda", "hip"):
        found |= _later_stages[backend].replaced()
    make_backend = triton.compiler().make_backend
    if not is_stock(make_backend):
        found["triton.compiler.make_backend"] = make_backend
    for name, compiler in _backend_classes(backend).items():
        stock_bases = [base for base in compiler.__mro__ if is_stock(base) and hasattr(base, "make_ttir")]
        if not is_stock(compiler) and (stock_bases or name in _BACKEND_OF_FOLDER):
            found[f"the backend {name}"] = compiler
    return found | {name: value for name, value in instrumentation(backend).items() if not is_stock(value)}


def instrumentation(backend: str | None) -> Replaced:
    """Return the callbacks that a profiler such as Proton has registered with the later stages.

    A worker would lack them.
    """
    callbacks = triton.instrumentation_callbacks()
    found = {f"the instrumentation at {point}": callback for (point, _), callback in callbacks.items()}
    for name, compiler in _backend_classes(backend).items():
        if getattr(compiler, "instrumentation", None) is not None:
            found[f"the instrumentation of {name}"] = compiler.instrumentation
    return found


def _backend_classes(backend: str | None) -> dict[str, Any]:
    """Return the registered backends by name, less those that are known to be for another kind of device."""
    registered = triton.backends().backends
    return {
        name: each.compiler for name, each in registered.items() if _BACKEND_OF_FOLDER.get(name, backend) == backend
    }

"""Finds out from a kernel's source what Triton's front end will read, without running the front end.

It answers two questions. Is it certain that the kernel reads only plain data and `@triton.jit` functions? Only then
can a key be made without the front end, so anything unusual is a doubt. And which guards tell a launch that one of
these values has changed? Those are found also where there is doubt, as far as the names in the source lead.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import math
import types
from collections.abc import Iterable, Mapping
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import functions, replacements, sources, values
from knobs.backends.kernels.guards import ABSENT, Contents, Guard, read
from knobs.backends.kernels.replacements import is_stock
from knobs.backends.kernels.sources import Chain

MAX_GUARDS = 2000
MAX_MEMBERS = 256  # of a list, set or dictionary that is guarded whole

Path = tuple[int, ...]
"""An argument's position, and its position within the tuples that it may be part of."""

_HELPERS_AT_HASHING = "_knobs_helpers_at_hashing"
_HASHED_NOW = "hashed with the helpers that it has now"
_USUAL_NAMES = {
    "tl": "triton.language",
    "triton": "triton",
    "math": "math",
    **dict.fromkeys(("gl", "ttgl"), "triton.experimental.gluon.language"),
}


class Reads:
    """What one variant of a kernel reads."""

    def __init__(self) -> None:
        self.doubt = ""
        """Why only the front end can tell what the kernel is. Empty if that is certain without it."""
        self.unkeyed: dict[str, str] = {}
        """The plain data that Triton's key leaves out, as text, by the name under which it is read."""
        self.fields: dict[str, Any] = {}
        """The plain data that the kernel's source names in its constant objects, such as `CONFIG.block`."""
        self.guards: list[Guard] = []
        self.arguments: dict[Path, Guard] = {}
        """For each constant argument that is no plain data, a guard that tells whether another one is alike."""
        self.volatile: list[Guard] = []
        """Those of `guards` that a Python function or a property may read, and so may change itself."""
        self.runs_python = False
        """Whether the front end may call a Python function of the program's, which can read anything."""
        self.skipped_a_global = False
        """Whether a local variable has the name of a global that the front end would refuse to read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Reads, ()  # Modules cannot be copied, and a copy of a kernel is never launched through its function.

    def drop_volatile_guards(self) -> None:
        """Drop the guards that the front end's own run has broken.

        A function that counts its calls must not void its own kernel.
        """
        self._drop({id(guard) for guard in self.volatile if not guard.holds()})

    def drop_unvisited_guards(self, visited: set[Any]) -> None:
        """Keep of the guards from the kernel's own source only those whose name the front end came upon."""
        unvisited = [guard for guard in self.guards if guard.key not in visited and guard.key != "cell_contents"]
        self._drop(set(map(id, unvisited)) - set(map(id, self.volatile)))

    def _drop(self, ids: set[int]) -> None:
        """Remove the guards with these ids, also from inside other guards."""
        for guards in (self.guards, *(guard.inner for guard in (*self.guards, *self.arguments.values()))):
            guards[:] = [guard for guard in guards if id(guard) not in ids]


def of(kernel: triton.JITFunction, constants: Mapping[Path, Any] | None = None) -> Reads:
    """Return what `kernel` reads with these constant arguments. Raises what Triton raises when it hashes the kernel."""
    names: set[str] = set()
    while True:  # A function that is found late may name more attributes of an object that was found early.
        known, walk = len(names), _Walk(names)
        try:
            walk.visit_kernel(kernel, constants or {})
        except Exception as error:  # A value's own code may raise anything.
            walk.doubt(f"it cannot be analysed ({type(error).__name__})")
            break
        if len(names) == known or not walk.met_an_object:
            break
    walk.check_tritons_hashes(kernel)
    return walk.reads


def note_as_hashed_now(hashed: Iterable[Any]) -> None:
    """Note that these functions have just been hashed, so that their hashes cover the helpers which they have now."""
    for function in hashed:
        vars(function)[_HELPERS_AT_HASHING] = _HASHED_NOW


def is_plain(value: Any) -> bool:
    """Return whether this is a number, text, `None` or dtype, or a tuple or `constexpr` of those."""
    kind, language = type(value), triton.language()
    if kind is tuple:
        return all(map(is_plain, value))
    if kind is language.constexpr:
        return is_plain(value.value)
    return kind in (type(None), bool, int, float, str, bytes, language.dtype)


def has_text_in_a_tuple(value: Any, is_member: bool = False) -> bool:
    """Return whether a value has a text inside a tuple. `is_member` says that the value itself is part of one."""
    if type(value) is triton.language().constexpr:
        return has_text_in_a_tuple(value.value, is_member)
    if isinstance(value, tuple | list):
        return any(has_text_in_a_tuple(each, True) for each in value)
    return is_member and type(value) in (str, bytes)


def label_of(kernel: triton.JITFunction, path: Path) -> str:
    """Return the name of a constant argument, with its position within tuples."""
    return f"{kernel.arg_names[path[0]]}{list(path[1:]) or ''}"


class _Walk:
    """One pass over a kernel and all that it leads to. Of an object, only the attributes in `names` are followed."""

    def __init__(self, names: set[str]) -> None:
        self.reads, self.met_an_object = Reads(), False
        self._names = names
        self._language, self._jit = triton.language(), triton.jit()
        self._describer = values.Describer(set(), repr)
        self._pending: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._guards: dict[tuple[int, Any], Guard] = {}
        self._inner: dict[int, list[Guard]] = {}  # by the id of an object, the guards on its members
        self._texts: dict[str, set[str]] = {}
        self._helpers: dict[int, tuple[Any, list[Any]]] = {}  # each function that Triton hashes, with its helpers
        self._keyed_globals: list[tuple[Any, str, Any]] = []  # each with the function that reads it, and its name
        self._in_python = False

    def doubt(self, reason: str) -> None:
        """Note a reason why the key needs the front end. Only the first is kept."""
        self.reads.doubt = self.reads.doubt or reason

    def visit_kernel(self, kernel: triton.JITFunction, constants: Mapping[Path, Any]) -> None:
        """Follow all that a kernel and its constant arguments lead to."""
        replaced = replacements.in_front_end()
        if replaced:
            self.doubt(f"the program has replaced {next(iter(replaced))}")
            self.reads.runs_python = True
        if getattr(kernel, "_repr", None) is not None:
            self.doubt("a function computes its name")
        self._take_helper(None, kernel, kernel.__name__)
        for path, value in constants.items():
            self._take_argument(label_of(kernel, path), path, value)
            if path in self.reads.arguments and len(path) == 1:
                self._take_fields(kernel, label_of(kernel, path), value)
        for function in self._pending:  # It grows meanwhile.
            self._visit_function(function, function is not kernel)
        for label in self.reads.unkeyed:
            if len(self._texts[label]) > 1:
                self.doubt(f"{label} means different things in its functions")

    def _take_argument(self, label: str, path: Path, value: Any) -> None:
        """Note a constant argument.

        Plain data is keyed as text; a function is followed; any other object is a doubt.
        """
        if is_plain(value):
            if has_text_in_a_tuple(value, len(path) > 1):  # It may be a field that the kernel never reads.
                self.doubt(f"its argument {label} has a text inside a tuple")
            self._names.update([value] if type(value) is str else ())  # It may be for `getattr`.
            if not self._describer.shows_whole(value):
                self._note(f"argument {label}", self._describer.text(value))
            return
        guard = self.reads.arguments[path] = Guard({label: value}, label)
        guard.inner = self._inner.setdefault(id(value), [])
        if isinstance(value, self._jit.JITFunction) and not self._is_tritons(value):
            self._take_helper(None, value, label)
        elif not isinstance(value, self._jit.JITFunction):
            self.doubt(f"its argument {label} is a {type(value).__name__}")
            self._explore(value)

    def _take_fields(self, kernel: triton.JITFunction, name: str, argument: Any) -> None:
        """Add to `reads.fields` the plain data that the kernel's source names in a constant object."""
        for chain in sources.chains(kernel.src).get(name, ()):
            label, value = name, argument
            for kind, step in chain:
                label, value = _extended(label, kind, step), _step(value, kind, step)
            if is_plain(value):
                self.reads.fields[label] = value

    def _take_helper(self, caller: Any, helper: Any, label: str) -> None:
        """Follow a `@triton.jit` function that is in Triton's key."""
        if not is_stock(type(helper)) or vars(helper).keys() & replacements.SOURCE_METHODS:
            self.doubt(f"{label} is not a plain @triton.jit function")
        self._helpers.setdefault(id(helper), (helper, []))
        if caller is not None and caller is not helper:
            self._helpers[id(caller)][1].append(helper)
        self._queue(helper)

    def _queue(self, function: Any) -> None:
        """Have a function visited later, once."""
        if id(function) not in self._seen:
            self._seen[id(function)] = function
            self._pending.append(function)

    def _visit_function(self, function: Any, is_called: bool) -> None:
        """Follow each outer name that a function mentions and, if it `is_called`, its computed defaults."""
        self._in_python = not isinstance(function, self._jit.JITFunction)
        self.reads.runs_python |= self._in_python
        python = function.fn if triton.is_jit(function) else function
        source = sources.analyse(function.src) if triton.is_jit(function) else sources.of_code(python.__code__)
        is_usual = python.__globals__.get("tl") is self._language
        self._names.update(source.attributes - source.only_of_triton if is_usual else source.attributes)
        if source.compares_identity:
            self.doubt(f"{python.__name__} compares with `is`")
        cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
        for name, chains in source.free.items():
            if self._in_python and name in python.__code__.co_varnames:
                continue
            holder, key = (cells[name], "cell_contents") if name in cells else (python.__globals__, name)
            if name not in cells and name not in holder:  # one of Python's builtins
                continue
            if name in source.assigned and not self._in_python and not self._may_be_read(read(holder, key)):
                self.reads.skipped_a_global = True
                continue
            # Triton's hash passes over such a name, or takes it for another than its front end does.
            hidden = name in source.assigned or name in vars(builtins) or (name in cells and name in python.__globals__)
            for chain in chains:
                self._follow(function, holder, key, name, chain, hidden)
        if is_called and source.computed_defaults:
            for name, parameter in inspect.signature(python).parameters.items():
                if name in source.computed_defaults:
                    self._take_default(python, name, source.computed_defaults[name], parameter.default)

    def _may_be_read(self, value: Any) -> bool:
        """Return whether the front end would read a global with this value, and not raise."""
        if triton.settings().compilation.allow_non_constexpr_globals:
            return True
        if isinstance(value, types.ModuleType) or callable(value) or hasattr(value, "_fields"):
            return True
        return any(kind.__module__.startswith("triton.") for kind in type(value).__mro__)

    def _take_default(self, function: Any, name: str, spelling: str, value: Any) -> None:
        """Note a parameter's computed default, unless it is the dtype that it spells. An object is a doubt."""
        label = f"the default of {name} in {function.__name__}"
        if not is_plain(value):
            self.doubt(f"{label} is a {type(value).__name__}")
            self._explore(value)
        elif getattr(self._language, spelling.rpartition(".")[2], ABSENT) is not value:
            self._note(label, self._describer.text(value))

    def _follow(self, function: Any, holder: Any, key: str, name: str, chain: Chain, hidden: bool) -> None:
        """Guard each step of an expression such as `settings.TABLE["rows"]`, and take the value at its end."""
        value = read(holder, key)
        if isinstance(value, types.ModuleType) and value.__name__ == _USUAL_NAMES.get(name):
            return self._take_from_library(name, value, chain, usual=True)
        guard, label, only_attributes = self._guard(holder, key), name, not hidden
        for index, (kind, step) in enumerate(chain):
            if is_plain(value) or self._is_in_library(value):
                chain = chain[index:]
                break
            if isinstance(value, self._language.constexpr):
                self.doubt(f"{label} holds a {type(value.value).__name__}")
                guard = self._guard(value, "value")
                value = guard.seen
                if step == "value":
                    label += ".value"
                    continue
            if (kind == "attribute") == isinstance(value, Mapping | list | tuple) and not hasattr(value, "_fields"):
                return self._take_object(label, guard)  # a method of a container, or an item of something else
            if kind != "attribute" and (type(value) is not dict or (kind == "get" and not self._in_python)):
                return self._take_object(label, guard)
            label = _extended(label, kind, step)
            only_attributes = only_attributes and kind == "attribute"
            if not triton.hashes_globals():  # On Triton 3.4, `functions.helpers_of` adds the helpers' globals.
                only_attributes &= isinstance(value, type | types.ModuleType) and step in vars(value)
            guard = self._guard(value, step)
            if kind == "attribute" and inspect.getattr_static(value, step, None) is not guard.seen:
                self._check_is_stored(value, step, label, guard)
            value = guard.seen
        else:
            chain = ()
        guard.used_whole = True
        if is_plain(value):
            return self._take_data(function, name if label == name else None, label, value, chain)
        if self._is_in_library(value):
            return self._take_from_library(label, value, chain, usual=False)
        if isinstance(value, self._jit.JITFunction) and only_attributes and id(function) in self._helpers:
            return self._take_helper(function, value, label)
        return self._take_object(label, guard)

    def _check_is_stored(self, holder: Any, name: str, label: str, guard: Guard) -> None:
        """Doubt an attribute that is computed, and so is neither an item of a `__dict__` nor a slot."""
        static = inspect.getattr_static(holder, name, None)
        if isinstance(static, staticmethod | types.MemberDescriptorType):
            return
        self.doubt(f"{label} is computed")
        self.reads.volatile.append(guard)

    def _guard(self, holder: Any, key: Any) -> Guard:
        """Return the guard on one variable, item or attribute."""
        members = self._inner.setdefault(id(holder), [])
        if isinstance(holder, types.ModuleType) and key in vars(holder):
            holder = vars(holder)  # which is quicker to check
        guard = self._guards.get((id(holder), key))
        if guard is None:
            guard = self._guards[id(holder), key] = Guard(holder, key)
            guard.used_whole, guard.inner = False, self._inner.setdefault(id(guard.seen), [])
            self.reads.guards.append(guard)
        if self._in_python:
            self.reads.volatile.append(guard)
        if guard not in members:
            members.append(guard)
        return guard

    def _note(self, label: str, text: str) -> None:
        """Add plain data that Triton's key leaves out to `reads.unkeyed`."""
        self._texts.setdefault(label, set()).add(text)
        self.reads.unkeyed[label] = text

    def _take_data(self, function: Any, name: str | None, label: str, value: Any, chain: Chain) -> None:
        """Note plain data that a function reads. `name` is the variable that holds `value` directly, if one does."""
        if name is not None and isinstance(value, functions.keyed_globals()) and id(function) in self._helpers:
            self._keyed_globals.append((function, name, value))
            return
        for kind, step in chain:
            member = _step(getattr(value, "value", value) if step != "value" else value, kind, step)
            if not is_plain(member):
                break
            value, label = member, _extended(label, kind, step)
        self._note(label, self._describer.text(value))

    def _is_in_library(self, value: Any) -> bool:
        """Return whether this is a module, class, function or enum member of Triton's, or part of `math`."""
        if isinstance(value, types.ModuleType):
            return value is math or value.__name__.partition(".")[0] == "triton"
        if isinstance(value, self._language.constexpr) or not is_stock(value):
            return False
        return getattr(math, str(getattr(value, "__name__", "")), None) is value or self._is_tritons(value)

    def _is_tritons(self, value: Any) -> bool:
        """Return whether this is one of Triton's own functions or classes, or a constant of its C++."""
        if not callable(value):
            return type(value).__module__.startswith("triton._C")
        return str(getattr(value, "__module__", "")).startswith("triton") and is_stock(value)

    def _take_from_library(self, label: str, value: Any, chain: Chain, usual: bool) -> None:
        """Note what is read of Triton itself. Its key covers that, as long as the source says which thing is meant."""
        for kind, step in chain:
            if is_plain(value):
                break
            value, label = _step(value, kind, step), f"{label}.{step}"
        name = label.rpartition(".")[2]
        if is_plain(value):
            is_named_dtype = type(value) is self._language.dtype and value.codegen_name() == name
            if not (usual and (is_named_dtype or label.startswith("math."))):
                self._note(label, self._describer.text(value))
        elif value is ABSENT:  # The front end raises if it gets there.
            self._texts.setdefault(label, set()).add("")
        elif isinstance(value, types.ModuleType) or not self._is_in_library(value):
            self.doubt(f"it reads {label}")
        elif "target_info" in str(getattr(value, "__module__", "")):
            self.doubt(f"{label} asks the driver")
        elif (usual and getattr(value, "__name__", name).strip("_") == name.strip("_")) or self._is_what_it_says(
            label, value
        ):
            self._texts.setdefault(label, set()).add("")
        elif callable(value):
            self._note(label, f"{value.__module__}.{value.__name__}")
        else:
            self._note(label, str(value))

    def _is_what_it_says(self, label: str, value: Any) -> bool:
        """Return whether an expression such as `libdevice.exp` stands for the one thing of Triton's that it names."""
        *holders, name = label.split(".")
        in_language = _step(self._language, "attribute", holders[-1]) if holders else self._language
        in_language = in_language if isinstance(in_language, type) else self._language
        if not any("device" in holder for holder in holders) and hasattr(in_language, name):
            return getattr(in_language, name) is value
        return getattr(triton.if_imported("language.extra.libdevice"), name, ABSENT) is value

    def _take_object(self, label: str, guard: Guard) -> None:
        """Doubt a value that the front end gets whole, and guard all that it leads to."""
        guard.used_whole = True
        self.doubt(f"{label} is a {type(guard.seen).__name__}")
        self._explore(guard.seen)

    def _explore(self, value: Any) -> None:
        """Guard all that the front end could reach from a value that it gets whole."""
        pending = [value]
        for each in pending:
            if is_plain(each) or id(each) in self._seen or len(self.reads.guards) > MAX_GUARDS:
                continue
            function = each if triton.is_jit(each) else values.python_function(each)
            if isinstance(each, types.MethodType):
                pending += [each.__self__, each.__func__]
            elif function is not None and not values.is_library(function):
                self._queue(function)
            else:
                self._seen[id(each)] = each
                pending += self._members(each)

    def _members(self, value: Any) -> list[Any]:
        """Guard those members of an object that the source may name, and return them."""
        self.met_an_object = True
        found: list[Any] = []
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, tuple | frozenset):
            found += itertools.islice(value, MAX_MEMBERS)
        elif isinstance(value, list | set | dict) and len(value) <= MAX_MEMBERS:
            contents = Contents(value)
            guard = self._guard(contents, "unchanged")
            guard.used_whole = True
            self.reads.volatile.append(guard)
            found += contents.members
        is_namespace = isinstance(value, type | types.ModuleType)
        if hasattr(type(value), "data_ptr") or (values.is_library(value) and (is_namespace or callable(value))):
            return found
        kind = value if isinstance(value, type) else type(value)
        own = [vars(base) for base in kind.__mro__ if not values.is_library(base)]
        found += getattr(value, "hash_attrs", ()) if isinstance(value, type) else ()  # the methods of an aggregate
        found += [method for each in own for name, method in each.items() if _is_called_unnamed(name, method)]
        for name in sorted(self._names & set().union(getattr(value, "__dict__", ()), *own)):
            static = inspect.getattr_static(value, name, None)
            if inspect.isfunction(static) and not is_namespace and name not in getattr(value, "__dict__", ()):
                guard = self._guard(kind, name)
            else:
                guard = self._guard(value, name)
            guard.used_whole = True
            self.reads.volatile.append(guard)
            found.append(guard.seen)
        return found

    def check_tritons_hashes(self, kernel: triton.JITFunction) -> None:
        """Let Triton hash the functions, and doubt a hash that is older than one of the helpers that it covers."""
        hashed = [function for function, _ in self._helpers.values()]
        unhashed = [function for function in hashed if function.hash is None]
        for function in (kernel, *unhashed):
            functions.cache_key(function)
        note_as_hashed_now(unhashed)
        for function, helpers in self._helpers.values():
            if not _covers(function, helpers) or self._calls_itself_through_another(function):
                self.doubt(f"Triton's hash of {function.__name__} does not cover its present helpers")
        for function, name, value in self._keyed_globals:
            then = [repr(each) for (its_name, _), (each, _) in function.used_global_vals.items() if its_name == name]
            if set(then) != {repr(value)} or not self._describer.shows_whole(value):
                self.reads.unkeyed[name] = f"{self.reads.unkeyed.get(name, '')} {self._describer.text(value)}".lstrip()

    def _calls_itself_through_another(self, function: Any) -> bool:
        reached = list(self._helpers[id(function)][1])
        for each in reached:
            if each is function:
                return True
            reached += [helper for helper in self._helpers[id(each)][1] if not any(helper is one for one in reached)]
        return False


def _is_called_unnamed(name: str, method: Any) -> bool:
    """Return whether this is a handwritten method behind an operator or a call."""
    return bool(values.UNNAMED.fullmatch(name)) and inspect.isfunction(method) and method.__code__.co_filename[0] != "<"


def _extended(label: str, kind: str, step: Any) -> str:
    """Return a label with one more step: `label.step` or `label[step]`."""
    return f"{label}.{step}" if kind == "attribute" else f"{label}[{step!r}]"


def _step(value: Any, kind: str, step: Any) -> Any:
    """Return an attribute or item of a value, or `ABSENT` if that fails or the step is a `get`."""
    try:
        return getattr(value, step) if kind == "attribute" else value[step] if kind == "item" else ABSENT
    except Exception:  # as it would for the kernel
        return ABSENT


def _covers(function: Any, helpers: list[Any]) -> bool:
    """Return whether Triton's hash of a function, which it computes only once, is what it would compute now."""
    if function.hash.startswith(functions.PLACEHOLDER):
        return False
    now = [function.hash, *(helper.hash for helper in helpers)]
    then = vars(function).get(_HELPERS_AT_HASHING)
    if then is None or (then != _HASHED_NOW and then[0] != function.hash):  # Someone else had it hashed.
        then = now if not helpers or functions.hash_afresh(function) == function.hash else [function.hash]
    vars(function)[_HELPERS_AT_HASHING] = then = now if then == _HASHED_NOW else then
    return bool(then == now)

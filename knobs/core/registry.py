"""The namespaces that are known by name, and the look-up of a knob by its name or variable."""

from __future__ import annotations

import os
import sys

from knobs.core.errors import KnobError, KnobNameError, did_you_mean, warn
from knobs.core.lean import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from knobs.core.holder import Holder
    from knobs.core.slots import Slot

N = TypeVar("N", bound="Holder")

ENTRY_POINTS = "knobs.namespaces"

registered: dict[str, Holder] = {}
_discovered = False
_everything: tuple[list[Holder], tuple[Slot, ...]] = ([], ())

# Registers the package's own namespaces, which load on first need. Called before `registered` is looked at.
load_builtin: Callable[[], object] = lambda: None  # noqa: E731
after_register: Callable[[str, Holder], object] = lambda name, namespace: None  # noqa: E731


def register(name: str, namespace: N) -> N:
    """Make a namespace `knobs.NAME`, known to `scope`, `explain`, settings files and the command line. Return it."""
    if not hasattr(namespace, "_declared") or isinstance(namespace, type):
        raise KnobError(f"register({name!r}, ...) got {namespace!r}. Pass an instance of a base_knobs subclass.")
    if not isinstance(name, str) or not name.isidentifier() or name == "profiles":
        raise KnobError(f"{name!r} cannot name a namespace. Use a Python identifier other than 'profiles'.")
    taken = type(by_name().get(name, namespace))
    cls = type(namespace)
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):  # a reloaded module may repeat
        raise KnobError(f"The namespace {name!r} belongs to {taken.__module__}.{taken.__name__}. Choose another name.")
    namespace._name = name
    registered[name] = namespace
    after_register(name, namespace)
    return namespace


def _may_declare(folder: str) -> bool:
    """Whether a package in `folder` names our group of entry points. `importlib.metadata` is ten times slower."""
    try:
        names = os.listdir(folder or ".")
    except OSError:
        return os.path.isfile(folder)  # an archive
    for name in names:
        path = os.path.join(folder, name, "entry_points.txt")
        if name.endswith((".dist-info", ".egg-info", "EGG-INFO")) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                if ENTRY_POINTS.encode() in file.read():
                    return True
    return False


def discover(only: str | None = None) -> None:
    """Register, once, the namespaces that installed packages declare as entry points; or `only` one of them."""
    global _discovered
    if only is None:
        load_builtin()
    if _discovered:
        return
    _discovered = only is None
    folders = [each for each in sys.path if isinstance(each, str) and "\0" not in each]
    if not any(map(_may_declare, folders)):
        return
    from importlib.metadata import distributions

    seen = set()  # A package may be on the path twice.
    declared = [package.entry_points.select(group=ENTRY_POINTS) for package in distributions(path=folders)]
    for entry in (each for entries in declared for each in entries):
        if only not in (None, entry.name) or (entry.name, entry.value) in seen:
            continue
        seen.add((entry.name, entry.value))
        try:
            found = entry.load()
            if entry.name not in registered or type(registered[entry.name]) is not found:
                register(entry.name, found() if isinstance(found, type) else found)
        except Exception as error:
            warn(f"The namespace {entry.name!r} ({entry.value}) is left out: {type(error).__name__}: {error}")


def by_name() -> dict[str, Holder]:
    """Return the registered namespaces by name, loading the built-in ones first."""
    load_builtin()
    return registered


def holders() -> list[Holder]:
    """Return the registered namespaces."""
    return list(by_name().values())


def namespace(name: str) -> Holder:
    """Return the namespace called `name`, looking among the entry points if need be."""
    if name not in registered and name not in by_name():
        discover()
    if name not in registered:
        hint = did_you_mean(name, registered, f"The namespaces are: {', '.join(registered)}.")
        raise KnobNameError(f"There is no namespace {name!r}. {hint}")
    return registered[name]


def slots(holder: Holder | None = None) -> tuple[Slot, ...]:
    """Return every slot of one namespace, or of all registered so far: the same tuple, until another registers."""
    global _everything
    if holder is not None:
        return tuple(map(holder._slot, holder._declared))
    present = holders()
    if present != _everything[0]:
        _everything = (present, tuple([slot for each in present for slot in slots(each)]))
    return _everything[1]


def name_of(holder: Holder) -> str:
    """Return the name under which a namespace is registered, or else that which its class gives it."""
    return holder._name


def spellings(holder: Holder) -> dict[str, Slot]:
    """Return every slot of a namespace by its knob's name, and by each former name."""
    names = {name: name for name in holder._declared} | holder._aliases
    return {spelling: holder._slot(name) for spelling, name in names.items()}


def variables(holder: Any) -> set[bytes]:
    """Return the variables of one namespace, or with `None` of all."""
    return {key for each in (holders() if holder is None else (holder,)) for key in each._variables}


def find(name: str) -> Slot:
    """Return the slot of the knob called `name`: either `cache.dir` or `TRITON_CACHE_DIR`. Raises `KnobNameError`."""
    prefix, dot, rest = str(name).partition(".")
    if dot:
        return namespace(prefix)._slot(rest)
    for _ in range(2):
        for slot in slots():
            if name and (name == slot.knob.key or name in slot.knob.old_keys):
                return slot
        discover()
    same = [slot.name for slot in slots() if slot.knob.name == name]
    known = [known for slot in slots() for known in (slot.name, slot.knob.key) if known]
    hint = f"Did you mean {same[0]!r}?" if same else did_you_mean(prefix, known, "`knobs show` lists them all.")
    raise KnobNameError(f"{name!r} is neither a knob nor the variable of one. {hint}")

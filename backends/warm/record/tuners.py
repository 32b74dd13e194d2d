"""Describes a kernel's `@triton.autotune` in a record, and checks later that its candidates are still the module's."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType

from knobs.backends.adapters import triton
from knobs.backends.disk.files import read_or_empty
from knobs.backends.warm.record.definitions import Describer, Line, digest_of, identity
from knobs.backends.warm.record.values import Irreproducible, is_importable, resolve
from knobs.core.errors import KnobError

_NOT_SOURCES = ("triton", "torch", "knobs", *sys.stdlib_module_names)


class Outdated(KnobError):
    """The module has been edited since the record was taken, and now has other candidates."""


def describe(tuner: triton.Autotuner) -> Line:
    """Return the names that differ among a tuner's candidates; and if it can be imported, what `check` needs."""
    chosen = {name for config in tuner.configs for name in config.kwargs}
    for wrapper in triton.wrappers_of(tuner.fn):
        heuristics = getattr(wrapper, "values", None)  # What they give may follow the candidate.
        if isinstance(heuristics, dict):
            chosen.update(heuristics)
    described: Line = {"chooses": sorted(chosen)}
    home = tuner.base_fn.__module__
    if is_importable(home):
        module = sys.modules[home]
        for name, value in list(vars(module).items()):
            if any(each is tuner for each in _tuners_in(value)):
                described |= {"import": f"{home}:{name}", "configs": _configs(tuner), "sources": _sources(module)}
                break
    return described


def check(definition: Line, described: Line) -> list[str]:
    """Raise `Outdated` if an edit has changed the candidates. Return a note if something else has changed them."""
    if "import" not in described:
        return []
    sys.path += [root for root in definition["roots"] if root not in sys.path]
    try:
        module, kernel = resolve(described["import"].partition(":")[0]), resolve(described["import"])
    except Irreproducible:  # The recorded source is warmed, with a note.
        return []
    before, now = set(described["configs"]), {config for tuner in _tuners_in(kernel) for config in _configs(tuner)}
    if now == before:
        return []
    if _sources(module) == described["sources"]:
        return [
            "Imported here, the module gives it other candidates than in the recorded program, as when they depend "
            "on the device or a variable. The recorded ones were warmed."
        ]
    raise Outdated(
        f"its candidates are no longer those of {module.__name__}: {len(now - before)} new, {len(before - now)} gone. "
        "Delete the record, and record again."
    )


def _tuners_in(kernel: object) -> list[triton.Autotuner]:
    """Return the autotuners among a kernel's decorators. Any other value has none."""
    if not issubclass(type(kernel), triton.jit().KernelInterface):
        return []
    return [wrapper for wrapper in triton.wrappers_of(kernel) if hasattr(wrapper, "configs")]


def _configs(tuner: triton.Autotuner) -> list[str]:
    """Return a digest of each of a tuner's candidates."""
    tables = (dict(sorted(config.all_kwargs().items())) for config in tuner.configs)
    return sorted({identity(Describer(None).encoder.table(table))[:8] for table in tables})


def _sources(module: ModuleType) -> str:
    """Return a digest of the files where a module's candidates may be listed.

    They are its own, and those that it imports from its package or from the project.
    """
    files = {}
    for name in {module.__name__, *_imports(module)}:
        path = getattr(sys.modules.get(name), "__file__", None)
        package = name.partition(".")[0]
        if not isinstance(path, str) or package in _NOT_SOURCES:
            continue
        if package == module.__name__.partition(".")[0] or "-packages/" not in path:
            files[name] = digest_of(path)
    return identity(sorted(files.items()))


def _imports(module: ModuleType) -> Iterator[str]:
    """Yield the names of the modules that a module's file may import at its top level."""
    with contextlib.suppress(SyntaxError, ValueError, ImportError):
        for node in ast.parse(read_or_empty(module.__file__ or "")).body:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                yield parent
                # Whether another submodule is loaded depends on the program, so only those that are bound count.
                bound = [getattr(module, alias.asname or alias.name, None) for alias in node.names]
                yield from (each.__name__ for each in bound if isinstance(each, ModuleType))

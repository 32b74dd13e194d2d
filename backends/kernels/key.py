"""The one description of a key: a list of named parts, from which each user selects.

Triton itself keys its release, the target, the tools and the options, and `source_key` says which kernel it is. The
parts here are all else that a binary depends on. With every knob at its default and Triton unchanged they are empty,
so the key is stock's. To add an ingredient, add it to `PARTS`.
"""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.kernels import named_files, replacements
from knobs.backends.kernels.identity import digest
from knobs.backends.kernels.snapshot import Entry, Snapshot, chosen_by_inductor
from knobs.core import rules
from knobs.core.digests import file_digest
from knobs.core.errors import warn_once
from knobs.core.slots import ValueSource
from knobs.namespaces import cpu, runtime

HOOK = "runtime.add_stages_inspection_hook"


class Use(enum.Flag):
    """What a part of the key is used for."""

    DISK = enum.auto()
    """A kernel's entry, in every tier of the cache."""
    MEMORY = enum.auto()
    """The kernels that a `@triton.jit` function keeps."""
    TUNING = enum.auto()
    GRAPH = enum.auto()
    """The graphs and kernels of `torch.compile`."""
    WHY = enum.auto()
    RECORD = enum.auto()


class Item(NamedTuple):
    """One ingredient of a key."""

    name: str
    text: str
    field: str = ""
    """Its name in the key on disk. Triton makes that a field of the kernel's metadata, so it is an identifier."""
    backend: str | None = None
    """The only backend that it acts on, if any."""
    source: ValueSource | None = None
    """For a knob, where its value comes from."""

    def __str__(self) -> str:
        return f"{self.name}={self.text}"


class Key:
    """The ingredients under one snapshot. `kernel` and `options` are those of a compile, if there is one."""

    def __init__(self, snapshot: Snapshot, kernel: str | None = None, options: dict[str, Any] | None = None) -> None:
        self.snapshot, self.kernel, self.options = snapshot, kernel, options or {}
        self._items: dict[str, list[Item]] = {}

    def part(self, name: str) -> list[Item]:
        """Return the items of one part. They are found once, so all who use this key see the same ones."""
        if name not in self._items:
            self._items[name] = list(PARTS[name].find(self))
        return self._items[name]

    def select(self, use: Use) -> list[Item]:
        """Return the items for one use.

        Tuning and graphs leave out the tools that Inductor picks at its first compile.
        """
        items = [item for name in _PARTS_BY_USE[use] for item in self.part(name)]
        if use in (Use.TUNING, Use.GRAPH):
            return [item for item in items if not (item.source and chosen_by_inductor(item.source.slot))]
        return items

    @functools.cached_property
    def replaced_stages(self) -> replacements.Replaced:
        return replacements.in_later_stages(self.snapshot.backend)


def _of_knobs(entries: Iterable[Entry]) -> Iterator[Item]:
    """Yield an item for each knob. On disk it is named by its variable, if that can be a field's name."""
    for name, text, source, backend in entries:
        variable = source.slot.knob.key
        is_fit = variable.isidentifier() and variable.isupper() and variable[0] != "_"
        yield Item(name, text, variable if is_fit else "KNOBS_" + re.sub(r"\W", "_", name), backend, source)


def _knobs(key: Key) -> Iterator[Item]:
    """Yield the knobs that change generated code, other than those that force a compile."""
    return _of_knobs(each for each in key.snapshot.key if each not in key.snapshot.forcing)


def _knobs_that_dump(key: Key) -> Iterator[Item]:
    """Yield the knobs that force a compile and also show in its files, though not in the binary's speed."""
    return _of_knobs(each for each in key.snapshot.key if each in key.snapshot.forcing)


def _c_compiler(key: Key) -> Iterator[Item]:
    """Yield the knobs of the C compiler. A key on disk needs none, since the CPU backend's own hash has them."""
    snapshot = key.snapshot
    return _of_knobs(each for each in snapshot.entries if each not in snapshot.key and each not in snapshot.forcing)


def _files_in_ptxas_options(key: Key) -> Iterator[Item]:
    """Yield the content of the files that `nvidia.ptxas_options` names, unless the launch has its own options."""
    if not key.options.get("ptx_options"):
        for entry in key.snapshot.key:
            if entry.name == "nvidia.ptxas_options":
                yield from _files("ptx_options", entry.source.value(), "cuda")


def _files_in_options(key: Key) -> Iterator[Item]:
    """Yield the content of the files that the compile's options name."""
    for option, text in named_files.options_that_may_name_files(key.options).items():
        yield from _files(option, text, None)


def _files(option: str, text: Any, backend: str | None) -> Iterator[Item]:
    """Yield an item for the content of the files that an option names. Triton keys them by their names alone."""
    paths = named_files.files_in(text)
    if paths:
        contents = ",".join(map(file_digest, paths))
        yield Item(f"the file in {option}", contents, f"KNOBS_FILES_IN_{option}", backend)


def _override_files(key: Key) -> Iterator[Item]:
    """Yield the item that stands on disk for `compilation.override`. Its text is empty if this kernel has no file."""
    if key.kernel is not None and any(entry.name == "compilation.override" for entry in key.snapshot.key):
        yield Item("the override files", named_files.override_key(key.kernel), "TRITON_KERNEL_OVERRIDE")


def stages_hook() -> Any:
    """Return `runtime.add_stages_inspection_hook`, or `None` if this Triton never calls it."""
    return runtime.add_stages_inspection_hook if triton.calls_stages_hook() else None


def _hooks_own_key() -> str:
    """Return the key that the stages hook gives when it is called without arguments. Triton uses it from 3.7."""
    return str(stages_hook()()[0]) if stages_hook() and triton.keys_stages_hook() else ""


def _hook_by_its_own_key(key: Key) -> Iterator[Item]:
    """Yield a digest of the key that the stages hook gives for itself, if it gives one."""
    text = _hooks_own_key()
    if text:
        yield Item(HOOK, digest(text))


def _hook_by_its_code(key: Key) -> Iterator[Item]:
    """Yield a digest of the stages hook's code, if it gives no key of its own."""
    if stages_hook() and not _hooks_own_key():
        yield Item(HOOK, _digest_of_code(HOOK, stages_hook()), "KNOBS_STAGES_HOOK")


def _hook_itself(key: Key) -> Iterator[Item]:
    """Yield which object the stages hook is. That holds only within this process."""
    hook = stages_hook()
    if hook:
        yield Item(HOOK, f"{id(getattr(hook, '__func__', hook))} {id(getattr(hook, '__self__', None))}")


def _replaced_stages(key: Key) -> Iterator[Item]:
    """Yield a digest of what the program has replaced in the later stages, if anything."""
    replaced = key.replaced_stages
    if replaced:
        yield Item("replaced stages", _digest_of_replaced(replaced), "KNOBS_REPLACED_STAGES")


def _replaced_front_end(key: Key) -> Iterator[Item]:
    """Yield an item for what the program has replaced in the front end.

    Only a graph needs it: that is found before any front end runs, while a kernel's key has the front end's output.
    """
    replaced = replacements.in_front_end()
    if replaced:
        yield Item("replaced front end", _digest_of_replaced(replaced))


def _digest_of_replaced(replaced: replacements.Replaced) -> str:
    code = {name: _own_members(value) if isinstance(value, type) else value for name, value in sorted(replaced.items())}
    return _digest_of_code(", ".join(code), code)


def _own_members(cls: type) -> list[tuple[str, Any]]:
    """Return what a class of the program's adds to Triton's or overrides. Triton may call any of it."""
    members = [each for base in cls.__mro__ if not replacements.is_stock(base) for each in vars(base).items()]
    unwrapped = [(name, getattr(value, "__func__", getattr(value, "fget", value))) for name, value in members]
    return [(name, value) for name, value in unwrapped if callable(value) or not name.startswith(("__", "_abc"))]


_THIS_PROCESS = os.urandom(16).hex()


def _digest_of_code(what: str, code: Any) -> str:
    """Return a digest of Python code and of all that it reads. If that is not known, no other process shares it."""
    from knobs.backends.kernels import python_code

    described = python_code.describe(code)
    if not described.doubt:
        return described.digest
    warn_once(
        ("unkeyed code", what),
        f"The program has changed Triton's compiler ({what}), and knobs cannot tell all that the change depends on: "
        f"{described.doubt}. Its kernels are compiled again in each process. Have it read only plain data.",
    )
    return digest(f"{described.digest} {_THIS_PROCESS}", 64)


def _cpu_threads(key: Key) -> Iterator[Item]:
    """Yield `cpu.threads` if it is set and the backend is the CPU's."""
    if key.snapshot.backend == "cpu" and cpu.threads is not None:
        yield Item("cpu.threads", str(cpu.threads), backend="cpu")


def _rules(key: Key) -> Iterator[Item]:
    """Yield the settings of the rules for all kernels, since a graph is keyed before its kernels have names."""
    return (Item(*text.partition("=")[::2]) for text in rules.of_compiles())


class Part(NamedTuple):
    """One part of the key: what it is used for, and the function that finds its items."""

    uses: Use
    find: Callable[[Key], Iterable[Item]]


_ACROSS_PROCESSES = Use.DISK | Use.TUNING | Use.GRAPH | Use.WHY

PARTS = {
    "knobs": Part(_ACROSS_PROCESSES | Use.MEMORY | Use.RECORD, _knobs),
    "knobs that dump": Part(Use.DISK | Use.WHY | Use.RECORD, _knobs_that_dump),
    "C compiler": Part(Use.MEMORY | Use.TUNING | Use.GRAPH, _c_compiler),
    "knobs that force a compile": Part(Use.MEMORY, lambda key: _of_knobs(key.snapshot.forcing)),
    "files in ptxas options": Part(_ACROSS_PROCESSES | Use.MEMORY, _files_in_ptxas_options),
    "files in options": Part(Use.DISK | Use.WHY, _files_in_options),
    "override files": Part(Use.DISK, _override_files),
    "stages hook, by its own key": Part(_ACROSS_PROCESSES & ~Use.DISK, _hook_by_its_own_key),
    "stages hook, by its code": Part(_ACROSS_PROCESSES, _hook_by_its_code),
    "stages hook itself": Part(Use.MEMORY, _hook_itself),
    "replaced stages": Part(_ACROSS_PROCESSES, _replaced_stages),
    "replaced front end": Part(Use.GRAPH, _replaced_front_end),
    "CPU threads": Part(Use.TUNING, _cpu_threads),
    "rules": Part(Use.GRAPH, _rules),
}
_PARTS_BY_USE = {use: [name for name, part in PARTS.items() if use in part.uses] for use in Use}

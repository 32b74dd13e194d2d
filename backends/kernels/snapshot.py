"""The knobs that a compile depends on, taken once. Every key is made from a `Snapshot`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from knobs.backends.adapters import torch
from knobs.core import registry, state
from knobs.core.errors import KnobError
from knobs.core.frozen_knobs import deciding_sources
from knobs.core.holder import Holder
from knobs.core.printable import without_passwords
from knobs.core.slots import Slot, ValueSource
from knobs.namespaces import release
from knobs.namespaces.base import triton_namespace

# They enter the keys of what the builder builds, and that way change the CPU backend's kernels.
_C_COMPILER = ("build.cc", "build.cflags")
# A `@triton.jit` launch passes these as options. A direct `triton.compile` gets them from us.
_OPTIONS = ("runtime.debug", "compilation.instrumentation_mode", "compilation.fpsan_homomorphic_casts")

# From the bridge: each names the knobs for which Triton sees another value than knobs has, and says what it sees.
mismatches: list[Callable[[], dict[Slot, str]]] = []

# From the bridge too: the knobs that only the installed Triton declares.
unregistered: list[Slot] = []

_watched: tuple[object, set[Slot]] = (None, set())


class Entry(NamedTuple):
    """A knob that is not at its default. `text` stands for its value, or for the content of the file that it names."""

    name: str
    text: str
    source: ValueSource
    backend: str | None
    """The only backend that it acts on, if any."""

    def __str__(self) -> str:
        return f"{self.name}={self.text}"


class Snapshot:
    """The knobs that a compile depends on and that are not at their default, at one moment.

    `backend` ("cuda", "hip", "cpu") leaves out the other backends' knobs.
    An invalid knob of one backend raises only in a snapshot for that backend. Any other leaves it out.
    """

    def __init__(self, backend: str | None = None, of: Snapshot | None = None) -> None:
        self.backend = backend
        self._everything: list[Entry] = _take(backend) if of is None else of._everything
        self.entries = [entry for entry in self._everything if backend is None or entry.backend in (None, backend)]
        # Those that enter a kernel's key on disk.
        self.key = [entry for entry in self.entries if entry.source.slot.in_key]
        # Those that act only during a compile, so that the cache must not answer.
        self.forcing = [entry for entry in self.entries if entry.source.slot.knob.recompiles]

    def options(self) -> dict[str, Any]:
        """Return the compile options that these knobs stand for."""
        return {entry.source.slot.knob.name: entry.source.value() for entry in self.key if entry.name in _OPTIONS}

    def __str__(self) -> str:
        return ", ".join(map(str, self.entries)) or "every knob at its default"


def affects_compiles(slot: Slot) -> bool:
    """Return whether a knob changes what a compile makes, or forces a compile."""
    return slot.in_key or slot.knob.recompiles or slot.name in _C_COMPILER


def changed_knobs(sources: Iterable[ValueSource]) -> list[Entry]:
    """Return the knobs that these sources decide, if they can take effect and are not at their default."""
    found = []
    for source in sources:
        slot, knob = source.slot, source.slot.knob
        if source.origin == "default" and not knob.key_varies:
            continue
        if release.has(knob.releases) or not isinstance(slot.holder, triton_namespace):
            text = knob.key_text(source.value() if knob.reads_itself else source.setting(), slot.holder)
            if text is not None:
                masked = without_passwords(text)  # Triton stores the text in the kernel's metadata.
                if masked is not text:
                    text = f"{masked} ({hashlib.sha256(ascii(text).encode()).hexdigest()})"
                backend = "cpu" if slot.name in _C_COMPILER else slot.backend
                found.append(Entry(slot.name, text, source, backend))
    return found


def _take(backend: str | None) -> list[Entry]:
    """Return the knobs that affect compiles and are off their default, marked where Triton sees another value.

    An invalid knob raises, unless it belongs to another backend.
    """
    global _watched
    slots = registry.slots()
    if _watched[0] is not slots:
        _watched = (slots, set(filter(affects_compiles, slots)))
    seen = [each for find in mismatches for each in find().items()]
    found = {}
    for source in (*deciding_sources(_watched[1]), *map(Slot.top, unregistered)):
        try:
            found.update({entry.name: entry for entry in changed_knobs((source,))})
        except KnobError:
            if source.slot.backend in (None, backend):
                raise
    for slot, instead in seen:
        entry = found.get(slot.name) or Entry(slot.name, "", slot.top(), slot.backend)
        found[slot.name] = entry._replace(text=f"{entry.text} ({instead})")
    return list(found.values())


def digest_of(entries: Iterable[Entry]) -> str:
    """Return a SHA-256 of the entries' names and texts, in whatever order they come."""
    return hashlib.sha256(ascii(sorted(entry[:2] for entry in entries)).encode()).hexdigest()


def fingerprint(namespace: str | Holder | None = None) -> str:
    """Return a SHA-256 of all that changes generated code, or of one namespace's share.

    A default adds nothing to it.
    """
    state.using()
    holder = registry.namespace(namespace) if isinstance(namespace, str) else namespace
    return digest_of(changed_knobs(slot.top() for slot in registry.slots(holder) if slot.in_key))


def chosen_by_inductor(slot: Slot) -> bool:
    """Return whether a knob names a tool that Inductor chose, as it does at its first compile.

    What is keyed before and after that moment, such as a graph or an autotune result, must leave those tools out.
    """
    if slot.name == "nvidia.ptxas_blackwell" and slot.top().origin == "default":
        slot = registry.find("nvidia.ptxas")  # which it follows
    if torch.if_imported() is None or slot.name not in ("nvidia.ptxas", "nvidia.libdevice_path"):
        return False
    sources, folder = list(slot.sources()), torch.package().__path__[0] + os.sep
    # Inductor also assigns what the user's own variable says, which then stands in two sources.
    return len(sources) == 1 and any(str(text).startswith(folder) for text in (sources[0].where, sources[0].setting()))

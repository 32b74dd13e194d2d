"""The tables in which a `@triton.jit` function keeps its kernels. They stand in for Triton's plain dictionaries."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels.guards import ABSENT, are_alike, hold
from knobs.backends.kernels.reads import Path, Reads

MAX_STATES = 32
"""For one key, how many states of the values that it reads are kept. An older one goes to the front end again."""

outdated: ContextVar[dict[str, Any] | None] = ContextVar("knobs.outdated", default=None)
"""By hash, the kernels that a launch has just passed over. Its compile may well come out as one of them."""


def own_attribute(kernel: object, name: str, default: Any = None) -> Any:
    """Return an attribute of the kernel object itself.

    `getattr` would wait for an asynchronous compile, and `vars` would slow the kernel's every launch.
    """
    try:
        return object.__getattribute__(kernel, name)
    except AttributeError:
        return default


def let_go(kernel: triton.CompiledKernel) -> None:
    """Let a kernel be freed, but leave its code on the device, where it may be running or be part of a CUDA graph."""
    if own_attribute(kernel, "module") is not None:
        kernel.module = None


class Kernels(dict[Any, Any]):
    """The kernels of one function on one device, by Triton's key. It looks nothing up in Python until it must."""

    identity: str | None = None
    """The knobs that they are compiled with. A kernel that was compiled under others is not kept."""
    folder = ""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.states: dict[Any, list[tuple[Reads, Any]]] = {}
        """By key, each kernel that has guards, with them; the latest first."""
        self.by_hash: dict[str, Any] = {}
        """Every guarded kernel. Freeing one would unload it, perhaps while it runs or a CUDA graph holds it."""
        self.latest_keys = {id(kernel): key for key, kernel in self.items()}
        """By its `id`, the key under which each kernel was last kept or found."""
        self.stages: dict[Any, dict[str, Any]] = {}
        self.strays: list[Any] = []
        """The latest kernels that were launched though the knobs changed during their compile."""

    def __reduce__(self) -> tuple[Any, ...]:
        unguarded = {key: kernel for key, kernel in self.items() if key not in self.states}
        return Kernels, (unguarded,), {"identity": self.identity, "folder": self.folder}

    def __setitem__(self, key: Any, kernel: triton.CompiledKernel) -> None:
        """Keep a new kernel with its guards. One that was compiled under other knobs is only kept alive."""
        if self.identity not in (None, own_attribute(kernel, "_knobs_identity", self.identity)):
            self.pop(key, None)
            self.strays.append(kernel)
            if len(self.strays) > MAX_STATES:
                let_go(self.strays.pop(0))
            return
        reads = own_attribute(kernel, "_knobs_reads")
        if reads is not None and (reads.guards or reads.arguments):
            self._guard(key, reads, kernel)
        self.put(key, kernel)
        stages = own_attribute(kernel, "asm")
        if stages:
            self.stages[key] = dict(stages)

    def put(self, key: Any, kernel: triton.CompiledKernel) -> None:
        """Keep a kernel as a plain dictionary would."""
        dict.__setitem__(self, key, kernel)
        self.latest_keys[id(kernel)] = key

    def key_of(self, kernel: triton.CompiledKernel) -> Any:
        """Return the key for which this table has just given `kernel`, or `None`."""
        key = self.latest_keys.get(id(kernel))
        return key if dict.get(self, key) is kernel else None

    def _guard(self, key: Any, reads: Reads, kernel: triton.CompiledKernel) -> None:
        """Add a kernel and its guards to the key's states. The first turns this table into `GuardedKernels`."""
        earlier = self.states.get(key, []) if key in self else []
        self.states[key] = [(reads, kernel), *earlier[: MAX_STATES - 1]]
        self.by_hash[kernel.hash] = kernel
        if type(self) is Kernels:
            self.__class__ = GuardedKernels

    def guards_of(self, key: Any, kernel: triton.CompiledKernel) -> list[Any]:
        """Return the guards under which `kernel` was last found for this key."""
        return next((reads.guards for reads, each in self.states.get(key, ()) if each is kernel), [])


class GuardedKernels(Kernels):
    """A table in which some kernel read a value that may change. It gives a kernel only while its guards hold."""

    def get(self, key: Any, default: Any = None) -> Any:
        """Return the key's kernel whose guards hold. If none does, set `outdated` and return `default`."""
        kernel, states = dict.get(self, key, default), self.states.get(key)
        if states is None or kernel is default:
            return kernel
        if states[0][1] is not kernel:  # A compile has begun, or the program has put its own kernel here.
            return kernel
        arguments = vars(_launch).pop("arguments", None)
        for state in states:
            reads, kernel = state
            if hold(reads.guards) and (not reads.arguments or _accepts(reads, arguments)):
                if state is not states[0]:
                    self.states[key] = [state, *(each for each in states if each is not state)]
                    dict.__setitem__(self, key, kernel)
                self.latest_keys[id(kernel)] = key
                return kernel
        outdated.set(self.by_hash)
        return default


_launch = threading.local()


def _accepts(reads: Reads, arguments: dict[Path, Any] | None) -> bool:
    """Return whether this launch's constant objects are like those that a kernel was compiled for."""
    for path, guard in reads.arguments.items() if arguments is not None else ():
        value = arguments.get(path, ABSENT)  # type: ignore[union-attr]
        if value is not guard.seen and not guard.accepts(value):
            return False
    return True


class NotingBinder:
    """Stands for Triton's binder of a function that takes objects as constants, and shows those to `GuardedKernels`.

    Triton's key has only their text, which two different objects may share.
    """

    def __init__(self, binder: Callable[..., Any]) -> None:
        self.binder, self.paths = binder, frozenset[Path]()
        self.__globals__ = getattr(binder, "__globals__", {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self.binder(*args, **kwargs)
        values, noted = tuple(bound[0].values()), {}
        for path in self.paths:
            value: Any = values
            with contextlib.suppress(LookupError, TypeError):
                for position in path:
                    value = value[position]
                if not hasattr(value, "data_ptr"):
                    noted[path] = value
        _launch.arguments = noted
        return bound


class Keys(dict[Any, Any]):
    """Triton's memo from a call's specialisation to its key. A plain dictionary would take 100 and 100.0 for one."""

    def get(self, call: Any, default: Any = None) -> Any:
        for constants, key in dict.get(self, call, ()):
            specialisation = call[0]
            for position, then in constants:
                now = specialisation[position][1]
                if now is not then and not (type(now) is int is type(then) or are_alike(now, then)):
                    break
            else:
                return key
        return default

    def __setitem__(self, call: Any, key: Any) -> None:
        values = [(position, each[1]) for position, each in enumerate(call[0])]
        constants = [(position, value) for position, value in values if type(value) not in (str, type(None))]
        super().__setitem__(call, (*dict.get(self, call, ())[-MAX_STATES:], (constants, key)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Keys, ()

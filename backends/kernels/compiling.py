"""One call of `triton.compile`, as the bridge, the cache and the listeners share it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from knobs.backends.kernels.snapshot import Snapshot


class Miss:
    """A kernel that no tier had, about to be compiled."""

    def __init__(self, key: str, name: str, reason: str) -> None:
        self.key = key
        self.name = name
        self.reason = reason
        """Counted by `knobs cache stats`. A listener that knows better may replace it."""
        self.notes: dict[str, bytes] = {}
        """Stored with the entry. They travel with it, and a hit does not read them."""


class Compile:
    snapshot: Snapshot
    """It is taken again, and the compile repeated, if something changes that a snapshot cannot hold still."""

    def __init__(self, src: Any, target: Any, options: dict[str, Any] | None) -> None:
        self.src, self.target, self.options = src, target, options
        self.listeners: list[Listener] = []
        self.hash = ""
        """Triton's key, once it has asked the cache."""
        self.salt = ""
        """If set, it makes the key one that is never asked for again."""
        self.needs_a_worker: list[str] = []
        """The knobs that C++ reads, and that have another value for this kernel or thread than for the process."""
        self.delegated = False
        """Whether it missed, and was then left to a worker: this process's compiler never saw it."""
        self.outdated = False
        """Set by a backend when a file in its hash has changed meanwhile. The compile is then repeated."""
        self.files: set[str] = set()
        """Those that its options name."""
        self.checked: dict[str, bytes] = {}
        """By path, the files that our cache has checked. Triton reads these, whatever happens to the disk meanwhile."""
        self.clean_ups: list[Callable[[bool], None]] = []
        """One for each cache manager of ours that took part. Called at the end, with whether the compile failed."""
        self.waiting: Callable[[], None] = lambda: None
        """Called now and then while our cache waits for someone else who makes this kernel. It may raise."""


class Delivered(Exception):
    """Ends a compile with a kernel whose files a worker has made."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel


class Listener:
    """Made for each compile, and called in its thread. One that raises refuses the compile."""

    def __init__(self, call: Compile) -> None:
        self.call = call

    def missed(self, miss: Miss) -> None:
        """Our cache does not have the kernel. Another cache manager does not tell."""

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        """The cache has answered for the group `name`. A knob may force a compile though the kernel was `found`."""

    def ended(self, kernel: Any) -> None:
        """`kernel` is `None` after an error."""


current: ContextVar[Compile | None] = ContextVar("knobs.compile", default=None)
_interposed: ContextVar[tuple[Any, Any]] = ContextVar("knobs.interposed", default=(None, None))


@contextlib.contextmanager
def interposing(src: Any, wrap: Callable[[Compile, Any], Any]) -> Iterator[None]:
    """In this block, the compile of `src` talks to `wrap(call, manager)` in place of its cache manager."""
    token = _interposed.set((src, wrap))
    try:
        yield
    finally:
        _interposed.reset(token)


def interposed(call: Compile, manager: Any) -> Any:
    src, wrap = _interposed.get()
    return wrap(call, manager) if src is call.src else manager


def report(miss: Miss) -> None:
    if (call := current.get()) is not None:
        for listener in call.listeners:
            listener.missed(miss)

"""One call of `triton.compile`, as the bridge, the cache and the listeners share it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from knobs.backends.adapters import triton

if TYPE_CHECKING:
    from knobs.backends.kernels.key import Key
    from knobs.backends.kernels.snapshot import Snapshot
    from knobs.backends.kernels.source_key import SharedRuns, SourceKey


class Miss:
    """A kernel that no tier had, about to be compiled."""

    def __init__(self, key: str, name: str, reason: str) -> None:
        self.key = key
        self.name = name
        self.reason = reason
        """Why it missed, as `knobs cache stats` counts it. A listener that knows better may replace it."""
        self.notes: dict[str, bytes] = {}
        """Files to store with the entry. They travel with it, and a hit does not read them."""


class Reach(enum.Enum):
    """How far a look-up in the cache goes."""

    FOLDERS = enum.auto()
    ALL_TIERS = enum.auto()
    COMPILE = enum.auto()
    """All tiers; and a miss counts, takes the key's lock, and is compiled."""


class Compile:
    """One call of `triton.compile`, with all that the bridge and the cache know of it so far."""

    is_live = True
    """False in a process that rebuilds kernels from a record. What it stores is for the program to confirm."""
    waits_for_others = True
    """False while `knobs warm` has other work to do. A compile that someone else is making then raises `Busy`."""

    key: Key
    snapshot: Snapshot
    """It is taken again, and the compile repeated, if something changes that a snapshot cannot hold still."""

    def __init__(self, src: Any, target: triton.Target, options: dict[str, Any] | None) -> None:
        self.src, self.target, self.options = src, target, options
        setup = _setup.get()
        self.setup = setup if setup is not None and setup.src is src else Setup(src)
        self.source: SourceKey | None = None
        """The key of the source; `None` for a file of IR."""
        self.reach = Reach.COMPILE
        self.under_former_hash = False
        """Whether the present look-up is under one of the source's `former_hashes`."""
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
        self.checked: dict[str, bytes] = {}
        """By path, the files that our cache has checked. Triton reads these, whatever happens to the disk meanwhile."""
        self.clean_ups: list[Callable[[bool], None]] = []
        """A function for each of knobs' cache managers that took part. It is told at the end if the compile failed."""
        self.waiting: Callable[[], None] = (lambda: None) if self.waits_for_others else _raise_busy
        """Called now and then while our cache waits for someone else who makes this kernel. It may raise."""
        self.is_given_up: Callable[[], bool] = lambda: False
        """Tells whether a tuning has stopped this compile, which is no failure."""

    @property
    def uses_our_cache(self) -> bool:
        """Whether one of knobs' cache managers has taken part so far."""
        return bool(self.clean_ups)


class Busy(BaseException):
    """Ends a compile that would have to wait for another process or machine."""


def _raise_busy() -> None:
    raise Busy


class Delivered(Exception):
    """Ends a compile with a kernel whose files a worker has made."""

    def __init__(self, kernel: triton.CompiledKernel) -> None:
        self.kernel = kernel


class Listener:
    """Hears the events of one compile, in its thread. A listener that raises refuses the compile."""

    def __init__(self, call: Compile) -> None:
        self.call = call

    def missed(self, miss: Miss) -> None:
        """React to a kernel that our cache does not have. Another cache manager does not report its misses."""

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        """React to the cache's answer for the group `name`. A knob may force a compile of a kernel that was `found`."""

    def result(self, kernel: triton.CompiledKernel) -> Any:
        """Return the kernel that the caller gets: this one, or an equal one."""
        return kernel

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        """React to the end of the compile. `kernel` is `None` after an error."""


class NotCached(Exception):
    """Ends a call of Triton's `compile` that was only to look in the cache."""


@dataclasses.dataclass
class Setup:
    """What the caller of `triton.compile` has settled for the compile of `src`."""

    src: Any
    source: SourceKey | None = None
    """Its key and its front end's output, from the launching thread."""
    knobs: str = ""
    """The snapshot under which that thread made them."""
    shared_runs: SharedRuns | None = None
    """If set, nothing is compiled. A miss fills in `source` and `knobs`, and raises `NotCached`."""
    missing: Callable[[str], None] = lambda key: None
    """With `shared_runs`, it is called with the key at a miss, before the front end runs. It may raise."""
    manager: Callable[[Compile, Any], Any] = lambda call, manager: manager
    """Gives what the compile talks to in place of its cache manager, unless it only looks."""
    own_knobs: dict[str, str] = dataclasses.field(default_factory=dict)
    """More fields for the key."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make these settings count for a compile of `src` within the block."""
        token = _setup.set(self)
        try:
            yield
        finally:
            _setup.reset(token)


class LeftToTheLaunch(Exception):
    """A compile cannot go on without running the front end again, which only the launching thread may do."""


current: ContextVar[Compile | None] = ContextVar("knobs.compile", default=None)
_setup: ContextVar[Setup | None] = ContextVar("knobs.setup", default=None)


def report(miss: Miss) -> None:
    """Tell the listeners of this thread's compile that it has missed the cache."""
    call = current.get()
    if call is not None:
        for listener in call.listeners:
            listener.missed(miss)

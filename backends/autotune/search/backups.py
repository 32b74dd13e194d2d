"""Keeps tuning from changing a launch's data: what a candidate may write is copied before it runs, and put back."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from knobs.backends import log
from knobs.backends.adapters import torch, triton
from knobs.backends.autotune.search import copies
from knobs.backends.autotune.search.copies import BufferCopy, CannotCopy, NoRoom, TensorCopy
from knobs.backends.kernels.access import Access, ArgumentPath
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Trial


_WHOLE = 0.9  # An output with this share of its elements changed is the kernel's alone.
_BUSY_SECONDS = 0.002


class WouldSpoil(Exception):
    """A candidate cannot run more than once, since it updates memory of which there is no copy. The text says which."""


class _OtherThreads:
    """Tells whether the program's other threads have done any work since it was made."""

    def __init__(self) -> None:
        self._before = self._seconds()

    def have_run(self) -> bool:
        now = dict.fromkeys(self._before, math.inf) | self._seconds()
        return any(seconds - self._before.get(thread, 0) > _BUSY_SECONDS for thread, seconds in now.items())

    def _seconds(self) -> dict[threading.Thread, float]:
        found = {}
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.name.startswith("knobs") and thread.native_id:
                with contextlib.suppress(OSError):  # It has ended.
                    found[thread] = time.clock_gettime(~thread.native_id << 3 | 6)  # Linux's clock for that thread
        return found


class Backups:
    """The copies for one tuning. Leaving its `with` block puts them back."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._arguments = {
            path: value for name, given in trial.arguments.items() for path, value in _with_memory((name,), given)
        }
        self._copies: dict[object, TensorCopy | BufferCopy | None] = {}  # by the memory; None if there is no copy
        self._also_read: set[object] = set()
        self._other_threads = _OtherThreads()
        self._backed_up: set[triton.Config] = set()
        self._dtypes: set[str] = set()
        self.off = _reason_to_leave_alone(self._arguments, trial)
        """Why nothing is copied or put back at all, if so."""
        self.incomparable = ""
        """Why what the candidates write cannot be compared, if so."""
        self.warnings: list[str] = []

    def __enter__(self) -> Backups:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.restore()
        finally:
            self._copies.clear()
            self._arguments.clear()

    @property
    def tensors(self) -> list[TensorCopy]:
        return [each for each in self._copies.values() if isinstance(each, TensorCopy)]

    def tolerance(self) -> copies.Tolerance:
        """Return how far rounding alone may part two candidates' outputs."""
        tensors = list(filter(torch.is_tensor, self._arguments.values()))
        inputs = [each for each in tensors if _memory_of(each) not in self._copies]
        return copies.tolerance_for(tensors, self._dtypes)._replace(absolute=copies.noise_of(inputs))

    def restore(self) -> None:
        """Put the copies back, the latest first: where two overlap, the earlier has the data from before any run."""
        if self._other_threads.have_run():
            self._leave_the_partly_written()
        for copy in reversed(self._copies.values()):
            if copy is not None:
                copy.restore()

    def _leave_the_partly_written(self) -> None:
        """Drop the copy of an output such as a cache, whose other rows a busy thread may have filled meanwhile."""
        for memory, copy in self._copies.items():
            if not isinstance(copy, TensorCopy) or memory in self._also_read:
                continue
            if not copy.is_beside_its_tensor or copy.changed(copy.elements) < _WHOLE * copy.elements.numel():
                self._copies[memory] = None
                self.incomparable = f"other threads may be writing to its argument {copy.name}"

    def _updates_elsewhere(self, access: Access) -> bool:
        """Return whether a candidate loads and stores at one address that it finds in a table."""
        pairs = [(one, other) for one in access.reads_through for other in access.writes_through if one != other]
        tables = [[self._arguments.get(path) for path in pair] for pair in pairs]
        shared = (copies.share_an_address(*pair) for pair in tables if all(map(torch.is_tensor, pair)))
        return access.updates_elsewhere or any(shared)

    def back_up(self, config: triton.Config) -> None:
        """Copy what this candidate may write, if that is not done yet. Raises `WouldSpoil`."""
        if self.off or config in self._backed_up or not self._arguments:
            return
        everything = frozenset(self._arguments)
        access = self._trial.access(config) or Access(everything, everything)
        if self._updates_elsewhere(access) and not self._trial.has_hooks:
            raise WouldSpoil("it updates memory through a table of addresses, and that cannot be copied")
        if access.writes_through or access.depends_on_order:
            self.incomparable = "it writes through a table of addresses, or goes by the order of atomic operations"
        self._dtypes.add(access.coarsest)
        for path in sorted(access.writes & everything, key=lambda each: (each not in access.reads, str(each))):
            if self._is_read(self._arguments[path], access):
                self._also_read.add(_memory_of(self._arguments[path]))
            if _memory_of(self._arguments[path]) not in self._copies:
                self._copy(path, access)
        self._backed_up.add(config)

    def _copy(self, path: ArgumentPath, access: Access) -> None:
        """Copy one argument, or note why there is no copy."""
        value = self._arguments[path]
        name = path[0] + "".join(f"[{position}]" for position in path[1:])
        try:
            copy = TensorCopy(name, value) if torch.is_tensor(value) else BufferCopy(value)
        except CannotCopy as error:
            self.incomparable = f"of its argument {name}, {error}"
            self._copies[_memory_of(value)] = None
            if not self._trial.restores_itself(path[0]):
                self._go_without(name, value, access, error)
            return
        self._copies[_memory_of(value)] = copy
        if not (isinstance(copy, TensorCopy) and copy.is_beside_its_tensor):
            self.incomparable = f"the copy of its argument {name} is no tensor on the same device"

    def _is_read(self, value: Any, access: Access) -> bool:
        """Return whether a candidate may read this argument's memory, through any argument."""
        return any(_overlap(value, self._arguments[path]) for path in access.reads & self._arguments.keys())

    def _go_without(self, name: str, value: Any, access: Access, error: CannotCopy) -> None:
        """Report that an argument has no copy. Raises `WouldSpoil` if the candidate also reads that argument."""
        if self._is_read(value, access):
            raise WouldSpoil(f"it reads and writes its argument {name}, and {error}")
        message = f"runs without a copy of its argument {name}: {error}. It may hold what a losing candidate wrote"
        if isinstance(error, NoRoom):
            self.warnings.append(message)
        else:
            log.info("a tuning %s", message)


def _with_memory(path: ArgumentPath, value: Any) -> Iterator[tuple[ArgumentPath, Any]]:
    """Yield each tensor or buffer in an argument, with its path. A descriptor stands for its base tensor."""
    if isinstance(value, tuple | list):
        for position, member in enumerate(value):
            yield from _with_memory((*path, position), member)
    elif torch.is_tensor(value) and value.is_nested:
        if value.data_ptr():
            yield from _with_memory(path, torch.buffer_of(value))
    elif torch.is_tensor(value):
        if 0 not in torch.shape_of(value) and not value.is_meta:
            yield path, value
    elif hasattr(getattr(value, "base", None), "data_ptr"):
        yield from _with_memory(path, value.base)
    elif hasattr(value, "data_ptr") and value.data_ptr():
        yield path, value


def _memory_of(value: Any) -> object:
    """Return a value that is equal for two arguments that are the same elements."""
    if not torch.is_tensor(value):
        return id(value)
    return value.data_ptr(), value.dtype, torch.shape_of(value), value.stride()


def _overlap(one: Any, other: Any) -> bool:
    (start, end), (other_start, other_end) = _extent(one), _extent(other)
    return start < other_end and other_start < end


def _extent(value: Any) -> tuple[int, int]:
    """Return an argument's first address, and the address after its last."""
    start = value.data_ptr()
    if not torch.is_tensor(value):
        return start, start + 1
    last = sum((size - 1) * stride for size, stride in zip(torch.shape_of(value), value.stride(), strict=True))
    return start, start + (last + 1) * value.element_size()


def _reason_to_leave_alone(arguments: dict[ArgumentPath, Any], trial: Trial) -> str:
    """Return why nothing may be copied or put back, or an empty text.

    A kernel that talks to other processes could hang if its memory were put back, or if it ran once more.
    """
    if not (autotuning.restore or autotuning.check):
        return "autotuning.restore is off"
    if trial.arguments.get("warmup"):
        return "it is only warmed up"
    if autotuning.together == "lockstep":
        return "in lockstep, other ranks may write to its tensors"
    if triton.is_capturing():
        return "a graph is being captured"
    shared = [path[0] for path, value in arguments.items() if torch.is_tensor(value) and torch.is_shared(value)]
    return f"other processes may write to its argument {shared[0]}" if shared else ""

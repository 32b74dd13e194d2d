"""Help for tests of Triton code. The marker and the fixtures are in the pytest plugin, which pytest finds by itself."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from knobs.core import state
from knobs.core.errors import KnobError

__all__ = ["Compiles", "assert_no_compiles", "count_compiles"]


class Compiles:
    """The kernels that this process compiled, in any thread. A hit, in memory or in a cache, is no compile."""

    def __init__(self) -> None:
        self.kernels: list[str] = []

    @property
    def count(self) -> int:
        return len(self.kernels)

    def __repr__(self) -> str:
        names = ", ".join(name if n == 1 else f"{name} ({n} times)" for name, n in Counter(self.kernels).items())
        total = "1 compile" if self.count == 1 else f"{self.count} compiles"
        return f"{total}: {names}" if names else total


@contextlib.contextmanager
def count_compiles() -> Iterator[Compiles]:
    """Count the compiles in a block."""
    from knobs.backends.bridge.triton.compile import listeners, wrapper

    state.using()
    compiles = Compiles()
    observer = compiles.kernels.append
    listeners.compile_observers.append(observer)
    try:
        yield compiles
    finally:
        listeners.compile_observers.remove(observer)
    if wrapper.group.fault:
        raise KnobError("Compiles cannot be counted with this release of Triton. Use one that knobs supports.")


@contextlib.contextmanager
def assert_no_compiles() -> Iterator[None]:
    """Fail, naming the kernels, if the block or the decorated function compiles any."""
    __tracebackhide__ = True
    with count_compiles() as compiles:
        yield
    if compiles.count:
        raise AssertionError(f"Expected no compiles, but there {'was' if compiles.count == 1 else 'were'} {compiles}")

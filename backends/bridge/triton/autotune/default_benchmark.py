"""The driver's default benchmark, for a kernel whose own `do_bench` only wraps it, as all of fla's do."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.replacing import Changes

Bench = Callable[..., Any]

_replacement: ContextVar[Bench | None] = ContextVar("benchmark", default=None)
_changes, _counting, _users = Changes(), threading.Lock(), 0


def is_tritons(bench: Bench) -> bool:
    return (getattr(bench, "__module__", None), getattr(bench, "__name__", None)) == ("triton.testing", "do_bench")


@contextlib.contextmanager
def replaced(bench: Bench) -> Iterator[None]:
    """The driver is as it was once the last thread has left."""
    global _users
    driver, token = triton.driver(), _replacement.set(bench)
    with _counting:
        _users += 1
        if hasattr(driver, "get_benchmarker") and "get_benchmarker" not in vars(driver):
            _changes.set_item(vars(driver), "get_benchmarker", functools.partial(_choose, driver.get_benchmarker))
    try:
        yield
    finally:
        _replacement.reset(token)
        with _counting:
            _users -= 1
            if not _users:
                _changes.undo()


def _choose(get_stock: Callable[[], Bench]) -> Bench:
    stock = get_stock()

    def bench(launch: Callable[[], None], *args: Any, **kwargs: Any) -> Any:
        """The caller may keep this function, so it decides at each call."""
        if (ours := _replacement.get()) is None or args or kwargs.keys() != {"quantiles"} or not kwargs["quantiles"]:
            return stock(launch, *args, **kwargs)
        times = ours(launch, **kwargs)
        return times if len(times) > 1 else times[0]

    return bench if is_tritons(stock) and _replacement.get() is not None else stock

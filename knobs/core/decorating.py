"""Runs each call of a function inside a fresh context manager, for as long as the call really lasts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

from knobs.core import state
from knobs.core.errors import KnobError

F = TypeVar("F", bound=Callable[..., Any])


class _Stepping:
    """A block around a generator. If it is `local`, the generator's values show only while the generator runs.

    A generator shares the context of whoever drives it, and may be finished by another thread or task, or never.
    """

    def __init__(self, block: AbstractContextManager[None], local: bool) -> None:
        self._block = block
        self._local = local
        self._hidden = state.blocks.get(), state.local_writes.get()

    def _swap(self) -> None:
        """Exchange the generator's local values with those of the code that drives it."""
        if self._local:
            blocks, writes = self._hidden
            self._hidden = state.blocks.get(), state.local_writes.get()
            state.blocks.set(blocks)
            state.local_writes.set(writes)

    def __enter__(self) -> _Stepping:
        self._block.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)
        self._swap()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the generator's local values while it is suspended."""
        self._swap()
        try:
            yield
        finally:
            self._swap()


def decorate(function: F, block: Callable[[], AbstractContextManager[None]], local: bool) -> F:
    """Wrap `function` so that each call runs inside a new `block()`."""
    if hasattr(function, "run") and hasattr(function, "__getitem__"):
        name = getattr(function, "__name__", "kernel")
        raise KnobError(
            f"scope() and local() cannot decorate the kernel {name}, which is launched and not called. Put the block "
            f"around its launch, or decorate the function that launches it."
        )
    if isinstance(function, type) or not callable(function):
        raise KnobError(f"scope() and local() decorate functions, not {function!r}. Decorate each method instead.")

    def plain(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with _Stepping(block(), local) as stepping:
            inner = function(*args, **kwargs)
            step, given = inner.send, None
            while True:
                try:
                    item = step(given)
                except StopIteration as end:
                    return end.value
                try:
                    with stepping.paused():
                        step, given = inner.send, (yield item)
                except GeneratorExit:
                    inner.close()
                    raise
                except BaseException as error:
                    step, given = inner.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with _Stepping(block(), local) as stepping:
            inner = function(*args, **kwargs)
            step, given = inner.asend, None
            while True:
                try:
                    item = await step(given)
                except StopAsyncIteration:
                    return
                try:
                    with stepping.paused():
                        step, given = inner.asend, (yield item)
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step, given = inner.athrow, error

    wrappers = (
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    )
    wrapper: Any = next((wrapper for fits, wrapper in wrappers if fits(function)), plain)
    return cast(F, functools.wraps(function)(wrapper))

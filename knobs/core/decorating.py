"""Runs each call of a function inside a fresh context manager, for as long as the call really lasts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from knobs.core.errors import KnobError

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, block: Callable[[], AbstractContextManager[None]]) -> F:
    if isinstance(function, type) or not callable(function):
        raise KnobError(f"scope() and local() decorate functions, not {function!r}. Decorate each method instead.")

    def plain(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        with block():
            return (yield from function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with block():
            inner = function(*args, **kwargs)
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    wrappers = (
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    )
    wrapper: Any = next((wrapper for fits, wrapper in wrappers if fits(function)), plain)
    return cast(F, functools.wraps(function)(wrapper))

"""Tells the code that remembers a knob's value, or passes it on, that the value may have changed."""

from __future__ import annotations

from knobs.core import state
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Each is called with a slot that it wants, after that may have changed; with None, after any may have.
_observers: dict[Callable[[Any], object], Callable[[Any], bool]] = {}  # replaced, never changed


def notify(slot: Any) -> None:
    """Call the observers that want `slot`, or for `None` all of them."""
    if slot is None:
        for observer in _observers:
            observer(None)
        return
    known = _observers
    if slot._observers[0] is not known:
        slot._observers = (known, [each for each, wants in known.items() if slot._original is slot and wants(slot)])
    for observer in slot._observers[1]:
        observer(slot)


def observe(observer: Callable[[Any], object], wants: Callable[[Any], bool] | None) -> None:
    """Add an observer of the slots that `wants` accepts, or remove the observer if `wants` is `None`."""
    global _observers
    with state.lock:
        others = {each: wanted for each, wanted in _observers.items() if each is not observer}
        _observers = others if wants is None else others | {observer: wants}

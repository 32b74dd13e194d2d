"""Undoes, when a scope ends, the changes that code made straight to `os.environ`.

Nothing tells who made such a change, so it belongs to the scope that was the newest at the time. Scopes that began
later and are still open take over the earlier text, which lets scopes end in any order.
"""

from __future__ import annotations

from knobs.core import environ, registry, state
from knobs.core.lean import TYPE_CHECKING
from knobs.core.mirrors import mirrors

if TYPE_CHECKING:
    from typing import Any

    from knobs.core.state import Block

    # A variable without our mirror; and the mirror's text if someone has overwritten it, or else False.
    Seen = tuple[bytes | None, bytes | bool | None]


def _variables_now(holder: Any) -> tuple[Any, Any]:
    """Return a copy of one namespace's variables, or of all, that is quick to take and to compare."""
    if holder is None:
        return environ.data.copy(), mirrors.copy()
    return list(map(environ.data.get, holder._variables)), mirrors.copy()


def at_entry(holder: Any) -> tuple[Any, Any] | None:
    """Return a copy of the variables for a scope that begins, or `None` if `_catch_up` can take it later.

    The copy is a third of a scope's time.
    """
    if environ.reporting:
        for key, (text, _, _) in mirrors.items():
            if environ.data.get(key) != text:  # A write of ours would hide that it has been overwritten.
                break
        else:
            return None
    return _variables_now(holder)


def _catch_up(*_: object) -> None:
    """Copy the variables for each open scope that has put that off."""
    with state.lock:
        for block in state.scopes:
            block.before = block.before or _variables_now(block.holder)


environ.before_direct_write.append(_catch_up)


def _seen(key: bytes, holder: Any, variables: Any) -> Seen:
    """Return the state of the variable `key` in a copy from `_variables_now`."""
    texts, covered = variables
    raw = texts.get(key) if holder is None else texts[holder._variables.index(key)]
    if key not in covered:
        return raw, False
    text, under, _ = covered[key]
    return (under, False) if raw == text else (raw, text)


def _at_start(key: bytes, block: Block) -> Seen:
    """Return the state that the variable `key` must have again once `block` ends."""
    return block.inherited.get(key) or _seen(key, block.holder, block.before)


def undo(block: Block) -> bool:
    """Undo the changes that `block` owns. Return whether there were any."""
    later = state.scopes[state.scopes.index(block) + 1 :]
    if not later and not block.inherited and _variables_now(block.holder) == block.before:
        return False
    _catch_up()
    now = _variables_now(None)
    undone = False
    for key in registry.variables(block.holder):
        followers = [each for each in later if each.holder is None or key in each.holder._variables]
        start = _at_start(key, block)
        present = _seen(key, None, now)
        left = _at_start(key, followers[0]) if followers else present  # the variable as this scope left it
        same = left[0] == start[0] and (left[1] is False or left[1] == start[1])
        if same and (followers or _still(key, start, left)):
            continue
        for follower in followers:
            if _at_start(key, follower) != left:
                break
            follower.inherited = {**follower.inherited, key: start}
        else:
            if present == left:
                _restore(key, start)
                undone = True
    return undone


def _still(key: bytes, start: Seen, present: Seen) -> bool:
    """Return false if a mirror that was overwritten at the start has been written again since."""
    return start[1] == present[1] or key not in mirrors or mirrors[key][0] != start[1]


def _restore(key: bytes, seen: Seen) -> None:
    """Put a variable back as it was `seen`. Under a newer mirror, only the covered text changes."""
    raw, overwritten = seen
    if key in mirrors and mirrors[key][0] != overwritten:
        text, _, writers = mirrors[key]
        mirrors[key] = (text, raw, writers)
        raw = text
    environ.put(key, raw)

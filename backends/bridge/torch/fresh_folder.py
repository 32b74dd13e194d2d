"""Makes one folder the whole cache, for the blocks in which torch relies on that. It replaces nothing."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache, redis


def hide_other_tiers(until: ExitStack, asker: str, **more: Any) -> None:
    """Leave only `cache.dir` until the stack closes, and set `more` knobs of `cache`.

    `asker` names torch's block in a warning.
    """
    settings: list[tuple[Any, dict[str, Any]]] = [
        *((cache, {name: value}) for name, value in more.items()),
        (cache, {"layers": ()}),
        (cache, {"per_process": False}),
        (cache, {"remote": None}),
        (cache, {"remote_manager_class": None}),
        (redis, {"url": None}),
    ]
    for namespace, setting in settings:
        try:
            until.enter_context(namespace.scope(**setting))
            until.enter_context(namespace.local(**setting))
        except KnobError as error:  # A settings file has locked it.
            warn_once((asker, *setting), f"{asker} may not be empty or complete: {error}")

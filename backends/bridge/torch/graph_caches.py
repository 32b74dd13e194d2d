"""Makes Inductor's and AOTAutograd's graph caches look in our tiers first, and store there too.

torch makes the keys and the pickles, and judges whether one fits: each stored graph is offered to it as if from its own
remote cache. Its settings for that cache stay the user's.
"""

from __future__ import annotations

import base64
import functools
import os
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from knobs.backends import log
from knobs.backends.adapters import torch
from knobs.backends.bridge.patching import Group, Misfit, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.bridge.torch import keys
from knobs.backends.disk import files
from knobs.backends.inductor import operators
from knobs.backends.inductor.entries import enabled
from knobs.backends.inductor.kernels import graph_is_trusted
from knobs.backends.inductor.surroundings import is_open_to_others
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.errors import warn_once
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.inductor.graphs import Lookup

Found = tuple[Any, Any, dict[str, str]]
"""torch's answer to a look-up: the entry or `None`, its pickle, and notes."""

_LOST = "the graphs of torch.compile stay in its own folder"
_GRAPHS = "torch._inductor.codecache:FxGraphCache"
_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache"

graphs = Group("Inductor's graphs", lost=_LOST, stage=Stage.INSTALLED)
autograd = Group("AOTAutograd's graphs", lost=_LOST, stage=Stage.INSTALLED)

_lookups: dict[str, Lookup] = {}
# What the key of the next look-up was made of, and why it says too little, if so. AOTAutograd asks for the graphs that
# one of its entries refers to without making their keys, so they inherit its doubt.
_details: ContextVar[tuple[torch.GraphDetails | None, str]] = ContextVar("knobs.graph_details", default=(None, ""))
_written: ContextVar[list[bytes] | None] = ContextVar("knobs.graph_written", default=None)


@graphs.setup
@autograd.setup
def _require_our_keys(changes: Changes) -> None:
    """Raise `Misfit` unless the knobs are in the graphs' keys, and have the operators added to those keys."""
    if keys.graphs.fault:
        raise Misfit("the knobs are not in its keys")
    if _key_the_operators not in keys.after_graph_key:
        changes.append(keys.after_graph_key, _key_the_operators)


def _key_the_operators(details: torch.GraphDetails) -> None:
    """Add the digest of the program's operators to a graph's key, and keep the key's details for `_find`."""
    is_traced = type(details) is torch.codecache().FxGraphHashDetails
    found = operators.of_graph(details.gm, details.example_inputs, is_traced)
    if found.digest and enabled():  # in torch's own key, or its folder would hand us a stale graph
        details.triton_knobs_operators = found.digest
    _details.set((details, found.doubt))


class _Offer:
    """A `RemoteCache` of torch's that holds one value."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def get(self, key: str) -> dict[str, bytes]:
        return {"data": base64.b64encode(self._content)}


def _can_share(own_cache: Any) -> bool:
    """Return whether a graph may leave Inductor's folder.

    A framework such as vLLM keeps a folder for each model and release, and a graph is right only there. It shows by
    dropping the guards, or by calling `standalone_compile`.
    """
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "torch._inductor.standalone_compile" in callers:
        return False
    is_guarded = not torch.inductor_config().unsafe_skip_cache_dynamic_shape_guards
    must_compile = cache.record or Snapshot().forcing  # A hit would hide the kernels.
    return enabled() and torch.is_shape_env(own_cache._get_shape_env()) and is_guarded and not must_compile


def _is_as_written(folder: str, content: bytes) -> bool:
    """Return whether a graph has the digest that Inductor named its file by. Inductor never compares the two."""
    is_intact = os.path.exists(os.path.join(folder, torch.codecache().sha256_hash(content)))
    if not is_intact:
        warn_once(f"cache-damaged:{folder}", f"Passing over the damaged graph in {folder}. It will be rebuilt.")
    return is_intact


def _find(kind: str, original: Any, key: str, local: bool, remote_cache: object, *args: Any, **kwargs: Any) -> Found:
    """Look for a graph in our tiers, then in Inductor's folder, then in torch's remote cache."""

    def ask_torch(local: bool, remote_cache: object) -> Found:
        return original(key, local, remote_cache, *args, **kwargs)  # type: ignore[no-any-return]

    details, doubt = _details.get()
    _details.set((None, doubt))
    _lookups.pop(key, None)
    own_cache = original.__self__
    folder = own_cache._get_tmp_dir_for_key(key)
    is_open = is_open_to_others(folder, *(os.path.join(folder, name) for name in files.names_in(folder)))
    if doubt and details is not None:
        log.info("a graph of torch.compile stays in Inductor's folder: %s", doubt)
    if doubt or not (local and _can_share(own_cache)):
        graph_is_trusted.set(not is_open)
        return ask_torch(local, remote_cache)
    from knobs.backends.inductor.graphs import Lookup

    graph_is_trusted.set(True)
    lookup = _lookups[key] = Lookup(kind, key)
    for content in lookup.variants():
        found = ask_torch(False, _Offer(content))
        if found[0] is not None:
            lookup.hit()
            return found
    found = ask_torch(not is_open, None)
    if found[0] is not None and not _is_as_written(folder, found[1]):
        found = None, b"", {"cache_status_detailed": "full_miss"}
    if found[0] is None and remote_cache is not None:
        found = ask_torch(False, remote_cache)
    from knobs.backends.inductor.graph_ingredients import describe

    made_of = None if details is None else describe(kind, details)
    if found[0] is not None:
        lookup.adopt(found[1], made_of)
    elif made_of:
        lookup.missed(made_of)
    return found


graphs.wrap(f"{_GRAPHS}.find_guarded_entry", ["key", "local", "remote_cache"])(functools.partial(_find, "graph"))
autograd.wrap(f"{_AUTOGRAD}.find_guarded_entry", ["key", "local", "remote_cache"])(functools.partial(_find, "autograd"))


@graphs.wrap(f"{_GRAPHS}._write_to_local_cache", ["key", "content"])
@autograd.wrap(f"{_AUTOGRAD}._write_to_local_cache", ["key", "content"])
def _noting_the_pickle(original: Callable[[str, bytes], None], key: str, content: bytes) -> None:
    """Let torch write a graph to its folder, and keep the bytes for `_saving_to_our_tiers_too`."""
    written = _written.get()
    if written is not None:
        written.append(content)
    original(key, content)


@graphs.wrap(f"{_GRAPHS}._save_graph", ["key"])
def _saving_to_our_tiers_too(original: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    """Let torch save a graph, and store what it wrote."""
    written: list[bytes] = []
    token = _written.set(written)
    try:
        original(key, *args, **kwargs)
    finally:
        _written.reset(token)
    if written and key in _lookups:
        _lookups[key].made(written[0])


@autograd.setup
def _join_the_owner_of_save(changes: Changes) -> None:
    """Have `keys`, which owns the patch of AOTAutograd's `save`, call our wrapper too."""
    changes.append(keys.around_autograd_save, _saving_to_our_tiers_too)

"""Inductor's and AOTAutograd's graph caches look in our tiers first, and store there too.

torch makes the keys and the pickles, and judges whether one fits: each of ours is offered to it as its own remote cache
would be. Its settings for that cache stay the user's.
"""

from __future__ import annotations

import base64
import os
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from knobs.backends import log
from knobs.backends.bridge.patching import Patches
from knobs.backends.bridge.torch.keys import is_open_to_others
from knobs.backends.disk import files
from knobs.backends.inductor import operators
from knobs.backends.inductor.entries import enabled
from knobs.backends.inductor.kernels import graph_is_trusted
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.errors import warn_once
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.inductor.graphs import Lookup

_STANDALONE = "torch._inductor.standalone_compile"

_lookups: dict[str, Lookup] = {}
# What the key of the next look-up was made of, and why it says too little, if so. AOTAutograd asks for the graphs that
# one of its entries refers to without making their keys, so they inherit its doubt.
_details: ContextVar[tuple[Any, str]] = ContextVar("knobs.inductor_details", default=(None, ""))
_written: ContextVar[list[bytes] | None] = ContextVar("knobs.inductor_written", default=None)


def apply(patches: Patches) -> None:
    patches.when_imported("torch._inductor.codecache", _graphs)
    patches.when_imported("torch._functorch._aot_autograd.autograd_cache", _autograd)


def _graphs(patches: Patches) -> None:
    def noting(stock: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            operators = operators.of_graph(self.gm, self.example_inputs, type(self) is module.FxGraphHashDetails)
            if operators.digest and enabled():  # in torch's own key, or its folder would hand us a stale graph
                self.triton_knobs_operators = operators.digest
            _details.set((self, operators.doubt))

        return __init__

    module = sys.modules["torch._inductor.codecache"]
    patches.wrap(module.FxGraphHashDetails, "__init__", noting)
    _join(patches, module.FxGraphCache, "graph", "_save_graph")


def _autograd(patches: Patches) -> None:
    _join(patches, sys.modules["torch._functorch._aot_autograd.autograd_cache"].AOTAutogradCache, "autograd", "save")


class _Offer:
    """A `RemoteCache` of torch's that holds one value."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def get(self, key: str) -> dict[str, bytes]:
        return {"data": base64.b64encode(self._content)}


def _can_share(owner: Any) -> bool:
    """Whether a graph may leave Inductor's folder.

    A framework such as vLLM keeps a folder for each model and release, and a graph is right only there. It shows by
    dropping the guards, or by calling `standalone_compile`.
    """
    if any(frame.f_globals.get("__name__") == _STANDALONE for frame, _ in traceback.walk_stack(None)):
        return False
    unguarded = sys.modules["torch._inductor.config"].unsafe_skip_cache_dynamic_shape_guards
    real = isinstance(owner._get_shape_env(), sys.modules["torch.fx.experimental.symbolic_shapes"].ShapeEnv)
    must_compile = cache.record or Snapshot().forcing  # A hit would hide the kernels.
    return enabled() and real and not unguarded and not must_compile


def _is_as_written(owner: Any, key: str, content: bytes) -> bool:
    """Inductor names each file by its digest, and never compares the two."""
    name = sys.modules["torch._inductor.codecache"].sha256_hash(content)
    if not (intact := os.path.exists(os.path.join(folder := owner._get_tmp_dir_for_key(key), name))):
        warn_once(f"cache-damaged:{folder}", f"Passing over the damaged graph in {folder}. It will be rebuilt.")
    return intact


def _join(patches: Patches, owner: Any, kind: str, save_name: str) -> None:
    def finding(stock: Callable[..., Any]) -> Any:
        def find_guarded_entry(key: str, local: bool, remote_cache: Any, *args: Any, **kwargs: Any) -> Any:
            details, doubt = _details.get()
            _details.set((None, doubt))
            _lookups.pop(key, None)
            folder = owner._get_tmp_dir_for_key(key)
            is_open = is_open_to_others(folder, *(os.path.join(folder, name) for name in files.names_in(folder)))
            graph_is_trusted.set(True)
            if doubt and details is not None:
                log.info("a graph of torch.compile stays in Inductor's folder: %s", doubt)
            if doubt or not (local and _can_share(owner)):
                graph_is_trusted.set(not is_open)
                return stock(key, local, remote_cache, *args, **kwargs)
            from knobs.backends.inductor.graphs import Lookup

            lookup = _lookups[key] = Lookup(kind, key)
            for content in lookup.variants():
                if (found := stock(key, False, _Offer(content), *args, **kwargs))[0] is not None:
                    lookup.hit()
                    return found
            found = stock(key, not is_open, None, *args, **kwargs)
            if found[0] is not None and not _is_as_written(owner, key, found[1]):
                found = None, None, {"cache_status_detailed": "full_miss"}
            if found[0] is None and remote_cache is not None:
                found = stock(key, False, remote_cache, *args, **kwargs)
            from knobs.backends.inductor.graph_ingredients import describe

            made_of = details and describe(kind, details)
            if found[0] is not None:
                lookup.adopt(found[1], made_of)
            elif made_of:
                lookup.missed(made_of)
            return found

        return staticmethod(find_guarded_entry)

    def overheard(stock: Callable[[str, bytes], None]) -> Callable[[str, bytes], None]:
        def write(key: str, content: bytes) -> None:
            if (written := _written.get()) is not None:
                written.append(content)
            stock(key, content)

        return write

    def saving(stock: Callable[..., None]) -> Callable[..., None]:
        def save(key: str, *args: Any, **kwargs: Any) -> None:
            written: list[bytes] = []
            token = _written.set(written)
            try:
                stock(key, *args, **kwargs)
            finally:
                _written.reset(token)
            if written and key in _lookups:
                _lookups[key].made(written[0])

        return save

    patches.wrap(owner, "find_guarded_entry", finding, params=("key", "local", "remote_cache"))
    patches.wrap(owner, "_write_to_local_cache", overheard, params=("key", "content"))
    patches.wrap(owner, save_name, saving, params=("key",))

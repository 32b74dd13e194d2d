"""Puts the knobs into the keys of `torch.compile`, which keeps graphs and kernels in caches in front of Triton's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.bridge.patching import Group
from knobs.backends.inductor import surroundings
from knobs.backends.kernels.identity import digest

_LOST = "torch.compile may reuse a {} that was compiled under other knobs"
_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache"

graphs = Group("graph keys", lost=_LOST.format("graph"))
frameworks = Group("framework keys", lost="vLLM and SGLang may reuse a graph that was compiled under other knobs")
kernels = Group("kernel keys", lost=_LOST.format("kernel"))
backward = Group("backward keys", lost=_LOST.format("backward"))

after_graph_key: list[Callable[[torch.GraphDetails], None]] = []
"""The functions that are called with what a graph's key is made of, and may add to that."""
around_autograd_save: list[Callable[..., None]] = []
"""The functions that wrap AOTAutograd's `save`. Each gets it as the first argument."""

_salts: dict[str, str] = {}  # by AOTAutograd's key, the knobs under which it was taken


@graphs.wrap("torch._inductor.codecache:FxGraphHashDetails.__init__", ["gm"])
def _salted_graph_key(original: Callable[..., None], details: torch.GraphDetails, *args: Any, **kwargs: Any) -> None:
    """Let torch collect what a graph's key is made of, and add the knobs and what `after_graph_key` adds."""
    original(details, *args, **kwargs)
    salt = surroundings.salt()
    if salt:
        details.triton_knobs, details.system_info = salt, torch.system()
    for add in after_graph_key:
        add(details)


@frameworks.replace("torch._inductor.codecache:CacheBase.get_system")
def _salted_system(original: Any) -> Callable[[], dict[str, Any]]:
    """Return a `get_system` whose description of the machine includes the knobs.

    vLLM and SGLang keep graphs under keys of their own, of which this description of the machine is a part.
    """

    def get_system() -> dict[str, Any]:
        system: dict[str, Any] = original()
        salt = surroundings.salt()
        if not salt:
            return system
        return {**system, "triton_knobs": salt, "hash": digest(system["hash"] + salt, len(system["hash"]))}

    vars(get_system).update(cache_clear=original.cache_clear, cache_info=original.cache_info, unsalted=original)
    return get_system


def _salted_meta(original: Any) -> object:
    """Return an `inductor_meta_common` that includes the knobs, and so puts them in each kernel's source text."""

    def inductor_meta_common(*args: Any) -> dict[str, Any]:
        meta: dict[str, Any] = original.__func__(*args)
        salt = surroundings.salt()
        return {**meta, "triton_knobs": salt} if salt else meta

    return type(original)(inductor_meta_common)  # a static method or a class method, by release


kernels.assign("torch._inductor.codegen.triton:TritonKernel.inductor_meta_common", _salted_meta)


@backward.wrap(f"{_AUTOGRAD}:autograd_cache_key")
def _noting_the_knobs(original: Callable[..., tuple[str, object]], *args: Any, **kwargs: Any) -> object:
    """Return AOTAutograd's key, and note the knobs under which it was taken for `_saving_if_unchanged`."""
    found = original(*args, **kwargs)
    _salts[found[0]] = surroundings.salt()
    return found


@backward.wrap(f"{_AUTOGRAD}:AOTAutogradCache.save", ["key"])
def _saving_if_unchanged(original: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    """Save a graph, unless the knobs have changed since its key was taken.

    AOTAutograd takes one key at the forward. It compiles the backward at its first use, and then saves both.
    """
    if key in _salts and _salts[key] != surroundings.salt():
        return
    for around in around_autograd_save:
        original = functools.partial(around, original)
    original(key, *args, **kwargs)

"""Inductor's kernels land in our cache, and it finds each one wherever we keep it.

Inductor takes a kernel's files from `triton_cache_dir()/KEY`, past Triton's cache manager: to load the binary with its
static launcher, and to pack the files into a graph. Here that function answers for the kernel that is in hand.
"""

from __future__ import annotations

import _thread
import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.bridge.torch import fresh_folder
from knobs.backends.bridge.torch.keys import is_open_to_others
from knobs.backends.cache import key_of, storage
from knobs.backends.cache.local import places
from knobs.backends.disk import files
from knobs.backends.inductor import kernels
from knobs.backends.inductor.entries import enabled
from knobs.core import environ, registry, rules

_VARIABLE = "TRITON_CACHE_DIR"

_root: ContextVar[str | None] = ContextVar("knobs.inductor_root", default=None)
_lock = _thread.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def apply(patches: Patches) -> None:
    patches.when_imported("torch._inductor.utils", _fresh_cache)
    patches.when_imported("torch._inductor.runtime.triton_heuristics", _all_or_nothing)
    patches.when_imported("torch._inductor.async_compile", _one_rank)


def _all_or_nothing(patches: Patches) -> None:
    """Once the kernels have moved, Inductor must be able to find them."""
    for apply_to in (_folder, _static_launcher, _bundler):
        apply_to(patches, sys.modules["torch._inductor.runtime.triton_heuristics"])


def _when_enabled(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """For `Patches.wrap`. `ours` gets the original first."""
    return lambda stock: (
        lambda *args, **kwargs: (functools.partial(ours, stock) if enabled() else stock)(*args, **kwargs)
    )


@contextmanager
def _looking_in(root: str | None) -> Iterator[None]:
    token = _root.set(root)
    try:
        yield
    finally:
        _root.reset(token)


def _folder(patches: Patches, heuristics: Any) -> None:
    folders = sys.modules["torch._inductor.runtime.cache_dir_utils"]

    def inductors_own() -> list[str]:
        """One for each device."""
        parent = os.path.join(environ.getenv("TORCHINDUCTOR_CACHE_DIR") or folders.default_cache_dir(), "triton")
        return [os.path.join(parent, name) for name in files.names_in(parent) if name.isdigit() or name == "None"]

    def safe_to_copy_from() -> list[str]:
        return [folder for folder in inductors_own() if not is_open_to_others(folder)] if enabled() else []

    def leaving_the_variable(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with _lock:  # Inductor sets it for good if it finds it unset.
            unset = environ.getenv(_VARIABLE) is None
            try:
                environ.placehold(_VARIABLE.encode(), unset)
                stock(*args, **kwargs)
            finally:
                if unset:
                    environ.placehold(_VARIABLE.encode(), False)

    def in_hand(*_: Any, **__: Any) -> str:
        return _root.get() or places.own_store().root

    patches.wrap(folders, "triton_cache_dir", _when_enabled(in_hand), params=("device",))
    patches.wrap(heuristics.CachingAutotuner, "__init__", _when_enabled(leaving_the_variable))
    patches.append(storage.other_folders, safe_to_copy_from)
    if (text := environ.getenv(_VARIABLE)) in inductors_own() and text != environ.at_startup(_VARIABLE) and enabled():
        environ.put(_VARIABLE.encode(), None)  # It compiled before install().


def _one_rank(patches: Patches) -> None:
    """Under `compile_on_one_rank`, Inductor sets an unset variable to `triton_cache_dir()`, which is our folder."""

    def taking_it_back(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        was_unset = environ.getenv(_VARIABLE) is None
        folder = places.own_store().root
        try:
            return stock(*args, **kwargs)
        finally:
            if was_unset and environ.getenv(_VARIABLE) == folder and registry.find("cache.dir").top().origin == "env":
                environ.put(_VARIABLE.encode(), None)

    patches.wrap(sys.modules["torch._inductor.async_compile"].AsyncCompile, "triton", _when_enabled(taking_it_back))


@contextmanager
def _private_copy(binary: bytes | None, path: str | None) -> Iterator[str | None]:
    """Its path. If there is no room for it, the entry's own file must do."""
    with ExitStack() as stack:
        with suppress(OSError):
            if binary is not None:
                suffix = os.path.splitext(path or "")[1]
                copy = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0, suffix=suffix))
                path = copy.name if copy.write(binary) == len(binary) else path
        yield path


def _static_launcher(patches: Patches, heuristics: Any) -> None:
    def can_statically_launch(stock: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if (root := kernels.root_of(key := key_of(kernel.hash))) is None:  # evicted since the compile
            from knobs.backends.cache.filling import fill

            fill(kernel, kernel.asm)
            root = kernels.root_of(key)
        with _looking_in(root):
            return stock(kernel, *args, **kwargs)

    def reload_cubin_path(_: Any, result: Any) -> None:
        kernel, key = result.kernel, key_of(result.kernel.hash)
        if kernel.cubin_raw is not None:  # from a worker, which has checked it
            name = getattr(kernel, "cubin_filename", f"{kernel.name}.cubin")
            kernel.cubin_path = f"{kernels.root_of(key) or places.own_store().root}/{key}/{name}"
        elif found := kernels.binary(key, kernel.name):
            kernel.cubin_path, kernel.cubin_raw = found
        else:  # Inductor then compiles it.
            raise RuntimeError(f"No tier of the cache has the binary of {kernel.name} ({key}).")

    def load_kernel(stock: Callable[..., None], kernel: Any, *args: Any, **kwargs: Any) -> None:
        """The driver reads a private copy of the checked bytes, whatever has happened to the entry since."""
        path = kernel.cubin_path
        rules.view_of(kernel.name)  # After a worker's compile or a hit, nothing else shows that a pattern matched.
        with _private_copy(kernel.cubin_raw, path) as kernel.cubin_path:
            try:
                stock(kernel, *args, **kwargs)
            finally:
                kernel.cubin_path = kernel.cubin_path and path  # Inductor drops it after a load.

    result = heuristics.StaticTritonCompileResult
    patches.wrap(result, "can_statically_launch", _when_enabled(can_statically_launch), params=("kernel",))
    patches.wrap(result, "reload_cubin_path", _when_enabled(reload_cubin_path))
    for launcher in vars(sys.modules[heuristics.StaticallyLaunchedCudaKernel.__module__]).values():
        if isinstance(launcher, type) and "load_kernel" in vars(launcher):
            patches.wrap(launcher, "load_kernel", _when_enabled(load_kernel))


def _bundler(patches: Patches, heuristics: Any) -> None:
    bundler = heuristics.TritonBundler

    def put(stock: Callable[..., None], kernel_hash: str, device: int) -> None:
        with _looking_in(kernels.root_of(kernel_hash)):
            stock(kernel_hash, device)

    def read_and_emit(stock: Callable[..., Any], bundle: Any) -> Any:
        names = []
        for kernel in bundle.kernel_artifacts if bundler.is_enabled() and kernels.graph_is_trusted.get() else ():
            contents = {artifact.filename: artifact.payload for artifact in kernel.artifacts}
            names += kernels.unpack(kernel.kernel_hash, contents)
        if (metadata := stock(dataclasses.replace(bundle, kernel_artifacts=[]))) is not None:
            metadata.cached_kernel_names.extend(names)
        return metadata

    patches.wrap(
        bundler, "put", lambda stock: staticmethod(_when_enabled(put)(stock)), params=("kernel_hash", "device")
    )
    patches.wrap(bundler, "read_and_emit", _when_enabled(read_and_emit), params=("bundle",))


def _fresh_cache(patches: Patches) -> None:
    """It sets the variable, which neither beats an assignment nor hides the other tiers.

    The generator is replaced inside the context manager, so that code which imported that by name follows.
    """
    manager = sys.modules["torch._inductor.utils"].fresh_cache
    (cell,) = manager.__closure__
    stock = cell.cell_contents

    @functools.wraps(stock)
    def fresh_cache(*args: Any, **kwargs: Any) -> Iterator[None]:
        with contextmanager(stock)(*args, **kwargs), ExitStack() as stack:
            fresh_folder.hide_other_tiers(stack, "Inductor's fresh_cache()", dir=environ.getenv(_VARIABLE))
            yield

    cell.cell_contents = fresh_cache
    patches.note(sys.modules["torch._inductor.utils"], "fresh_cache")
    patches.on_undo(lambda: setattr(cell, "cell_contents", stock))

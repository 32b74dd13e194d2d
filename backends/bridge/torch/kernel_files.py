"""Makes Inductor's kernels land in our cache, and lets it find each one wherever we keep it.

Inductor takes a kernel's files from `triton_cache_dir()/KEY`, past Triton's cache manager: to load the binary with its
static launcher, and to pack the files into a graph. Here that function answers for the current kernel.
"""

from __future__ import annotations

import _thread
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from knobs.backends.adapters import torch, triton
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.bridge.torch import fresh_folder
from knobs.backends.cache import storage
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders
from knobs.backends.disk import files
from knobs.backends.inductor import kernels
from knobs.backends.inductor.entries import enabled
from knobs.backends.inductor.surroundings import is_open_to_others
from knobs.backends.timeline import spans
from knobs.core import environ, registry, rules

Function = Callable[..., Any]

_VARIABLE = "TRITON_CACHE_DIR"
_HEURISTICS = "torch._inductor.runtime.triton_heuristics"

# One group, since Inductor must be able to find the kernels once they have moved.
group = Group(
    "kernel files",
    lost="torch.compile keeps its kernels in its own folder, and loads them unchecked",
    stage=Stage.INSTALLED,
    after=_HEURISTICS,
)
one_rank = Group("compile_on_one_rank", lost="Inductor may set TRITON_CACHE_DIR for good", stage=Stage.INSTALLED)
fresh = Group("fresh_cache", lost="Inductor's fresh_cache() may not be empty", stage=Stage.INSTALLED)

_root: ContextVar[str | None] = ContextVar("knobs.inductor_root", default=None)
_lock = _thread.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def _while_enabled(wrapper: Function) -> Function:
    """Make a wrapper step aside while `cache.inductor` is off."""

    def choose(original: Function, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if enabled() else original(*args, **kwargs)

    return choose


@contextmanager
def _looking_in(root: str | None) -> Iterator[None]:
    """Make Inductor's `triton_cache_dir` answer `root` within the block; for `None`, our own folder."""
    token = _root.set(root)
    try:
        yield
    finally:
        _root.reset(token)


@group.wrap("torch._inductor.runtime.cache_dir_utils:triton_cache_dir", ["device"])
@_while_enabled
def _folder_of_the_current_kernel(original: Function, device: object) -> str:
    return _root.get() or cache_folders.own_store().root


@group.wrap(f"{_HEURISTICS}:CachingAutotuner.__init__")
@_while_enabled
def _leaving_the_variable(original: Function, *args: Any, **kwargs: Any) -> None:
    """Construct the tuner, and keep Inductor from setting an unset `TRITON_CACHE_DIR` for good."""
    with _lock:
        was_unset = environ.getenv(_VARIABLE) is None
        try:
            environ.placehold(_VARIABLE.encode(), was_unset)
            original(*args, **kwargs)
        finally:
            if was_unset:
                environ.placehold(_VARIABLE.encode(), False)


def _inductors_own_folders() -> list[str]:
    """Return the folders in which Inductor keeps kernels without us: one for each device."""
    parent = os.path.join(torch.inductor_folder(), "triton")
    return [os.path.join(parent, name) for name in files.names_in(parent) if name.isdigit() or name == "None"]


def _safe_to_copy_from() -> list[str]:
    """Return those of Inductor's own kernel folders that no other user can write to."""
    return [folder for folder in _inductors_own_folders() if not is_open_to_others(folder)] if enabled() else []


@group.setup
def _take_over_inductors_folders(changes: Changes) -> None:
    """Search Inductor's kernel folders after ours, and unset `TRITON_CACHE_DIR` if Inductor set it to one."""
    changes.append(storage.other_folders, _safe_to_copy_from)
    text = environ.getenv(_VARIABLE)
    if text in _inductors_own_folders() and text != environ.at_startup(_VARIABLE) and enabled():
        environ.put(_VARIABLE.encode(), None)  # It compiled before install().


@one_rank.wrap("torch._inductor.async_compile:AsyncCompile.triton")
@_while_enabled
def _taking_the_variable_back(original: Function, *args: Any, **kwargs: Any) -> object:
    """Compile a kernel, and unset `TRITON_CACHE_DIR` again if Inductor has set it.

    Under `compile_on_one_rank`, Inductor sets an unset variable to `triton_cache_dir()`, which is our folder.
    """
    was_unset = environ.getenv(_VARIABLE) is None
    folder = cache_folders.own_store().root
    try:
        return original(*args, **kwargs)
    finally:
        if was_unset and environ.getenv(_VARIABLE) == folder and registry.find("cache.dir").top().origin == "env":
            environ.put(_VARIABLE.encode(), None)


@group.wrap(f"{_HEURISTICS}:StaticTritonCompileResult.can_statically_launch", ["kernel"])
@_while_enabled
def _looking_where_it_is(original: Function, kernel: triton.CompiledKernel, *args: Any, **kwargs: Any) -> object:
    """Let Inductor try its static launcher, with the folder that has the kernel.

    If no folder has it, the kernel is first stored from memory.
    """
    key = key_of(kernel.hash)
    if kernels.root_of(key) is None:  # evicted since the compile
        from knobs.backends.cache.filling import fill

        fill(kernel, kernel.asm)
    with _looking_in(kernels.root_of(key)):
        return original(kernel, *args, **kwargs)


@group.wrap(f"{_HEURISTICS}:StaticTritonCompileResult.reload_cubin_path")
@_while_enabled
def _finding_the_binary(original: Function, result: Any) -> None:
    """Give a static kernel its binary and that file's path, from any tier. Raises `RuntimeError` if none has it."""
    kernel: torch.StaticKernel = result.kernel
    key = key_of(kernel.hash)
    if kernel.cubin_raw is not None:  # from a worker, which has checked it
        name = getattr(kernel, "cubin_filename", f"{kernel.name}.cubin")
        kernel.cubin_path = f"{kernels.root_of(key) or cache_folders.own_store().root}/{key}/{name}"
        return
    found = kernels.binary(key, kernel.name)
    if not found:  # Inductor then compiles it.
        raise RuntimeError(f"No tier of the cache has the binary of {kernel.name} ({key}).")
    kernel.cubin_path, kernel.cubin_raw = found


@contextmanager
def _private_copy(binary: bytes | None, path: str | None) -> Iterator[str | None]:
    """Give the path of a temporary file that holds the binary. If there is no room for one, give `path`."""
    with ExitStack() as stack:
        with suppress(OSError):
            if binary is not None:
                suffix = os.path.splitext(path or "")[1]
                copy = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0, suffix=suffix))
                path = copy.name if copy.write(binary) == len(binary) else path
        yield path


@group.wrap(f"{_HEURISTICS}:StaticallyLaunchedCudaKernel.load_kernel")
@_while_enabled
def _loading_checked_bytes(original: Function, kernel: torch.StaticKernel, *args: Any, **kwargs: Any) -> None:
    """Have the driver read a private copy of the checked bytes, whatever has happened to the entry since."""
    path = kernel.cubin_path
    rules.view_of(kernel.name)  # After a worker's compile or a hit, nothing else shows that a pattern matched.
    with spans.span(spans.LOAD, kernel.name), _private_copy(kernel.cubin_raw, path) as kernel.cubin_path:
        try:
            original(kernel, *args, **kwargs)
        finally:
            kernel.cubin_path = kernel.cubin_path and path  # Inductor drops it after a load.


@group.wrap(f"{_HEURISTICS}:TritonBundler.put", ["kernel_hash", "device"])
@_while_enabled
def _packing_from_where_it_is(original: Function, kernel_hash: str, device: int) -> None:
    """Note a kernel for packing into a graph, with the cache folder that has it."""
    with _looking_in(kernels.root_of(kernel_hash)):
        original(kernel_hash, device)


@group.wrap(f"{_HEURISTICS}:TritonBundler.read_and_emit", ["bundle"])
@_while_enabled
def _unpacking_into_our_cache(original: Function, bundle: Any) -> object:
    """Store the kernels of a trusted graph in our cache, and let Inductor read the bundle without them."""
    names = []
    if torch.bundles_kernels() and kernels.graph_is_trusted.get():
        for kernel in bundle.kernel_artifacts:
            contents = {artifact.filename: artifact.payload for artifact in kernel.artifacts}
            names += kernels.unpack(kernel.kernel_hash, contents)
    metadata = original(dataclasses.replace(bundle, kernel_artifacts=[]))
    if metadata is not None:
        metadata.cached_kernel_names.extend(names)
    return metadata


@fresh.custom("torch._inductor.utils:fresh_cache")
def _hiding_our_tiers(changes: Changes, module: object, name: str) -> None:
    """Make `fresh_cache()` hide every tier but its new folder.

    torch only sets the variable, which neither beats an assignment nor hides the other tiers.

    The generator is replaced inside the context manager, so that code which imported that by name follows.
    """
    (cell,) = getattr(module, name).__closure__
    original = cell.cell_contents

    @functools.wraps(original)
    def fresh_cache(*args: Any, **kwargs: Any) -> Iterator[None]:
        with contextmanager(original)(*args, **kwargs), ExitStack() as stack:
            fresh_folder.hide_other_tiers(stack, "Inductor's fresh_cache()", dir=environ.getenv(_VARIABLE))
            yield

    cell.cell_contents = fresh_cache
    changes.on_undo(lambda: setattr(cell, "cell_contents", original))

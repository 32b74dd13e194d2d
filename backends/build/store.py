"""Built modules in the cache.

Only the compiler knows which headers a source reads, so a look-up walks a chain. The first key covers the request
and the settings. The entry there lists the compiler and the inputs of its build. If some have changed since, their
present state extends the key, and the look-up goes on from there. So no entry is ever replaced, and a header that
changes back finds its old module.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from knobs.backends.build import compilers, impl, inputs, python
from knobs.backends.build.compilers import Compiler
from knobs.backends.build.errors import NoCompiler
from knobs.backends.build.loader import Built
from knobs.backends.build.request import Request
from knobs.backends.cache import FileCacheManager, manager_for
from knobs.backends.disk.files import read_file
from knobs.core.digests import file_digest
from knobs.core.errors import warn_once

# Part of every key, so releases with different formats never read or overwrite each other's entries.
FORMAT = 1
MANIFEST = "module.meta"  # JSON, but a file that ends in .json is taken for a kernel's metadata
_SYSTEM = ("/usr/include/", "/usr/local/include/", "/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/")


class _Entry(NamedTuple):
    built: Built
    maker: str
    changes: list[tuple[str, str]]


def get_or_build(request: Request) -> Built:
    """The shared object for `request`, from the cache if it has the right one."""
    try:
        compiler = impl.choose_compiler(request.language)
    except NoCompiler:
        if built := _prebuilt(request):
            return built
        raise
    key, maker = _first_key(request, by_impl=compiler is None), _maker(compiler)
    while True:
        manager, entry = _look_up(request.name, key)
        if entry is None:
            try:
                return _build(request, compiler, manager)
            finally:
                _release(manager)
        if entry.maker == maker and not entry.changes:
            return entry.built
        key = _digest(key, maker, entry.changes)


def toolchain_digest(language: str, flags: Iterable[str]) -> str:
    """A digest of what turns a source into a module: the compiler or `build.impl`, the flags and the knobs."""
    return _digest(_maker(impl.choose_compiler(language)), compilers.settings(language, flags)).hex()


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _maker(compiler: Compiler | None) -> str:
    return _digest(compiler.identity() if compiler else impl.identity()).hex()


def _first_key(request: Request, by_impl: bool) -> bytes:
    described = request._replace(source=hashlib.sha256(request.source).digest())
    return _digest(FORMAT, described, by_impl, compilers.settings(request.language, request.flags), python.ABI)


def _prebuilt(request: Request) -> Built | None:
    """For an image that ships a cache and no toolchain: a module whose inputs match, as far as they are still there."""
    manager, entry = _look_up(request.name, _first_key(request, by_impl=False))
    _release(manager)
    if entry and all(state == inputs.ABSENT or f"{path}/".startswith(_SYSTEM) for path, state in entry.changes):
        return entry.built
    return None


def _release(manager: Any) -> None:
    """Let those that wait for this key go on, if nothing was stored."""
    if isinstance(manager, FileCacheManager):
        manager.abort()


def _look_up(name: str, key: bytes) -> tuple[Any, _Entry | None]:
    try:
        manager = manager_for(key.hex())
        group = manager.get_group(f"{name}.module")
    except OSError as error:
        _warn_uncached(error)
        return None, None
    if not group:
        return manager, None
    try:
        manifest = json.loads(read_file(group[MANIFEST]))
        data = read_file(path := group[manifest["file"]])
        if manifest["format"] != FORMAT or manifest["file"] != _filename(name, data):
            raise ValueError("its content is not what was built")
        maker = manifest["maker"]
        changes = inputs.changes(manifest["inputs"], manifest["names"])
    except FileNotFoundError:  # pruned just now
        return manager, None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        warn_once(f"damaged module {key.hex()}", f"The cached module {name} is damaged ({error}). Building it again.")
        return manager, None
    return manager, _Entry(Built(name, manifest["file"], data, path), maker, changes)


def _filename(name: str, data: bytes) -> str:
    return f"{name}-{hashlib.sha256(data).hexdigest()[:24]}{python.SUFFIX}"


def build_uncached(request: Request, compiler: Compiler | None) -> Built:
    return _build(request, compiler, None)


def _build(request: Request, compiler: Compiler | None, manager: Any) -> Built:
    from knobs.backends.build import dependencies, run

    data, headers, started_ns = run.compile_apart(request, compiler)
    built = Built(request.name, _filename(request.name, data), data, None)
    if manager is None:
        return built
    paths, names = dependencies.collect(request, compiler, headers)
    recorded = inputs.record(paths, names, started_ns)
    if recorded is None or not _source_is_unchanged(request):
        return built
    manifest = {
        "format": FORMAT,
        "name": request.name,
        "file": built.filename,
        "maker": _maker(compiler),
        "inputs": recorded,
        "names": sorted(names),
    }
    try:
        group = {
            MANIFEST: manager.put(json.dumps(manifest).encode(), MANIFEST, binary=True),
            built.filename: manager.put(data, built.filename, binary=True),
        }
        manager.put_group(f"{request.name}.module", group)
    except OSError as error:
        _warn_uncached(error)
        return built
    return built._replace(path=os.fspath(group[built.filename]))


def _source_is_unchanged(request: Request) -> bool:
    try:
        return request.path is None or file_digest(request.path) == hashlib.sha256(request.source).hexdigest()
    except OSError:
        return False


def _warn_uncached(error: OSError) -> None:
    warn_once("modules uncached", f"Built modules are not cached: {error}. Check cache.dir (TRITON_CACHE_DIR).")

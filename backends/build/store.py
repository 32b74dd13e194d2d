"""Keeps built modules in the cache.

Only the compiler knows which headers a source reads, so a look-up walks a chain. The first key covers the request
and the settings. The entry there lists the compiler and the inputs of its build. If some have changed since, their
present state extends the key, and the look-up goes on from there. So no entry is ever replaced, and a header that
changes back finds its old module.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from knobs.backends.build import compilers, impl, inputs, python
from knobs.backends.build.compilers import Compiler
from knobs.backends.build.errors import BuildError, NoCompiler
from knobs.backends.build.loader import Built
from knobs.backends.build.request import Request, make_request
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.manager import manager_for
from knobs.backends.cache.memo import remembered
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.backends.disk.files import read_file
from knobs.backends.timeline import spans
from knobs.core.digests import Stamp, content_digest, file_digest, stamp
from knobs.core.errors import warn_once
from knobs.namespaces import cache

# Part of every key, so releases with different formats never read or overwrite each other's entries.
FORMAT = 1
DESCRIPTION = "module.meta"  # JSON, but a file that ends in .json is taken for a kernel's metadata
_MAX_DESCRIPTION_SIZE = 8 << 20
_SYSTEM = ("/usr/include/", "/usr/local/include/", "/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/")


class _Entry(NamedTuple):
    """A cached module, with the digest of the compiler that made it and the inputs that have changed since."""

    built: Built
    maker: str
    changes: list[tuple[str, str]]


def get_or_build(request: Request, spare: Callable[[], Built | None] = lambda: None) -> Built:
    """Return the shared object for `request`, from the cache if it has the right one. Try `spare` before a build."""
    try:
        compiler = impl.choose_compiler(request.language)
    except NoCompiler:
        built = prebuilt(request) or spare()
        if built:
            return built
        raise
    key, maker = _first_key(request, by_impl=compiler is None), _maker(compiler)
    while True:
        manager, entry = _look_up(request.name, key)
        if entry is None:
            try:
                return spare() or _build(request, compiler, manager, maker)
            finally:
                _release(manager)
        if entry.maker == maker and not entry.changes:
            return entry.built
        key = _digest(key, maker, entry.changes)


def find(request: Request) -> Built | None:
    """Return the shared object for `request` if the cache's folders have it. Build nothing, and wait for nobody."""
    try:
        compiler = impl.choose_compiler(request.language)
    except NoCompiler:
        return prebuilt(request)
    key, maker = _first_key(request, by_impl=compiler is None), _maker(compiler)
    while True:
        _, entry = _look_up(request.name, key, only_looks=True)
        if entry is None:
            return None
        if entry.maker == maker and not entry.changes:
            return entry.built
        key = _digest(key, maker, entry.changes)


def uncached(name: str, data: bytes) -> Built:
    """Return `data` as a shared object that the cache does not hold."""
    return Built(name, _filename(name, data), data, None)


def toolchain_state(language: str, flags: Iterable[str]) -> tuple[str, list[Stamp]]:
    """Return a digest of what turns a source into a module: the compiler or `build.impl`, flags, knobs, their files.

    With it come the files' stamps, which show a change even if it is undone.
    """
    probe = make_request("knobs_probe", flags=flags, language=language, source="#include <stdint.h>\n")
    compiler = impl.choose_compiler(language)
    parts: list[object] = [_maker(compiler), compilers.settings(language, probe.flags)]
    if compiler is None:
        return _digest(*parts).hex(), []
    programs, others = compiler.programs(), _files_behind_flags(probe, compiler)
    stamps = _stamps([*programs, *others])
    # Path, size and time name a compiler in the keys that users have. Its content is added once it differs under those.
    content = repr([content_digest(path) for path in programs])
    if content != _first_seen(parts[0], content, cache.dir):
        parts.append(content)
    parts += [(path, content_digest(path)) for path in others]
    return _digest(*parts).hex(), stamps


@functools.lru_cache(64)
def _first_seen(maker: object, content: str, folder: str) -> str:
    """Return the content that the compiler had when the cache in `folder` first met it."""
    return remembered(f"content of {maker}", [], lambda: content)


def _files_behind_flags(probe: Request, compiler: Compiler) -> list[str]:
    """Return the files that the flags make the compiler read.

    Only the compiler knows which headers a flag brings in, so an empty library is built with them, and cached.
    """
    words = (*compiler.command[1:], *compiler.flags, *probe.flags)
    if all(word.startswith(("-m", "-O")) for word in words) and not any(
        map(compiler.getenv, compilers.HEADER_VARIABLES)
    ):
        return []
    from knobs.backends.build import dependencies

    paths: set[str] = set()
    if dependencies.reaches_files(probe, compiler):
        with suppress(BuildError):  # the real build will report it
            paths = {path for path in get_or_build(probe).inputs if not path.startswith(dependencies.SYSTEM_HEADERS)}
    return sorted(
        filter(os.path.isfile, paths.difference(compiler.programs()).union(dependencies.named_files(probe, compiler)))
    )


def _stamps(paths: list[str]) -> list[Stamp]:
    """Return the files' stamps; none at all if one file is missing."""
    with suppress(OSError):
        return list(map(stamp, paths))
    return []


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _maker(compiler: Compiler | None) -> str:
    """Return a digest that identifies the compiler, or else `build.impl`."""
    return _digest(compiler.identity() if compiler else impl.identity()).hex()


def _first_key(request: Request, by_impl: bool) -> bytes:
    """Return the key at the start of the chain, which covers the request, the settings and Python's ABI."""
    described = request._replace(source=hashlib.sha256(request.source).digest())
    return _digest(FORMAT, described, by_impl, compilers.settings(request.language, request.flags), python.ABI)


def prebuilt(request: Request) -> Built | None:
    """Return a cached module whose inputs match as far as they are still there, for an image without a toolchain."""
    manager, entry = _look_up(request.name, _first_key(request, by_impl=False))
    _release(manager)
    if entry and all(state == inputs.ABSENT or f"{path}/".startswith(_SYSTEM) for path, state in entry.changes):
        return entry.built
    return None


def _release(manager: Any) -> None:
    """Let those that wait for this key go on, if nothing was stored."""
    if isinstance(manager, FileCacheManager):
        manager.abort()


def _look_up(name: str, key: bytes, *, only_looks: bool = False) -> tuple[Any, _Entry | None]:
    """Return the key's cache manager, and its entry if it has a whole one.

    After a miss, the manager may hold a lock.
    """
    try:
        manager = manager_for(key.hex())
        if only_looks and isinstance(manager, FileCacheManager):
            group = manager.look_in_folders(f"{name}.module")
        else:
            group = manager.get_group(f"{name}.module")
    except OSError as error:
        reraise_interruption(error)
        _warn_uncached(error)
        return None, None
    if not group:
        return manager, None
    try:
        description = json.loads(read_file(group[DESCRIPTION], _MAX_DESCRIPTION_SIZE))
        path = group[description["file"]]
        data = read_file(path)
        if description["format"] != FORMAT or description["file"] != _filename(name, data):
            raise ValueError("its content is not what was built")
        maker = description["maker"]
        changes = inputs.changes(description["inputs"], description["names"])
        paths = tuple(each[0] for each in description["inputs"])
    except FileNotFoundError:  # pruned just now
        return manager, None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        warn_once(f"damaged module {key.hex()}", f"The cached module {name} is damaged ({error}). Building it again.")
        return manager, None
    return manager, _Entry(Built(name, description["file"], data, path, paths), maker, changes)


def _filename(name: str, data: bytes) -> str:
    """Return a module's file name, which holds a digest of its bytes."""
    return f"{name}-{hashlib.sha256(data).hexdigest()[:24]}{python.SUFFIX}"


def build_uncached(request: Request, compiler: Compiler | None) -> Built:
    """Build a module without reading or writing the cache."""
    return _build(request, compiler, None, "")


@spans.around(spans.BUILD, lambda request: request.name)
def _build(request: Request, compiler: Compiler | None, manager: Any, maker: str) -> Built:
    """Build the module, and store it through `manager` unless an input changed meanwhile."""
    from knobs.backends.build import dependencies, run

    named = dependencies.named_files(request, compiler)
    before = _stamps(named)
    data, headers, started_ns = run.compile_apart(request, compiler)
    built = uncached(request.name, data)
    if manager is None:
        return built
    paths, names = dependencies.collect(request, compiler, headers)
    built = built._replace(inputs=tuple(paths))
    states = inputs.describe(paths, names, started_ns, named)
    if states is None or not _source_is_unchanged(request) or _stamps(named) != before or _maker(compiler) != maker:
        return built
    description = {
        "format": FORMAT,
        "name": request.name,
        "file": built.filename,
        "maker": maker,
        "inputs": states,
        "names": sorted(names),
    }
    try:
        group = {
            DESCRIPTION: manager.put(json.dumps(description).encode(), DESCRIPTION, binary=True),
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

"""Finds the files and folders that a finished build depended on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from knobs.backends.build import python
from knobs.backends.build.compilers import (
    HEADER_VARIABLES,
    LANGUAGES,
    SYSTEM_LIBRARY_DIRS,
    Compiler,
    with_response_files,
)
from knobs.backends.build.request import Request, library_flag
from knobs.backends.disk.files import read_or_empty

_SOURCE_SUFFIXES = tuple(suffix for language in LANGUAGES.values() for suffix in language.suffixes)
_INCLUDE = re.compile(rb'include(?:_next)?[ \t]*\(?[ \t]*[<"]([^>"\n\0]+)')
_PROBE = re.compile(rb'__has_include(?:_next)?[ \t]*\([ \t]*[<"]([^>"\n\0]+)')
_HEADER_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
_OUTPUT_OPTION = re.compile(r"(-Wl,)?--?(Map|MF|MJ|fopt-info|fdump|foptimization-record|ftime-trace|dependency-file)")
_UNDER_PREFIX = ("cc1", "cc1plus", "as", "collect2", "ld", "specs")  # what `-B` makes gcc look for
SYSTEM_HEADERS = ("/usr/include/", "/usr/lib/")


def read_rule(text: str) -> list[str]:
    """Return the prerequisites in the make rule that `cc -MD` writes."""
    rule = text.replace("\\\n", " ").partition("\n")[0].partition(": ")[2]
    if "\\" not in rule and "$" not in rule:
        return rule.split()
    words = re.findall(r"(?:\\[ \t#]|[^ \t])+", rule)
    return [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words]


def _words(request: Request, compiler: Compiler | None) -> list[str]:
    """Return the compiler's arguments and the request's flags, with those in each `@file`."""
    return with_response_files([*(compiler.command[1:] + compiler.flags if compiler else ()), *request.flags])


def named_files(request: Request, compiler: Compiler | None) -> list[str]:
    """Return the files that flags name: headers, objects, sources, `@file`, linker scripts, plugins and the like."""
    words = _words(request, compiler)
    outputs = {at + (word in ("-MF", "-MJ")) for at, word in enumerate(words) if _OUTPUT_OPTION.match(word)}
    words = [word for at, word in enumerate(words) if at not in outputs]
    parts = {part.strip('"') for word in words for part in (word, *re.split("[@=,]", word))}
    parts.update(_values(sorted(parts), "-T", "-include", "-imacros"))
    parts.update(
        prefix + slash + name for prefix in _values(words, "-B") for slash in ("", "/") for name in _UNDER_PREFIX
    )
    return sorted(set(filter(os.path.isfile, parts)).difference(compiler.programs() if compiler else ()))


def reaches_files(request: Request, compiler: Compiler) -> bool:
    """Return whether flags or variables can make the compiler read a file that it would not read without them."""
    options = ("-I", "-i", "-L", "-l", "-Wl,-l", "-Wp,", "--include", "--sysroot")
    named = any(word.startswith(options) for word in _words(request, compiler)) or named_files(request, compiler)
    return bool(named or _folders_in(compiler, HEADER_VARIABLES))


def collect(
    request: Request, compiler: Compiler | None, reported: list[str] | None
) -> tuple[list[str], frozenset[str]]:
    """Return the paths to watch, and the names that matter in the folders among them.

    `reported` is the compiler's own list of headers. Without one, as from `build.impl`, `#include` lines are followed.
    """
    words, named = _words(request, compiler), named_files(request, compiler)
    header_dirs = [*request.search_dirs, *_values(words, *_HEADER_OPTIONS)]
    header_dirs += _folders_in(compiler, HEADER_VARIABLES)
    if request.path:
        header_dirs.append(os.path.dirname(request.path))

    # The compiler reports on one source only, and one set of macros, so those among the flags are followed here too.
    unreported = [(path, read_or_empty(path)) for path in named if path.endswith((*_SOURCE_SUFFIXES, ".h"))]
    if reported is None:
        unreported.append((request.path or "", request.source))
    followed, looked_for = _follow(unreported, header_dirs)
    headers = [*(reported or ()), *followed]

    system = (*SYSTEM_HEADERS, *python.header_folders())
    for text in (request.source, *(read_or_empty(path) for path in headers if not path.startswith(system))):
        if b"__has_include" in text:
            looked_for.update(map(os.fsdecode, _PROBE.findall(text)))
    names = frozenset(part for path in (*headers, *looked_for) for part in path.split("/")) - {"", ".", ".."}

    folders = {os.path.dirname(path) or "." for path in headers}
    for folder in (*header_dirs, "/usr/local/include"):
        folders.update(_subfolders(folder, names, depth=4))
    library_dirs = [*request.library_dirs, *_values(words, "-L"), *_folders_in(compiler, ["LIBRARY_PATH"])]
    libraries = _libraries([*map(library_flag, request.libraries), *words], [*library_dirs, *SYSTEM_LIBRARY_DIRS])
    by_path = [library_flag(library) for library in request.libraries if os.sep in library]
    programs = compiler.programs() if compiler else []
    paths = [*headers, *named, *programs, *by_path, *libraries, *sorted(folders)]
    return list(dict.fromkeys(paths)), names


def _values(words: Sequence[str], *options: str) -> Iterator[str]:
    """Yield the values of options that are written `-Ivalue` or `-I value`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        for option in options:
            value = word[len(option) :] or following
            if word.startswith(option) and value:
                yield value


def _folders_in(compiler: Compiler | None, variables: Iterable[str]) -> list[str]:
    """Return the folders that these search-path variables name, as the compiler sees them."""
    values = [compiler.getenv(name) for name in variables] if compiler else []
    return [folder or "." for value in values if value for folder in value.split(os.pathsep)]


def _follow(pending: list[tuple[str, bytes]], folders: Sequence[str]) -> tuple[list[str], set[str]]:
    """Return every header in `folders` that these sources could include under any condition, and the names tried."""
    found: dict[str, None] = {}
    tried: set[str] = set()
    while pending:
        path, text = pending.pop()
        for name in map(os.fsdecode, _INCLUDE.findall(text)):
            tried.add(name)
            for folder in (os.path.dirname(path), *folders) if path else ("/", *folders):
                header = os.path.normpath(os.path.join(folder, name))
                if header not in found and os.path.isfile(header):
                    found[header] = None
                    pending.append((header, read_or_empty(header)))
    return list(found), tried


def _subfolders(folder: str, names: frozenset[str], depth: int) -> Iterator[str]:
    """Yield `folder`, and the folders below it in which a new file could hide a header that was used."""
    yield folder
    try:
        children = [os.path.join(folder, name) for name in names.intersection(os.listdir(folder))] if depth else []
    except OSError:
        return
    for child in filter(os.path.isdir, children):
        yield from _subfolders(child, names, depth - 1)


def _libraries(words: Sequence[str], folders: Sequence[str]) -> Iterator[str]:
    """Yield the paths that the linker tries for each `-l`, up to the folder where it succeeds."""
    for name in _values(words, "-l"):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        for folder in folders:
            paths = [os.path.join(folder, file) for file in files]
            yield from paths
            if any(map(os.path.exists, paths)):
                break

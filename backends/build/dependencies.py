"""Which files and folders a finished build depended on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from knobs.backends.build import python
from knobs.backends.build.compilers import HEADER_VARIABLES, LANGUAGES, SYSTEM_LIBRARY_DIRS, Compiler
from knobs.backends.build.request import Request, library_flag
from knobs.backends.disk.files import read_or_empty

_SOURCE_SUFFIXES = tuple(suffix for language in LANGUAGES.values() for suffix in language.suffixes)
_INCLUDE = re.compile(rb'include(?:_next)?[ \t]*\(?[ \t]*[<"]([^>"\n\0]+)')
_PROBE = re.compile(rb'__has_include(?:_next)?[ \t]*\([ \t]*[<"]([^>"\n\0]+)')


def read_rule(text: str) -> list[str]:
    """The prerequisites in the make rule that `cc -MD` writes."""
    rule = text.replace("\\\n", " ").partition("\n")[0].partition(": ")[2]
    if "\\" not in rule and "$" not in rule:
        return rule.split()
    words = re.findall(r"(?:\\[ \t#]|[^ \t])+", rule)
    return [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words]


def collect(
    request: Request, compiler: Compiler | None, reported: list[str] | None
) -> tuple[list[str], frozenset[str]]:
    """The paths to watch, and the names that matter in the folders among them.

    `reported` is the compiler's own list of headers. Without one, as from `build.impl`, `#include` lines are followed.
    """
    words = [*(compiler.command[1:] + compiler.flags if compiler else ()), *request.flags]
    named = _named_files(words)
    words += [word for flag in words if flag[:1] == "@" for word in os.fsdecode(read_or_empty(flag[1:])).split()]
    header_dirs = [*request.search_dirs, *_values(words, "-I", "-isystem", "-iquote", "-idirafter")]
    header_dirs += _folders_in(compiler, HEADER_VARIABLES)
    if request.path:
        header_dirs.append(os.path.dirname(request.path))

    # The compiler reports on one source only, so others among the flags are followed here too.
    unreported = [(path, read_or_empty(path)) for path in named if path.endswith(_SOURCE_SUFFIXES)]
    if reported is None:
        unreported.append((request.path or "", request.source))
    followed, looked_for = _follow(unreported, header_dirs)
    headers = [*(reported or ()), *followed]

    system = ("/usr/include/", "/usr/lib/", *python.header_folders())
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
    return list(dict.fromkeys([*headers, *named, *by_path, *libraries, *sorted(folders)])), names


def _values(words: Sequence[str], *options: str) -> Iterator[str]:
    """The values of options that are written `-Ivalue` or `-I value`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        for option in options:
            if word.startswith(option) and (value := word[len(option) :] or following):
                yield value


def _folders_in(compiler: Compiler | None, variables: Iterable[str]) -> list[str]:
    values = [compiler.getenv(name) for name in variables] if compiler else []
    return [folder or "." for value in values if value for folder in value.split(os.pathsep)]


def _named_files(words: Iterable[str]) -> list[str]:
    """Files that flags name: objects, archives, sources, `@file`, `-Wl,--version-script=file` and the like."""
    parts = {part for word in words for part in (word, *re.split("[@=,]", word))}
    return sorted(part for part in parts if os.path.isfile(part) and not _is_program(part))


def _is_program(path: str) -> bool:
    """The compiler behind a launcher, which is large and already part of the compiler's identity."""
    return os.access(path, os.X_OK) and not path.endswith((".a", ".o", ".so", ".h", *_SOURCE_SUFFIXES))


def _follow(pending: list[tuple[str, bytes]], folders: Sequence[str]) -> tuple[list[str], set[str]]:
    """Every header in `folders` that these sources could include, whatever their conditions, and the names tried."""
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
    """`folder`, and the folders below it in which a new file could hide a header that was used."""
    yield folder
    try:
        children = [os.path.join(folder, name) for name in names.intersection(os.listdir(folder))] if depth else []
    except OSError:
        return
    for child in filter(os.path.isdir, children):
        yield from _subfolders(child, names, depth - 1)


def _libraries(words: Sequence[str], folders: Sequence[str]) -> Iterator[str]:
    """For each `-l`, the paths that the linker tries, up to the folder where it succeeds."""
    for name in _values(words, "-l"):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        for folder in folders:
            paths = [os.path.join(folder, file) for file in files]
            yield from paths
            if any(map(os.path.exists, paths)):
                break

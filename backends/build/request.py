"""One checked description of what to build."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from knobs.backends.build.compilers import get_language
from knobs.core.errors import KnobValueError
from knobs.namespaces import build

StrPath = str | os.PathLike[str]
MAX_NAME = 128


class Request(NamedTuple):
    """What to build: the module's name, its source, and how to compile and link it."""

    name: str
    source: bytes
    path: str | None  # where the source lies, if it came from a file: "quoted" includes are looked up beside it
    language: str
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]
    libraries: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def search_dirs(self) -> tuple[str, ...]:
        """The header folders: the caller's, then the knobs'."""
        return (*self.include_dirs, *sorted(build.backend_dirs))

    def with_run_path(self) -> "Request":
        """Return the same request, with the module told to look in `library_dirs` when it is loaded, too."""
        extra = [word for folder in self.library_dirs for word in ("-Xlinker", f"-rpath={folder}")]
        return self._replace(flags=(*self.flags, *extra))


def make_request(
    name: str,
    include_dirs: Iterable[StrPath | None] | None = (),
    library_dirs: Iterable[StrPath | None] | None = (),
    libraries: Iterable[str] | None = (),
    flags: Iterable[str] | None = (),
    language: str = "c",
    *,
    source: str | None = None,
    path: StrPath | None = None,
) -> Request:
    """Check a caller's arguments, and return them as a request. The code is the file `path`, else the text `source`."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier() and len(name) <= MAX_NAME):
        raise KnobValueError(
            f"{name!r:.200} cannot name a module. Use the NAME of the source's PyInit_NAME function: "
            f"a C identifier of at most {MAX_NAME} characters."
        )
    get_language(language)
    if path is not None:
        path = os.path.abspath(path)
        try:
            with open(path, "rb") as file:
                code = file.read()
        except OSError as error:
            raise KnobValueError(f"The source of {name}, {path}, cannot be read: {error.strerror}.") from None
    elif isinstance(source, str):
        code = source.encode("utf-8", "surrogateescape")
    else:
        raise KnobValueError(f"The source of {name} must be its text, a str, not {type(source).__name__}.")
    return Request(
        name,
        code,
        path,
        language,
        tuple(map(os.path.abspath, _texts("include_dirs", include_dirs))),
        tuple(map(os.path.abspath, _texts("library_dirs", library_dirs))),
        tuple(os.path.abspath(each) if os.sep in each else each for each in _texts("libraries", libraries)),
        _texts("flags", flags),
    )


def library_flag(library: str) -> str:
    """Return the argument that links `library`: a short name ("m"), a file name ("libcuda.so.1") or a path."""
    if os.sep in library:
        return library
    return f"-l:{library}" if re.search(r"\.(a|so(\.\d+)*)$", library) and library[0] != ":" else f"-l{library}"


def _texts(argument: str, items: Iterable[StrPath | None] | None) -> tuple[str, ...]:
    """Return the items of a list argument as texts, without any `None`. Raises `KnobValueError`."""
    if items is None:
        return ()
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise KnobValueError(f"{argument}={items!r} must be a list, with one item for each: {argument}=[{items!r}].")
    texts = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items if item is not None]
    for text in texts:
        if not isinstance(text, str) or not text or "\0" in text:
            raise KnobValueError(f"{argument} holds {text!r}. Each item must be a text or a path, and not empty.")
    return tuple(texts)

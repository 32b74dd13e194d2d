"""Finds the compiler to run, and what identifies it. Nothing here starts a process."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from knobs.backends.build.errors import BuildError, NoCompiler, install_hint
from knobs.backends.disk.files import read_or_empty
from knobs.backends.kernels.processor import cpuinfo
from knobs.core.digests import stamp
from knobs.core.environ import getenv
from knobs.core.errors import KnobValueError
from knobs.namespaces import build


class Language(NamedTuple):
    """How one language is built: its knobs, its usual compilers, its files' suffixes and its own flags."""

    title: str
    knob: str
    flags_knob: str
    programs: tuple[str, ...]
    suffixes: tuple[str, ...]
    flags: tuple[str, ...]


LANGUAGES = {
    "c": Language("C", "cc", "cflags", ("gcc", "clang", "cc"), (".c",), ()),
    "c++": Language(
        "C++", "cxx", "cxxflags", ("g++", "clang++", "c++"), (".cpp", ".cc", ".cxx", ".C"), ("-std=c++17",)
    ),
}

# Programs that can stand on PATH under a compiler's name, and then run the next program of that name.
_LAUNCHERS = frozenset({"ccache", "sccache", "distcc", "icecc", "buildcache"})
_MAX_RESPONSE_FILE = 1 << 20
_MULTIARCH = f"{os.uname().machine}-linux-gnu"
SYSTEM_LIBRARY_DIRS = (f"/usr/lib/{_MULTIARCH}", "/usr/lib64", "/usr/lib", "/usr/local/lib", "/lib64", "/lib")
HEADER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
# What else gcc, clang and Nix's wrappers of them read from the environment that changes their output.
_VARIABLES = (
    *HEADER_VARIABLES,
    "LIBRARY_PATH",
    "LD_RUN_PATH",
    "GCC_EXEC_PREFIX",
    "COMPILER_PATH",
    "CCC_OVERRIDE_OPTIONS",
    "NIX_CFLAGS_COMPILE",
    "NIX_LDFLAGS",
)
_CPU_FIELDS = (
    "vendor_id",
    "cpu family",
    "model",
    "stepping",
    "cache size",
    "flags",
    "Features",
    "CPU ",
    "isa",
    "cpu\t",
)


class Compiler(NamedTuple):
    """A compiler as the knobs describe it."""

    command: tuple[str, ...]  # the program, by absolute path, and its arguments
    variables: tuple[tuple[str, str], ...]  # NAME=value words that stood in front of it
    flags: tuple[str, ...]  # build.cflags or build.cxxflags

    def getenv(self, name: str) -> str | None:
        """Return a variable as the compiler will see it."""
        return dict(self.variables).get(name, getenv(name))

    def programs(self) -> list[str]:
        """Return the paths of the programs that the command runs, launchers included."""
        return [path for word in self.command if word[:1] != "-" for path in _programs_behind(word)]

    def identity(self) -> str:
        """Return a text that changes whenever one of the compiler's programs does."""
        return repr([_describe(path) for path in self.programs()])


def settings(language: str, flags: Iterable[str]) -> str:
    """Return a text that changes whenever the knobs, the environment or the processor would give other code."""
    spec = get_language(language)
    words = [_words(spec.knob), list(flags), _words(spec.flags_knob)]
    cpu = _this_cpu() if "=native" in repr([with_response_files(each) for each in words]) else None
    return repr((words, sorted(build.backend_dirs), [getenv(name) for name in _VARIABLES], cpu))


def with_response_files(words: Iterable[str]) -> list[str]:
    """Return `words`, and then those in each `@file` among them, however deep."""
    expanded, seen = list(words), set()
    for word in expanded:  # which grows meanwhile
        for part in word.split(",") if word.startswith("-W") else [word]:
            if part.startswith("@") and part not in seen:
                import shlex

                seen.add(part)
                text = os.fsdecode(read_or_empty(part[1:], _MAX_RESPONSE_FILE))
                try:
                    expanded += shlex.split(text)
                except ValueError:  # compilers forgive an open quote
                    expanded += text.split()
    return expanded


def get_language(language: str) -> Language:
    """Return the language "c" or "c++". Raises `KnobValueError` for any other name."""
    if not isinstance(language, str) or language not in LANGUAGES:
        raise KnobValueError(f"language={language!r} is not one that the builder compiles. Use 'c' or 'c++'.")
    return LANGUAGES[language]


def language_of(path: str) -> str:
    """Return the language of a source file, by its suffix."""
    for name, language in LANGUAGES.items():
        if path.endswith(language.suffixes):
            return name
    raise KnobValueError(f"{path!r} is not named like a C or C++ file. End its name in .c, .cpp, .cc or .cxx.")


def find_compiler(language: str = "c") -> Compiler:
    """Return the compiler for `language`: the knob's, else the first of the usual ones on PATH.

    Raises `NoCompiler` if there is none, and `BuildError` if the knob's cannot be run.
    """
    spec = get_language(language)
    flags = tuple(_words(spec.flags_knob))
    words = _words(spec.knob)
    if not words:
        for name in spec.programs:
            path = next(_on_path(name), None)
            if path:
                return Compiler((path,), (), flags)
        raise NoCompiler(
            f"Failed to find {spec.title} compiler: none of {', '.join(spec.programs)} is on PATH. "
            f"Install one with {install_hint(language)}, or set build.{spec.knob} ({spec.knob.upper()}) to its path."
        )
    variables = []
    while len(words) > 1 and "=" in words[0] and words[0].partition("=")[0].isidentifier():
        name, _, value = words.pop(0).partition("=")
        variables.append((name, value))
    program = _require(words[0], language)
    if os.path.basename(program) in _LAUNCHERS and len(words) > 1 and not words[1].startswith("-"):
        words[1] = _require(words[1], language)
    return Compiler((program, *words[1:]), tuple(variables), flags)


def _words(knob: str) -> list[str]:
    """Return a knob's text, split as a shell would split it, but with nothing expanded or run."""
    text = (getattr(build, knob) or "").strip()
    if not text:
        return []
    if os.path.isfile(text):  # a path with spaces in it, which Triton takes without quotes
        return [text]
    import shlex

    try:
        return shlex.split(text)
    except ValueError as error:
        raise KnobValueError(f"build.{knob}={text!r} cannot be split into words: {error}. Fix its quotes.") from None


def _require(word: str, language: str) -> str:
    """Return the path of the program `word`, or raise `BuildError`."""
    path = next(_on_path(word), None)
    if path:
        return path
    knob = LANGUAGES[language].knob
    problem = "is not an executable file" if os.sep in word else "is not on PATH"
    raise BuildError(
        f"build.{knob} ({knob.upper()}) is {getattr(build, knob)!r}, but {word!r} {problem}. "
        f"Correct or unset {knob.upper()}; {install_hint(language)} installs a compiler."
    )


def _on_path(word: str) -> Iterator[str]:
    """Yield every executable that `word` can mean, best first."""
    word = os.path.expanduser(word)
    for folder in [""] if os.sep in word else (getenv("PATH") or os.defpath).split(os.pathsep):
        path = os.path.join(folder, word)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            yield os.path.abspath(path)


def _programs_behind(word: str) -> Iterator[str]:
    """Yield the file that `word` runs and, if that is a launcher or a script, the others of that name on PATH."""
    first = next(_on_path(word), None)
    if first is None:
        return
    yield first
    if os.path.basename(os.path.realpath(first)) in _LAUNCHERS or os.path.getsize(first) < 16384:
        yield from _on_path(os.path.basename(word))


def _describe(path: str) -> tuple[str, int, int]:
    """Return a program's real path, size and time of modification."""
    status = stamp(path)
    return os.path.realpath(path), status.size, status.modified_ns


def _this_cpu() -> str:
    """Return what `-march=native` depends on."""
    return "".join(line for line in cpuinfo() if line.startswith(_CPU_FIELDS)) or os.uname().nodename

"""Sorts a TOML file's statements into its own values and its profiles', and follows `extends`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from knobs.core import registry
from knobs.core.errors import did_you_mean
from knobs.sources import text as texts
from knobs.sources.text import Problem, Statement

BUILT_IN = {
    "debug": {
        "runtime.debug": True,
        "compilation.front_end_debugging": True,
        "compilation.disable_line_info": False,
        "autotuning.print": True,
    },
    "dump-ir": {"compilation.dump_ir": True},
    "production": {"runtime.debug": False, "runtime.interpret": False, "autotuning.cache": True},
}


def fold(name: object) -> str:
    """Return a name without the differences that do not count: letter case, and dashes for underscores."""
    return str(name).strip().lower().replace("-", "_")


def is_rule(path: tuple[str | int, ...]) -> bool:
    """Whether a path, within its profile, is under `[kernels.PATTERN]`, and not in a namespace of that name."""
    if not path or fold(path[0]) != "kernels":
        return False
    registry.discover()
    own = registry.by_name().get("kernels")
    if own is None:
        return True
    return len(path) > 1 and fold(str(path[1]).partition(".")[0]) not in map(fold, registry.spellings(own))


class Profiles:
    """The statements of one file, sorted by profile.

    `statements` has each profile's by its folded name, and under "" the statements outside any profile.
    """

    def __init__(self, file: str, statements: Iterable[Statement], problems: list[Problem]) -> None:
        self.names = {fold(name): name for name in BUILT_IN}
        self.statements: dict[str, list[Statement]] = {name: [] for name in ("", *self.names)}
        self._parents: dict[str, Statement] = {}
        self._file = file
        self._problems = problems
        for statement in statements:
            for each in _flattened(statement):
                self._add(each)
        for name in self._parents:
            self._check_ancestry(name)

    def _add(self, statement: Statement) -> None:
        """File one statement under its profile, or take it as the version or an `extends`. Report a misplaced one."""
        path, value, line = statement
        if not path:
            if value != {}:
                self._report(line, "tool.knobs must be a table. Write [tool.knobs.cache] and the like.")
        elif fold(path[0]) == "version" and len(path) == 1 and not isinstance(value, dict):
            version = str(value).strip().removesuffix(".0")[:9]
            texts.refuse_newer(self._file, line, version)
            if version != str(texts.FORMAT_VERSION):
                self._report(line, f"version is the version of the file's format. Write {texts.FORMAT_VERSION}.")
        elif fold(path[0]) != "profiles":
            self.statements[""].append(statement)
        elif (len(path) <= 2 and value != {}) or any(isinstance(part, int) for part in path[:3]):
            self._report(line, "a profile must be a table. Write [profiles.NAME.cache] and the like.")
        elif len(path) > 1 and not fold(path[1]):
            self._report(line, "a profile needs a name. Write [profiles.NAME].")
        elif len(path) > 1:
            name = fold(path[1])
            self.names.setdefault(name, str(path[1]))
            own = self.statements.setdefault(name, [])
            if len(path) == 3 and fold(path[2]) == "extends":
                if not isinstance(value, str) or self._parents.setdefault(name, statement).value != value:
                    self._report(line, f"profile {path[1]!r} can extend one profile. Give one name, in quotes.")
            elif len(path) > 2:
                own.append(statement._replace(path=path[2:]))

    def _report(self, line: int, message: str) -> None:
        """Add a problem. Raises `FileError` once there are too many."""
        self._problems.append(Problem(self._file, line, message))
        texts.give_up_if_hopeless(self._file, self._problems)

    def report_unknown(self, name: str, line: int = 0) -> None:
        """Add the problem that no profile has this name, with the nearest one that exists."""
        known = [each[:60] for each in self.names.values()][:50]
        hint = did_you_mean(name, known, f"Use {', '.join(known)}.")
        self._report(line, f"no profile is called {name[:200]!r}. {hint}")

    def _ancestry(self, name: str) -> list[str]:
        """Return the profile and the profiles that it extends, up to one that is unknown, repeated or too far up."""
        chain: list[str] = []
        while name and name in self.statements and name not in chain and len(chain) <= texts.MAX_DEPTH:
            chain.append(name)
            name = fold(self._parents[name].value) if name in self._parents else ""
        return chain

    def _check_ancestry(self, name: str) -> None:
        """Report a profile that extends an unknown one, or itself in a circle. Raises `FileError` if it is too deep."""
        chain = self._ancestry(name)
        statement = self._parents[name]
        if len(chain) > texts.MAX_DEPTH:
            raise texts.too_deep(self._file, statement.line)
        if fold(statement.value) not in self.statements:
            self.report_unknown(statement.value, statement.line)
        elif chain[-1] in self._parents and fold(self._parents[chain[-1]].value) == name:
            circle = " -> ".join(self.names[each] for each in (*chain, name))
            self._report(statement.line, f"profiles extend each other in a circle ({circle}). Remove one `extends`.")

    def order(self, profile: str | None) -> list[str]:
        """Return the keys of `statements` that apply with this profile, weakest first."""
        return ["", *reversed(self._ancestry(fold(profile or "")))]


def _flattened(statement: Statement) -> Iterator[Statement]:
    """Open inline tables down to the level of knobs, so that `cache = {dir = "x"}` reads as `cache.dir = "x"`."""
    path, value, line = statement
    level = 4 if path and fold(path[0]) == "profiles" else 2
    if is_rule(path[level - 2 :]):
        level += 2  # [kernels.PATTERN.namespace]
    if len(path) < level and isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flattened(Statement((*path, key), item, line))
    elif len(path) == level - 1 and "." in str(path[-1]):  # "cache.dir" in quotes
        yield statement._replace(path=(*path[:-1], *str(path[-1]).split(".", 1)))
    else:
        yield statement

"""`load`: reads a settings file, checks all of it, and only then changes the knobs."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from knobs.core import blocks, environ, registry, secret_sources
from knobs.core.errors import KnobError, KnobNameError, did_you_mean, warn
from knobs.core.printable import MASK
from knobs.core.slots import Slot
from knobs.core.state import FaultyWrite, Rule, Write
from knobs.sources import json, profiles, values
from knobs.sources import text as texts
from knobs.sources.profiles import Profiles, fold
from knobs.sources.text import FileError, Problem, Statement

_NO_FILE = "built-in profile"

_Chosen = dict[Slot, tuple[str, str] | None]  # each knob's text, and its file and line; `None` for a blank


class _UnknownNamespace(KnobNameError):
    """A table's name is not like that of any namespace, so the program may yet register it."""


class _Given(NamedTuple):
    """The data that a file has for one knob, and its first line."""

    data: Any
    line: int


def load(path: str | os.PathLike[str] | None = None, profile: str | None = None) -> None:
    """Take settings from a TOML or `.env` file. They rank below the environment; Triton and child processes obey them.

    `profile` is one of the file's, or `debug`, `dump-ir` or `production`, which need no file. The values lie over those
    of files loaded earlier, and replace those of an earlier load of the same file. A file with any fault changes
    nothing: the `KnobError` lists every fault with its line. A `scope` undoes a load.
    """
    if not isinstance(path, str | os.PathLike | None) or not isinstance(profile, str | None) or not (path or profile):
        raise KnobError(f"load({path!r}, profile={profile!r}) names nothing to load. Give a path, a profile or both.")
    apply([path] if path else [], profile, strict=True)


def apply(paths: Sequence[str | os.PathLike[str]], profile: str | None, *, strict: bool) -> list[str]:
    """Load several files, each over the one before, and the profile over all. Return the files that set nothing.

    Unless `strict`, a table that is like no known namespace is left to the program that registers it.
    """
    problems: list[Problem] = []
    files = [os.path.abspath(os.path.expanduser(os.fsdecode(path))) for path in paths]
    read = {file: Profiles(file, _read(file, problems), problems) for file in files}
    read = read or {_NO_FILE: Profiles(_NO_FILE, (), problems)}
    if profile and not any(fold(profile) in found.statements for found in read.values()):
        list(read.values())[-1].report_unknown(profile)

    plain: _Chosen = {}
    of_profile: _Chosen = {}
    plain_rules: list[Rule] = []
    profile_rules: list[Rule] = []
    locks: dict[Slot, str] = {}
    for file, found in read.items():
        order = found.order(profile)
        # Every profile is checked, but one not in use may name tools and classes that only other machines have.
        given = {
            name: _section(file, statements, problems, strict=strict, in_use=name in order)
            for name, statements in found.statements.items()
        }
        earlier = plain | of_profile
        plain |= given[""].values
        own: _Chosen = {}
        for name in order[1:]:
            built_in = _built_in(file, found.names[name])
            own |= {slot: entry for slot, entry in built_in.items() if slot not in of_profile} | given[name].values
        for slot, entry in (given[""].values | own).items():
            if slot in locks and _setting(slot, entry) != _setting(slot, earlier.get(slot)):
                problems.append(_against_lock(file, slot, entry, locks[slot]))
        if len(order) == 2 and not found.statements[order[1]]:  # A built-in profile is not the choice of this file.
            for slot, lock in given[""].locks.items():
                if slot in own and _setting(slot, own[slot]) != _setting(slot, plain.get(slot)):
                    message = f"locks {slot.name}, which the profile {profile} would change. Leave one of them out."
                    problems.append(Problem(file, int(lock.rpartition(":")[2]), message))
        of_profile |= own
        for name in order:
            if name:
                profile_rules += given[name].rules
            else:
                plain_rules += given[name].rules
            locks |= given[name].locks

    locations = tuple(f"{file}:" for file in read)
    chosen = plain | of_profile
    loaded = [source for slot in registry.slots() for source in slot.sources() if source.origin == "file"]
    for source in [source for source in loaded if source.locked_at and not source.locked_at.startswith(locations)]:
        entry = chosen.pop(source.slot, None)  # An earlier load holds it.
        locks.pop(source.slot, None)
        if entry and source.slot.parse(*entry) != source.setting():
            problems.append(_against_lock(entry[1].rpartition(":")[0], source.slot, entry, str(source.locked_at)))
    if problems:
        raise FileError(*problems)

    stale = [source.slot for source in loaded if str(source.locked_at or source.where).startswith(locations)]
    if plain_rules or profile_rules or "knobs.core.rules" in sys.modules or environ.getenv("KNOBS_KERNELS"):
        from knobs.core import rules

        rules.set_from_files(plain_rules + profile_rules, locations)
    blocks.set_from_files(dict.fromkeys(stale) | chosen, locks)
    return [file for file in files if not any(read[file].statements.values())]


def _setting(slot: Slot, entry: tuple[str, str] | None) -> Any:
    """Return the setting in a file's text and location, or for `None` the knob's default."""
    return slot.parse(*entry) if entry else slot.default().setting()


def _against_lock(file: str, slot: Slot, entry: tuple[str, str] | None, lock: str) -> Problem:
    """Build the problem of a value that contradicts a lock."""
    line = entry[1].rpartition(":")[2] if entry else ""
    return Problem(file, int(line) if line.isdigit() else 0, f"{slot.name} is locked at {lock}. Remove one of the two.")


class _Section(NamedTuple):
    """The settings of one profile, or of the file outside its profiles."""

    values: _Chosen
    rules: list[Rule]
    locks: dict[Slot, str]


def _section(file: str, statements: list[Statement], problems: list[Problem], **how: bool) -> _Section:
    """Sort one profile's statements into values, rules and locks, and check them."""
    usual = []
    by_pattern: dict[object, list[Statement]] = {}
    locks = {}
    for statement in statements:
        path, data, line = statement
        if len(path) == 1 and fold(path[0]) == "locked" and not isinstance(data, dict):
            names = data if isinstance(data, list) else [part for part in str(data).split(",") if part.strip()]
            for name in names:
                try:
                    locks[_lockable(name, f"{file}:{line}")] = f"{file}:{line}"
                except KnobError as error:
                    problems.append(Problem(file, line, f"locked: {error}"))
                    texts.give_up_if_hopeless(file, problems)
        elif not profiles.is_rule(path):
            usual.append(statement)
        elif len(path) > 2:
            by_pattern.setdefault(path[1], []).append(statement._replace(path=path[2:]))
        elif data != {}:
            problems.append(
                Problem(file, line, 'settings for some kernels go in a table such as [kernels."attn_*".runtime].')
            )
    found = []
    for pattern, own in by_pattern.items():
        from knobs.core.rules import make

        for slot, entry in _checked(file, own, problems, **how).items():
            text, where = entry or ("", f"{file}:{own[0].line}")
            line = int(where.rpartition(":")[2])
            try:
                write = Write(None, where, os.fsencode(text), environ.propagating())
                found.append((line, make(pattern, slot, "file", write)))
            except KnobError as error:
                problems.append(Problem(file, line, str(error)))
    rules = [rule for _, rule in sorted(found, key=lambda each: each[0])]
    return _Section(_checked(file, usual, problems, **how), rules, locks)


def _lockable(name: object, where: str) -> Slot:
    """Return the slot that an item of `locked` names."""
    namespace, dot, knob = str(name).strip().partition(".")
    slot = _slot((namespace, knob), None, where) if dot else registry.find(namespace.upper())
    if slot is None or not slot.knob.key:
        raise KnobError(f"{name} holds a function, which a file cannot lock. Leave it out.")
    return slot


def _built_in(file: str, profile: str) -> _Chosen:
    """Return the values of the built-in profile of this name, if there is one."""
    where = f"{file}: {profile}" if file == _NO_FILE else f"{file}: {_NO_FILE} {profile}"
    return {registry.find(knob): (str(int(on)), where) for knob, on in profiles.BUILT_IN.get(profile, {}).items()}


def _checked(file: str, statements: list[Statement], problems: list[Problem], *, strict: bool, in_use: bool) -> _Chosen:
    """Return the valid values among the statements of one profile. The others are added to `problems`."""
    chosen: _Chosen = {}
    folder = os.path.dirname(file) if statements and os.path.isfile(file) else os.curdir  # a pipe lies in no folder
    for slot, (data, line) in _by_knob(file, statements, problems, strict).items():
        if not in_use and slot.knob.kind in ("tool", "class"):
            continue
        if _is_masked(slot, data):
            warn(f"{file}:{line}: {slot.name} is masked in this file, so it is left out. Set {slot.knob.key}.")
            continue
        try:
            text = values.to_text(slot, data, folder, "this file")
            if text is not None:
                slot.parse(text, "this file")
            chosen[slot] = None if text is None else (text, f"{file}:{line}")
        except KnobError as error:
            problems.append(Problem(file, line, str(error)))
        except RecursionError:
            raise texts.too_deep(file, line) from None
    return chosen


def _is_masked(slot: Slot, data: object) -> bool:
    """Whether the data is a secret, or a URL with a password, as `knobs show` masks it."""
    if slot.knob.secret:
        return data == MASK
    return MASK in str(data) and "://" in str(data)


def profile_names(file: str | None) -> list[str]:
    """Return the names of the built-in profiles, and of as many of the file's as can be read."""
    try:
        return list(Profiles(file or _NO_FILE, _read(file, []) if file else (), []).names.values())
    except KnobError:
        return list(profiles.BUILT_IN)


def format_of(file: str, text: str) -> str:
    """Return "toml", "json" or "env". No `.env` file starts with a brace."""
    if file.lower().endswith(".toml"):
        return "toml"
    return "json" if file.lower().endswith(".json") or text.lstrip().startswith("{") else "env"


def _read(file: str, problems: list[Problem]) -> list[Statement]:
    """Read a settings file of any format into statements. Faults in single lines are added to `problems`."""
    text = texts.read_text(file)
    readers = {"toml": _read_toml, "json": json.read, "env": _read_dotenv}
    return readers[format_of(file, text)](file, text, problems)


def _read_toml(file: str, text: str, problems: list[Problem]) -> list[Statement]:
    """Return the statements under `[tool.knobs]` if the file has any, or else those of the whole file.

    A `pyproject.toml` without that table raises `FileError`.
    """
    from knobs.sources import toml

    earlier = len(problems)
    statements = toml.read(file, text, problems, toml.PYPROJECT_TABLE)
    if statements or problems[earlier:]:
        knobs = {fold(slot.name) for slot in registry.slots()}
        for path, line in toml.paths(file, text):
            name = ".".join(map(fold, path[2:] if fold(path[0]) == "profiles" else path))
            if name in knobs:
                fix = f"Start its table's name with tool.knobs, as in [tool.knobs.{name.partition('.')[0]}]."
                problems.append(Problem(file, line, f"{name} stands outside [tool.knobs]. {fix}"))
        return statements
    if os.path.basename(file).lower() == "pyproject.toml":
        raise FileError(Problem(file, 0, "has no [tool.knobs] table. Add one, such as [tool.knobs.cache]."))
    return toml.read(file, text, problems)


def _read_dotenv(file: str, text: str, problems: list[Problem]) -> list[Statement]:
    """Return a statement for each knob that a `.env` file sets, by any of its names. The last line wins."""
    from knobs.sources import dotenv

    registry.discover()
    names: dict[str, list[Slot]] = {}
    for slot in registry.slots():
        for spelling in (slot.name, slot.knob.key, slot.knob.file_key, *slot.knob.old_keys):
            names.setdefault(fold(spelling), []).append(slot)
    statements = []
    lines = dotenv.read(file, text, problems, lambda name: bool(name) and fold(name) in names)
    for (name,), value, line in _with_secrets(file, lines, problems):
        for slot in names[fold(name)]:
            if slot.knob.renamed and fold(name) in map(fold, slot.knob.old_keys):
                warn(f"{file}:{line}: {name} has been renamed: set {slot.knob.key} instead.", FutureWarning)
            statements.append(Statement(tuple(slot.name.split(".")), value, line))
    return list({statement.path: statement for statement in statements}.values())  # as in a shell, the last counts


def _with_secrets(file: str, lines: list[Statement], problems: list[Problem]) -> list[Statement]:
    """Return the lines with each secret's `NAME` and `NAME_FILE` replaced by one `NAME` that holds the secret.

    The rules are those that hold for the environment.
    """
    for slot in [slot for slot in registry.slots() if slot.knob.file_key]:
        knob = slot.knob
        variables = {fold(knob.key): knob.key, fold(knob.file_key): knob.file_key}
        own = {variables[fold(line.path[0])]: line for line in lines if fold(line.path[0]) in variables}
        if not own:
            continue
        given = {name: str(line.value).encode(errors="surrogateescape") for name, line in own.items()}
        folder = os.path.dirname(file) if os.path.isfile(file) else ""  # a pipe lies in no folder
        write = secret_sources.given(knob, slot.name, given.get(knob.key), given.get(knob.file_key), folder=folder)
        lines = [line for line in lines if fold(line.path[0]) not in variables]
        number = max(line.line for line in own.values())
        if isinstance(write, FaultyWrite):
            problems.append(Problem(file, number, write.fault))
        else:
            secret = write.text.decode(errors="surrogateescape") if write and write.text else ""
            lines.append(Statement((knob.key,), secret, number))
    return lines


def _by_knob(file: str, statements: Iterable[Statement], problems: list[Problem], strict: bool) -> dict[Slot, _Given]:
    """Return each knob's data. A model or a dict may be spread over the lines of a table of its own."""
    found: dict[Slot, _Given] = {}
    trees: dict[Slot, dict[Any, Any]] = {}
    unknown = set()
    for path, data, line in statements:
        texts.give_up_if_hopeless(file, problems)
        if path[0] in unknown:
            continue
        try:
            slot = _slot(path, data, f"{file}:{line}")
        except KnobError as error:
            if isinstance(error, _UnknownNamespace) and not strict:
                warn(f"{file}:{line}: [{path[0]}] is passed over: no installed package declares that namespace.")
            else:
                problems.append(Problem(file, line, str(error)))
            if len(path) == 1 or _known_name(path[0], registry.by_name()) is None:
                unknown.add(path[0])
            continue
        if slot is None:
            continue
        first = found.setdefault(slot, _Given(data, line))
        tree = trees.setdefault(slot, {})
        if not _put_nested(tree, ("value", *path[2:]), data):
            message = f"{slot.name} already has another value, from line {first.line}. Remove one of them."
            problems.append(Problem(file, line, message))
    return {slot: _Given(_with_lists(trees[slot]["value"]), first.line) for slot, first in found.items()}


def _known_name(name: object, known: Collection[str]) -> str | None:
    """Return the member of `known` that `name` spells, whatever its letter case and dashes."""
    return str(name) if name in known else next((each for each in known if fold(each) == fold(name)), None)


def _slot(path: tuple[str | int, ...], data: Any, where: str) -> Slot | None:
    """Return the slot that a path names; `None` for the header of a namespace's table."""
    if _known_name(path[0], registry.by_name()) is None:
        registry.discover()
    name = _known_name(path[0], registry.by_name())
    if len(path) == 1 and data != {}:
        homes = [s.name for s in registry.slots() if fold(path[0]) in (s.knob.name, fold(s.knob.key) or None)]
        table, _, knob = (homes[0] if homes else "cache.dir").partition(".")
        raise KnobNameError(f"{path[0]} stands outside a namespace's table. Write it like `{knob}` under [{table}].")
    if name is None:
        hint = did_you_mean(str(path[0]), [*registry.by_name(), "profiles", "kernels"])
        if hint:
            raise KnobNameError(f"there is no namespace {path[0]!r}. {hint}")
        raise _UnknownNamespace(f"there is no namespace {path[0]!r}. Register it first, or by an entry point.")
    holder = registry.by_name()[name]
    if len(path) == 1:
        return None
    if isinstance(path[1], int):
        raise KnobNameError(f"{name} is one table, not a list of them. Write [{name}].")
    spellings = registry.spellings(holder)
    knob = _known_name(path[1], spellings) or path[1]
    slot = spellings.get(knob) or registry.find(f"{name}.{knob}")
    if knob != slot.knob.name and slot.knob.releases is None:
        warn(f"{where}: {name}.{knob} has been renamed: use {slot.name}.", FutureWarning)
    return slot


def _put_nested(tree: dict[Any, Any], path: tuple[str | int, ...], data: Any) -> bool:
    """Put data into nested dicts. Return false if something else is there already."""
    for part in path[:-1]:
        tree = tree.setdefault(part, {})
        if not isinstance(tree, dict):
            return False
    present = tree.setdefault(path[-1], data)
    return bool(present is data or present == data or (data == {} and isinstance(present, dict)))


def _with_lists(data: Any) -> Any:
    """Return the data with each `[[array]]` as a list. `_put_nested` stored its items under their indexes."""
    if not isinstance(data, dict):
        return data
    items = {key: _with_lists(item) for key, item in data.items()}
    return list(items.values()) if items and all(isinstance(key, int) for key in items) else items

"""The pytest plugin. A test that does not use it changes nothing, and neither Triton nor torch is imported."""

from __future__ import annotations

import itertools
import os
import sys
import warnings
import weakref
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest

import knobs
from knobs.core import handoff, registry, state
from knobs.core.printable import has_password
from knobs.core.slots import Slot
from knobs.testing import Compiles, count_compiles

_Snapshot = dict[Slot, list[tuple[str, Any]]]


class _Load(NamedTuple):
    """The file that was read, the namespaces that were known then, and the warnings."""

    file: Path
    namespaces: set[str]
    warnings: list[str]


_first_loads: weakref.WeakKeyDictionary[pytest.Config, _Load] = weakref.WeakKeyDictionary()


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "Fail a test that leaves a knob changed."
    parser.getgroup("knobs").addoption("--knobs-leaks", action="store_true", help=about)
    pretending = "Pretend to have this GPU, such as h100. Kernels are compiled for it, and run on the CPU."
    parser.getgroup("knobs").addoption("--knobs-pretend", metavar="CARD", help=pretending)
    parser.addini("knobs_leaks", about, type="bool", default=False)
    parser.addini("knobs_leaks_ignore", "The knobs that a test may leave changed.", type="args", default=[])
    parser.addini("knobs_file", "A settings file: the tests run as under `knobs run --file`.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Obey `knobs_file` and `--knobs-pretend` before a conftest.py can import Triton, or ask torch for a GPU."""
    _obey_the_file(early_config)
    _pretend(early_config, early_config.known_args_namespace.knobs_pretend)


def _pretend(config: pytest.Config, name: str | None) -> None:
    """Begin to pretend the named card, or else that of `runtime.pretend`, unless that has begun already."""
    if name is None:
        name = knobs.runtime.pretend or None
    if name is None or config.pluginmanager.has_plugin("knobs-pretend"):
        return
    from knobs.testing.pretending import Pretending

    try:
        config.pluginmanager.register(Pretending(config, name), "knobs-pretend")
    except knobs.KnobError as error:
        raise pytest.UsageError(f"--knobs-pretend: {error}") from None


def _obey_the_file(early_config: pytest.Config) -> None:
    """Load the file in `knobs_file`, if any, and install knobs. One that a parent has loaded is not read again."""
    name = early_config.getini("knobs_file")
    if not name:
        return
    folder = early_config.inipath.parent if early_config.inipath else early_config.rootpath
    file = folder / os.path.expanduser(name)
    locations = [location for _, location in handoff.shown.values()]
    locations += [location for _, location, _ in handoff.locks.values()]
    inherited = {os.path.realpath(location.rpartition(":")[0]) for location in locations}
    if os.path.realpath(file) not in inherited:  # A second load would undo the parent's profile.
        _first_loads[early_config] = _load(file)
    knobs.install()


def _load(file: Path) -> _Load:
    """Apply a settings file, and return its warnings for later. A fault is a usage error of pytest's."""
    from knobs.sources.files import apply

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            apply([file], None, strict=False)
        except knobs.KnobError as error:
            raise pytest.UsageError(f"knobs_file: {error}") from None
    return _Load(file, set(registry.by_name()), [str(each.message) for each in caught])


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker, and print the settings file's warnings.

    The file is loaded again if a conftest.py has registered a namespace since.
    """
    _pretend(config, config.getoption("knobs_pretend"))  # A conftest.py may have loaded this plugin.
    config.addinivalue_line(
        "markers", "knobs(values, ...): set knobs for the test, as {'runtime.debug': True}; it runs once for each dict."
    )
    load = _first_loads.pop(config, None)
    if load:
        if load.namespaces != set(registry.by_name()):  # A conftest.py has registered one, which the file may set.
            load = _load(load.file)
        for message in load.warnings:
            print(f"knobs: warning: {message}", file=sys.stderr)


def _alternatives(mark: pytest.Mark) -> tuple[Mapping[str, Any], ...]:
    """Return the dicts of a `knobs` marker. Fail the test if the marker has anything else."""
    if mark.kwargs or not mark.args or not all(isinstance(values, Mapping) for values in mark.args):
        pytest.fail("The knobs marker takes dicts: @pytest.mark.knobs({'runtime.debug': True}).", pytrace=False)
    return mark.args


def _label(values: Mapping[str, Any], index: int) -> str:
    """Return a test's id for one dict. It holds no secret, and nothing that differs between xdist's workers."""
    labels = []
    for name, value in values.items():
        try:
            plain = isinstance(value, str | int | float | None) and not registry.find(name).knob.secret
        except knobs.KnobError:
            plain = False  # its namespace may be registered later, by a fixture
        labels.append(f"{name}={value}" if plain and not has_password(value) else f"{name}{index}")
    return ",".join(labels) or "unchanged"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a test once for each combination of the dicts in its `knobs` markers."""
    marks = [mark for mark in metafunc.definition.iter_markers("knobs") if len(mark.args) > 1]
    if marks:
        cases = list(itertools.product(*(enumerate(_alternatives(mark)) for mark in marks)))
        choices = [{id(mark): values for mark, (_, values) in zip(marks, case, strict=True)} for case in cases]
        labels = ["-".join(_label(values, index) for index, values in case) for case in cases]
        metafunc.parametrize("_knobs_marker", choices, ids=labels, indirect=True)


def _what_is_set(slot: Slot) -> list[tuple[str, Any]]:
    """Return the origin and the value or text of each source of a knob, and the hooks in its chain."""
    found: list[tuple[str, Any]] = []
    for source in slot.sources():
        value: Any = source.setting() if source.written else source.text()
        found.append((source.origin, list(value.calls) if hasattr(value, "calls") else value))
    calls = slot.default().setting().calls if slot.knob.kind == "hook chain" else ()
    if calls:
        found.append(("hooks", list(calls)))
    return found


def _snapshot() -> _Snapshot:
    """Return what is set of every knob, for `_changes`. This runs no tool and imports no class."""
    state.using()  # so that a write to `triton.knobs` is seen too
    return {slot: _what_is_set(slot) for slot in registry.slots()}


def _changes(before: _Snapshot, ignored: Container[str]) -> list[str]:
    """Return one phrase for each knob that is not set as it was."""
    from knobs.sources import report

    phrases = []
    for slot in registry.slots():
        # A namespace that the test registered has no earlier state: only what the test assigned counts.
        earlier = before.get(slot, [source for source in _what_is_set(slot) if source[0] in ("env", "file")])
        if slot.name not in ignored and _what_is_set(slot) != earlier:
            now = report.current(slot)
            value = now.error or report.as_text(slot.knob, now.value) or "unset"
            location = "" if now.origin == "default" else f" ({now.origin}, {now.where})"
            phrases.append(f"{slot.name} changed: it is now {value}{location}")
    return phrases


@pytest.fixture(autouse=True)
def _knobs_leaks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fail a test that leaves a knob changed, if that is asked for.

    This starts after the fixtures of wider scope and ends after the test's own, so neither is taken for a leak.
    """
    config = request.config
    if not (config.getoption("knobs_leaks") or config.getini("knobs_leaks")):
        yield
        return
    ignored = {registry.find(name).name for name in config.getini("knobs_leaks_ignore")}
    before = _snapshot()
    yield
    changes = _changes(before, ignored)
    if changes:
        fix = "Use the restore_knobs fixture, the knobs marker or a scope."
        pytest.fail("\n".join([*(f"{request.node.nodeid} left {change}" for change in changes), fix]), pytrace=False)


@pytest.fixture(autouse=True)
def _knobs_marker(request: pytest.FixtureRequest, _knobs_leaks: None) -> Iterator[None]:
    """Run the test in a scope with the values of its `knobs` markers."""
    marks = list(request.node.iter_markers("knobs"))
    if not marks:
        yield
        return
    of_case = [mark for mark in getattr(getattr(request.node, "callspec", None), "marks", ()) if mark.name == "knobs"]
    values: dict[str, Any] = {}
    for mark in (*reversed(marks), *of_case):  # the nearest wins
        chosen, *others = _alternatives(mark)
        chosen = getattr(request, "param", {}).get(id(mark), chosen)
        if others and id(mark) not in getattr(request, "param", {}):
            pytest.fail("Here the knobs marker takes one dict: only a test function can run for each.", pytrace=False)
        values.update({registry.find(name).name: value for name, value in chosen.items()})
    with knobs.scope(values):
        yield


@pytest.fixture
def restore_knobs() -> Iterator[ModuleType]:
    """The `knobs` module. Every change to a knob, a hook or a knob's variable is undone after the test."""
    propagating = knobs.propagate_env
    with knobs.scope():
        yield knobs
    knobs.propagate_env = propagating


@pytest.fixture
def fresh_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """An empty cache folder. No layer, remote tier or kernel in memory answers in its place."""
    from knobs.backends.bridge.triton.launch.memory import forget_kernels

    folder = tmp_path_factory.mktemp("triton-cache")
    elsewhere = dict.fromkeys(("cache.remote", "cache.remote_manager_class", "redis.url", "autotuning.dir"))
    with knobs.scope({"cache.dir": folder, "cache.layers": [], **elsewhere}):
        forget_kernels()
        yield folder


@pytest.fixture
def compile_counter() -> Iterator[Compiles]:
    """The compiles since the test began: `.count`, and the names in `.kernels`."""
    with count_compiles() as compiles:
        yield compiles

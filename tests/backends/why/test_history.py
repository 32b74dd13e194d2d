import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache.local.cache_folders import state_dir
from knobs.backends.why import churn, history
from knobs.backends.why.changes import Change
from knobs.backends.why.ingredients import Ingredients


def event(number=0, kernel="step", change=("constant", "N"), **tables):
    empty = {field: {} for field in Ingredients._fields[2:]}
    changes = [Change(change[0], "text", change[1])]
    return history.Event(
        kernel, str(number), 1.0, 0.5, "compiled", "earlier", changes, Ingredients(kernel, "m", **empty | tables)
    )


def test_it_is_bounded_and_keeps_the_newest(monkeypatch):
    monkeypatch.setattr(history, "FILE_SIZE", 20_000)
    for number in range(500):
        history.append(event(number))
    keys = [int(each.key) for each in history.events()]
    assert len(keys) > 40 and keys == list(range(499, 499 - len(keys), -1))
    assert sum(path.stat().st_size for path in Path(state_dir(), "why").iterdir()) < 42_000


def test_writers_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(history.append, [event(number, kernel=f"k{number % 2}") for number in range(200)]))
    assert {int(each.key) for each in history.events("k1")} == set(range(1, 200, 2))
    assert list(history.events("k")) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:-9],
        lambda line: line.replace(b'"version": 1', b'"version": 2'),
        lambda line: line.replace(b'"time": 1.0', b'"time": NaN'),
        lambda line: line.replace(b'"hints": {}', b'"hints": {"x": 3}'),
        lambda line: line[:30] + b"\xff" + b"[" * 100_000,
    ],
)
def test_a_damaged_or_newer_line_is_passed_over(damage):
    history.append(event(0))
    (path,) = Path(state_dir(), "why").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    history.append(event(1))
    assert list(history.events()) == [event(1)]


def test_an_unusable_folder_stops_nothing():
    knobs.cache.dir = os.devnull
    history.append(event())
    assert list(history.events()) == []


def test_churn_names_the_constant():
    (found,) = churn.find(event(n, constants={"N": str(n), "BLOCK": "64"}) for n in range(200))
    assert found[:6] == ("step", "constant", "N", 200, 100.0, "N is a constexpr and took 200 values")
    assert found.advice.startswith("Make N an ordinary argument")


@pytest.mark.parametrize("value", [lambda n: 1 << n % 14, lambda n: n % 5], ids=["block sizes", "candidates"])
def test_a_few_values_are_no_churn(value):
    assert churn.find(event(n, constants={"N": str(value(n))}) for n in range(40)) == []


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (("specialisation", "sizes[1]"), "do_not_specialize=['sizes']"),
        (("evicted", None), "cache.max_size"),
        (("forced", "compilation.dump_ir"), "Unset compilation.dump_ir"),
    ],
)
def test_other_churn(change, advice):
    events = [event(n, change=change) for n in range(churn.THRESHOLD)]
    (found,) = churn.find(events)
    assert advice in found.advice and churn.find(events[1:]) == []


def test_a_file_of_junk_is_given_up(monkeypatch):
    history.append(event())
    (path,) = Path(state_dir(), "why").iterdir()
    line = path.read_bytes()
    path.write_bytes(line + b"\n{" * 20_000)
    assert list(history.events()) == []
    path.write_bytes(line + b"\n{" * 20 + line[:-1] + b" " * (1 << 20) + b"}")
    assert list(history.events()) == [event()]

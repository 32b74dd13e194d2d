"""The files: their place and format, saving and loading by hand, faults, and writers at once."""

import collections
import contextlib
import dataclasses
import errno
import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.results import document, merging, naming, session, store
from knobs.backends.autotune.results.model import Address, Configuration, Kernel, Result, Timings
from knobs.backends.disk import files
from tests import kernels, process_state
from tests.backends.autotune.kernels import Tuned, made_up
from tests.support import run_python


def names_beside(path):
    return sorted(os.listdir(Path(path).parent))


@contextlib.contextmanager
def locked(path):
    with open(Path(path).with_name(f".{Path(path).name}.lock"), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def test_path(tmp_path, compiled):
    file = Path(autotune.path())
    assert (file.name, file.parent.parent) == ("autotune_configs.json", tmp_path / "store")
    assert file.parent.is_dir() and not file.exists()
    os.environ["HOME"], home = str(tmp_path), os.environ["HOME"]
    try:
        knobs.autotuning.dir = "~/tuned"
        assert Path(autotune.path()) == tmp_path / "tuned" / file.parent.name / file.name
    finally:
        os.environ["HOME"] = home
    knobs.autotuning.dir = None
    assert Path(autotune.path()) == compiled / "autotune" / file.parent.name / file.name


def test_a_tag_is_only_text(tmp_path):
    knobs.autotuning.tag = '../../x\n"é'
    assert Path(autotune.path()).parent.parent == tmp_path / "store"


def test_path_without_a_device(monkeypatch):
    from triton.runtime import driver

    def none(_):
        raise RuntimeError("0 active drivers")

    monkeypatch.setattr(type(driver.active), "get_current_target", none)
    with pytest.raises(knobs.KnobError, match=r"finds no device \(0 active drivers\).*runtime.backend"):
        autotune.path()


@pytest.mark.parametrize("place", ["store", "path", "elsewhere"])
def test_save_and_load_by_hand_with_the_cache_off(place, tmp_path):
    where = {"store": [], "path": [autotune.path()], "elsewhere": [tmp_path / "new" / "saved.json"]}[place]
    Tuned(32)()
    assert autotune.save(*where) == 1
    process_state.forget_tuning()
    picked, fresh = Tuned(64), Tuned(16)
    assert picked() == 64
    assert autotune.load(*where) == 1
    assert (picked(), fresh(), fresh.timed) == (32, 32, [])


def test_save_covers_every_configuration_and_load_keeps_them_apart(tmp_path):
    for tag, favourite in (("a", 16), ("b", 64)):
        with knobs.autotuning.scope(tag=tag):
            Tuned(favourite)()
    assert autotune.save(tmp_path / "saved.json") == 2
    process_state.forget_tuning()
    with pytest.warns(knobs.KnobWarning, match="None of.*autotuning.tag 'a', not ''"):
        assert autotune.load(tmp_path / "saved.json") == 0
    with knobs.autotuning.scope(tag="b"):
        assert Tuned(32)() == 64
    assert Tuned(32)() == 32


def test_an_empty_store_loads_and_a_missing_file_does_not(tmp_path):
    assert autotune.load() == autotune.load(autotune.path()) == 0
    with pytest.raises(knobs.KnobError, match=r"nowhere\.json: No such file"):
        autotune.load(tmp_path / "nowhere.json")
    assert autotune.save(tmp_path / "none.json") == autotune.load(tmp_path / "none.json") == 0


@pytest.mark.parametrize("call", [autotune.save, autotune.load])
def test_bad_paths(call, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (3, "", "a\0b", tmp_path, tmp_path / "pipe", tmp_path / "pipe" / "below"):
        with pytest.raises(knobs.KnobError):
            call(path)


@pytest.mark.parametrize("damage", [b"", b'{"format": "triton-kn', b"\0" * 99, b"\xff\xfe\xfd", b"[]", b"[" * 10**5])
def test_a_damaged_store_is_a_miss_and_is_mended(caching, damage):
    file = Path(autotune.path())
    file.write_bytes(damage)
    with pytest.warns(knobs.KnobWarning, match="Ignoring the autotune results") as caught:
        assert autotune.load(file) == 0
        assert Tuned(32)() == 32
    assert len(caught) == 1 and Tuned(16)() == 32
    assert not damage or file.with_suffix(".json.damaged").read_bytes() == damage


def test_a_newer_store_is_neither_used_nor_overwritten(caching):
    file = Path(autotune.path())
    file.write_text(text := json.dumps({"format": document.FORMAT, "version": 2}))
    with pytest.warns(knobs.KnobWarning, match="version 2.*Upgrade"):
        assert Tuned(32)() == 32
    for call in (autotune.save, lambda: autotune.save(file)):
        with pytest.raises(knobs.KnobError, match=r"version 2.*Upgrade"):
            call()
    assert file.read_text() == text and names_beside(file) == [file.name]


def test_save_does_not_overwrite_a_file_of_another_kind(tmp_path):
    (file := tmp_path / "config.json").write_text('{"layers": 12}')
    with pytest.raises(knobs.KnobError, match=r"config\.json: it does not hold autotune results"):
        autotune.save(file)
    assert file.read_text() == '{"layers": 12}'


def test_save_keeps_a_link_and_a_mode(tmp_path):
    (real := tmp_path / "real.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(real)
    session.known |= made_up(1)
    autotune.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and merging.read(real) == made_up(1)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(caching, monkeypatch, call):
    kernel = Tuned()
    kernel(96)
    before = Path(autotune.path()).read_text()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, call, full)
    with pytest.warns(knobs.KnobWarning, match="No space left.*autotuning.dir"):
        assert kernel(112) == 32
    with pytest.raises(knobs.KnobError, match="No space left"):
        autotune.save()
    assert Path(autotune.path()).read_text() == before and names_beside(autotune.path()) == ["autotune_configs.json"]
    monkeypatch.undo()
    assert autotune.save() == len(store.everything()) == 2


def test_an_unusable_folder_does_not_stop_the_job(caching, tmp_path):
    (tmp_path / "store").touch()
    with pytest.warns(knobs.KnobWarning, match="Not a directory.*autotuning.dir") as caught:
        assert Tuned()(96) == Tuned()(112) == 32
    assert len(caught) == 1
    with pytest.raises(knobs.KnobError, match=r"autotuning\.dir"):
        autotune.path()


def test_a_layer_serves_results_and_is_not_written_to(caching, tmp_path):
    with knobs.autotuning.scope(dir=tmp_path / "image" / "autotune"):
        Tuned(32)()
        before = Path(file := autotune.path()).read_text()
    knobs.cache.layers = [tmp_path / "image"]
    kernel = Tuned(64)
    assert (kernel(96), kernel(112), autotune.load()) == (32, 64, 2)
    assert Path(file).read_text() == before


@pytest.mark.parametrize("setup", ["", "knobs.cache.lock_timeout = 0", "fcntl.flock = refuse"])
def test_writers_at_once_lose_nothing(tmp_path, setup):
    (tmp_path / "one.json").write_text(document.dumps(made_up(0)))
    code = f"""
        import errno, fcntl, os, threading, knobs
        from knobs.backends.autotune.results import merging

        def refuse(*_):
            raise OSError(errno.ENOLCK, "No locks available")

        {setup}
        ((address, result),) = merging.read("one.json").items()

        def write(writer):
            for number in range(5):
                merging.merge("all.json", {{address._replace(key=f"{{os.getpid()}} {{writer}} {{number}}"): result}})

        for _ in range(4):
            if os.fork() == 0:
                threads = [threading.Thread(target=write, args=(writer,)) for writer in range(2)]
                [thread.start() for thread in threads], [thread.join() for thread in threads]
                os._exit(0)
        for _ in range(4):
            os.wait()
    """
    assert run_python(code, cwd=tmp_path).stderr == ""
    assert len(merging.read(tmp_path / "all.json")) == 40
    merging.merge(tmp_path / "all.json", {})
    assert len(document.loads((tmp_path / "all.json").read_text())) == 40
    assert names_beside(tmp_path / "all.json") == ["all.json", "one.json"]


def test_a_held_lock_loses_nothing(caching):
    knobs.cache.lock_timeout = 0.01
    with locked(file := autotune.path()):
        assert Tuned(32)(96) == Tuned(16)(96) == 32
        with pytest.warns(knobs.KnobWarning, match="holds the lock"):
            autotune.save(file)
    Tuned(32)(112)
    assert names_beside(file) == ["autotune_configs.json"] and len(document.loads(Path(file).read_text())) == 2


def test_nothing_waits_on_a_lock_at_exit(tmp_path):
    (tmp_path / "one.json").write_text(document.dumps(made_up(0)))
    code = """
        import atexit, time
        from knobs.backends import autotune
        from knobs.backends.autotune.results import merging, session
        session.known |= merging.read("one.json")
        time.sleep = lambda _: print("waited")
        atexit.register(autotune.save, "all.json")
    """
    with locked(tmp_path / "all.json"):
        assert run_python(code, cwd=tmp_path).stdout == ""
    assert merging.read(tmp_path / "all.json") == made_up(0)


def test_what_a_killed_writer_left_is_cleaned(tmp_path):
    code = """
        import os
        from knobs.backends.disk import files
        with files.replacing("all.json", "."):
            os._exit(0)
    """
    run_python(code, cwd=tmp_path)
    (left,) = names_beside(tmp_path / "all.json")
    kept = [files.unique_name(), f"{left}.txt"]  # of a writer that lives, and of the user
    for name in kept:
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    merging.merge(tmp_path / "all.json", made_up(0))
    assert names_beside(tmp_path / "all.json") == sorted([*kept, "all.json"])


@st.composite
def results(draw):
    text = st.text('a"\\\n, é\0\U0001f600', max_size=4)
    candidates = tuple(sorted(draw(st.sets(text, min_size=1, max_size=3))))
    kernel = Kernel(draw(text), draw(text), tuple(draw(st.lists(text, max_size=2))), candidates)
    timing = st.lists(st.floats(0, 1e9), min_size=1, max_size=3).map(tuple)
    winner = draw(st.integers(0, len(candidates) - 1))
    timings = Timings([draw(timing if place == winner else st.none() | timing) for place in range(len(candidates))])
    return Address(Configuration(draw(text), "3.9", "k", draw(text)), kernel, draw(text)), Result(winner, timings)


@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(st.lists(results(), max_size=4).map(dict))
def test_any_results_survive_the_format(some):
    assert document.loads(document.dumps(some)) == some
    assert all(Timings(list(result.timings)) == result.timings for result in some.values())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_read(encoding):
    text = json.dumps(json.loads(document.dumps(made_up(1))), indent="\t", sort_keys=True).replace("\n", "\r\n")
    assert document.loads(text.encode(encoding)) == made_up(1)


def test_no_wrong_value_anywhere_gets_past_the_reader_as_another_error():
    def places(node):
        for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
            yield node, key, child
            if isinstance(child, dict | list):
                yield from places(child)

    top, refused = json.loads(document.dumps(made_up(1))), 0
    for holder, key, value in places(top):
        for wrong in (None, "x", -1, 10**400, float("nan"), [], [[]], {"a": 1}):
            holder[key] = wrong
            try:
                for address, result in document.loads(json.dumps(top)).items():
                    assert result.timings.ran(result.winner) and document.dumps({address: result})
                    result.lead()
            except knobs.KnobError:
                refused += 1
        holder[key] = value
    assert refused > 150


def test_too_many_values_are_refused_before_they_are_parsed_or_written(tmp_path, monkeypatch):
    (file := tmp_path / "large.json").write_bytes(b"[" + b"[]," * 5_000_000 + b"[]]")
    with pytest.raises(knobs.KnobError, match=r"large\.json: it holds more than the limit of 8000000 values"):
        autotune.load(file)
    monkeypatch.setattr(document, "MAX_VALUES", 10)
    session.known |= made_up(1)
    with pytest.raises(knobs.KnobError, match="10 values"):
        autotune.save(tmp_path / "new.json")
    assert not (tmp_path / "new.json").exists()


def test_a_text_inside_an_object_of_the_key_is_stored_only_as_a_digest():
    settings = dataclasses.make_dataclass("Settings", ["rows", "api_key"], frozen=True)
    pair = collections.namedtuple("Pair", "rows api_key")
    names = [naming.name_key([kind(4, key), "relu"]) for kind in (settings, pair) for key in ("sesame", "swordfish")]
    assert len(set(names)) == 4 and all("'relu'" in name and "sesame" not in name for name in names)
    unquoted = type("Unquoted", (), {"__repr__": lambda self: "key=sesame"})
    assert "sesame" not in naming.name_key([settings(4, {"key": "sesame"}), unquoted()])


def test_a_password_in_a_candidate_is_stored_only_as_a_digest():
    configs = [triton.Config({"URL": f"redis://me:swordfish{n}@home", "KIND": "relu"}) for n in range(2)]
    kernel, _ = naming.name_kernel(kernels.add, [], configs)
    assert len({name.removesuffix(" #2") for name in kernel.candidates}) == 2
    assert all("KIND='relu'" in name and "swordfish" not in name for name in kernel.candidates)


@pytest.mark.parametrize(
    ("right", "slip"),
    [
        ('"winner": "BLOCK=32', '"winner": "BLOCK=33'),
        ('"timings"', '"timing"'),
        ('"winner": "', '"winner": '),
        ("]]", "]"),
    ],
)
def test_a_slip_in_one_result_costs_only_that_result(caching, right, slip):
    kernel = Tuned()
    kernel(96), kernel(112)
    file = Path(autotune.path())
    lines = file.read_text().splitlines()
    file.write_text("\n".join(line.replace(right, slip) if '"key": "96' in line else line for line in lines))
    process_state.forget_tuning()
    kernel = Tuned(64)
    with pytest.warns(knobs.KnobWarning, match="is passed over"):
        assert (kernel(112), kernel.timed) == (32, [])
    assert kernel(96) == 64 and len(store.everything()) == 2


def test_what_is_written_for_a_result_does_not_grow_with_the_store(monkeypatch):
    store.write({at: result for key in range(2000) for at, result in made_up(key).items()})
    written, dumps = [], document.dumps
    monkeypatch.setattr(document, "dumps", lambda results: written.append(len(results)) or dumps(results))
    for key in range(1990, 2100):
        store.keep(made_up(key, winner=1))
    (file,) = Path(store.root()).glob("*/autotune_configs.json")
    assert sum(written) < 110 * 8 and len(list(file.parent.glob(".*.pending"))) < 8
    assert sum(result.winner for result in store.everything().values()) == 110


def test_a_large_store_is_one_file_again_when_its_writers_have_gone():
    store.write({at: result for key in range(100) for at, result in made_up(key).items()})
    code = """
        import os
        from knobs.backends.autotune.results import store
        from tests.backends.autotune.kernels import made_up
        for key in range(20):
            store.keep(made_up(f"{os.environ['NAME']} {key}"))
        if os.environ["NAME"] == "killed":
            os._exit(0)
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: run_python(code, env={"NAME": name}), ["killed", "one", "two"]))
    assert len(store.everything()) == 160
    run_python(code, env={"NAME": "last"})
    (file,) = Path(store.root()).glob("*/autotune_configs.json")
    assert len(document.loads(file.read_bytes())) == 180 and not list(file.parent.glob(".*.pending"))


@pytest.mark.parametrize(
    "items", ["[]," * 3_900_000, "\n" * 50_000_000, "0," * 7_000_000], ids=["lists", "lines", "slips"]
)
def test_a_file_within_its_limit_that_does_not_fit_in_memory_is_refused_by_name(tmp_path, items):
    (tmp_path / "large.json").write_text(
        document.dumps(made_up(1)).replace('"results": [', f'"results": [{items},'[: -1 if items[-1] == "," else None])
    )
    code = """
        import resource, knobs
        from knobs.backends.autotune import manual
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (150 << 20),) * 2)
        try:
            manual.read_file("large.json")
        except knobs.KnobError as error:
            print(error)
    """
    assert "large.json" in run_python(code, cwd=tmp_path).stdout

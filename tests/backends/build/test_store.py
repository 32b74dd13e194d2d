"""What is in a module's key, and what happens when the cache lets us down."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import knobs
from knobs.backends.build import BuildError, build_for_backend, load_module, python, store
from knobs.core.errors import KnobWarning
from tests.backends.build.sources import CountingCompiler, module_source, script, static_library

USES_HEADER = module_source("N", prelude="#include <n.h>")
LOAD = "import sys; from knobs.backends.build import load_module; print(load_module('probe', sys.argv[1]).value())"


def define(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#define N {value}\n")


def load_in_child(source):
    return subprocess.Popen([sys.executable, "-c", LOAD, source], stdout=subprocess.PIPE, text=True)


def test_a_cold_build_runs_the_compiler_once_and_a_hit_starts_no_process(cc):
    assert load_module("probe", module_source("7"), flags=["-march=native"]).value() == 7
    assert len(cc.runs) == 1
    code = f"""
import sys
def refuse(event, arguments):
    assert event not in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec"), event
sys.addaudithook(refuse)
from knobs.backends.build import load_module
print(load_module("probe", {module_source("7")!r}, flags=["-march=native"]).value(), "triton" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "7 False\n"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("folder", ["plain", "a b#c$d:é", "back\\ slash"])
def test_a_changed_header_misses(tmp_path, compiler, folder):
    knobs.build.cc = compiler
    define(tmp_path / folder / "inner.h", 1)
    (tmp_path / folder / "n.h").write_text('#include "inner.h"\n')
    assert load_module("probe", USES_HEADER, include_dirs=[tmp_path / folder]).value() == 1
    define(tmp_path / folder / "inner.h", 2)
    assert load_module("probe", USES_HEADER, include_dirs=[tmp_path / folder]).value() == 2


def test_a_header_that_changes_back_finds_its_module(tmp_path, cc):
    for value in (1, 2, 3, 1, 2, 3):
        define(tmp_path / "include/n.h", value)
        assert load_module("probe", USES_HEADER, include_dirs=[tmp_path / "include"]).value() == value
    assert len(cc.runs) == 3


def test_a_change_that_keeps_size_and_time_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("knobs.core.digests.SETTLED_AFTER", 0)
    header = tmp_path / "include/n.h"
    for value in (1, 2):
        define(header, value)
        os.utime(header, (1, 1))
        assert load_module("probe", USES_HEADER, include_dirs=[header.parent]).value() == value


def test_a_touched_header_and_an_unrelated_file_hit(tmp_path, cc):
    for unrelated in ("one.txt", "two.h"):
        define(tmp_path / "include/n.h", 1)
        (tmp_path / "include" / unrelated).touch()
        load_module("probe", USES_HEADER, include_dirs=[tmp_path / "include"])
    assert len(cc.runs) == 1


@pytest.mark.parametrize("name", ["n.h", "sub/n.h"])
@pytest.mark.parametrize("exists", [True, False])
def test_a_new_header_that_hides_the_old_one_misses(tmp_path, name, exists):
    source, folders = module_source("N", prelude=f"#include <{name}>"), [tmp_path / "first", tmp_path / "second"]
    define(folders[1] / name, 1)
    if exists:
        (folders[0] / name).parent.mkdir(parents=True)
    assert load_module("probe", source, include_dirs=folders).value() == 1
    define(folders[0] / name, 2)
    assert load_module("probe", source, include_dirs=folders).value() == 2


def test_a_system_header_counts_whatever_the_flags(tmp_path):
    for value in (1, 2):
        define(tmp_path / "include/n.h", value)
        assert load_module("probe", USES_HEADER, flags=["-MMD", "-isystem", f"{tmp_path}/include"]).value() == value


def test_an_optional_header_that_appears_misses(tmp_path):
    source = module_source("N", prelude="#if __has_include(<n.h>)\n#include <n.h>\n#else\n#define N 0\n#endif")
    (tmp_path / "include").mkdir()
    assert load_module("probe", source, flags=[f"-I{tmp_path}/include"]).value() == 0
    define(tmp_path / "include/n.h", 1)
    assert load_module("probe", source, flags=[f"-I{tmp_path}/include"]).value() == 1


def test_a_header_changed_during_the_build_is_not_cached(tmp_path):
    header = tmp_path / "include/n.h"
    define(header, 1)
    knobs.build.cc = script(tmp_path / "cc", f'gcc "$@" && echo "#define N 2" > {header}')
    assert load_module("probe", USES_HEADER, include_dirs=[header.parent]).value() == 1
    assert load_module("probe", USES_HEADER, include_dirs=[header.parent]).value() == 2


def test_relative_flags_and_cpath_follow_their_meaning(tmp_path, monkeypatch):
    for value in (1, 2):
        define(tmp_path / str(value) / "n.h", value)
        monkeypatch.chdir(tmp_path / str(value))
        assert load_module("probe", USES_HEADER, flags=["-I."]).value() == value
        monkeypatch.setenv("CPATH", os.getcwd())
        assert load_module("probe", USES_HEADER).value() == value
        monkeypatch.delenv("CPATH")


def test_flags_the_compiler_and_its_content_are_in_the_key(tmp_path):
    source = module_source("N")
    assert [load_module("probe", source, flags=[f"-DN={n}"]).value() for n in (1, 2)] == [1, 2]
    for value in (3, 4):
        with knobs.build.scope(cflags=f"-DN={value}"):
            assert load_module("probe", source).value() == value
    for value in (5, 6):
        knobs.build.cc = script(tmp_path / "cc", f'exec gcc -DN={value} "$@"')
        assert load_module("probe", source).value() == value


def test_the_compiler_on_path_is_in_the_key(tmp_path, monkeypatch):
    for value in (1, 2, 1):
        if not (tmp_path / str(value)).exists():
            script(tmp_path / str(value) / "gcc", f'exec {shutil.which("gcc")} -DN={value} "$@"')
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path / str(value)), prepend=":")
            assert load_module("probe", module_source("N")).value() == value


def test_a_machine_without_a_compiler_uses_a_module_that_still_fits(tmp_path, monkeypatch):
    header = tmp_path / "include/n.h"
    define(header, 1)
    load_module("probe", USES_HEADER, include_dirs=[header.parent])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert load_module("probe", USES_HEADER, include_dirs=[header.parent]).value() == 1
    define(header, 2)
    with pytest.raises(BuildError, match="Failed to find C compiler"):
        load_module("probe", USES_HEADER, include_dirs=[header.parent])


def test_the_abi_is_in_the_key(cc, monkeypatch):
    load_module("probe", module_source())
    monkeypatch.setattr(python, "ABI", ("another",))
    load_module("probe", module_source())
    assert len(cc.runs) == 2


@pytest.mark.parametrize("way", ["libraries", "path", "flags", "object"])
def test_a_changed_static_library_misses(tmp_path, way):
    library = tmp_path / "lib/libn.a"
    arguments = {
        "libraries": {"library_dirs": [library.parent], "libraries": ["n"]},
        "path": {"libraries": [library]},
        "flags": {"flags": ["-L", str(library.parent), "-ln"]},
        "object": {"flags": [f"{library}.o"]},
    }[way]
    for value in (1, 2):
        static_library(library, f"long n(void) {{ return {value}; }}")
        assert load_module("probe", module_source("n()", prelude="long n(void);"), **arguments).value() == value


def test_files_named_in_flags_are_inputs(tmp_path):
    (tmp_path / "more.c").write_text('#include "n.h"\nlong n(void) { return N; }')
    flags = [str(tmp_path / "more.c"), f"@{tmp_path}/options"]
    for n, m in [(1, 10), (2, 10), (2, 20)]:
        define(tmp_path / "n.h", n)
        (tmp_path / "options").write_text(f"-DM={m}")
        assert load_module("probe", module_source("n() + M", prelude="long n(void);"), flags=flags).value() == n + m


def test_builds_of_one_name_live_together():
    first, second = (load_module("probe", module_source(value)) for value in "12")
    again = load_module("probe", module_source("1"))
    assert (first.value(), second.value(), again is first) == (1, 2, True)
    assert "probe" not in sys.modules


def test_a_module_of_the_same_name_is_left_alone():
    assert load_module("json", module_source(name="json")).value() == 1
    assert sys.modules["json"] is json
    assert not hasattr(json, "value")


def test_eight_processes_build_once(tmp_path):
    compiler = CountingCompiler(tmp_path / "tools", before="sleep 1")
    knobs.build.cc = compiler.path
    children = [load_in_child(module_source("8")) for _ in range(8)]
    assert [child.communicate()[0] for child in children] == ["8\n"] * 8
    assert len(compiler.runs) == 1


def test_eight_threads_build_once(cc):
    with ThreadPoolExecutor(8) as pool:
        modules = set(pool.map(lambda _: load_module("probe", module_source("88")), range(8)))
    assert (len(modules), len(cc.runs)) == (1, 1)


def test_a_failed_build_does_not_hold_others_up(tmp_path):
    knobs.build.cc = script(tmp_path / "cc", f'test -e {tmp_path}/ready && exec gcc "$@"')
    knobs.cache.lock_timeout = 3600
    with pytest.raises(BuildError) as kept:
        load_module("probe", module_source())
    (tmp_path / "ready").touch()
    assert load_in_child(module_source()).communicate(timeout=120)[0] == "1\n"
    assert kept.value.command


DAMAGE = {
    "cut": ("*.so", lambda data: data[: len(data) // 3]),
    "flipped": ("*.so", lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]),
    "empty": ("*.so", lambda data: b""),
    "description-cut": (store.DESCRIPTION, lambda data: data[:30]),
    "description-of-another-shape": (store.DESCRIPTION, lambda data: b"[]"),
}


@pytest.mark.parametrize("manager", [None, "triton.runtime.cache:FileCacheManager"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(cc, monkeypatch, damage, manager):
    if manager:
        monkeypatch.setenv("TRITON_CACHE_MANAGER", manager)
    request = store.Request("probe", module_source("3").encode(), None, "c", (), (), (), ())
    built = store.get_or_build(request)
    pattern, change = DAMAGE[damage]
    (path,) = Path(built.path).parent.glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.warns(KnobWarning):
        assert Path(store.get_or_build(request).path).read_bytes() == built.data
    assert load_module("probe", module_source("3")).value() == 3
    assert len(cc.runs) == 2


def test_a_cut_module_does_not_kill_a_new_process():
    assert load_in_child(module_source("4")).communicate()[0] == "4\n"
    (path,) = Path(knobs.cache.dir).glob("*/*.so")
    os.truncate(path, 2000)
    assert load_in_child(module_source("4")).communicate()[0] == "4\n"


@pytest.mark.parametrize("manager", [None, "triton.runtime.cache:FileCacheManager"])
def test_a_cache_that_cannot_be_written_does_not_stop_the_build(tmp_path, monkeypatch, manager):
    if manager:
        monkeypatch.setenv("TRITON_CACHE_MANAGER", manager)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.warns(KnobWarning):
        assert load_module("probe", module_source(str(500 + bool(manager)))).value() == 500 + bool(manager)


def test_impl_builds_and_is_in_the_key(tmp_path):
    calls = []

    def make_impl(extra):
        def impl(name, src, srcdir, library_dirs, include_dirs, libraries):
            calls.append((name, library_dirs, include_dirs, libraries))
            return build_for_backend(name, src, srcdir, library_dirs, include_dirs, libraries, flags=[f"-DM={extra}"])

        return impl

    source, folder = module_source("N + M", prelude="#include <n.h>"), tmp_path / "include"
    for n, m in [(1, 10), (1, 10), (1, 20), (2, 20)]:
        define(folder / "n.h", n)
        knobs.build.impl = make_impl(m)
        assert load_module("probe", source, include_dirs=[folder], libraries=["m"]).value() == n + m
    assert calls == [("probe", [], [str(folder)], ["m"])] * 3


def test_impl_that_drops_flags_or_returns_nothing():
    knobs.build.impl = lambda *arguments: None
    with pytest.warns(KnobWarning, match="without -DN=1"), pytest.raises(BuildError, match="impl returned None"):
        load_module("probe", module_source(), flags=["-DN=1"])


def test_a_library_given_by_a_relative_path_is_the_one_in_the_working_folder(tmp_path, monkeypatch):
    for value in (1, 2):
        static_library(tmp_path / f"{value}/libn.a", f"long n(void) {{ return {value}; }}")
        monkeypatch.chdir(tmp_path / str(value))
        source = module_source("n()", prelude="long n(void);")
        assert load_module("probe", source, libraries=["./libn.a"]).value() == value

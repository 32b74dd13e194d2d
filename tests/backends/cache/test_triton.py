"""The cache under the real compiler."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import triton

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.verify import verify
from knobs.core import digests
from knobs.core.errors import KnobWarning
from tests import kernels
from tests.backends.cache.real import GFX942, SM90, compile_fill
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import FORK, finished, key_folders, one_warning, root, start, tallied, tally, tree

contract = pytest.mark.contract


@pytest.fixture
def compiles(tmp_path):
    """Counts real compiles, by stock Triton too, and in forked children too."""
    log = tmp_path / "compiles"
    knobs.compilation.listener = lambda *, cache_hit, metadata, **_: cache_hit or tally(log, metadata["hash"])
    return lambda: len(tallied(log))


def folder_of(kernel):
    return root() / key_of(kernel.hash)


def manifest(folder):
    return json.loads((folder / "__grp__fill.json").read_text())


@pytest.mark.parametrize("target", [pytest.param(SM90, marks=contract), GFX942], ids=["sm90", "gfx942"])
def test_ours_is_warm_for_stock_and_stocks_once_it_is_adopted(compiles, target):
    by_stock = compile_fill(1, target)
    assert "knobs" not in manifest(folder_of(by_stock))
    knobs.install()
    assert knobs.cache.manager_class is triton.knobs.cache.manager_class is None
    assert verify(cache_folders.own_store(), folder_of(by_stock).name, repair=True).state == "adopted"
    assert compile_fill(1, target).asm == by_stock.asm
    assert "knobs" in manifest(folder_of(by_stock))
    by_us = compile_fill(2, target)
    stock_names = {name for name in os.listdir(folder_of(by_us)) if not name.startswith("__note-")}
    assert stock_names == set(os.listdir(folder_of(by_stock)))
    knobs.uninstall()
    assert compile_fill(2, target).asm == by_us.asm
    assert compiles() == 2


@contract
def test_a_flipped_bit_is_rebuilt(installed):
    good = compile_fill()
    (folder_of(good) / "fill.cubin").write_bytes(good.kernel[:-99] + bytes([good.kernel[-99] ^ 1]) + good.kernel[-98:])
    with pytest.warns(KnobWarning, match="fill.cubin does not match its digest"):
        assert compile_fill().kernel == good.kernel


@contract
def test_what_happens_to_the_disk_after_the_check_does_not_reach_the_kernel(installed, monkeypatch):
    good, get_group = compile_fill(), FileCacheManager.get_group

    def then_delete(self, name):
        group = get_group(self, name)
        shutil.rmtree(root())
        return group

    monkeypatch.setattr(FileCacheManager, "get_group", then_delete)
    again = compile_fill()
    assert (again.asm, again.metadata) == (good.asm, good.metadata) and key_folders() == set()


@contract
def test_a_compile_that_raises_lets_go_while_its_exception_lives(installed):
    with pytest.raises(triton.CompilationError) as caught:
        compile_fill(-1)
    assert caught.value.__traceback__ and os.listdir(root() / ".knobs/locks") == []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(triton.backends.backends["nvidia"].compiler, "make_ptx", lambda *_: 1 / 0)
        compile_fill()
    assert key_folders() == set() and os.listdir(root() / ".knobs/locks") == []


@contract
def test_the_remembered_triton_key_is_stocks(monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_AFTER", 0)
    home = triton.runtime.cache if hasattr(triton.runtime.cache, "triton_key") else triton.compiler.compiler
    expected, computed = home.triton_key(), []
    for value, known_before in (("older than the files", True), (expected, False), (expected, False)):
        replaced = functools.lru_cache(lambda value=value: computed.append(value) or value)
        monkeypatch.setattr(home, "triton_key", replaced)
        if known_before:
            replaced()
        knobs.install()
        assert home.triton_key() == value
        knobs.uninstall()
    assert computed == ["older than the files", expected]


@contract
def test_every_file_that_stock_hashes_is_watched(monkeypatch):
    from knobs.backends.cache import triton_key

    home = triton.runtime.cache if hasattr(triton.runtime.cache, "triton_key") else triton.compiler.compiler
    opened, watched = set(), []
    monkeypatch.setattr(home, "open", lambda path, mode: opened.add(path) or open(os.devnull, mode), raising=False)  # noqa: SIM115
    home.triton_key.__wrapped__()
    monkeypatch.setattr(triton_key, "remembered", lambda label, paths, compute: watched.extend(paths))
    triton_key.remembered_triton_key(os.path.dirname(triton.__file__), "", str)
    assert len(opened) > 10 and opened <= set(watched)


@contract
def test_a_manager_that_the_user_chose_stays_in_charge(installed):
    knobs.cache.manager_class = triton.runtime.cache.FileCacheManager
    assert "knobs" not in manifest(folder_of(compile_fill()))


def test_a_forced_recompile_and_use_ir_loc_leave_a_whole_entry(installed, compiles, tmp_path):
    good = compile_fill()
    with knobs.compilation.scope(always_compile=True):
        assert compile_fill().kernel == good.kernel
    assert compile_fill().kernel == good.kernel and compiles() == 2
    knobs.compilation.use_ir_loc = "ttir"
    located = compile_fill()
    assert "fill.ttir" in located.asm["ttgir"]
    assert compile_fill().asm == located.asm
    knobs.cache.layers, knobs.cache.dir = [root()], tmp_path / "front"
    before = tree(knobs.cache.layers[0])
    with knobs.compilation.scope(always_compile=True):
        compile_fill()
    assert tree(knobs.cache.layers[0]) == before


def rewrite(name, change):
    return lambda folder, other: (folder / name).write_bytes(change((folder / name).read_bytes()))


STOCK_DAMAGE = {
    "fill.cubin is empty": rewrite("fill.cubin", lambda data: b""),
    "not a whole ELF": rewrite("fill.cubin", lambda data: data[:-8]),
    "is not a whole ELF": rewrite("fill.cubin", lambda data: data[:2000].ljust(len(data), b"\0")),
    "does not hold the kernel": rewrite("fill.cubin", lambda data: data.replace(b"fill", b"pour")),
    "fill.json is not valid JSON": rewrite("fill.json", lambda data: data[:100]),
    "not a kernel's metadata": rewrite("fill.json", lambda data: b"{}"),
    "fill.ptx is not text": rewrite("fill.ptx", lambda data: data + b"\xff"),
    "does not list fill.cubin": rewrite("__grp__fill.json", lambda data: data.replace(b"fill.cubin", b"fill.ptx")),
    "fill.ttir is missing": lambda folder, other: (folder / "fill.ttir").unlink(),
    "from another compile": lambda folder, other: shutil.copy(other / "fill.json", folder),
}


def test_damage_to_a_stock_entry_is_found_as_far_as_it_can_be(tmp_path):
    original, other = folder_of(compile_fill(0)), folder_of(compile_fill(1))
    for number, (cause, damage) in enumerate(STOCK_DAMAGE.items()):
        knobs.cache.dir = tmp_path / str(number)
        damage(shutil.copytree(original, root() / original.name), other)
        with pytest.warns(KnobWarning, match=cause):
            assert FileCacheManager(original.name).get_group("fill.json") is None


def test_a_cut_shared_object_of_stocks_is_not_served(tmp_path):
    import _ctypes

    whole = Path(_ctypes.__file__ if hasattr(_ctypes, "__file__") else sys.executable).read_bytes()
    for key, data in (("WHOLE", whole), ("CUT", whole[: len(whole) // 2])):
        triton.runtime.cache.FileCacheManager(key).put(data, "launcher.so")
    assert FileCacheManager("WHOLE").get_file("launcher.so")
    with pytest.warns(KnobWarning, match="not a whole ELF"):
        assert FileCacheManager("CUT").get_file("launcher.so") is None


def test_ranks_on_two_machines_compile_each_kernel_once(installed, compiles, tmp_path):
    barrier = FORK.Barrier(4)
    with knobs.cache.scope(dir=tmp_path / "clean"):
        expected = [compile_fill(value).kernel for value in range(3)]

    def rank(number):
        knobs.cache.dir = tmp_path / f"machine-{number % 2}"
        barrier.wait()
        assert [compile_fill(value).kernel for value in range(3)] == expected

    with redis_server() as server:
        knobs.redis.url, knobs.redis.timeout = server.url, 30
        assert finished(*[start(rank, number) for number in range(4)]) == [0] * 4
    assert compiles() == 3 + 3


def test_the_manager_works_alone_through_tritons_variable():
    code = "from tests.backends.cache.real import *; print(compile_fill().hash)"
    env = {**os.environ, "TRITON_CACHE_MANAGER": "knobs.backends.cache:FileCacheManager"}
    digest = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=Path(__file__).parents[3], text=True)
    assert "knobs" in manifest(root() / key_of(digest.strip()))


def test_an_entry_survives_inductors_bundler(installed, compiles, tmp_path):
    from torch._inductor import config
    from torch._inductor.triton_bundler import TritonBundler

    knobs.cache.dir = tmp_path / "cache"
    good = compile_fill()
    with config.patch(bundle_triton_into_fx_graph_cache=True):
        TritonBundler.begin_compile()
        TritonBundler.put(folder_of(good).name, 0)
        bundle, _ = TritonBundler.collect()
        knobs.cache.dir = tmp_path / "elsewhere"
        TritonBundler.read_and_emit(bundle)
    assert "knobs" in manifest(root() / folder_of(good).name)
    assert compile_fill().kernel == good.kernel and compiles() == 1


def test_a_flipped_bit_cannot_make_our_record_pass_for_stocks_and_so_hide_another(installed):
    right = kernels.compile_for().kernel
    (manifest,), (cubin,) = root().glob("*/__grp__*"), root().glob("*/*.cubin")
    manifest.write_bytes(manifest.read_bytes().replace(b'"knobs":', b'"Knobs":'))
    middle = len(right) // 2
    cubin.write_bytes(right[:middle] + bytes([right[middle] ^ 1]) + right[middle + 1 :])
    with one_warning("is damaged"):
        assert kernels.compile_for().kernel == right

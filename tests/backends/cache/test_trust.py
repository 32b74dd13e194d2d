"""Which kernels' entries are served, by who made them."""

import json
from pathlib import Path

import pytest
import triton
import triton.language as tl
from click.testing import CliRunner

import knobs
from knobs.backends.cache.entry import CONFIRMED, STOCK, UNCONFIRMED, key_of
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.items import EntryItem
from knobs.backends.cache.local.store import Store
from knobs.backends.cache.storage import configured_servers
from knobs.backends.kernels import front_end
from knobs.backends.why import history
from knobs.cli.main import cli
from tests.backends.cache.real import SM90, compile_fill
from tests.backends.cache.servers import redis_server
from tests.support import run_python

MANIFEST = "__grp__fill.json"


@pytest.fixture
def front_ends(monkeypatch):
    runs, stock = [], front_end.run
    monkeypatch.setattr(front_end, "run", lambda src, *more: runs.append(src.name) or stock(src, *more))
    return runs


def origin(kernel, folder=None):
    return (Store(str(folder)) if folder else cache_folders.own_store()).load(key_of(kernel.hash), MANIFEST).origin


def forge(kernel, made_like=None, origin=UNCONFIRMED):
    """Turn a kernel's entry into one that the program did not make, perhaps with another kernel's code."""
    store = cache_folders.own_store()
    entry = store.load(key_of(kernel.hash), MANIFEST, notes=True)
    if made_like is not None:
        entry.files |= {"fill.source": made_like.asm["source"].encode(), "fill.cubin": made_like.kernel}
    entry.origin = origin
    store.save(entry)
    return entry


def command(*words):
    result = CliRunner().invoke(cli, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.contract
def test_an_entry_is_confirmed_once_and_keeps_its_notes(installed, front_ends, compile_counter):
    kernel = compile_fill()
    assert origin(kernel) == CONFIRMED and compile_fill().hash == kernel.hash and not front_ends
    notes = forge(kernel).notes
    compile_fill(), compile_fill()
    assert (origin(kernel), len(front_ends), compile_counter.count) == (CONFIRMED, 1, 1)
    assert cache_folders.own_store().notes(key_of(kernel.hash), MANIFEST) == notes != {}


@pytest.mark.parametrize("tier", ["folder", "layer", "server"])
def test_an_entry_that_differs_is_never_served_and_is_replaced(installed, new_machine, tier):
    right = compile_fill(1)
    entry = forge(right, made_like=compile_fill(2))
    with redis_server() as server:
        if tier != "folder":
            first = knobs.cache.dir
            new_machine()
            knobs.cache.layers, knobs.redis.url = ([first], None) if tier == "layer" else ([], server.url)
        for each in configured_servers():
            each.put(EntryItem(entry.key, MANIFEST), entry)
        with knobs.cache.scope(on_miss="error"), pytest.raises(knobs.KnobError, match="differs"):
            compile_fill(1)
        assert compile_fill(1).kernel == right.kernel
        for each in configured_servers():
            assert each.get(EntryItem(entry.key, MANIFEST)).files["fill.cubin"] == right.kernel


def test_a_confirmation_reaches_the_server_and_never_a_layer(installed, new_machine, front_ends):
    entry, layer = forge(kernel := compile_fill()), knobs.cache.dir
    new_machine()
    with knobs.cache.scope(layers=[layer]):
        compile_fill(), compile_fill()
    assert (origin(kernel, layer), len(front_ends)) == (UNCONFIRMED, 2)
    with redis_server() as server:
        knobs.redis.url = server.url
        configured_servers()[0].put(EntryItem(entry.key, MANIFEST), entry)
        for _ in range(2):
            new_machine()
            compile_fill()
    assert (origin(kernel), len(front_ends)) == (CONFIRMED, 3)


@pytest.mark.contract
def test_stocks_entries_are_compiled_again_with_one_warning_unless_adopted(compile_counter):
    kernels = [compile_fill(value) for value in range(3)]
    knobs.install()
    assert command("cache", "verify")["counts"] == {"not adopted": 3}
    with pytest.warns(knobs.KnobWarning, match="verify --repair") as caught:
        compile_fill(0), compile_fill(1)
    assert (len(caught), compile_counter.count) == (1, 5)
    assert next(history.events("fill")).changes[0].kind == "not adopted"
    assert command("cache", "verify", "--repair")["counts"] == {"ok": 2, "adopted": 1}
    compile_fill(2)
    assert (origin(kernels[2]), compile_counter.count) == (CONFIRMED, 5)


def test_stocks_entries_are_served_from_a_layer_and_where_a_miss_is_an_error(new_machine, compile_counter, front_ends):
    kernel, stocks = compile_fill(), knobs.cache.dir
    knobs.install()
    with knobs.cache.scope(on_miss="error"), pytest.warns(knobs.KnobWarning, match="They are served") as caught:
        compile_fill(), compile_fill()
    assert (len(caught), origin(kernel)) == (1, STOCK)
    new_machine()
    knobs.cache.layers = [stocks]
    compile_fill()
    assert (compile_counter.count, len(front_ends)) == (1, 3)


def test_a_bundle_does_not_pass_stocks_entry_for_ours_and_ours_replaces_it(new_machine, tmp_path):
    kernel = compile_fill()
    command("cache", "export", tmp_path / "stocks.tar")
    knobs.install()
    new_machine()
    compile_fill()
    command("cache", "export", tmp_path / "ours.tar")
    new_machine()
    for bundle, expected in (("stocks", STOCK), ("ours", CONFIRMED), ("stocks", CONFIRMED)):
        command("cache", "import", tmp_path / f"{bundle}.tar")
        assert origin(kernel) == expected


@pytest.mark.parametrize("poisoned", [False, True])
def test_a_bundle_of_binaries_has_the_digest_to_compare(installed, new_machine, tmp_path, compile_counter, poisoned):
    right, other = compile_fill(1), compile_fill(2)
    forge(right, made_like=other if poisoned else None)
    command("cache", "export", tmp_path / "binaries.tar", "--binary-only")
    new_machine()
    command("cache", "import", tmp_path / "binaries.tar")
    assert not list(Path(knobs.cache.dir).glob("*/*.source"))
    assert compile_fill(1).kernel == right.kernel and compile_counter.count == 2 + poisoned


class Options:
    rows = 2

    def __repr__(self):
        return "options"


@triton.jit
def fill(out, OPTIONS: tl.constexpr):
    tl.store(out, OPTIONS.rows)


def compile_with_an_object():
    source = triton.compiler.ASTSource(fill, {"out": "*i32", "OPTIONS": "constexpr"}, {"OPTIONS": Options()})
    return triton.compile(source, target=SM90)


@pytest.mark.contract
@pytest.mark.parametrize("manager", ["ours", "Triton's"])
def test_an_entry_under_a_former_key_serves_only_the_kernel_that_agrees(manager, monkeypatch, new_machine):
    code = "from tests.backends.cache.test_trust import *; print(compile_with_an_object().hash)"
    stocks_hash = run_python(code).stdout.strip()
    if manager == "ours":
        knobs.cache.layers = [knobs.cache.dir]
        new_machine()
        knobs.install()
    knobs.refresh_knobs()
    assert compile_with_an_object().hash == stocks_hash
    monkeypatch.setattr(Options, "rows", 3)
    assert "arith.constant 3 " in compile_with_an_object().asm["ttir"]


def test_the_manager_alone_compares_too():
    code = """
        import sys, triton
        from tests.backends.cache import real
        import triton.language as tl
        class Options:
            rows = int(open("rows").read())
            def __repr__(self): return "options"
        @triton.jit
        def fill(out, OPTIONS: tl.constexpr): tl.store(out, OPTIONS.rows)
        triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
        source = triton.compiler.ASTSource(fill, {"out": "*i32", "OPTIONS": "constexpr"}, {"OPTIONS": Options()})
        assert f"arith.constant {Options.rows} " in triton.compile(source, target=real.SM90).asm["ttir"]
    """
    folder, hits = Path(knobs.cache.home_dir), []
    for rows in "223":
        (folder / "rows").write_text(rows)
        variables = {"TRITON_CACHE_MANAGER": "knobs.backends.cache:FileCacheManager"}
        hits.append(run_python(code, cwd=folder, env=variables).stdout.strip())
    assert hits == ["False", "True", "False"]

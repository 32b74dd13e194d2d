"""Each ingredient of the key is changed in turn, and is named alone."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import triton
from click.testing import CliRunner

import knobs
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders, counters
from knobs.backends.why import history, nearest
from knobs.cli.main import cli
from knobs.namespaces import release
from tests import kernels
from tests.backends.why.support import SOURCE, Tensor, latest, launch, load, reasons
from tests.support import executable


def edited(old, new):
    assert old in SOURCE
    return {"source": SOURCE.replace(old, new)}


def row(kind, text, change, *, start=None, contract=False):
    return pytest.param(kind, text, start or {}, change, id=text[:50], marks=[pytest.mark.contract] * contract)


SET_HERE = r"changed, set at .*test_ingredients.py:\d+"
TABLE = [
    row("source", "the kernel was edited", edited("+ OFFSET", "- OFFSET")),
    row("source", "helper `_gelu` was edited", edited("* 2", "* 2\n    # the kernel moves down"), contract=True),
    row("source", "helper `_deep` was edited", edited("+ 3", "+ 4")),
    row("source", "helper `other` was edited", edited("return value\n", "return -value\n"), start={"THEN": "other"}),
    row("source", "helper `_deep` .*", edited("@triton.jit\ndef _deep", "@triton.jit(noinline=False)\ndef _deep")),
    row("moved", "the kernel moved from line 22 to 23.*", {"source": "\n" + SOURCE}),
    row("global", "global OFFSET 1 → 2", edited("constexpr(1)", "constexpr(2)")),
    row("constant", "BLOCK 64 → 128", {"BLOCK": 128}),
    row("constant", "THEN None → other", {"THEN": "other"}),
    row("signature", r"argument x: \*fp32 → \*fp16", {"x": Tensor("float16")}),
    row("signature", "argument n: i32 → i64", {"n": 1 << 40}),
    row("signature", r"argument extra: None → \*fp32", {"extra": Tensor()}),
    row("specialisation", "argument n is no longer divisible by 16", {"n": 63}, contract=True),
    row("specialisation", "argument n is now 1, .*", {"n": 1}),
    row("specialisation", r"argument extra\[1\] is now div.*", {"extra": (3, 16)}, start={"extra": (3, 3)}),
    row("specialisation", "argument x is no longer aligned to 16 bytes", {"x": Tensor(address=4)}),
    row(
        "specialisation",
        "argument x is no longer within 2 GiB",
        {"x": Tensor(size=1 << 31)},
        start={"target": "gfx942"},
    ),
    row("option", "num_warps 4 → 2", {"num_warps": 2}),
    row("option", "debug False → True", {"debug": True}),
    row("target", "target sm80 → sm90", {"target": "sm90"}),
    row("target", "target sm80 → gfx942", {"target": "gfx942"}),
    row("knob", rf"runtime.debug {SET_HERE} \(default → true\)", {"knobs": {"runtime.debug": True}}, contract=True),
    row("knob", f"runtime.override_arch {SET_HERE}.*", {"knobs": {"runtime.override_arch": "sm86"}}),
    row("knob", f"language.default_fp_fusion {SET_HERE}.*", {"knobs": {"language.default_fp_fusion": False}}),
    row("knob", f"nvidia.ptxas_options {SET_HERE}.*", {"knobs": {"nvidia.ptxas_options": "-O1"}}),
    row("knob", f"compilation.disable_line_info {SET_HERE}.*", {"knobs": {"compilation.disable_line_info": True}}),
    row("knob", "runtime.debug is back at its default.*", {"knobs": {}}, start={"knobs": {"runtime.debug": True}}),
    row(
        "knob",
        f"amd.use_buffer_ops {SET_HERE}.*",
        {"knobs": {"amd.use_buffer_ops": False}},
        start={"target": "gfx942"},
    ),
]


@pytest.fixture(autouse=True)
def installed(absent_gpu):
    knobs.install()


@pytest.mark.parametrize(("kind", "text", "start", "change"), TABLE)
def test_a_change_is_named_alone(tmp_path, kind, text, start, change):
    keys = []
    for step in (start, start | change):
        with knobs.scope(step.get("knobs")):
            keys.append(key_of(launch(tmp_path, **{name: step[name] for name in step.keys() - {"knobs"}}).hash))
    (found,) = latest().changes
    assert found.kind == kind and re.fullmatch(text, found.text), found
    assert [latest().against, latest().key] == keys
    assert counters.of_folder(cache_folders.own_store()).misses == {"first compile": 1, kind: 1}


def test_another_ptxas(tmp_path):
    launch(tmp_path)
    knobs.nvidia.ptxas = executable(tmp_path / "ptxas", f'exec {knobs.nvidia.ptxas.path} "$@"')
    line = sys._getframe().f_lineno - 1
    launch(tmp_path)
    (reason,) = reasons()
    assert reason.startswith(f"nvidia.ptxas changed, set at {__file__}:{line} ")


def test_another_libdevice(tmp_path, monkeypatch):
    launch(tmp_path)
    library = tmp_path / "libdevice.bc"
    library.write_bytes(Path(release.bundled("backends/nvidia/lib/libdevice.10.bc")).read_bytes() + bytes(4))
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", str(library))
    launch(tmp_path)
    (reason,) = reasons()
    assert reason.startswith("nvidia.libdevice_path changed, set by TRITON_LIBDEVICE_PATH in the environment")


@pytest.mark.parametrize(
    ("module", "function", "text"),
    [
        ("triton.runtime.cache", "triton_key", r"Triton 3\S+ \(build \w+\) → 3\S+ \(build \w+\)"),
        ("triton.backends.nvidia.compiler", "get_ptxas_version", r"tools changed: ptxas \d\S+ .* → ptxas \d\S+ .*"),
    ],
)
def test_another_build(tmp_path, monkeypatch, module, function, text, unnoticed_stages):
    launch(tmp_path)
    before = getattr(sys.modules[module], function)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[module], function, lambda *args: before(*args) + "rebuilt")
        launch(tmp_path)
    (reason,) = reasons()
    assert re.fullmatch(text, reason)


def test_another_pipeline(tmp_path):
    launch(tmp_path)
    knobs.runtime.add_stages_inspection_hook = lambda *stages: ("key", "hash")
    launch(tmp_path)
    assert reasons() == ["runtime.add_stages_inspection_hook gave another key"]


def test_a_file_of_ir(tmp_path):
    text = kernels.compile_for().asm["ttir"]
    for each in (text, text.replace("arith.addf", "arith.subf")):
        (tmp_path / "add.ttir").write_text(each)
        triton.compile(str(tmp_path / "add.ttir"), target=kernels.TARGETS["sm80"])
    assert reasons() == ["the kernel was edited"]


@pytest.mark.contract
def test_a_global_of_a_helper_and_the_order_of_first_use(tmp_path):
    source = SOURCE.replace("+ OFFSET", "").replace("value + 3", "value + OFFSET")
    launch(tmp_path, source)
    module = load(tmp_path, source)
    assert module._deep.cache_key
    module.step.warmup(Tensor(), 64, None, 64, None, grid=(1,))
    assert latest().changes[0].kind == ("order" if release.has("3.5-3.7") else "first compile")
    launch(tmp_path, source.replace("constexpr(1)", "constexpr(2)"))
    assert reasons() == ["global OFFSET 1 → 2"]


def test_the_nearest_entry_is_not_the_latest(tmp_path):
    launch(tmp_path, BLOCK=32, n=5)
    launch(tmp_path, x=Tensor("float16"), num_warps=1)
    assert len(reasons()) == 4
    launch(tmp_path, BLOCK=16, n=5)
    assert reasons() == ["BLOCK 32 → 16"]


def test_a_namesake_is_another_kernel(tmp_path):
    launch(tmp_path)
    launch(tmp_path, name="elsewhere", **edited("+ OFFSET", "* OFFSET"))
    assert reasons() == ["first compile"]


@pytest.mark.filterwarnings("ignore:The cache entry")
def test_entries_that_are_gone(tmp_path):
    key = key_of(launch(tmp_path).hash)
    folder = Path(knobs.cache.dir, key)
    for kind, lose in {
        "evicted": lambda: CliRunner().invoke(cli, ["cache", "prune", "--max-entries", "0"]),
        "damaged": lambda: (folder / "step.cubin").write_bytes(b"cut"),
    }.items():
        lose()
        launch(tmp_path)
        assert [change.kind for change in latest().changes] == [kind] and reasons()[0].startswith(kind)


def test_an_entry_that_something_else_deleted(tmp_path):
    shutil.rmtree(Path(knobs.cache.dir, key_of(launch(tmp_path).hash)))
    launch(tmp_path)
    assert reasons()[0].startswith("removed")


def test_a_forced_compile(tmp_path):
    launch(tmp_path)
    knobs.compilation.always_compile = True
    knobs.cache.on_miss = "error"
    launch(tmp_path)
    (reason,) = reasons()
    assert reason.startswith("compilation.always_compile makes every kernel compile, set at ")


def test_the_entry_keeps_its_ingredients_and_a_hit_writes_no_history(tmp_path):
    key = key_of(launch(tmp_path).hash)
    launch(tmp_path)
    (event,) = history.events()
    kept = nearest.of_entry(key)
    assert kept == event.ingredients and list(kept.functions) == ["step", "_gelu", "_deep"]
    assert (kept.constants, kept.globals) == ({"BLOCK": "64", "THEN": "None"}, {"OFFSET": "1"})
    assert kept.signature == {"x": "*fp32", "n": "i32", "extra": "=None"}

import shutil
from pathlib import Path

import pytest
import triton

import knobs
from knobs.backends.build import load_module
from knobs.backends.cache.local.cache_folders import state_dir
from knobs.backends.why import missing
from knobs.core.errors import KnobWarning
from tests.backends.why.support import SOURCE, latest, launch, reasons

pytestmark = pytest.mark.usefixtures("absent_gpu")


@pytest.mark.contract
@pytest.mark.parametrize("installed", [True, False])
def test_error_refuses_a_miss_and_serves_a_hit(tmp_path, installed):
    if installed:
        knobs.install()
    knobs.cache.on_miss = "warn"
    with pytest.warns(KnobWarning, match=r"Compiling kernel step \(.*model.py:22\) for sm80: first compile"):
        launch(tmp_path)
    knobs.cache.on_miss = "error"
    launch(tmp_path)
    for _ in range(2):  # A refusal holds no lock, and is no entry to compare with.
        with pytest.raises(knobs.KnobError, match=r"BLOCK 64 → 128. cache.on_miss is 'error', set at .*test_on_miss"):
            launch(tmp_path, BLOCK=128)
    assert latest().outcome == "refused"
    assert len(list(Path(knobs.cache.dir).glob("*/*.cubin"))) == 1


def test_a_miss_is_explained_against_a_layer(tmp_path):
    knobs.install()
    with knobs.cache.scope(dir=tmp_path / "layer"):
        launch(tmp_path)
        shutil.rmtree(state_dir())
    with knobs.cache.scope(layers=[tmp_path / "layer"], on_miss="error"):
        launch(tmp_path)
        with pytest.raises(knobs.KnobError, match="not in the cache: argument n is no longer divisible by 16"):
            launch(tmp_path, n=7)


def test_an_entry_of_stock_triton_is_admitted_to_be_unexplained(tmp_path):
    launch(tmp_path)
    knobs.install()
    knobs.cache.on_miss = "error"
    with pytest.raises(knobs.KnobError, match="earlier entries of this name do not say"):
        launch(tmp_path, BLOCK=32)


def test_modules_are_built_whatever_on_miss_says():
    knobs.install()
    knobs.cache.on_miss = "error"
    source = """#include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "empty"};
    PyMODINIT_FUNC PyInit_empty(void) { return PyModule_Create(&definition); }"""
    assert load_module("empty", source).__name__ == "empty"


def test_a_failed_compile_is_no_entry(tmp_path):
    knobs.install()
    with pytest.raises(triton.CompilationError):
        launch(tmp_path, SOURCE.replace("+ OFFSET", "+ missing"))
    assert latest().outcome == "failed"
    launch(tmp_path)
    assert (latest().outcome, reasons()) == ("compiled", ["first compile"])


def test_a_fault_in_explaining_stops_no_compile_and_lets_none_through(tmp_path, monkeypatch):
    knobs.install()
    monkeypatch.setattr(missing, "gather", lambda *_: 1 / 0)
    with pytest.warns(KnobWarning, match="cannot explain the compile of step"):
        assert launch(tmp_path).asm["cubin"]
    with knobs.cache.scope(on_miss="error"), pytest.raises(knobs.KnobError, match="the reason is not known"):
        launch(tmp_path, BLOCK=32)

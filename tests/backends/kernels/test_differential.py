"""However a kernel reaches a program, its binary is the one that stock Triton compiles in that live program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.kernels import generated
from tests.support import ROOT


class Runs:
    def __init__(self, folder, script):
        self.folder, self.script = folder, script

    def python(self, *words, cache, status=0):
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        variables = {**os.environ, "PYTHONPATH": path, "TRITON_CACHE_DIR": str(self.folder / cache)}
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode in (status if isinstance(status, tuple) else (status,)), done.stdout + done.stderr
        self.log = done.stderr
        return json.loads(done.stdout)

    def stock(self, value):
        return self.python(self.script, value, cache=f"stock {value}")

    def ours(self, value, *options, cache="ours"):
        settings = ["--set=compilation.jobs=2", "--set=runtime.log=info", *options]
        return self.python("-m", "knobs", "run", *settings, "--", sys.executable, self.script, value, cache=cache)


@pytest.mark.contract
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.weekly)])
@pytest.mark.slow
def test_generated_kernels_from_workers_and_from_a_warm_cache(tmp_path, seed):
    (script := tmp_path / "program.py").write_text(generated.program(seed))
    runs = Runs(tmp_path, script)
    stock = {value: runs.stock(value) for value in (2, 3)}
    assert all(stock[2][name] != stock[3][name] for name in stock[2])
    for value in (2, 3):
        assert runs.ours(value) == stock[value]
        assert "which forks the workers" in runs.log and "not in a worker" not in runs.log
    assert runs.ours(2, "--set=cache.on_miss=error") == stock[2]


@pytest.mark.parametrize("seed", [2, pytest.param(3, marks=pytest.mark.weekly)])
def test_generated_kernels_from_a_record(tmp_path, seed):
    (script := tmp_path / "program.py").write_text(generated.program(seed))
    runs = Runs(tmp_path, script)
    stock = runs.stock(seed)
    assert runs.ours(seed, "--record=record.jsonl", cache="recorded") == stock
    report = runs.python("-m", "knobs", "warm", "record.jsonl", "--json", "--no-modules", cache="ours")
    assert report["targets"]["sm80"]["compiled"] == sum(map(len, stock.values()))
    assert runs.ours(seed, "--set=cache.on_miss=error") == stock
    stored = [path for path in tmp_path.rglob("*") if path.is_file() and path != script]
    assert [path for path in stored if b"swordfish" in path.read_bytes() and "stock" not in str(path)] == []


def test_a_sample_of_ligers_and_flas_kernels(tmp_path):
    runs = Runs(tmp_path, Path(__file__).with_name("libraries.py"))
    stock = runs.stock(0)
    assert len(stock) > 15
    assert runs.ours(0) == stock
    assert "which forks the workers" in runs.log and "not in a worker" not in runs.log

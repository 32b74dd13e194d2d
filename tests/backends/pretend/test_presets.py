"""On a pretended card, a key with a preset compiles only what the real card will need."""

import json

import pytest
import torch
import triton
import triton.language as tl

import knobs
from knobs.backends.autotune.presets import preset_file
from knobs.backends.autotune.results import configuration
from knobs.backends.kernels import code_digest
from knobs.namespaces import release

BLOCKS = (1, 2, 4, 8, 2048)


def fill(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 1000)
    tl.store(out + tl.arange(0, BLOCK), 1)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.mark.parametrize(
    ("winner", "changes", "needed"),
    [(4, {}, {4}), (4, {"triton": "3.0.0"}, {1, 2, 4}), (2048, {}, {1, 2, 4, 8})],
    ids=["the winner", "and two to check it", "all, if it does not fit"],
)
def test_what_is_compiled(tmp_path, compiled, winner, changes, needed):
    function, blocks = triton.jit(fill), set()
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in BLOCKS], [])(function)
    preset = {
        "name": "fill",
        "keyed_by": [],
        "device": "NVIDIA H100 80GB HBM3, 132 SMs (cuda 90)",
        "triton": release.full_version(),
        "code": code_digest.of(function),
        "winners": {"'torch.float32'": f"BLOCK={winner}, num_warps=4, num_ctas=1, num_stages=3"},
    }
    path = tmp_path / "preset.json"
    path.write_text(json.dumps({"format": preset_file.FORMAT, "version": 1, "kernels": [preset | changes]}))
    knobs.install()
    knobs.compilation.listener = lambda src, **_: blocks.add(src.constants[1,])
    settings = {"autotuning.presets": [path], "cache.dir": compiled, "compilation.jobs": 1, "build.cflags": "-O0"}
    settings["autotuning.on_miss"] = "error" if winner in needed else "tune"
    with knobs.scope(settings), knobs.runtime.scope(pretend="h100", skip_launches=True):
        assert configuration.current().device == preset["device"]
        kernel[(1,)](torch.empty(8, device="cuda"))
        assert kernel.best_config.kwargs["BLOCK"] == (winner if winner in needed else 1)
    assert blocks == needed

"""A pretended card beside the real one. The card's name in knobs is found by what the driver calls it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from knobs.backends.kernels import cards
from tests.support import ROOT

pytestmark = pytest.mark.gpu

ANSWERS = """
import json, sys, pytest, torch, triton
from knobs.backends.doctor.card import of_this_gpu
from knobs.testing import count_compiles
from tests.backends.pretend.kernels import *

out, kernel = torch.zeros(64, device="cuda"), tuned((32, 1), TOO_WIDE, (64, 2))
compiled = [*kernel.warmup(out, 64, grid=(1,))[::2], crowded[(1,)](out.repeat(32), 2048, num_warps=1, maxnreg=24)]
for each in compiled:
    each._init_handles()
properties = torch.cuda.get_device_properties(0)
answers = {
    "card": of_this_gpu()._asdict(),
    "properties of Triton": sorted(triton.runtime.driver.active.utils.get_device_properties(0)),
    "of torch": [properties.shared_memory_per_block, properties.warp_size, properties.regs_per_multiprocessor],
    "kernels": [[each.hash, each.n_regs, each.n_spills] for each in compiled],
    "tests": int(pytest.main(["-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", sys.argv[1]])),
    "has a context": torch._C._cuda_hasPrimaryContext(0),
}
with open(sys.argv[2], "w") as file:
    json.dump(answers, file)
"""
VARYING = ("name", "memory", "clock_khz", "memory_clock_khz")  # among the boards and drivers of one model


def test_a_pretended_card_answers_as_the_real_one(tmp_path):
    names = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    name = next(each for each in cards.names() if each in names.lower().replace(" ", ""))
    (script := tmp_path / "answers.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{ANSWERS}")

    def start(side, *options):
        command = [sys.executable, "-m", "knobs", "run", "--no-file", "--set", f"cache.dir={tmp_path / side}", *options]
        arguments = [Path(__file__).with_name("on_a_card.py"), tmp_path / f"{side}.json"]
        return subprocess.Popen([*command, "--", sys.executable, script, *arguments], cwd=ROOT)

    assert [job.wait() for job in [start("real"), start("pretended", "--pretend", name)]] == [0, 0]
    real, pretended = (json.loads((tmp_path / f"{side}.json").read_text()) for side in ("real", "pretended"))
    print("The real card:", json.dumps(real["card"]))
    for field in VARYING:
        del real["card"][field], pretended["card"][field]
    assert (real.pop("has a context"), pretended.pop("has a context")) == (True, False)
    assert pretended == real and real["tests"] == 0

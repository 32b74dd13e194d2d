import pytest

import knobs
from tests import kernels

pytestmark = pytest.mark.gpu


def test_launches_follow_knobs_and_hooks(compile_counter, wrapped_ptxas):
    import torch

    knobs.install()
    kernels.add.device_caches = {}
    left, right = torch.randn(2, 1000, device="cuda")

    def launch():
        out = torch.empty_like(left)
        kernel = kernels.add[(8,)](left, right, out, 1000, BLOCK=128)
        assert torch.equal(out, left + right)
        return kernel

    plain, names = launch(), []
    with knobs.scope({"nvidia.ptxas": wrapped_ptxas("ptxas", "-O0")}):
        knobs.runtime.launch_enter_hook.add(lambda metadata: names.append(metadata.get()["name"]))
        assert launch().kernel != plain.kernel
    with knobs.runtime.local(debug=True, launch_exit_hook=lambda _: names.append("left")):
        assert launch().metadata.debug
    assert (launch() is plain, names, compile_counter.kernels) == (True, ["add", "left"], ["add"] * 3)

"""Generated kernels, against Triton's interpreter."""

import numpy as np
import pytest

import knobs
from tests.backends.cpu import generated
from tests.support import run_python

SEEDS = range(16)


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreted")
    code = f"""
        import numpy
        from tests.backends.cpu import generated
        numpy.savez("results", **generated.run({SEEDS}, "."))
    """
    run_python(code, env={"TRITON_INTERPRET": "1"}, cwd=folder)
    return dict(np.load(folder / "results.npz"))


@pytest.mark.parametrize(
    ("seeds", "settings"),
    [(SEEDS[:11], {}), (SEEDS[11:14], {"build.cc": "clang"}), (SEEDS[14:], {"cpu.arch": "generic"})],
    ids=["native", "clang", "generic"],
)
def test_generated_kernels_agree_with_the_interpreter(seeds, settings, interpreted, tmp_path):
    with knobs.scope(settings):
        results = generated.run(seeds, tmp_path)
    assert generated.differences(results, interpreted) == []
    assert any((results[f"{seed} wholes"] != 77).any() for seed in seeds)

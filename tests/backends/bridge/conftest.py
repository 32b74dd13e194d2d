import pytest

import knobs
from tests.support import executable


@pytest.fixture
def wrapped_ptxas(tmp_path):
    """Makes a script that runs the real ptxas with more arguments, and logs each assembly to `<script>.log`."""
    real = knobs.nvidia.ptxas.path

    def make(name, arguments="", before=""):
        path = tmp_path / name
        body = f'[ "$1" = --version ] && exec {real} --version\n{before}\necho "$@" >> {path}.log\n'
        return executable(path, f'{body}exec {real} "$@" {arguments}')

    return make

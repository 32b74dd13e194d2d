import pytest

import knobs
from knobs.backends.kernels.identity import triton_build


@pytest.fixture
def known_triton(tmp_path_factory):
    """A layer with no kernel but with Triton's own key, which each child process would take a second to work out."""
    import triton  # noqa: F401

    folder = tmp_path_factory.mktemp("key")
    with knobs.cache.scope(dir=folder):
        knobs.install()
        triton_build()
        knobs.uninstall()
    knobs.cache.layers = [folder]

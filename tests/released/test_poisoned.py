"""The files in `poisoned.tar.xz`, in which knobs 0.2 stored wrong binaries beside right ones."""

import json
import tarfile

import pytest

from tests.released.support import HERE, Machine

pytestmark = pytest.mark.triton39

WRONG = ["overridden", "patched", "tuned_with_an_enum"]
QUIET = {"PYTHONWARNINGS": "ignore:TRITON_DEFAULT_FP_FUSION is unset,ignore:The cache has kernels that Triton stored"}


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("clean")).run("poison.py")["binaries"]


@pytest.fixture
def machine(tmp_path):
    with tarfile.open(HERE / "poisoned.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Machine(tmp_path)


def test_the_stored_binaries_are_wrong(machine, right):
    stored = json.loads((machine.folder / "said.json").read_text())["binaries"]
    assert sorted(name for name in right if stored[name] != right[name]) == WRONG


@pytest.mark.parametrize("way", ["folder", "bundle"])
def test_only_the_wrong_ones_are_compiled_again(machine, right, way):
    if way == "bundle":
        (machine.folder / "cache").rename(machine.folder / "unused")
        machine.knobs("cache", "import", "bundle.tar")
    assert machine.run("poison.py", **QUIET) == {"binaries": right, "compiled": WRONG}
    assert machine.run("poison.py") == {"binaries": right, "compiled": []}


def test_a_layer_is_trusted_with_stocks_entries_and_still_compared(machine, right):
    layer = (machine.folder / "cache").rename(machine.folder / "layer")
    assert machine.run("poison.py", KNOBS_CACHE_LAYERS=layer)["compiled"] == WRONG[1:]


def test_without_sources_only_kernels_that_read_plain_data_are_served(machine, right):
    (machine.folder / "cache").rename(machine.folder / "unused")
    machine.knobs("cache", "import", "binaries.tar")
    report = machine.run("poison.py", **QUIET)
    assert report["compiled"] == ["overridden", "plain_with_an_enum", "tuned_with_an_enum", "with_a_function"]
    assert [name for name in right if report["binaries"][name] != right[name]] == ["patched"]  # as with stock Triton

"""The released code fills a cache on this machine, with this Triton and compiler, and today's code takes over."""

import shutil

import pytest

from tests.released.support import Machine, assert_warm, unpack_released_code
from tests.support import executable

KERNELS = ("sm80", "tuned", "settings", "cpu")


class Before:
    def __init__(self, folder):
        code = unpack_released_code(folder / "code")
        self.folder, self.log = folder, folder / "builds"
        self.compiler = executable(folder / "logging-cc", f'echo "$@" >> "{self.log}"\nexec gcc "$@"')
        machine = Machine(folder, code)
        self.report = machine.run("job.py", *KERNELS, "module", CC=self.compiler, KNOBS_CACHE_RECORD="kernels.jsonl")
        assert self.report["knobs"].startswith(str(code)) and self.builds() == {"kernel", "stored"}
        machine.knobs("cache", "export", "bundle.tar")

    def builds(self):
        """What was built since the last call. The CPU's launcher is left out: it is part of each version's code."""
        commands = self.log.read_text()
        self.log.write_text("")
        return {name for name in ("kernel", "stored") if f"{name}.c" in commands}


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return Before(tmp_path_factory.mktemp("before"))


@pytest.mark.parametrize("way", ["folder", "bundle"])
def test_nothing_is_compiled_built_or_tuned_again(before, tmp_path, way):
    machine = Machine(tmp_path)
    if way == "folder":
        shutil.copytree(before.folder / "cache", tmp_path / "cache")
    else:
        machine.knobs("cache", "import", before.folder / "bundle.tar")
    before.builds()
    report = machine.run("job.py", *KERNELS, "module", CC=before.compiler)
    assert report["knobs"] != before.report["knobs"]
    assert_warm(report, before.report)  # If only the CPU's kernels are cold, see backends/cpu/revision.py.
    assert (before.builds(), report["modules"]) == (set(), before.report["modules"])


def test_its_record_gives_the_same_binaries_under_the_same_keys(before, tmp_path):
    machine = Machine(tmp_path)
    machine.knobs("warm", before.folder / "kernels.jsonl", "-j1", CC=before.compiler)
    report = machine.run("job.py", *KERNELS, CC=before.compiler)
    assert (report["compiled"], report["binaries"]) == ([], before.report["binaries"])

"""The released code fills a cache on this machine, with this Triton and compiler, and today's code takes over."""

import shutil

import pytest

from tests.released.support import Machine, unpack_released_code
from tests.support import executable

KERNELS = ("sm80", "tuned", "settings", "cpu")
ON_CPU = ["fill", "halve", "fill"]  # the last of the job's kernels, which the released code compiled without checks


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


def assert_only_the_cpus_binaries_differ(report, released):
    same = [ours == theirs for ours, theirs in zip(report["binaries"], released["binaries"], strict=True)]
    assert all(same[: -len(ON_CPU)]) and not any(same[-len(ON_CPU) :])
    assert "store at element 6 of out" in report["refused"]


@pytest.mark.parametrize("way", ["folder", "bundle"])
def test_only_the_cpus_kernels_are_compiled_again_and_nothing_is_tuned(before, tmp_path, way):
    machine = Machine(tmp_path)
    if way == "folder":
        shutil.copytree(before.folder / "cache", tmp_path / "cache")
    else:
        machine.knobs("cache", "import", before.folder / "bundle.tar")
    before.builds()
    report = machine.run("job.py", *KERNELS, "store_outside", "module", CC=before.compiler)
    assert report["knobs"] != before.report["knobs"]
    assert (report["compiled"], report["benchmarks"], report["winners"]) == (ON_CPU, 0, before.report["winners"])
    assert_only_the_cpus_binaries_differ(report, before.report)
    assert (before.builds(), report["modules"]) == ({"kernel"}, before.report["modules"])


def test_its_record_warms_every_kernel_that_the_job_asks_for(before, tmp_path):
    machine = Machine(tmp_path)
    machine.knobs("warm", before.folder / "kernels.jsonl", "-j1", CC=before.compiler)
    report = machine.run("job.py", *KERNELS, "store_outside", CC=before.compiler)
    assert report["compiled"] == []
    assert_only_the_cpus_binaries_differ(report, before.report)

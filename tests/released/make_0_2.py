"""Makes `stored-0.2.tar.xz` with knobs 0.2, Triton 3.9.0 and torch 2.13. Run `scripts/test` first."""

import json
import shutil
import tarfile

from tests.released.make import TRITONS, WORK, assert_no_path_of_this_machine, in_the_work_folder, without_owner
from tests.released.support import HERE, RELEASED_0_2, SIGNING_KEY, STORED_JOB_0_2, Machine, unpack_released_code


def make_graphs(machine):
    report = machine.run("graphs.py", TORCHINDUCTOR_CACHE_DIR=WORK / "inductor")
    for manifest in list(machine.folder.glob("cache/*/__grp__*.module")):  # These are for this machine's compiler.
        shutil.rmtree(manifest.parent)
    return report


def make_stored(machine):
    """Return what knobs 0.2 said of all that it stored. The job fills one bucket, and `push` the other."""
    plain, signed = machine.folder / "bucket", machine.folder / "signed-bucket"
    plain.mkdir()
    signed.mkdir()
    said = {"graphs": make_graphs(machine)}
    said["job"] = machine.run("job.py", *STORED_JOB_0_2, KNOBS_CACHE_REMOTE=plain.as_uri())
    machine.knobs("cache", "push", KNOBS_CACHE_REMOTE=signed.as_uri(), KNOBS_CACHE_SIGNING_KEY=SIGNING_KEY)
    machine.knobs("tune", "export", "tuned.json")
    for command in ("cache ls --sort=name", "cache stats", "tune ls", "why"):
        said[command] = machine.knobs(*command.split())
    machine.run(
        "job.py", "--fixed-digest", "objects", KNOBS_CACHE_RECORD="kernels.jsonl", TRITON_CACHE_DIR=WORK / "recorded"
    )
    shutil.rmtree(machine.folder / "cache/.knobs/memo-v1")  # It is of this machine's files, and of no other's.
    return said


def main():
    code, stored = unpack_released_code(WORK / "code", RELEASED_0_2), WORK / "stored"
    stored.mkdir()
    (WORK / "triton").symlink_to(TRITONS["3.9.0"])
    machine = Machine(stored, code, WORK / "triton", app=shutil.copytree(HERE / "app", WORK / "app"))
    machine.variables["KNOBS_COMPILATION_JOBS"] = 1  # Workers would not have the fixed digest of Triton.
    said = make_stored(machine)
    assert said["job"]["knobs"].startswith(str(code))
    (stored / "said.json").write_text(json.dumps(said))
    assert_no_path_of_this_machine(stored)  # The buckets hold the cache's files, compressed.
    with tarfile.open(HERE / "stored-0.2.tar.xz", "w:xz") as archive:
        archive.add(stored, ".", filter=without_owner)


if __name__ == "__main__":
    in_the_work_folder(main)

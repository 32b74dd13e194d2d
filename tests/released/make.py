"""Makes `stored.tar.xz` and `keys.json` with knobs 0.1. Run `scripts/test` first, which fetches each Triton."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

from tests.backends.cache.servers import redis_server
from tests.released.support import HERE, SIGNING_KEY, STORED_JOB, Machine, unpack_released_code
from tests.support import ROOT

WORK = Path("/tmp/knobs-released")  # Stored files name their sources and libraries, so those get a neutral place.
KEPT = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "triton-knobs/releases")
TRITONS = {
    release: KEPT / f"{release}-{sys.implementation.cache_tag}"
    for release in ("3.4.0", "3.5.1", "3.6.0", "3.7.1", "3.8.0", "3.9.0")
}

TOML = """version = 1

[cache]
dump_dir = "build/dump"  # counts from this file
max_size = 10GB
Lock-Timeout = "90s"
layers = ["one", "/two"]

[cpu]
opt_level = "3"

[autotuning]
tag = \u201cnaïve\u201d

[profiles.ci]
extends = "debug"
language.fp32_default = ieee

[profiles.ci.cache]
max_size = ""
"""
DOTENV = """SCRATCH=/scratch
export TRITON_DUMP_DIR="${SCRATCH}/dump"
TRITON_DEBUG = yes  # a comment
KNOBS_BUILD_CFLAGS='-g -DPRICE=$1'
KNOBS_AUTOTUNING_TAG=${NOT_SET:-first}
KNOBS_CACHE_MAX_SIZE=1GB
KNOBS_CACHE_MAX_SIZE=2GiB
"""
JSON = {"version": 1, "cache": {"max_size": "1GB"}, "profiles": {"ci": {"runtime": {"debug": True}}}}
ASSIGNED = (
    "runtime.debug=1",
    "cache.max_size=1.5GB",
    "cache.layers=/one:/two",
    "build.cflags=-g -DA",
    "cpu.opt_level=0",
)


def make_settings(machine):
    folder = machine.folder / "settings"
    folder.mkdir()
    (folder / "knobs.toml").write_bytes(TOML.encode())
    (folder / "notepad.toml").write_bytes(TOML.replace("\n", "\r\n").encode("utf-16"))
    (folder / "pyproject.toml").write_bytes(("[tool.knobs]\n" + TOML.replace("\n[", "\n[tool.knobs.")).encode())
    (folder / ".env").write_text(DOTENV)
    (folder / "knobs.json").write_text(json.dumps(JSON, indent=2))
    for kind in ("env", "toml", "json"):
        words = [f"--set={setting}" for setting in ASSIGNED]
        (folder / f"shown.{kind}").write_text(machine.python("-m", "knobs", "show", f"--format={kind}", *words))
    return machine.run("settings.py")


def make_remote_values(machine, name, key):
    (machine.folder / name).mkdir()
    with redis_server() as server:
        variables = {"KNOBS_REDIS_URL": server.url, "KNOBS_CACHE_SIGNING_KEY": key, "TRITON_CACHE_DIR": WORK / name}
        report = machine.run("job.py", "--fixed-digest", "tuned", **variables)
        for stored in server.client.keys("*"):
            if b"__lease__" not in stored:
                (machine.folder / name / stored.decode()).write_bytes(server.client.get(stored))
    return report


def make_stored(machine):
    """Returns what the released code said of it all."""
    said = {"job": machine.run("job.py", *STORED_JOB, "library", KNOBS_CACHE_MAX_SIZE="1GB")}
    for memo in machine.folder.glob("cache/.knobs/memo-v1/*"):  # It is of this machine's files, and of no other's.
        memo.unlink()
    machine.knobs("cache", "export", "bundle.tar.gz")
    machine.knobs("cache", "export", "signed.tar", KNOBS_CACHE_SIGNING_KEY=SIGNING_KEY)
    machine.knobs("tune", "export", "tuned.json")
    for command in ("cache ls --sort=name", "cache stats", "tune ls", "why"):
        said[command] = machine.knobs(*command.split())
    machine.run("job.py", *STORED_JOB, KNOBS_CACHE_RECORD="kernels.jsonl", TRITON_CACHE_DIR=WORK / "recorded")
    said["redis"] = make_remote_values(machine, "redis", "")
    said["signed-redis"] = make_remote_values(machine, "signed-redis", SIGNING_KEY)
    said["settings"] = make_settings(machine)
    return said


def assert_no_path_of_this_machine(folder):
    ours = (Path.home(), ROOT, sys.prefix, Path(sys.prefix).resolve())
    for path in filter(Path.is_file, folder.rglob("*")):
        assert not [each for each in ours if os.fsencode(each) in path.read_bytes()], path


def in_the_work_folder(make):
    WORK.mkdir()
    try:
        make()
    finally:
        shutil.rmtree(WORK)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    code, stored = unpack_released_code(WORK / "code"), WORK / "stored"
    app = shutil.copytree(HERE / "app", WORK / "app")
    stored.mkdir()
    (WORK / "triton").symlink_to(TRITONS["3.9.0"])
    said = make_stored(Machine(stored, code, WORK / "triton", app=app))
    assert said["job"]["knobs"].startswith(str(code))
    (stored / "said.json").write_text(json.dumps(said))
    assert_no_path_of_this_machine(stored)
    with tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
        archive.add(stored, ".", filter=without_owner)

    keys = {release: Machine(WORK, code, triton).run("keys.py") for release, triton in TRITONS.items()}
    keys["inductor"] = Machine(WORK, code).run("keys.py", "--inductor")
    (HERE / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    in_the_work_folder(main)

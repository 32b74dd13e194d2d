"""Small made-up entries for the tests that need no compiler, and a real kernel for those that do."""

import contextlib
import hashlib
import json
import multiprocessing
import os
import time
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.entry import key_of
from knobs.core.errors import KnobWarning

FORK = multiprocessing.get_context("fork")


def key(number=0):
    return key_of(hashlib.sha256(str(number).encode()).hexdigest())


def root():
    return Path(knobs.cache.dir)


def contents(number=0, binary=None, name="k", arch=90):
    metadata = {"name": name, "target": {"backend": "cuda", "arch": arch, "warp_size": 32}}
    return {f"{name}.cubin": binary or b"binary %d" % number * 20, f"{name}.json": json.dumps(metadata).encode()}


def finish(manager, files):
    """What Triton does after a miss."""
    group = {name: manager.put(data, name) for name, data in files.items()}
    manager.put_group(next(name for name in files if name.endswith(".json")), group)
    return group


def store(number=0, **how):
    """Compile the entry whether or not it is there."""
    files = contents(number, **how)
    with FileCacheManager(key(number)) as manager:
        manager.get_group(list(files)[1])
        return finish(manager, files)


def read(group):
    return group and {name: Path(path).read_bytes() for name, path in group.items()}


def fetch(number=0):
    with FileCacheManager(key(number)) as manager:
        return read(manager.get_group("k.json"))


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(KnobWarning, match=match) as caught:
        yield caught
    assert [each.category for each in caught].count(KnobWarning) == 1


def key_folders(folder=None):
    folder = Path(folder or root())
    return {path.name for path in folder.iterdir() if len(path.name) == 52} if folder.exists() else set()


def tree(folder):
    """Everything about a folder that a write would change."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def make_old(path, seconds):
    then = time.time() - seconds
    os.utime(path, (then, then))


def start(function, *args):
    process = FORK.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def finished(*processes):
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def tally(path, text="x"):
    with open(path, "a") as file:
        file.write(text + "\n")


def tallied(path):
    return Path(path).read_text().split() if Path(path).exists() else []


miss_listeners = []
"""They hear of each miss as the listeners of a compile do, also where a test calls a manager itself."""

"""Checks the cache's folders and servers, and the file system under `cache.dir`."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator

from knobs.backends.build.loader import is_noexec
from knobs.backends.cache import remote
from knobs.backends.cache.local import inventory
from knobs.backends.cache.local.store import STATE
from knobs.backends.disk.locks import try_lock
from knobs.backends.doctor.report import Check, origin
from knobs.core.errors import KnobError
from knobs.namespaces import cache

LOW_SPACE = 200_000_000
_MOVE = "Set cache.dir (TRITON_CACHE_DIR) to"
_NETWORK = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "9p", "fuse.")


def check_cache() -> Iterator[Check]:
    """Try the cache folder, or the folder in which it would be made. Nothing is left behind."""
    folder = os.path.abspath(cache.dir)
    nearest, source = folder, origin("cache.dir")
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    try:
        with tempfile.NamedTemporaryFile(prefix=".knobs-doctor-", dir=nearest, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
            lock_fault = _try_locks(file.name)
        usage = os.statvfs(nearest)
    except OSError as error:
        fix = f"{_MOVE} a writable folder with room, or free some with `knobs cache prune`."
        yield Check("cache", "fail", f"{folder} ({source}) cannot be written: {error.strerror}", fix)
        return
    mount, kind = mount_of(nearest)
    free = usage.f_bavail * usage.f_frsize
    locks = "" if lock_fault else ", locks work"
    yield Check("cache", "ok", f"{folder} ({source}): writable, {kind}, {free / 1e9:.1f} GB free{locks}")
    state = os.path.join(folder, STATE)
    if any(os.path.exists(path) and not os.access(path, os.W_OK) for path in (state, f"{state}/tmp", f"{state}/locks")):
        summary = f"this user cannot write to {state}, so the cache has no locks, limits or counters"
        yield Check("cache", "warn", summary, f"Have its owner run `chmod -R a+rwX {state}`. Or: {_MOVE} your own.")
    if is_noexec(nearest):
        summary = f"{mount} is mounted noexec, so Triton alone stops with 'failed to map segment from shared object'"
        yield Check("cache", "fail", summary, f"{_MOVE} a folder on another mount, or start the job with `knobs run`.")
    if (usage.f_blocks and free < LOW_SPACE) or (usage.f_files and usage.f_favail < 1000):
        summary = f"{mount} is nearly full: {free / 1e6:.0f} MB and {usage.f_favail} inodes are left"
        yield Check(
            "cache", "warn", summary, f"Run `knobs cache prune`, or set cache.max_size. Or: {_MOVE} a larger one."
        )
    if lock_fault:
        summary = f"locks do not work on {mount} ({lock_fault}), so processes cannot share one compile"
        yield Check("cache", "warn", summary, f"{_MOVE} a local folder, or set cache.per_process.")
    elif kind.startswith(_NETWORK):
        yield Check("cache", "note", f"{mount} is a network file system; locks were tried from this machine only")


def check_layers() -> Iterator[Check]:
    """Yield a check for each of `cache.layers`, that it can be read and has entries."""
    for layer in cache.layers:
        named = f"the layer {layer} ({origin('cache.layers')})"
        if not (os.path.isdir(layer) and os.access(layer, os.X_OK)):
            fix = "Mount it, or correct cache.layers (KNOBS_CACHE_LAYERS)."
            yield Check("cache", "warn", f"{named} is not a folder that can be read", fix)
            continue
        count = sum(1 for _ in inventory.keys(layer))
        if count:
            yield Check("cache", "ok", f"{named} has {count} {'entry' if count == 1 else 'entries'}")
        else:
            fix = "Name the folder that holds the keys' folders, such as `entries` in an unpacked bundle."
            yield Check("cache", "warn", f"{named} has no entries", fix)


def check_remote() -> Iterator[Check]:
    """Ping Redis, a bucket, or another remote tier. Nothing is contacted unless one is configured."""
    for server in remote.named_servers():
        if server.transport.is_far:
            topic, fix = "bucket", "Correct cache.remote (KNOBS_CACHE_REMOTE) or the cloud's variables, or unset it."
        else:
            topic, fix = "redis", "Start the server, correct redis.url (KNOBS_REDIS_URL), or unset it."
        try:
            server.ping()
            answers = f"the remote cache {server.transport.name} answers"
            if server.refusal():  # The check of the settings fails, and has the fix.
                yield Check(topic, "warn", f"{answers}, but jobs do not use it without cache.signing_key")
            else:
                yield Check(topic, "ok", answers)
        except KnobError as error:
            yield Check(topic, "fail", str(error), f"{fix} Until then, jobs use the local cache.")


def _try_locks(path: str) -> str:
    """Return why `flock` cannot keep two holders apart on this file, or "" if it can."""
    with open(path, "r+b") as first, open(path, "r+b") as second:
        try:
            return "two holders were let in at once" if try_lock(first.fileno()) and try_lock(second.fileno()) else ""
        except OSError as error:
            return str(error.strerror)


def mount_of(path: str) -> tuple[str, str]:
    """Return the mount point that holds `path`, and the type of its file system."""
    path, found = os.path.realpath(path), ("/", "unknown file system")
    try:
        with open("/proc/self/mounts", "rb") as file:
            mounts = [os.fsdecode(line).split(" ") for line in file]
    except OSError:
        return found
    for _, escaped, kind, *_ in mounts:
        mount = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if os.path.commonpath([path, os.path.abspath(mount)]) == mount and len(mount) >= len(found[0]):
            found = mount, kind
    return found

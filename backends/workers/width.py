"""How many compiles this process should run at once."""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
from collections.abc import Iterator, Set
from pathlib import Path

from knobs.core import environ
from knobs.namespaces import compilation

MEMORY_A_JOB = 512 << 20  # a worker and its ptxas
_DESCRIPTORS_A_JOB, _DESCRIPTORS_FOR_THE_PROGRAM = 7, 24
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# The ranks on this host, as torchrun, Open MPI, MPICH and Slurm tell it.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def _local_ranks() -> int:
    """Return the number of the job's ranks on this host, as its launcher's variables say; or else 1."""
    counts = (re.match(r"[1-9]\d{0,5}", environ.getenv(name) or "") for name in _LOCAL_RANKS)
    return next((int(count[0]) for count in counts if count), 1)


def jobs() -> int:
    """Return `compilation.jobs`, or this rank's share of the cores and the free memory, as far as it may open files."""
    chosen = compilation.jobs
    if chosen is not None:
        return chosen
    allowed, ranks, cores = len(os.sched_getaffinity(0)), _local_ranks(), _cores_of_the_job()
    shared = cores if allowed * ranks <= cores else allowed  # A launcher may have given each rank its own cores.
    return max(1, min(allowed, int(min(shared, *_limits()) / ranks), _spare_descriptors() // _DESCRIPTORS_A_JOB))


def of_the_host() -> int:
    """Return how many compiles all the processes that share this one's cores should run at once."""
    return max(1, int(min(len(os.sched_getaffinity(0)), *_limits())))


def _cores_of_the_job() -> int:
    """Return the cores of the host, or of a control group above this process's own, which may be one rank's."""
    found = [os.cpu_count() or 1]
    for group in list(_groups({"cpuset"}))[1:] or _groups({"cpuset"}):
        spans = re.findall(r"(\d+)(?:-(\d+))?", _text(group / "cpuset.cpus.effective") or _text(group / "cpuset.cpus"))
        if spans:
            found.append(sum(int(last or first) - int(first) + 1 for first, last in spans))
    return min(found)


def _spare_descriptors() -> int:
    """Return how many more files this process may open, less a reserve for the program."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return limit - len(os.listdir("/proc/self/fd")) - _DESCRIPTORS_FOR_THE_PROGRAM
    except OSError:
        return 0


def _limits() -> Iterator[float]:
    """Yield how many jobs the free memory allows, and then each CPU quota of this process's control groups."""
    yield free_memory() / MEMORY_A_JOB
    for group in _groups():
        for quota, period in (
            (_number(group / "cpu.max"), _number(group / "cpu.max", r"\d+ ")),
            (_number(group / "cpu.cfs_quota_us"), _number(group / "cpu.cfs_period_us")),
        ):
            if math.isfinite(quota):
                yield math.ceil(quota / period)


def free_memory() -> float:
    """Return the bytes that are free on the host, or fewer under a control group's limit."""
    found = [_number(_PROC / "meminfo", "MemAvailable:") * 1024]
    for group in _groups():
        for limit, used in (("memory.max", "anon "), ("memory.limit_in_bytes", "total_rss ")):
            free = _number(group / limit) - _number(group / "memory.stat", used)
            if math.isfinite(free):
                found.append(free)
    return min(found)


def _groups(wanted: Set[str] = frozenset({"cpu", "memory"})) -> Iterator[Path]:
    """Yield the folders of this process's control groups, version 2 or 1, and of their parents.

    A parent's limit holds too. In a container, only the top folder may exist.
    """
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or wanted & set(controllers.split(",")):
            own = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _number(path: Path, after: str = "") -> float:
    """Return the number that follows `after` in a file; infinity if there is none, as for `max` or -1."""
    found = re.search(rf"^{after} *(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else math.inf


def _text(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""

"""What a graph of `torch.compile` is compiled under: the knobs, the device, and Inductor's folder."""

from __future__ import annotations

import os

from knobs.backends.adapters import torch
from knobs.backends.disk import files
from knobs.backends.kernels import targets
from knobs.backends.kernels.key import Key, Use
from knobs.backends.kernels.snapshot import Snapshot
from knobs.namespaces import runtime


def salt() -> str:
    """Return the knobs as a text for Inductor's keys. It is empty while all are at their default."""
    gpu = "hip" if torch.package().version.hip else "cuda"
    snapshot = Snapshot("cpu" if runtime.backend == "cpu" else gpu)
    if snapshot.forcing:
        return os.urandom(8).hex()
    items = Key(snapshot).select(Use.GRAPH)
    knobs = sorted((item for item in items if item.source), key=lambda item: item.name)
    return ",".join(map(str, [*knobs, *(item for item in items if not item.source)]))


def is_open_to_others(*paths: str) -> bool:
    """Return whether other users can write to Inductor's folder, or to these paths. Nothing is copied from there."""
    return files.others_can_write(os.path.abspath(torch.inductor_folder()), *paths)


def target() -> str:
    """Return the target with its model, as in "sm90 (NVIDIA H100)". It asks the driver, which a worker must not."""
    model = torch.system().get("device", {}).get("name")
    if not model or runtime.backend == "cpu":
        return "cpu"
    if torch.package().version.hip:
        return f"{targets.name_of('hip', model.partition(':')[0])} ({model})"
    major, minor = torch.package().cuda.get_device_capability()
    return f"{targets.name_of('cuda', 10 * major + minor)} ({model})"

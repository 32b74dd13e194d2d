"""Tells preloading when torch captures a CUDA graph, since no kernel may be loaded meanwhile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.warm import loads

_LOST = "preloading may break the capture of a CUDA graph"

# Neither class calls the other.
cuda = Group("CUDA graphs", lost=_LOST, stage=Stage.ON_DEMAND)
accelerator = Group("accelerator graphs", lost=_LOST, stage=Stage.ON_DEMAND, when=torch.has_accelerator_graphs)
offer = Group("graph captures", lost=_LOST)


@offer.setup
def _watch_once_preloading_begins(changes: Changes) -> None:
    changes.append(loads.before_preloading, _watch)


def _watch() -> None:
    """Apply the patches that tell of each capture."""
    cuda.set_active(True)
    accelerator.set_active(True)


@cuda.wrap("torch.cuda.graphs:CUDAGraph.capture_begin")
@accelerator.wrap("torch.accelerator.graphs:Graph.capture_begin")
def _begin(original: Callable[..., object], graph: object, *args: Any, **kwargs: Any) -> object:
    """Begin a capture, after waiting for the load under way. Preloading pauses until the capture ends."""
    from knobs.backends.warm.preloading import devices

    try:
        devices.capture_begins(graph)
        return original(graph, *args, **kwargs)
    except BaseException:
        devices.capture_ended(graph)
        raise


@cuda.wrap("torch.cuda.graphs:CUDAGraph.capture_end")
@accelerator.wrap("torch.accelerator.graphs:Graph.capture_end")
def _end(original: Callable[..., object], graph: object, *args: Any, **kwargs: Any) -> object:
    """End a capture, and let preloading go on."""
    from knobs.backends.warm.preloading import devices

    try:
        return original(graph, *args, **kwargs)
    finally:
        devices.capture_ended(graph)

"""Describes the GPU at hand as a card, for `knobs doctor --card`."""

from __future__ import annotations

from knobs.backends.adapters import torch, triton
from knobs.backends.kernels import targets
from knobs.backends.kernels.cards import Card
from knobs.core import state
from knobs.core.errors import KnobError

_TENSOR_MEMORY = {10: 512, 11: 512}  # columns, by NVIDIA's major version; no driver tells


def of_this_gpu() -> Card:
    """Return the card of the current device, from what Triton's driver and torch say of it."""
    state.using()
    try:
        cuda = torch.package().cuda
        driver = triton.driver()
        device, target = driver.get_current_device(), driver.get_current_target()
        of_torch, of_triton = cuda.get_device_properties(device), driver.utils.get_device_properties(device)
    except (ImportError, RuntimeError, AssertionError, ValueError) as error:
        raise KnobError(
            f"--card needs a GPU that both Triton and torch can use ({error}). Run it on the machine with the card; "
            "`knobs doctor` says what is wrong there."
        ) from None
    shared_memory = of_triton["max_shared_mem"]
    return Card(
        name=of_torch.name,
        target=targets.name_of(target.backend, target.arch),
        multiprocessors=of_torch.multi_processor_count,
        memory=of_torch.total_memory,
        l2_cache=of_torch.L2_cache_size,
        shared_memory=shared_memory,
        shared_memory_per_multiprocessor=getattr(of_torch, "shared_memory_per_multiprocessor", shared_memory),
        threads=getattr(of_torch, "max_threads_per_block", 1024),
        threads_per_multiprocessor=of_torch.max_threads_per_multi_processor,
        registers=of_triton["max_num_regs"],
        tensor_memory=_TENSOR_MEMORY.get(of_torch.major, 0) if target.backend == "cuda" else 0,
        clock_khz=of_triton["sm_clock_rate"],
        memory_clock_khz=of_triton["mem_clock_rate"],
        memory_bus_bits=of_triton["mem_bus_width"],
    )

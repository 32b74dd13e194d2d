"""Stands in for `torch.cuda`. All work is done when its call returns, so streams and events have nothing to order."""

from __future__ import annotations

import collections
import itertools
import threading
import time
import types
import uuid
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.pretend import pretence
from knobs.backends.pretend.errors import refusal
from knobs.backends.pretend.torch.places import means_the_card
from knobs.namespaces import runtime

_torch = torch.package()
_CUDA_VERSION, _HIP_VERSION = "12.8", "6.4.0"  # for a build of torch that has none
_SHARED_MEMORY_WITHOUT_OPT_IN = 48 << 10


def nothing(*_: Any, **__: Any) -> None:
    pass


def select(device: Any = None) -> int:
    """Return the card's index. Raise for any other GPU."""
    means_the_card(getattr(device, "idx", device))
    return 0


def version_of_cuda(real: str | None) -> str | None:
    return (real or _CUDA_VERSION) if pretence.card().backend == "cuda" else None


def version_of_hip(real: str | None) -> str | None:
    return (real or _HIP_VERSION) if pretence.card().backend == "hip" else None


def properties(device: Any = None) -> types.SimpleNamespace:
    select(device)
    card = pretence.card()
    is_nvidia = card.backend == "cuda"
    return types.SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        gcnArchName=card.name if is_nvidia else card.target,
        total_memory=card.memory,
        L2_cache_size=card.l2_cache,
        multi_processor_count=card.multiprocessors,
        max_threads_per_block=card.threads,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        regs_per_multiprocessor=card.registers,
        warp_size=card.warp_size,
        shared_memory_per_block=_SHARED_MEMORY_WITHOUT_OPT_IN if is_nvidia else card.shared_memory,
        shared_memory_per_block_optin=card.shared_memory,
        shared_memory_per_multiprocessor=card.shared_memory_per_multiprocessor,
        clock_rate=card.clock_khz,
        memory_clock_rate=card.memory_clock_khz,
        memory_bus_width=card.memory_bus_bits,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
        uuid=uuid.UUID(int=0),
    )


def free_and_total_memory(device: Any = None) -> tuple[int, int]:
    total = properties(device).total_memory
    return total, total


def memory_statistics(device: Any = None) -> dict[str, int]:
    """Return 0 for every figure: the card's memory is not counted."""
    return collections.defaultdict(int)


def start_cuda() -> None:
    """Stand in for the function that torch calls before all that reaches a real GPU."""
    raise refusal("This call of torch, or the thread that makes it (one that began before the pretence),")


def _is_outdated(cls: type) -> bool:
    """Return whether this is a class of ours that a module imported by name, in a pretence that is over."""
    return pretence.current is None and cls.__module__ == __name__


class Event:
    device = _torch.device("cuda", 0)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _torch.cuda.Event(*args, **kwargs) if _is_outdated(cls) else super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """Return the milliseconds that the CPU took between two events."""
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = nothing


class Stream(_torch.Stream):  # type: ignore[name-defined,misc]
    """It is a stream of the CPU's, since `Tensor.record_stream` takes nothing but a stream."""

    device, device_index = _torch.device("cuda", 0), 0
    _numbers = itertools.count()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if _is_outdated(cls):
            return getattr(_torch.cuda, cls.__name__)(*args, **kwargs)
        return super().__new__(cls, device="cpu")

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        select(device)
        self.priority, self.cuda_stream = priority, next(self._numbers)

    @property
    def stream_id(self) -> int:
        return self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return self.cuda_stream

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> Stream:
        _this_thread.outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(_this_thread.outer.pop())

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    wait_event = wait_stream = synchronize = nothing


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None, **kwargs: Any) -> None:
        super().__init__(device, **kwargs)
        self.cuda_stream = stream_ptr


_default_stream = Stream()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stream = _default_stream
        self.outer: list[Stream] = []


_this_thread = _Thread()


def default_stream(device: Any = None) -> Stream:
    return _default_stream


def current_stream(device: Any = None) -> Stream:
    return _this_thread.stream


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _this_thread.stream = stream


def for_any_device(real: Any, of_card: Any) -> Any:
    """Return the stand-in for `torch.Stream` or `torch.Event`, which makes an `of_card` unless told another device."""

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:  # a subclass of the program's
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            is_for_card = pretence.current is not None and (device is None or means_the_card(device))
            return (of_card if is_for_card else real)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real | of_card) if cls is stand_in else super().__instancecheck__(value)

    stand_in = Kind(real.__name__, (real,), {"__module__": real.__module__})
    return stand_in


def tensor_type(name: str) -> Any:
    """Return the stand-in for an old type of tensors, such as `torch.cuda.FloatTensor`."""
    of_host = getattr(_torch, name)

    class Kind(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return of_host(*args).cuda(device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, of_host) and value.is_cuda

    return Kind(name, (), {"__module__": "torch.cuda", "dtype": of_host.dtype, "is_cuda": True})


def scatter(tensor: Any, devices: Any, *_: Any) -> list[Any]:
    """Return a tensor's part for each GPU, as `DataParallel` asks. There is only one."""
    return [tensor.cuda(device) for device in devices]


def gather(tensors: Any, dim: int, destination: int | None) -> Any:
    """Return the parts of `scatter` as one tensor. The destination -1 is the host."""
    return _torch.cat(tensors, dim).to("cpu" if destination == -1 else "cuda")


class Graph:
    """A CUDA graph. Its capture runs the work and its replay does not, which is right only if results do not count."""

    def __init__(self, *_: Any, **__: Any) -> None:
        if not runtime.skip_launches:
            raise refusal("A CUDA graph, unless runtime.skip_launches is set,")

    def pool(self) -> tuple[int, int]:
        return 0, 0

    capture_begin = capture_end = instantiate = replay = reset = register_generator_state = nothing

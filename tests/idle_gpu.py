"""A GPU for which kernels are really compiled, and that launches nothing. It works without knobs too."""

import time

import triton
import triton.language as tl
import triton.testing
from triton.backends.compiler import GPUTarget


class Event:
    def __init__(self, **_):
        pass

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return (end.at - self.at) * 1e3 + 25


class IdleGPU:
    launched = None
    """The metadata of the latest launch."""

    class utils:
        get_device_properties = staticmethod(lambda device: {"max_shared_mem": 1 << 17, "multiprocessor_count": 1})
        load_binary = staticmethod(lambda *_: (1, 1, 1, 0, 1024))
        unload_module = staticmethod(lambda *_: None)

    class device:
        Event = Event
        synchronize = staticmethod(lambda: None)

    launcher_cls = staticmethod(lambda src, metadata: lambda *_: setattr(IdleGPU, "launched", metadata))
    get_current_device = get_current_stream = set_current_device = staticmethod(lambda *_: 0)
    get_empty_cache_for_benchmark = clear_cache = staticmethod(lambda *_: None)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 80, 32))
    get_device_interface = staticmethod(lambda: IdleGPU.device)
    get_benchmarker = staticmethod(lambda: triton.testing.do_bench)


class Pointer:
    """In place of a tensor."""

    dtype = tl.float32

    def data_ptr(self):
        return 0


def activate():
    triton.runtime.driver.set_active(IdleGPU())

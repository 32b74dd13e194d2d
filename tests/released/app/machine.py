"""What makes one machine look like another: a GPU that launches nothing, and a wheel of Triton with a fixed digest."""

import array
import functools

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

SM80, GFX942 = GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)


class IdleGPU:
    """Kernels are really compiled for it."""

    class utils:
        get_device_properties = staticmethod(lambda device: {"max_shared_mem": 2**16, "multiprocessor_count": 1})
        load_binary = staticmethod(lambda *_: (1, 1, 1, 0, 1024))
        unload_module = staticmethod(lambda *_: None)

    launcher_cls = staticmethod(lambda *_: lambda *_: None)
    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: SM80)


class Buffer(array.array):
    """In place of a torch tensor."""

    dtype = tl.float32

    def data_ptr(self):
        return self.buffer_info()[0]


def use_idle_gpu():
    triton.runtime.driver.set_active(IdleGPU())


def fix_tritons_digest():
    """The wheels of one release differ by Python and processor, and every key holds a digest of the wheel."""
    module = triton.runtime.cache if hasattr(triton.runtime.cache, "triton_key") else triton.compiler.compiler

    @functools.lru_cache
    def triton_key():
        return f"{triton.__version__} on any machine"

    module.triton_key = triton_key


def source(kernel):
    return triton.compiler.ASTSource(kernel, {"out": "*fp32", "count": "i32", "BLOCK": "constexpr"}, {"BLOCK": 8})

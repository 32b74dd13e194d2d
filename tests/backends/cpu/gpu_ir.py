"""Runs a kernel on the CPU from the IR that a GPU would get."""

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from knobs.backends.cpu.from_ir import runnable
from knobs.backends.kernels import front_end

H100 = GPUTarget("cuda", 90, 32)
B200 = GPUTarget("cuda", 100, 32)
MI300X = GPUTarget("hip", "gfx942", 64)


def build(target, kernel, *args):
    """Return the `run` of a kernel for these arguments."""
    backend = make_backend(target)
    _, kinds, _ = create_function_from_signature(kernel.signature, kernel.params, backend)(*args)
    signature = {name: kind for name, (kind, _) in zip(kernel.arg_names, kinds, strict=True)}
    constants = {name: value for name, value in zip(signature, args, strict=True) if signature[name] == "constexpr"}
    src = ASTSource(kernel, signature, constants)
    return runnable(src, front_end.run(src, target, backend.parse_options({})).text)


def launch(target, kernel, *args, programs=1):
    build(target, kernel, *args)(programs, 1, 1, *args)

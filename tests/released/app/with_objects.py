"""Kernels that read more than plain data. Their keys hold their text and line numbers, so only add at the end."""

import dataclasses
import enum

import kernels
import triton
import triton.language as tl


class Mask(enum.Enum):
    NONE = 0
    CAUSAL = 1


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    scale: float


CAUSAL, SIZES = tl.constexpr(Mask.CAUSAL), {"rows": 7.0}


@triton.constexpr_function
def rows():
    return SIZES["rows"]


@triton.jit
def masked(out, MASK: tl.constexpr):
    tl.store(out, rows() if MASK == CAUSAL else 1.5)


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], ["LAYER"], do_bench=kernels.benchmark)
@triton.jit
def scaled(out, LAYER: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), LAYER.scale)

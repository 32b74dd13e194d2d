"""The operators whose code for the CPU is much slower than the card's, or less exact, written with other operators."""

from __future__ import annotations

from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.pretend.torch.places import tensors_in
from knobs.namespaces import runtime

_torch = torch.package()
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
SOFTMAXES = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
LARGE_PRODUCT = 1 << 27  # multiplications
LONG_ROW = 1024
_LOW_PRECISION = (_torch.float16, _torch.bfloat16)


def multiply(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Multiply matrices of 16 bits in 32, as the card does. Most processors take far longer over the short types.

    While launches are skipped, a large product is zeros too.
    """
    tensors = [each for each in args if torch.is_tensor(each)]
    left, right, out = *tensors[-2:], kwargs.get("out")
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, _torch.dtype)]  # `out_dtype`
    dtype = given[0] if given else right.dtype
    dtypes = {each.dtype for each in ((left, right) if given else tensors_in([*tensors, out]))}
    if len(dtypes) > 1 or left.dim() != right.dim() or left.dim() < 2 or left.shape[-1] != right.shape[-2]:
        return operator(*args, **kwargs)  # It raises.
    if not (right.is_floating_point() or right.is_complex()) and left.numel() and right.numel():
        raise RuntimeError(f'"{name}_cuda" not implemented for {right.dtype}')
    if runtime.skip_launches and left.numel() * right.shape[-1] >= LARGE_PRODUCT:
        product = left.new_zeros((*left.shape[:-1], right.shape[-1]), dtype=dtype)
    elif given or dtype in _LOW_PRECISION:
        scales = {key: kwargs[key] for key in ("alpha", "beta") if key in kwargs}
        product = getattr(_torch, name)(*[each.float() for each in tensors], **scales)
    else:
        return operator(*args, **kwargs)
    if out is None:
        return product.to(dtype)
    return (out if out.shape == product.shape else out.resize_(product.shape)).copy_(product)


def softmax(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute a softmax, its logarithm, or the gradient of either.

    On the CPU these add up a row term by term, which over a vocabulary loses more digits than tests allow. `sum` adds
    in pieces, as the card does.
    """
    first, axis = args[0], args[-2]
    if kwargs or first.dtype not in (_torch.float32, _torch.float64) or not first.dim() or first.size(axis) < LONG_ROW:
        return operator(*args, **kwargs)
    first = first.contiguous()
    if name == "_softmax_backward_data":
        return (first - (first * args[1]).sum(axis, keepdim=True)).mul_(args[1])
    if name == "_log_softmax_backward_data":
        return args[1].contiguous().exp().mul_(-first.sum(axis, keepdim=True)).add_(first)
    peak = first.amax(axis, keepdim=True)
    result = (first - peak).exp_()
    total = result.sum(axis, keepdim=True)
    return result.div_(total) if name == "_softmax" else _torch.sub(first, peak, out=result).sub_(total.log())

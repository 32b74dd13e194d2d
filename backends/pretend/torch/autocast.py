"""`torch.autocast("cuda")` for pretended tensors.

torch applies it only to real ones, and its rules for the CPU differ. The names here are those of the functions and
methods that reach the operators which torch's documentation lists for CUDA.
"""

from __future__ import annotations

import functools
from typing import Any

from knobs.backends.adapters import torch, torch_modes
from knobs.backends.pretend.torch.places import is_on_card, tensors_in

_TO_LOW_PRECISION = frozenset(
    """matmul rmatmul mm mv bmm addmm addmv addr addbmm baddbmm chain_matmul linalg_multi_dot linalg_vecdot einsum
    linear prelu convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    linalg_matmul lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    multi_head_attention_forward""".split()  # noqa: SIM905
)
_TO_FLOAT32 = frozenset(
    """acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rdiv rtruediv rsqrt pow rpow square
    softplus layer_norm group_norm rms_norm norm frobenius_norm nuclear_norm normalize renorm dist pdist cdist
    cosine_similarity logsumexp cross_entropy nll_loss poisson_nll_loss kl_div l1_loss smooth_l1_loss huber_loss
    mse_loss cosine_embedding_loss hinge_embedding_loss margin_ranking_loss multilabel_margin_loss multi_margin_loss
    soft_margin_loss triplet_margin_loss binary_cross_entropy_with_logits interpolate""".split()  # noqa: SIM905
)
_TO_FLOAT32_WITHOUT_DTYPE = frozenset(
    """sum prod cumsum cumprod softmax softmin log_softmax linalg_norm linalg_vector_norm
    linalg_matrix_norm""".split()  # noqa: SIM905
)
_TO_WIDEST = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sample index_put tensordot scatter_add""".split()  # noqa: SIM905
)
_MADE_OF_OTHERS = ("square", "linalg_matmul", "linalg_norm")


def cast(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the arguments of a call, as autocast would pass them on."""
    package = torch.package()
    if not package.is_autocast_enabled("cuda") or kwargs.get("out") is not None:
        return args, kwargs
    name = getattr(function, "__name__", "")
    name = name[2:-2] if name.startswith("__") else name.removesuffix(".default")
    if name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    has_dtype = any(isinstance(each, package.dtype) for each in (*args, *kwargs.values()))
    if name in _TO_LOW_PRECISION and not has_dtype:
        dtype = package.get_autocast_dtype("cuda")
    elif name in _TO_FLOAT32 or (name in _TO_FLOAT32_WITHOUT_DTYPE and not has_dtype):
        dtype = package.float32
    elif name in _TO_WIDEST:
        dtypes = [each.dtype for each in tensors_in((*args, *kwargs.values())) if _is_cast(each)]
        dtype = functools.reduce(package.promote_types, dtypes, package.get_autocast_dtype("cuda"))
    else:
        return args, kwargs
    if name not in _MADE_OF_OTHERS and torch_modes.is_left_alone_by_autocast(name):  # Releases differ.
        return args, kwargs
    return _converted(args, dtype), {key: _converted(value, dtype) for key, value in kwargs.items()}


def _is_cast(tensor: Any) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.package().float64 and is_on_card(tensor)


def _converted(value: Any, dtype: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(each, dtype) for each in value)
    return value.to(dtype) if torch.is_tensor(value) and _is_cast(value) else value

"""Defaults of the kernel language."""

from __future__ import annotations

from knobs.core.kinds import env_bool, env_choice
from knobs.namespaces.base import triton_namespace


class language_knobs(triton_namespace, in_key=True):
    """Defaults of the kernel language."""

    fp32_default = env_choice(
        "TRITON_F32_DEFAULT",
        None,
        ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
        help="The precision of `tl.dot` on float32 when the call names none. Unset, tf32 where the target has it.",
    )
    default_fp_fusion = env_bool(
        "TRITON_DEFAULT_FP_FUSION",
        True,
        help="Fuse a multiply and an add into one rounding, unless a launch passes `enable_fp_fusion`.",
    )
    force_disable_fp_fusion = env_bool(
        "TRITON_FORCE_DISABLE_FP_FUSION",
        releases="3.9+",
        help="Never fuse a multiply and an add, even if a launch asks for it.",
    )

    def fp_fusion_enabled(self, requested: bool | None) -> bool:
        """Whether a kernel that passes `enable_fp_fusion=requested` is fused."""
        if self.force_disable_fp_fusion:
            return False
        return self.default_fp_fusion if requested is None else requested

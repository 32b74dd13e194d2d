"""The errors that the CPU backend raises."""

from knobs.core.errors import KnobError


class UnsupportedError(KnobError):
    """A kernel uses something that the CPU backend cannot compile."""


class KernelAssertionError(KnobError, AssertionError):
    """A `tl.device_assert` failed."""


class OutOfBoundsError(KnobError, IndexError):
    """A kernel was about to reach outside its argument tensors. `cpu.check_bounds` says what is checked."""

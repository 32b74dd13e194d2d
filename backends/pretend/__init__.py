"""Pretends that a card is there, while `runtime.pretend` names one.

Triton gets a `driver` that compiles for the card and launches on the CPU. `tuning` picks a candidate without timing,
`compiles` follows what the workers make, and `findings` reports what does not fit. The folder `torch` keeps the card's
tensors on the CPU. The bridge applies all of this, and imports none of it until the knob is set.
"""

from knobs.backends.pretend.errors import CannotPretend

__all__ = ["CannotPretend"]

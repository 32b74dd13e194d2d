"""Makes the code that reads a variable with C's `getenv` see the value that its knob has.

Triton's C++ takes only 1, true and on as true, and knows nothing of assignments. So it is shown each value in the
plainest spelling, beside `os.environ`, which keeps what the user wrote.
"""

from __future__ import annotations

import os
import sys

from knobs.backends.bridge.patching import Patches
from knobs.core import environ, registry, state
from knobs.core.errors import KnobError
from knobs.core.slots import Slot, Write
from knobs.namespaces import runtime
from knobs.namespaces.base import too_late

_slots: list[Slot] = []


def apply(patches: Patches) -> None:
    _slots[:] = [slot for slot in registry.slots() if slot.knob.native and slot.knob.releases]
    patches.on_undo(_slots.clear)
    patches.observe(lambda _: align(), _slots.__contains__)
    patches.set_item(too_late, runtime._slot("default_backend"), _driver_is_chosen)
    align()


def _driver_is_chosen(backend: str | None) -> str | None:
    if backend == runtime.default_backend or vars(sys.modules["triton.runtime.driver"].driver).get("_default") is None:
        return None
    return (
        "runtime.default_backend is read once, when Triton first needs a driver, so it now affects only child "
        "processes. Set it earlier."
    )


def _text(slot: Slot, origin: str, write: Write) -> bytes | None:
    text = slot.knob.to_env(slot.setting(origin, write))
    return os.fsencode(text[0]) if text and text[0] else None


def align() -> dict[Slot, str]:
    """Show C++ the knobs' values. Returns what it sees instead for those that may not be mirrored."""
    unreached = {}
    with state.lock:
        for slot in _slots:
            if not (slot.writes or slot.files or slot.key in environ.data):
                continue
            try:
                layers = list(slot.layers())
                reaching = next(
                    ((origin, write) for origin, write in layers if origin == "env" or write.mirrored), None
                )
                shown = _text(slot, *reaching) if reaching else None
                if layers and layers[0] != reaching and shown != _text(slot, *layers[0]):
                    unreached[slot] = os.fsdecode(shown or b"")
            except KnobError:
                continue  # whoever reads the knob is told
            environ.show_native(slot.key, shown)
    return unreached

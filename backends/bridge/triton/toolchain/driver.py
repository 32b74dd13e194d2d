"""Makes one of our drivers, the CPU's or a pretended card's, Triton's active one. The latest to be asked for wins."""

from __future__ import annotations

from collections.abc import Callable

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes

group = Group(
    "active driver", lost="neither the CPU backend nor a pretended card is used", stage=Stage.ON_DEMAND, after="triton"
)

_drivers: list[object] = []


@group.custom("triton.runtime.driver:driver")
def _set_the_latest(changes: Changes, module: object, name: str) -> None:
    """Set the attributes behind `driver.active`, since reading that would start a GPU's driver."""
    attributes = vars(getattr(module, name))
    for each in [each for each in attributes if each.lstrip("_") in ("active", "default")]:
        changes.set_item(attributes, each, _drivers[-1] if _drivers else attributes[each])  # `doctor` tries it bare.


def activate(changes: Changes, make: Callable[[object], object]) -> None:
    """Use the driver `make(the one that it displaces)` until `changes` are undone."""
    attributes = vars(triton.drivers())
    driver = make(attributes.get("_active", attributes.get("active")))
    changes.on_undo(_update)
    changes.append(_drivers, driver)
    _update()


def _update() -> None:
    group.set_active(False)
    group.set_active(bool(_drivers))

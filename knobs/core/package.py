"""The attributes of the package `knobs`: a slip in an assignment is an error, and a namespace is `knobs.NAME`."""

from __future__ import annotations

import sys

from knobs.core import registry
from knobs.core.errors import KnobNameError, KnobValueError, did_you_mean
from knobs.core.holder import Holder
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from knobs.core.blocks import Scope
    from knobs.core.namespace import base_knobs
else:
    ModuleType = type(sys)

SUBPACKAGES = ("backends", "cli", "core", "namespaces", "sources", "testing")

_stand_ins: dict[str, list[Scope]] = {}  # by namespace, the scopes in which it has the values of a copy


class Package(ModuleType):
    """The class of the module `knobs`. Only a module's class can see an assignment."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in SUBPACKAGES:
            return super().__setattr__(name, value)
        present: Any = getattr(self, name, None)
        if present is None:
            raise KnobNameError(f"knobs has no setting {name!r}. {_hint(name)}")
        if isinstance(present, Holder):
            return _stand_in(name, present, value)  # type: ignore[arg-type]
        if name == "propagate_env" and value not in (True, False):
            raise KnobValueError("knobs.propagate_env takes a boolean. Assign True or False.")
        if callable(present) and not callable(value):  # A mock may take a function's place.
            raise KnobValueError(f"knobs.{name} is no setting. Call it: knobs.{name}(...).")
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """Put a replaced namespace back. `mock.patch` ends this way if the name had not been read before."""
        if _stand_ins.get(name):
            _stand_ins[name].pop().__exit__()
        else:
            super().__delattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the package by its name. cloudpickle does that only for modules of the plain class."""
        return __import__, (self.__name__,)


def _hint(name: str) -> str:
    """Return a sentence that names the knobs which `knobs.NAME` may have meant."""
    slots = registry.slots()
    meant = [f"knobs.{slot.name}" for slot in slots if name.lower() in (slot.knob.name, slot.knob.key.lower())]
    if meant:
        return f"Did you mean {' or '.join(meant)}?"
    known = ["propagate_env", *(slot.name for slot in slots)]
    return did_you_mean(name, known, "Each knob is in a namespace, as in knobs.runtime.debug; `knobs show` lists them.")


def _stand_in(name: str, original: base_knobs, value: Any) -> None:
    """Carry out `knobs.cache = knobs.cache.copy()`, with which tests written for `triton.knobs` get a clean namespace.

    Much holds on to the namespace itself, so it stays. It takes the copy's values in a scope, which ends when the
    original is put back.
    """
    if type(value) is not type(original):
        example = "dir" if "dir" in original._declared else next(iter(original._declared), "NAME")
        raise KnobValueError(
            f"knobs.{name} is a namespace, and cannot be replaced by a {type(value).__name__}. Assign one of its "
            f"knobs, such as knobs.{name}.{example}; print(knobs.{name}) lists them."
        )
    if value is not original:
        settings = value._settings()
        scope = original.scope()
        scope.__enter__()
        _stand_ins.setdefault(name, []).append(scope)
        original.reset()._take(settings)
    elif _stand_ins.get(name):
        _stand_ins[name].pop().__exit__()


def is_free(name: str) -> bool:
    """Whether `knobs.NAME` may be a namespace of someone else's."""
    return not (name.startswith("_") or name in SUBPACKAGES or name in sys.modules["knobs"].__all__)


def expose(name: str, namespace: Holder) -> None:
    """Make a registered namespace `knobs.NAME`, unless the package has a use of its own for that name."""
    if is_free(name):
        vars(sys.modules["knobs"])[name] = namespace

"""`env_base`: the descriptor through which a knob is read and written."""

from __future__ import annotations

from knobs.core import registry
from knobs.core.declaration import Declaration
from knobs.core.lean import TYPE_CHECKING, TypeVar, overload
from knobs.core.reading import Traceable, reader
from knobs.core.slots import Env, env, slot_of

if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self

    _Descriptor = object
else:
    _Descriptor = Traceable  # Its C implementation reaches our reader faster than a `__get__` in Python would.

SetType = TypeVar("SetType")
GetType = TypeVar("GetType")


class env_base(Declaration[SetType, GetType], _Descriptor):
    """A setting that is read from the variable `key`. `SetType` is what it is set as, `GetType` what it reads as.

    `default` may be a function, of nothing or of the namespace; it is asked at each read. The options:

    - `help`: what the knob does.
    - `aliases`: former names (lower case) and former variables (upper case). They work, with a warning.
    - `in_key`: whether the knob changes generated code. A string says why it does not.
    - `recompiles`: it acts only during a compile, so while it is set a cached kernel is compiled again.
    - `secret`: its value is masked wherever it would be shown, and a write never puts it in the environment. The
      variable `KEY_FILE` may name a file that holds it.
    - `runs_code`: it names a program or a library, or steers one. Commands that report do not obey it in a file that
      they found by themselves.
    - `native`: code outside Python reads the variable itself, so the knob cannot be `local`.
    - `local`: false if it cannot be `local` for another reason.
    - `releases`: the Triton releases that have it, such as "3.6+" or "3.4-3.5".

    A new kind overrides `from_env` (text to `SetType`) and, if the two types differ, `transform`; or it overrides `get`
    and reads the variable itself. `check` and `to_env` let it refuse assignments and mirror its own types.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("knobs."):
            cls._foreign = True
            cls.stable = cls.plain = False
            cls.reads_itself = cls.get is not Declaration.get or cls.env_val is not Declaration.env_val
            cls.key_varies = cls.reads_itself

    def __set_name__(self, objclass: type[object], name: str) -> None:
        self.name = name

        def write(holder: Any, value: Any = env) -> None:
            slot_of(holder, self).assign(value)

        property.__init__(self, reader(self), write, write, self.help)  # type: ignore[arg-type]
        self.__doc__ = self.help
        self._trace(lambda holder: getattr(holder._opaque, name))  # type: ignore[attr-defined]

    if TYPE_CHECKING:

        @overload
        def __get__(self, obj: None, objclass: type[object] | None = None) -> Self: ...
        @overload
        def __get__(self, obj: object, objclass: type[object] | None = None) -> GetType: ...
        def __get__(self, obj: object, objclass: type[object] | None = None) -> Self | GetType: ...
        def __set__(self, obj: object, value: SetType | Env) -> None: ...
        def __delete__(self, obj: object) -> None: ...

    def _own_default(self) -> SetType:
        """Return the default for a caller who has only the descriptor: that of its registered namespace, if any."""
        holders = registry.holders() if self.derive else ()
        name = getattr(self, "name", "")
        return self.default_for(next((each for each in holders if each._declared.get(name) is self), None))


class env_opt_base(env_base["SetType | None", "GetType | None"]):
    """A knob that is `None` unless it is set. Assigning `None` removes its variable."""

    optional = True

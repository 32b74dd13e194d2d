"""Knobs of plain types: text, booleans, numbers, choices, lists, secrets and classes."""

from __future__ import annotations

import os
import sys

from knobs.core import untried
from knobs.core.declaration import GetType, SetType
from knobs.core.descriptor import env_base, env_opt_base
from knobs.core.environ import getenv
from knobs.core.errors import Invalid, did_you_mean
from knobs.core.lean import TYPE_CHECKING, TypeVar, overload
from knobs.core.printable import MASK

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence  # noqa: F401
    from typing import Any, Literal, Protocol

    from typing_extensions import Unpack

    from knobs.core.declaration import Options

    Item = TypeVar("Item", covariant=True)

    class _Yields(Protocol[Item]):
        def __iter__(self) -> Iterator[Item]: ...

    # An iterable, spelt so that mypy makes `Literal["a", "b"]` of `("a", "b")`: the tuple has it keep the literals,
    # and a protocol of our own has it unite them.
    _Choices = _Yields[Item] | tuple[Literal[""], ...]

T = TypeVar("T")

BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on", "y"), True),
    **dict.fromkeys(("0", "false", "no", "off", "n"), False),
}


class _text(env_base[SetType, GetType]):
    """The base of text knobs. An assigned `Path` becomes its text."""

    kind = "text"

    def check(self, val: Any) -> Any:
        if isinstance(val, os.PathLike):
            return os.fsdecode(val)
        if not isinstance(val, str):
            raise Invalid("is not text", "Assign a str.")
        return val


class env_str(_text[str, str]):
    def __init__(self, key: str, default: str | Callable[..., str] = "", **options: Unpack[Options]) -> None:
        super().__init__(key, default, **options)


class env_str_callable_default(env_str):
    """Text whose default is what `default_factory` returns, at each read."""

    def __init__(self, key: str, default_factory: Callable[..., str], **options: Unpack[Options]) -> None:
        super().__init__(key, default_factory, **options)
        self.default_factory = default_factory


class env_opt_str(_text[str | None, str | None], env_opt_base[str, str]):
    def key_text(self, val: str | None, holder: Any) -> str | None:
        """Return the text that a setting adds to a cache key, or `None` for the default. Empty text counts as unset."""
        return super().key_text(val or None, holder)  # a child reads the blank variable as unset


class Secret(str):
    """Text whose `repr` is masked, so that it stays out of tracebacks and printed settings."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(MASK)


class env_secret(env_opt_str):
    """Optional text that is never shown and never part of a key."""

    kind = "secret"

    def __init__(self, key: str, **options: Unpack[Options]) -> None:
        options["secret"] = True
        super().__init__(key, **options)

    def transform(self, val: str | None) -> str | None:
        return None if val is None else Secret(val)


class _boolean(env_base[SetType, GetType]):
    """The base of boolean knobs. A variable may be 1, true, yes, on or y, or their opposites, in any letter case."""

    kind = "boolean"

    def from_env(self, val: str) -> Any:
        if val.lower() not in BOOLEANS:
            raise Invalid(
                "is not a boolean", did_you_mean(val, ("true", "false", "yes", "no", "on", "off"), "Use 1 or 0.")
            )
        return BOOLEANS[val.lower()]

    def check(self, val: Any) -> Any:
        if not isinstance(val, int) or val not in (0, 1):
            raise Invalid("is not a boolean", "Assign True or False.")
        return bool(val)


class env_bool(_boolean[bool, bool]):
    def __init__(self, key: str, default: bool | Callable[..., bool] = False, **options: Unpack[Options]) -> None:
        super().__init__(key, default, **options)


class env_opt_bool(_boolean[bool | None, bool | None], env_opt_base[bool, bool]):
    pass


def getenv_bool(key: str, default: T) -> bool | T:
    """Return a variable as a boolean, or `default` if it is unset or blank."""
    text = getenv(key)
    return env_bool(key).parse(text) if text else default


class env_bool_or_str(env_base[bool | str, bool | str]):
    """A switch that also takes other text, such as the name of the one thing to switch on."""

    kind = "boolean or text"

    def __init__(self, key: str, **options: Unpack[Options]) -> None:
        super().__init__(key, False, **options)

    def from_env(self, val: str) -> bool | str:
        return BOOLEANS.get(val.lower(), val)

    def check(self, val: Any) -> bool | str:
        if not isinstance(val, bool | str):
            raise Invalid("is neither a boolean nor text", "Assign True, False or a str.")
        return val if isinstance(val, bool) else self.from_env(val.strip() or "0")


class number(env_base[SetType, GetType]):
    """The base of numeric knobs: `min` and `max` are inclusive bounds."""

    def __init__(
        self,
        key: str,
        default: SetType | Callable[..., SetType] | None = None,
        *,
        min: float | None = None,
        max: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(key, 0 if default is None and not self.optional else default, **options)  # type: ignore[arg-type]
        self.min, self.max = min, max
        if self._default is not None and self.derive is None and not self._foreign:
            self.default = self._default = self.check(self._default)

    def bounded(self, val: Any) -> Any:
        """Return `val` if it is finite and within the bounds. Raise `Invalid` otherwise."""
        if val != val or val in (float("inf"), float("-inf")):
            raise Invalid("is not a finite number", "Give an ordinary number.")
        if self.min is not None and val < self.min:
            raise Invalid("is too small", f"The least is {self.min}.")
        if self.max is not None and val > self.max:
            raise Invalid("is too large", f"The most is {self.max}.")
        return val


class _integer(number[SetType, GetType]):
    kind = "integer"

    def from_env(self, val: str) -> Any:
        try:
            parsed = int(val)
        except ValueError:
            raise Invalid("is not an integer", "Use a whole number, such as 4.") from None
        return self.bounded(parsed)

    def check(self, val: Any) -> Any:
        if isinstance(val, bool) or not hasattr(val, "__index__"):
            raise Invalid("is not an integer", "Assign an int.")
        return self.bounded(int(val))


class env_int(_integer[int, int]):
    pass


class env_opt_int(_integer[int | None, int | None], env_opt_base[int, int]):
    pass


class env_float(number[float, float]):
    kind = "number"

    def from_env(self, val: str) -> float:
        try:
            parsed = float(val)
        except ValueError:
            raise Invalid("is not a number", "Use a decimal point, as in 0.5.") from None
        return self.check(parsed)

    def check(self, val: Any) -> float:
        if isinstance(val, bool) or not isinstance(val, int | float):
            raise Invalid("is not a number", "Assign a float.")
        return float(self.bounded(val))


class env_choice(env_base[T, T]):
    """One of `choices`: strings, numbers or members of an enum. With a default of `None` it is optional."""

    kind = "choice"

    @overload
    def __init__(
        self: env_choice[Item | None], key: str, default: None, choices: _Choices[Item], **options: Unpack[Options]
    ) -> None: ...
    @overload  # A default of the type `T` would widen the choices to `str`.
    def __init__(
        self, key: str, default: str | Callable[..., str], choices: _Choices[T], **options: Unpack[Options]
    ) -> None: ...
    @overload
    def __init__(
        self, key: str, default: T | Callable[..., T], choices: _Choices[T], **options: Unpack[Options]
    ) -> None: ...
    def __init__(self, key: str, default: Any, choices: Iterable[Any], **options: Unpack[Options]) -> None:
        super().__init__(key, default, **options)
        self.choices: tuple[T, ...] = tuple([choice for choice in choices if choice is not None])
        self.optional = default is None
        self._by_text = {str(getattr(choice, "value", choice)): choice for choice in self.choices}

    def _unknown(self, val: Any) -> Invalid:
        """Return the complaint about a value that is none of the choices."""
        return Invalid(f"is not one of {', '.join(self._by_text)}", did_you_mean(str(val), self._by_text))

    def from_env(self, val: str) -> T:
        if val in self._by_text:
            return self._by_text[val]
        for text, choice in self._by_text.items():
            if text.lower() == val.lower():
                return choice
        raise self._unknown(val)

    def check(self, val: Any) -> T:
        for choice in self.choices:
            if choice == val and isinstance(choice, bool) == isinstance(val, bool):
                return choice
        raise self._unknown(val)

    def to_env(self, val: T) -> tuple[str | None]:
        return (None if val is None else str(getattr(val, "value", val)),)


class listing(env_base[SetType, list[str]]):
    """The base of list knobs. The text is items between `separators`, or a JSON array when an item holds one."""

    stable = False  # each read gets a list of its own
    separators = ","

    def __init__(self, key: str, default: Any = (), **options: Unpack[Options]) -> None:
        super().__init__(key, default, **options)
        if self.derive is None:
            self.default = self._default = self.check(default)

    def item(self, val: Any) -> str:
        """Check one item of the list, and return it as it is kept."""
        if not isinstance(val, str):
            raise Invalid("is not a list of text", "Make each item a str.")
        return val

    def from_env(self, val: str) -> Any:
        if val.startswith("["):
            import json

            try:
                items = json.loads(val)
            except (ValueError, RecursionError):
                raise Invalid("is not a list", 'Write a,b or ["a", "b"].') from None
            return self.check(items)
        for separator in self.separators[1:]:
            val = val.replace(separator, self.separators[0])
        return [self.item(part.strip()) for part in val.split(self.separators[0]) if part.strip()]

    def check(self, val: Any) -> Any:
        if not isinstance(val, list | tuple):
            raise Invalid("is not a list", "Assign a list, even for one item.")
        return [self.item(item) for item in val]

    def transform(self, val: Any) -> list[str]:
        return list(val)

    def to_env(self, val: Any) -> tuple[str]:
        text = self.separators[0].join(val)
        if text.startswith("[") or not text or self.from_env(text) != list(val):
            import json

            text = json.dumps(list(val))
        return (text,)


class env_list(listing["Sequence[str]"]):
    """A list of texts, written `a,b` or as a JSON array in the variable."""

    kind = "list"


class env_class(env_opt_base["type[T] | str", "type[T]"]):
    """A class, written `MODULE:CLASS` in the variable, that has a base class named `type`."""

    kind = "class"

    def __init__(self, key: str, type: str, **options: Unpack[Options]) -> None:
        options["runs_code"] = True
        super().__init__(key, **options)
        self.type = type

    def from_env(self, val: str) -> Any:
        """Import the class that `MODULE:CLASS` names, and return it. One that must not be tried stays text."""
        module, _, path = (part.strip() for part in val.partition(":"))
        if not module or not path:
            raise Invalid("is not of the form MODULE:CLASS", "Write it as package.module:ClassName.")
        if untried.includes(val):
            return val
        import importlib

        try:
            found: Any = importlib.import_module(module)
            for name in path.split("."):
                found = getattr(found, name)
        except (ImportError, AttributeError, TypeError) as error:
            raise Invalid(f"cannot be imported: {error}", "Check the spelling, and that it is installed.") from None
        return self._subclass(found)

    def check(self, val: Any) -> Any:
        return self.from_env(val) if isinstance(val, str) else self._subclass(val)

    def transform(self, val: Any) -> Any:
        """Return the class. For one that must not be tried, warn and return `None`."""
        if not isinstance(val, str):
            return val
        if untried.includes(val):
            untried.warn(val)
            return None
        return self.from_env(val)

    def _subclass(self, val: Any) -> Any:
        """Return `val` if one of its base classes is named `type`. Raise `Invalid` otherwise."""
        if not any(base.__name__ == self.type for base in getattr(val, "__mro__", ())):
            raise Invalid(f"is not of type {self.type!r}", f"Name a class that inherits from {self.type}.")
        return val

    def to_env(self, val: Any) -> tuple[str | None] | None:
        """Return `MODULE:CLASS`. A class that another process could not import has no text."""
        if val is None or isinstance(val, str):
            return (val,)
        importable = (
            val.__module__ != "__main__" and getattr(sys.modules.get(val.__module__), val.__name__, None) is val
        )
        return (f"{val.__module__}:{val.__name__}",) if importable else None

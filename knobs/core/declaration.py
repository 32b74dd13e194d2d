"""What a knob is, apart from its value: its variable, type, default and share of the key."""

from __future__ import annotations

import os

from knobs.core import environ
from knobs.core.errors import Invalid, KnobError, KnobValueError
from knobs.core.lean import TYPE_CHECKING, Generic, TypeVar
from knobs.core.printable import MASK, has_password, without_passwords

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, TypedDict

    from typing_extensions import Unpack

    class Options(TypedDict, total=False):
        """What any knob may declare; `env_base` explains each."""

        help: str
        aliases: Sequence[str]
        releases: str
        in_key: bool | str
        recompiles: bool
        secret: bool
        runs_code: bool
        native: bool
        local: bool
        for_workers: bool


SetType = TypeVar("SetType")
GetType = TypeVar("GetType")

_MAX_TEXT = 100_000
_MAX_BYTES = 130_000  # Linux refuses to start a child with a variable of more than 128 KiB.


def require_fits_a_variable(text: str) -> None:
    """Raise `Invalid` if the text has a NUL, or is too long for an environment variable."""
    if "\0" in text or len(text) > _MAX_TEXT or len(text.encode(errors="replace")) > _MAX_BYTES:
        fix = f"Use no NUL, and at most {_MAX_TEXT} characters in {_MAX_BYTES} bytes."
        raise Invalid("does not fit in a variable", fix)


def _deriver(default: Any) -> Callable[[Any], Any] | None:
    """Return a callable default as a function of the namespace, whether or not it takes that argument."""
    if not callable(default):
        return None
    code = getattr(default, "__code__", None)
    if code is not None:
        required = code.co_argcount - len(default.__defaults__ or ())
        if hasattr(default, "__self__"):
            required -= 1
        if required == 1:
            return default  # type: ignore[no-any-return]
    return lambda _: default()


class Declaration(Generic[SetType, GetType]):
    """The part of `env_base` that needs no namespace's state."""

    kind = "value"  # how the docs and the command line name the type
    optional = False
    stable = True  # `transform` gives one immutable value for one setting
    plain = True  # so does `from_env`
    reads_itself = False  # `get` decides the value, not our sources
    key_varies = False  # it may add to a key while it is not assigned and its variable is unset
    refuses_blank = False  # a blank variable is an error, where it would otherwise count as unset
    aliases: tuple[str, ...] = ()
    old_keys: tuple[str, ...] = ()
    renamed = True  # `old_keys` are out of date, as opposed to equally good
    _foreign = False  # its class is defined outside this package

    name: str

    def __init__(
        self, key: str, default: SetType | Callable[..., SetType] | None = None, **options: Unpack[Options]
    ) -> None:
        self.key = key
        self.raw_key = os.fsencode(key)
        self._default = default
        self.derive = _deriver(default)
        # Descriptors in Triton 3.4's form call `self.default()`; later ones, which define `get`, use it as a value.
        calls_default = self._foreign and type(self).get is Declaration.get
        self.default: Any = self._own_default if calls_default else default
        self.help = options.pop("help", "")
        aliases = options.pop("aliases", None)
        if aliases:
            aliases = (aliases,) if isinstance(aliases, str) else aliases
            self.aliases = tuple([alias for alias in aliases if not alias.isupper()])
            self.old_keys = tuple([alias for alias in aliases if alias.isupper()])
            self.key_varies = self.key_varies or bool(self.old_keys)
        self.releases = options.pop("releases", None)
        self.in_key = options.pop("in_key", None)
        self.recompiles = options.pop("recompiles", False)
        self.secret = options.pop("secret", False)
        self.runs_code = options.pop("runs_code", False)
        self.for_workers = options.pop("for_workers", True)
        self.native = options.pop("native", False)
        self.local = options.pop("local", True) and not self.native
        # Whether code other than ours reads the variable, which must then hold the value even if that is a secret.
        self._read_directly = self.native or (self.reads_itself and self._foreign)
        self.file_key = f"{key}_FILE" if key and self.secret and not self._read_directly else ""
        self.handle_key = f"KNOBS_SECRET_{key}"
        if options:
            raise TypeError(f"{type(self).__name__}({key!r}) has no option {next(iter(options))!r}")
        if "=" in key or "\0" in key:
            raise KnobValueError(f"{key!r} cannot be the name of a variable. Leave out '=' and NUL.")
        if self.secret and self.in_key is True:
            raise KnobValueError(f"{key} is secret, so it cannot be part of a key. Drop in_key=True.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r})"

    # What a kind of knob defines

    def from_env(self, val: str) -> SetType:
        """Parse text that is not blank. Raise `ValueError` for text that is no value."""
        return val  # type: ignore[return-value]

    def check(self, val: Any) -> SetType:
        """Return an assigned value as it is to be kept. Raise `ValueError` to refuse it."""
        return val  # type: ignore[no-any-return]

    def transform(self, val: SetType) -> GetType:
        """Turn a setting into the value that is read."""
        return val  # type: ignore[return-value]

    def to_env(self, val: SetType) -> tuple[str | None] | None:
        """Return the variable's text for a setting, in the form of `toenv`."""
        return environ.toenv(val)

    def key_text(self, val: SetType, holder: Any) -> str | None:
        """Return the text that a setting adds to a cache key, or `None` if the setting is the default."""
        if val == self.default_for(holder) and not self.reads_itself:
            return None
        if isinstance(val, bool):
            return "true" if val else "false"
        text = self.to_env(val)
        return repr(val) if text is None or text[0] is None else text[0]

    @property
    def env_val(self) -> str | None:
        """The variable's text, or `None` if it is unset or blank."""
        return environ.getenv(self.key) or None

    def get(self) -> GetType:
        """Return the value that the variable and the default give, whatever is assigned."""
        text = self.env_val
        return self.transform(self._own_default() if text is None else self.parse(text))

    def value_in(self, source: Any) -> GetType:
        """Return the value of a knob that `reads_itself`, for a source that the program did not write."""
        return self.get()

    def found_in(self) -> str | None:
        """Return where `get` finds a value outside the sources that knobs knows, or `None`."""
        return None

    # What is the same for all kinds

    def default_for(self, holder: Any) -> SetType:
        """Return the default setting in the namespace `holder`."""
        return self._default if self.derive is None else self.derive(holder)  # type: ignore[return-value]

    def _own_default(self) -> SetType:
        return self.default_for(None)

    def enters_key(self, holder: Any) -> bool:
        """Whether the knob is part of the cache key, by its own option or by that of its namespace."""
        if self.in_key is None:
            return bool(self.key and not self.secret and getattr(holder, "_in_key", False))
        return self.in_key is True

    def conceals(self, text: str) -> bool:
        """Whether this text of the knob is a secret, which is kept out of the environment."""
        return bool(text) and not self._read_directly and (self.secret or has_password(text))

    @property
    def variables(self) -> tuple[str, ...]:
        """The knob's own variable, and the variables that can stand for it. See `secret_sources.py`."""
        return (self.key, self.file_key, self.handle_key) if self.file_key else (self.key, self.handle_key)

    def shown(self, value: Any) -> str:
        """Return a value as a message may quote it: masked and shortened."""
        text: str = without_passwords(repr(MASK if self.secret and value is not None else value))
        return text if len(text) <= 200 else f"{text[:200]}..."

    def parse(self, text: str, *, name: str = "", source: str = "the environment", variable: str = "") -> SetType:
        """Call `from_env`. An error names the variable, the text, the knob and where the text came from."""
        text = text.strip()
        try:
            if len(text) > _MAX_BYTES:
                require_fits_a_variable(text)
            return self.from_env(text)
        except KnobError:
            raise
        except ValueError as error:
            context = f"{name}, from {source}" if name else f"from {source}"
            raise self._refusal(f"{variable or self.key}={self.shown(text)}", error, f" ({context})") from None

    def accept(self, value: Any, name: str) -> SetType:
        """Call `check`. An error names the knob and the value."""
        if value is None and self.optional:
            return None  # type: ignore[return-value]
        try:
            checked = self.check(value)
            if isinstance(checked, (str, list)) and self.key:
                require_fits_a_variable(checked if isinstance(checked, str) else ",".join(map(str, checked)))
            return checked
        except KnobError:
            raise
        except ValueError as error:
            raise self._refusal(f"{name} = {self.shown(value)}", error, "") from None

    def kept(self, value: Any, slot: Any) -> None:
        """Take note of a value that `slot` has accepted. A kind of knob may override this."""

    def _refusal(self, subject: str, error: ValueError, context: str) -> KnobValueError:
        """Build the error for a value that `from_env` or `check` refused."""
        if not isinstance(error, Invalid):
            error = Invalid("is not valid" if self.secret else f"is not valid: {error}")
        return KnobValueError(f"{subject} {error.cause}{context}. {error.fix}".strip())

    def require_local(self, name: str) -> None:
        """Raise unless the knob can be `local`."""
        if not self.local:
            reason = f"{self.key} is read from the environment, outside Python" if self.native else "it is process-wide"
            raise KnobError(f"{name} cannot be local to a thread or task: {reason}. Use scope() instead.")

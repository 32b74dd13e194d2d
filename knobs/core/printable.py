"""Makes text safe to show. Every error, warning, log line and line of a command passes through here."""

from __future__ import annotations

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

MASK = "********"

# Up to the last @, since people forget to percent-encode; but digits and a slash are a port. Or a part of the query.
_PASSWORD = (
    r"(://[^\s:/]*:)(?!\d+/)(?:(?!://)\S)+(?=@)"
    r"""|(?i:([?&;][\w-]{0,30}(?:password|passwd|pwd|secret|token|signature|api_?key)=))[^\s&;'"]+"""
)
# What steers a terminal, ends a line or turns the direction of writing.
_CONTROLS = (*range(32), *range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A))


def without_passwords(value: Any) -> Any:
    """Text or data with the passwords of its URLs masked. Any other object that shows one becomes its masked `repr`."""
    if type(value) in (list, tuple):
        return type(value)(map(without_passwords, value))
    if type(value) is dict:
        return {without_passwords(key): without_passwords(item) for key, item in value.items()}
    text = value if isinstance(value, str) else repr(value)
    if "://" not in text:
        return value
    import re

    masked = re.sub(_PASSWORD, rf"\1\2{MASK}", text)
    return value if masked == text else masked


def has_password(value: object) -> bool:
    return without_passwords(text := repr(value)) is not text


def printable(text: str, keep: str = "\n\t") -> str:
    """Without passwords, and with each control character but those in `keep` written as its escape."""
    if not text.isprintable():
        text = text.translate({code: ascii(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in keep})
    return str(without_passwords(text))

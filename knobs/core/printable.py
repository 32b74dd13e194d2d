"""Makes text safe to show. Every error, warning, log line and line of a command passes through here."""

from __future__ import annotations

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

MASK = "********"

# The one rule for what in a URL is secret. People forget to percent-encode, so a secret may hold nearly anything. It
# ends only with the line, at the next URL, or at the quote that closes the URL.
_CLOSING_QUOTE = r"""['"][,:.)\]}]*(?:\s|$)"""
_ANYTHING = rf"(?:(?!://|{_CLOSING_QUOTE}).)"
# Up to the last @. But digits are a port if that @ begins a word or a part of the path.
_PASSWORD = rf"(://(?!\[)[^\s:/]*:)(?:(?!\d+[/\s]){_ANYTHING}+|{_ANYTHING}+(?<![/\s]))(?=@)"
_TOKEN_AS_USER = r"(://)[^\s:/@]{20,}(?=@)"
_SECRET_NAME = (
    r"(?i:[?&;#](?:[\w-]{0,30}(?:pass(?:word|wd|phrase)|pwd|secret|token|signature|credentials?"
    r"|(?:api|access|account|private|secret)[_-]?key)|auth|key|pass|sig)=)"
)
# In a sentence, a space ends the query. In a text that is a URL, it does not.
_QUERY_IN_SENTENCE = rf"({_SECRET_NAME})(?:(?!{_CLOSING_QUOTE})[^\s&])+"
_QUERY_IN_URL = rf"({_SECRET_NAME})(?!\*{{8}}\s)(?:(?!{_CLOSING_QUOTE})[^\n&])+"
_STARTS_AS_URL = r"""\s*['"]?[\w+.:-]+://"""

# What steers a terminal, ends a line or turns the direction of writing.
_CONTROLS = (*range(32), *range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A))


def without_passwords(value: Any) -> Any:
    """Return text or data with the passwords of its URLs masked.

    Any other object that shows a password becomes its masked `repr`.
    """
    if type(value) in (list, tuple):
        return type(value)(map(without_passwords, value))
    if type(value) is dict:
        return {without_passwords(key): without_passwords(item) for key, item in value.items()}
    text = value if isinstance(value, str) else repr(value)
    if "://" not in text:
        return value
    import re

    masked = text
    query = _QUERY_IN_URL if re.match(_STARTS_AS_URL, text) else _QUERY_IN_SENTENCE
    for secret in (_PASSWORD, _TOKEN_AS_USER, query):
        masked = re.sub(secret, rf"\1{MASK}", masked)
    return value if masked == text else masked


def has_password(value: object) -> bool:
    """Whether `without_passwords` finds something to mask."""
    text = value if isinstance(value, str) else repr(value)
    return without_passwords(text) is not text


def printable(text: str, keep: str = "\n\t") -> str:
    """Return `text` with passwords masked, and control characters escaped unless they are in `keep`."""
    if not text.isprintable():
        text = text.translate({code: ascii(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in keep})
    return str(without_passwords(text))

"""Knobs for sizes (`10GB`, `512 MiB`) and durations (`30s`, `7d`)."""

from __future__ import annotations

from knobs.core.declaration import GetType, SetType
from knobs.core.descriptor import env_opt_base
from knobs.core.errors import Invalid
from knobs.core.kinds import number
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import timedelta  # noqa: F401
    from typing import Any

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_LEAST_BARE_LIMIT = 10**6


def _terms(text: str) -> list[tuple[int | float, str]]:
    """Split "1h 30m" into [(1, "h"), (30, "m")]; empty if the text has another shape."""
    terms: list[tuple[int | float, str]] = []
    rest = text.strip().lower()
    while rest and len(terms) < 8:
        after = rest.lstrip("0123456789._e+")
        digits = rest[: len(rest) - len(after)]
        after = after.lstrip()
        rest = after.lstrip("abcdefghijklmnopqrstuvwxyz")
        try:
            terms.append((int(digits) if digits.isdigit() else float(digits), after[: len(after) - len(rest)]))
        except ValueError:
            return []
        rest = rest.lstrip()
    return [] if rest else terms


def parse_size(text: str) -> int:
    """Return a size in bytes. `kB`, `MB`, `GB` (or `k`, `M`, `G`) count in thousands; `KiB`, `MiB`, `GiB` in 1024s."""
    terms = _terms(text)
    if len(terms) != 1 or terms[0][1] not in _BYTES or terms[0][0] > 2**63:
        raise Invalid("is not a size", "Write it like 10GB, 512 MiB or a number of bytes.")
    return round(terms[0][0] * _BYTES[terms[0][1]])


def parse_duration(text: str) -> float:
    """Return a duration in seconds. The units are `ms`, `s`, `m`, `h`, `d` and `w`, and add up: `1h30m`."""
    terms = _terms(text)
    if not terms or any(unit not in _SECONDS or n > 2**63 or (not unit and len(terms) > 1) for n, unit in terms):
        raise Invalid("is not a duration", "Write it like 500ms, 30s, 10m, 7d or a number of seconds.")
    return float(sum(amount * _SECONDS[unit] for amount, unit in terms))


class _SmallLimit(int):
    """A size limit under 1 MB that was given with its unit, and so may be assigned or passed on as it is."""


def parse_size_limit(text: str) -> int:
    """Parse a size past which data is evicted. A small bare number is refused: it has most likely lost its unit."""
    size = parse_size(text)
    if size >= _LEAST_BARE_LIMIT:
        return size
    amount, unit = _terms(text)[0]
    if not unit:
        example = amount or 10
        fix = f"Write it like {example}GB or {example}MB, or {size}B if you mean bytes. For no limit, give none."
        raise Invalid("has no unit, and so few bytes would evict everything", fix)
    return _SmallLimit(size)


def parse_age(text: str, *, needs_unit: bool = False) -> float:
    """Parse an age past which data is evicted. The unit `M` is refused: it may well stand for months."""
    fix = "Write it like 30d, 12h or 10m. The units are s, m (minutes), h, d and w; a month is 30d."
    try:
        seconds = parse_duration(text)
    except Invalid:
        raise Invalid("is not a duration", fix) from None
    units = [unit for _, unit in _terms(text)]
    if "m" in units and "M" in text:
        raise Invalid("has the unit M, which could mean months or minutes", fix)
    if needs_unit and units == [""]:
        raise Invalid("has no unit", fix)
    return seconds


class _size(number[SetType, GetType]):
    kind = "size"

    def from_env(self, val: str) -> Any:
        return self.bounded(parse_size(val))

    def check(self, val: Any) -> Any:
        if isinstance(val, str):
            return self.from_env(val)
        if isinstance(val, bool) or not isinstance(val, int) or val < 0:
            raise Invalid("is not a size", "Assign a number of bytes, or text such as '10GB'.")
        return self.bounded(val)


class env_size(_size[int | str, int]):
    """A size, which reads as a number of bytes."""


class env_opt_size(_size[int | str | None, int | None], env_opt_base[int | str, int]):
    pass


class env_size_limit(env_opt_size):
    """A size past which data is evicted."""

    def from_env(self, val: str) -> Any:
        return self.bounded(parse_size_limit(val))

    def check(self, val: Any) -> Any:
        size = super().check(val)
        return size if isinstance(size, _SmallLimit) else self.from_env(str(size))

    def to_env(self, val: Any) -> tuple[str | None] | None:
        return (f"{val}B",) if isinstance(val, _SmallLimit) else super().to_env(val)


class _duration(number[SetType, GetType]):
    kind = "duration"

    def from_env(self, val: str) -> Any:
        return self.bounded(parse_duration(val))

    def check(self, val: Any) -> Any:
        if isinstance(val, str):
            return self.from_env(val)
        if hasattr(val, "total_seconds"):
            val = val.total_seconds()
        if isinstance(val, bool) or not isinstance(val, int | float) or val < 0:
            raise Invalid("is not a duration", "Assign seconds, a timedelta, or text such as '30s'.")
        return float(self.bounded(val))

    def to_env(self, val: Any) -> tuple[str | None]:
        return (None if val is None else f"{val:.9f}".rstrip("0").rstrip("."),)


class env_duration(_duration["float | str | timedelta", float]):
    """A duration, which reads as seconds."""


class env_opt_duration(
    _duration["float | str | timedelta | None", float | None], env_opt_base["float | str | timedelta", float]
):
    pass


class env_age_limit(env_opt_duration):
    """An age past which data is evicted."""

    def from_env(self, val: str) -> Any:
        return self.bounded(parse_age(val))

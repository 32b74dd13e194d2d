"""Knobs for paths. They take `str` or `Path`, expand `~`, and read as `str`."""

from __future__ import annotations

import os

from knobs.core.declaration import GetType, SetType
from knobs.core.descriptor import env_base, env_opt_base
from knobs.core.errors import Invalid
from knobs.core.kinds import listing
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence  # noqa: F401
    from typing import Any

    from typing_extensions import Unpack

    from knobs.core.declaration import Options


def refuse_url(text: str) -> None:
    """Raise `Invalid` for a URL: as a path, `s3://bucket` would make a folder called `s3:`.

    One slash is enough to tell, because a `Path` keeps only one.
    """
    scheme, found, _ = text.strip().partition(":/")
    if found and len(scheme) > 1 and scheme[0].isalpha() and scheme.replace("+", "").isalnum():
        fix = "Name a place on a local or mounted file system. For a folder that really has this name, start with ./"
        raise Invalid("is a URL, not a path", fix)


def as_path(val: Any) -> str:
    """Return a `str` or `Path` as text, with `~` expanded. Raise `Invalid` for another type, blank text or a URL."""
    if not isinstance(val, str | os.PathLike):
        raise Invalid("is not a path", "Assign a str or a Path.")
    text = os.fsdecode(val)
    if not text.strip():
        raise Invalid("is an empty path", "Name a file or folder, or `del` the knob to get its default.")
    refuse_url(text)
    return os.path.expanduser(text)


class path_base(env_base[SetType, GetType]):
    """The base of knobs that name one file or folder."""

    kind = "path"

    def __init__(
        self, key: str, default: str | os.PathLike[str] | Callable[..., Any] | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(key, default if default is None or callable(default) else as_path(default), **options)  # type: ignore[arg-type]

    def from_env(self, val: str) -> Any:
        return as_path(val)

    def check(self, val: Any) -> Any:
        return None if self.optional and val == "" else as_path(val)


class env_path(path_base["str | os.PathLike[str]", str]):
    def __init__(
        self, key: str, default: str | os.PathLike[str] | Callable[..., str], **options: Unpack[Options]
    ) -> None:
        super().__init__(key, default, **options)


class env_opt_path(path_base["str | os.PathLike[str] | None", str | None], env_opt_base["str | os.PathLike[str]", str]):
    pass


class env_path_list(listing["Sequence[str | os.PathLike[str]]"]):
    """Paths between colons or commas."""

    kind = "list of paths"
    separators = ":,"

    def from_env(self, val: str) -> Any:
        if "://" in val and not val.startswith("["):  # its colon would split a URL into two paths
            for before in val.split("://")[:-1]:
                refuse_url(before.replace(",", ":").rpartition(":")[2] + ":/")
        return super().from_env(val)

    def item(self, val: Any) -> str:
        return as_path(val)

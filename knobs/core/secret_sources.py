"""What the environment says of a knob beside its own variable `NAME`.

`NAME_FILE` names a file that holds a secret knob's value. `KNOBS_SECRET_NAME` holds the handle of a secret that a
parent process set; `secret_store.py` explains handles.
"""

from __future__ import annotations

import os
import stat

from knobs.core.errors import Invalid
from knobs.core.lean import TYPE_CHECKING
from knobs.core.state import FaultyWrite, Write

if TYPE_CHECKING:
    from typing import Any

    from knobs.core.declaration import Declaration

_MAX_BYTES = 100_000
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def _read_file(path: str) -> bytes:
    """Return the secret in a file, without the spaces and line ends around it. Raises `Invalid`."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Invalid("names no regular file", "Each process reads it for itself, so it cannot be a pipe.")
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        fix = "It must hold the path of a file that holds the secret."
        raise Invalid(f"names a file that cannot be read: {error.strerror}", fix) from None
    if b"\0" in content or len(content) > _MAX_BYTES:
        raise Invalid("names a file that holds no short text", f"Save at most {_MAX_BYTES} bytes of UTF-8 in it.")
    secret = content.removeprefix(_BYTE_ORDER_MARK).strip()
    if not secret:
        raise Invalid("names an empty file", "Put the secret in it, or unset the variable.")
    return secret


def _shown_path(path: str) -> str:
    """Quote a path for a message, unless it may be the secret itself, put there by mistake."""
    return f"={path!r}" if os.path.lexists(path) or os.path.isabs(path) else ""


def given(
    knob: Declaration[Any, Any],
    name: str,
    text: bytes | None,
    file_text: bytes | None,
    handle: bytes | None = None,
    folder: str = "",
) -> Write | None:
    """Return what the texts of the knob's three variables set, if anything. A relative path counts from `folder`."""
    is_set = bool(text and text.strip())
    path = os.fsdecode(file_text or b"").strip()
    if is_set and path:
        return FaultyWrite(knob.key, f"{knob.key} and {knob.file_key} are both set ({name}). Unset one of them.")
    if is_set:
        return Write(None, knob.key, text)
    if path:
        return _from_file(knob.file_key, folder, path, name)
    if knob.refuses_blank and (text, file_text) != (None, None):
        variable = knob.file_key if text is None else knob.key
        cause = f"{variable} is set but blank, as after `$(cat FILE)` of a missing file ({name})."
        return FaultyWrite(variable, f"{cause} Give it a value, or unset it to go without.")
    if handle and text is None:  # The parent removed the variable, so a blank one is meant to unset the knob.
        return Write(None, knob.handle_key, handle)
    return None


def _from_file(variable: str, folder: str, path: str, name: str) -> Write:
    """Return the write for a `NAME_FILE` variable: the file's secret, or why it cannot be read."""
    try:
        return Write(None, variable, _read_file(os.path.join(folder, os.path.expanduser(path))))
    except Invalid as error:
        return FaultyWrite(variable, f"{variable}{_shown_path(path)} {error.cause} ({name}). {error.fix}")

"""What a process and its worker tell each other about one compile."""

from __future__ import annotations

from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.workers.limits import Limits, Needs


class Request(NamedTuple):
    """All that a worker needs for one compile."""

    variables: dict[str, str]
    folder: str
    source: tuple[str, dict[str, Any], str] | str
    """The arguments of `front_end.source_from`, or the path of a file of IR."""
    target: triton.Target
    options: dict[str, Any] | None
    own_knobs: dict[str, str]
    """What the program's own namespaces, which a worker does not know, add to the key."""
    key: str
    """The worker compiles only if its own key is this."""
    limits: Limits | None = None
    """If set, the worker sends a `Midway` after the TTGIR, and goes on only if the answer is true."""


class Midway(NamedTuple):
    """What a compile's TTGIR shows."""

    digest: str
    needs: Needs


class Reply(NamedTuple):
    """The files of one compile, or why there are none."""

    files: dict[str, bytes] | None = None
    metadata: bytes = b""
    """Pickled, as `compilation.listener` gets it."""
    times: tuple[Any, ...] = ()
    warnings: tuple[tuple[str, type[Warning], str, int], ...] = ()
    error: bytes = b""
    """Triton's error, pickled."""
    refusal: str = ""
    """Why there are no files."""
    early_files: dict[str, bytes] = {}  # noqa: RUF012
    """The files up to the TTGIR, if the compile was told to stop there."""
    may_be_shared: bool = False
    """Whether the stages after the TTGIR were seen not to read `sharing.MAY_DIFFER`."""

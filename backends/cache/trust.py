"""Decides whether a kernel's entry, which is whole, may also be served. That depends on who made it."""

from __future__ import annotations

from knobs.backends import log
from knobs.backends.cache.entry import CONFIRMED, STOCK, UNCONFIRMED, Entry
from knobs.backends.cache.local.removals import DIFFERS, NOT_ADOPTED
from knobs.backends.kernels import front_end
from knobs.backends.kernels.compiling import Compile
from knobs.core.errors import warn_once
from knobs.namespaces import cache

_ADOPT = "If you trust them all, `knobs cache verify --repair` adopts them."


def front_end_digest(entry: Entry) -> str:
    """Return the digest of the front end's output that the entry was compiled from, or "" if it does not tell."""
    for name, data in entry.files.items():
        if name.endswith(".source"):
            return front_end.digest_of(data.decode(errors="replace"))
    return entry.front_end


class Judge:
    """Judges the entries that one look-up finds for a compile."""

    def __init__(self, call: Compile, layers: list[str]) -> None:
        self._call, self._layers = call, layers
        self.confirmed: Entry | None = None
        """The entry that it has just confirmed, which should be stored so."""

    def objection(self, entry: Entry, root: str | None) -> str | None:
        """Return why the entry must not be served, or None.

        `root` is the folder that has it. This may run the front end.
        """
        call, source = self._call, self._call.source
        if entry.origin == STOCK and root not in self._layers and not _takes_stocks_entries():
            return NOT_ADOPTED
        is_own_key = not call.under_former_hash
        if source is None or (is_own_key and (entry.origin == CONFIRMED or not source.is_direct)):
            return None
        digest = front_end_digest(entry)
        if not digest:  # Only a kernel with a direct key reads nothing that an earlier knobs could get wrong.
            return None if is_own_key else DIFFERS
        if not source.agrees_with(digest):
            log.info("passing over the entry %s: it is not what the front end makes of %s", entry.key, call.src.name)
            return DIFFERS
        if is_own_key and entry.origin == UNCONFIRMED and call.is_live and not source.is_outdated():
            entry.origin, self.confirmed = CONFIRMED, entry
        return None


def _takes_stocks_entries() -> bool:
    """Return whether to serve what stock Triton stored outside a layer. Either way, warn once."""
    fault = "The cache has kernels that Triton stored without knobs. One may come from an override, or be damaged"
    if cache.on_miss == "error":
        warn_once("stock entries served", f"{fault}. They are served, since cache.on_miss is 'error'. {_ADOPT}")
        return True
    warn_once("stock entries", f"{fault}, so each is compiled again when it is needed. {_ADOPT}")
    return False

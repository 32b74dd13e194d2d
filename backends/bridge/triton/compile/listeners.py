"""Tells `knobs.backends.why` of each kernel that the cache does not answer. A hit loads none of that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.compiling import Listener, Miss
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.why.missing import Explained


def apply(patches: Patches) -> None:
    patches.listen(_Why)


class _Why(Listener):
    _explained: Explained | None = None
    _told = False  # by our cache, of this look-up

    def _begin(self) -> Explained:
        from knobs.backends.why.missing import Explained

        self._explained = Explained(self.call)
        return self._explained

    def missed(self, miss: Miss) -> None:
        if not self._told:
            self._told = True
            self._begin().missed(miss)

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        told, self._told = self._told, False
        if found and compiles and self.call.clean_ups:
            self._begin().forced(name)
        elif found:
            self._explained = None
        elif not told and cache.on_miss != "compile":
            self._begin().missed_elsewhere(name)

    def ended(self, kernel: Any) -> None:
        if self._explained is not None:
            self._explained.end(kernel is not None)

"""Handles a kernel that is not in the cache: explains the miss, obeys `cache.on_miss`, and adds it to the history."""

from __future__ import annotations

import json
import time
from contextlib import suppress

from knobs.backends.cache.entry import Damaged, key_of
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.removals import ABSENT
from knobs.backends.kernels import front_end
from knobs.backends.kernels.compiling import Compile, Miss
from knobs.backends.why import history, nearest
from knobs.backends.why.changes import OTHER_OUTPUT, Change
from knobs.backends.why.ingredients import Ingredients, gather, place_of
from knobs.core import registry
from knobs.core.errors import KnobError, warn, warn_once
from knobs.namespaces import cache


class Explained:
    """Follows one call of `triton.compile` that the cache did not answer, from the miss to its end."""

    def __init__(self, call: Compile) -> None:
        self._call = call
        self._event: history.Event | None = None

    def missed(self, miss: Miss) -> None:
        """Find the reasons for a miss, and warn or raise if `cache.on_miss` says so."""
        policy = cache.on_miss
        kernel, reasons = miss.name.removesuffix(".json"), "the reason is not known"
        found = self._gather(miss.name)
        if found:
            against, changes = nearest.explain(miss.key, miss.name, miss.reason, found, policy != "compile")
            changes = [
                self._pointing_at_the_ir(each, against, miss) if each is OTHER_OUTPUT else each for each in changes
            ]
            miss.notes[nearest.NOTE] = json.dumps(found.to_json()).encode()
            if miss.reason == ABSENT:
                miss.reason = changes[0].kind
            self._event = history.Event(kernel, miss.key, time.time(), 0, history.REFUSED, against, changes, found)
            kernel += f" ({found.places['kernel']}) for {found.system['target']}"
            reasons = "; ".join(change.text for change in changes)
        if policy == "error":
            raise KnobError(
                f"Kernel {kernel} is not in the cache: {reasons}. cache.on_miss is 'error', set "
                f"{place_of(registry.find('cache.on_miss').top())}. Add this variant with `knobs run --record` "
                "and `knobs warm`, or set cache.on_miss to 'compile'."
            )
        if policy == "warn":
            warn(f"Compiling kernel {kernel}: {reasons}.")
        if self._event:
            self._event = self._event._replace(outcome=history.FAILED, time=time.time())

    def missed_elsewhere(self, name: str) -> None:
        """Handle a miss in a cache manager that is not knobs' own."""
        self.missed(Miss(key_of(self._call.hash), name, ABSENT))

    def forced(self, name: str) -> None:
        """Note a compile whose entry is in the cache, but which a knob forces all the same."""
        key = key_of(self._call.hash)
        changes = [
            Change("forced", f"{knob} makes every kernel compile, set {place_of(source)}", knob, None, text)
            for knob, text, source, _ in self._call.snapshot.forcing
        ]
        found = self._gather(name) if changes else None
        if found:
            self._event = history.Event(found.kernel, key, time.time(), 0, history.FAILED, key, changes, found)

    def end(self, succeeded: bool) -> None:
        """Add the compile to the history, with its outcome and its time."""
        event = self._event
        if event:
            unfinished = history.STOPPED if self._call.is_given_up() else event.outcome
            outcome = history.COMPILED if succeeded else unfinished
            history.append(event._replace(outcome=outcome, seconds=round(max(time.time() - event.time, 0), 4)))

    def _pointing_at_the_ir(self, change: Change, against: str | None, miss: Miss) -> Change:
        """Return `change` with the first line of IR that differs from the earlier entry's, if that entry is here."""
        name = miss.name.removesuffix("json") + "source"
        source = self._call.source
        if not (against and source):
            return change
        for store in (cache_folders.own_store(), *cache_folders.layers()):
            with suppress(OSError, Damaged):
                before = store.read(against, name).decode(errors="replace")
                line, old, new = front_end.first_difference(before, source.text())
                where = f"line {line} of {name} in the entry {miss.key[:8]}"
                return change._replace(text=f"{change.text}: {where} has `{new}` for `{old}`", before=old, after=new)
        return change

    def _gather(self, name: str) -> Ingredients | None:
        """Return the ingredients of this compile, or warn and return `None` if they cannot be found."""
        kernel = name.removesuffix(".json")
        try:
            return gather(kernel, self._call)
        except Exception as error:  # An explanation is not worth a job.
            warn_once("why", f"`knobs why` cannot explain the compile of {kernel} ({type(error).__name__}: {error}).")
            return None

"""What a program calls itself: `path`, `save`, `load` and `sync`."""

from __future__ import annotations

import os
from typing import Any

from knobs.backends.autotune.results import configuration, document, merging, session, store
from knobs.backends.autotune.results.model import Results
from knobs.core import state
from knobs.core.errors import Invalid, KnobError, KnobValueError, warn
from knobs.core.paths import as_path
from knobs.namespaces import autotuning


def path() -> str:
    """Return the file that holds the results for this device model, Triton, knobs and tag. Its folder is created."""
    file = store.file_of(configuration.current())
    with store.reporting("create the folder of", file):
        os.makedirs(os.path.dirname(file), exist_ok=True)
    return file


def save(path: str | os.PathLike[str] | None = None) -> int:
    """Add every result that this process holds to the file `path`, or else to the store. Return their number."""
    results = session.known.copy()
    if path is None:
        store.write(results)
        store.publish(results)
    else:
        write_file(_checked_path(path), results)
    complaint = session.unwritable_message()
    if complaint:
        raise KnobError(f"{complaint} The other results ({len(results)}) were saved.")
    return len(results)


def load(path: str | os.PathLike[str] | None = None) -> int:
    """Use the results in the file `path`, or else in the store, in place of what kernels have picked.

    Return the number that fit this device model, Triton, knobs and tag. The others wait for their configuration.
    """
    file = None if path is None else _checked_path(path)
    present = configuration.current()
    if file is None or os.path.abspath(file) == store.file_of(present):
        results = store.stored(present)  # which may be missing or damaged without that being the caller's fault
    else:
        results = read_file(file)
    session.impose(results)
    fitting = sum(address.configuration == present for address in results)
    if results and not fitting:
        others = {address.configuration for address in results}
        nearest = min((other.differences(present) for other in others), key=lambda found: (len(found), found))
        warn(f"None of the autotune results in {file} applies now: they are for {'; '.join(nearest)}.")
    return fitting


def sync(group: Any = None) -> int:
    """Give every rank the results that rank 0 holds, in place of what it had picked. Return their number.

    All ranks of `group` must call this. It is a torch.distributed group, or any object with `rank_in_group`,
    `world_size` and `broadcast_object(obj, src)`. If it fails, it raises on every rank and changes none.
    """
    from knobs.backends.autotune.distributed import channels, ranks

    state.using()
    channel = channels.connect(group)
    if channel is None:
        return 0
    what = "Sharing autotune results (sync)"

    def offer() -> str | None:
        if channel.rank != 0:
            return None
        complaint = session.unwritable_message()
        if complaint:
            raise KnobError(complaint)
        held = session.known | session.from_presets
        return document.dumps(held) if held else None

    text = ranks.step(channel, what, offer)[0]
    if text is None:
        return 0
    results: Results = {}

    def receive() -> object:
        with store.reporting("read", "what rank 0 sent"):
            results.update(document.loads(text))
        return ranks.encode(configuration.current())

    ranks.require_one_configuration(what, ranks.step(channel, what, receive))
    before = session.known.copy()
    session.impose(results)
    session.agreed |= {(at.kernel, at.key): at.configuration for at in results}
    tuned = {at: result for at, result in results.items() if not result.preset}
    persistent = {at: result for at, result in tuned.items() if autotuning.cache or at in session.persistent}
    store.keep(persistent)
    # What this rank tuned may have replaced rank 0's result in the remote tier.
    store.publish({at: result for at, result in persistent.items() if before.get(at, result) != result})
    return len(results)


def read_file(file: str) -> Results:
    with store.reporting("read", file):
        return merging.read(file, strict=True)


def write_file(file: str, results: Results) -> None:
    """Add `results` to `file`. A file that holds something else is an error, unless it is in the store."""
    with store.reporting("save autotune results to", file):
        is_in_store = os.path.dirname(os.path.dirname(os.path.realpath(file))) == os.path.realpath(store.root())
        if not is_in_store and os.path.isfile(file) and os.path.getsize(file):
            merging.read(file, strict=True)
        merged = merging.merge(file, results)
    if not merged:
        warn(
            f"Another process holds the lock on {file}, so the results are in a hidden .pending file beside it. "
            "They are read with it, and join it at the next save: save again before you copy the file."
        )


def _checked_path(path: object) -> str:
    try:
        text = as_path(path)
        if "\0" in text:
            raise Invalid("holds a NUL character")
    except Invalid as error:
        raise KnobValueError(f"{path!r} {error.cause}. Name a file for the autotune results.") from None
    return text

"""Keeps a folder within `cache.max_size` and `cache.max_entries`, at a cost per write that does not grow with it.

A write adds to a running tally. Only when the tally passes a limit is the folder listed, and then a tenth of the
limit is cleared, which pays for the listing. The tally is also redone hourly, since stock Triton does not keep it.
A large folder is listed by a process of its own, so that no compile waits for it, and a short job still gets it done.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from itertools import islice

from knobs.backends.cache.local.cache_folders import Config
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import files, logs
from knobs.backends.disk.deadlines import in_background
from knobs.core.environ import getenv

_TALLY = "tally-v1"
_ADDED = "tally-v1.log"
_MAX_ADDED = 64 << 10
_RECOUNT_AFTER = 3600
_SWEEP_EVERY = 600
_LISTED_IN_PROCESS = 128
_STARTED = "evicting"
_RESTART_AFTER = 60
_PROGRAM = f"import os; os.chdir('/'); from {__name__} import _main; _main(*sys.argv[1:])"

_swept: dict[str, float] = {}
os.register_at_fork(after_in_child=_swept.clear)


def after_store(config: Config, key: str) -> None:
    """Sweep the folder and apply its limits after a write. A fault in this never stops a job."""
    store, limited = config.home, config.max_size is not None or config.max_entries is not None
    with suppress(OSError):
        if time.monotonic() >= _swept.get(store.root, 0):
            _swept[store.root] = time.monotonic() + _SWEEP_EVERY
            store.sweep()
        if not limited and not os.path.exists(store.state(_TALLY)):
            return
        from knobs.backends.cache.local import inventory

        item = inventory.inspect(store.root, key)
        log_size = logs.append(store.state(_ADDED), b"%d\n" % item.size) if item else 0
        if limited:
            _account(config, in_process=False)
        elif log_size > _MAX_ADDED:  # it was kept for processes that have a limit
            forget_tally(store)


def enforce(config: Config) -> None:
    """Apply the limits now, after a change that the tally has not seen."""
    forget_tally(config.home)
    if config.max_size is not None or config.max_entries is not None:
        _account(config, in_process=True)


def forget_tally(store: Store) -> None:
    """Make the next write under a limit count the folder afresh."""
    for name in (_TALLY, _ADDED):
        files.delete(store.state(name))


def _account(config: Config, *, in_process: bool, patience: float = 0) -> None:
    """Add new entries to the tally, and evict if a limit is passed: here with `in_process`, or in a small folder.

    Only whoever has the lock does this, so nobody waits for another's eviction.
    """
    from knobs.backends.cache.local import inventory

    store, due = config.home, False
    for _ in range(3):
        with store.lock(".tally").held(patience) as ours:
            if not ours:
                return
            try:
                size, count, counted_at = map(int, store.read_state(_TALLY).split())
            except ValueError:
                size = count = counted_at = 0
            sizes = [int(word) for word in store.take_state(_ADDED).split() if word.isdigit()]
            size, count = size + sum(sizes), count + len(sizes)
            due = is_over(size, count, config) or abs(time.time() - counted_at) > _RECOUNT_AFTER
            if due and (in_process or not any(islice(inventory.keys(store.root), _LISTED_IN_PROCESS, None))):
                size, count = _recount(config)
                counted_at, due = int(time.time()), False
            store.write_state(_TALLY, f"{size} {count} {counted_at}\n".encode())
        if due or not os.path.exists(store.state(_ADDED)):
            break
    if due and not 0 < abs(files.age(store.state(_STARTED))) < _RESTART_AFTER:
        _start_evictor(config)


def _start_evictor(config: Config) -> None:
    """Start a process that recounts the folder and evicts from it; failing that, a thread."""
    from knobs.backends import python_child

    config.home.write_state(_STARTED, b"")
    arguments = [config.home.root, str(config.max_size), str(config.max_entries)]
    variables = {"LD_LIBRARY_PATH": getenv("LD_LIBRARY_PATH") or ""}
    try:
        python_child.start(_PROGRAM, arguments, variables=variables, is_bare=True, is_detached=True)
    except OSError:
        with suppress(RuntimeError):
            in_background(lambda: _main(*arguments))


def _main(root: str, *limits: str) -> None:
    """Run the evictor. It reads no knob, and yields the processor to the job."""
    max_size, max_entries = (int(text) if text.isdigit() else None for text in limits)
    with suppress(OSError):
        os.nice(10)  # on Linux, of this thread alone
    with suppress(OSError):
        store = Store(root)
        os.stat(store.state(_STARTED))  # the folder may have been deleted meanwhile
        _account(Config(store, [], 0, max_size, max_entries), in_process=True, patience=_RESTART_AFTER)
        os.unlink(store.state(_STARTED))


def is_over(size: int, count: int, config: Config) -> bool:
    """Return whether this size or count of entries passes a limit."""
    return any(
        limit is not None and used > limit for used, limit in ((size, config.max_size), (count, config.max_entries))
    )


def _recount(config: Config) -> tuple[int, int]:
    """List the folder, and evict if it is over a limit. Return the size and count that remain."""
    from knobs.backends.cache.local import inventory, prune

    items = list(inventory.scan(config.home.root))
    size, count = sum(item.size for item in items), len(items)
    if is_over(size, count, config):
        goals = [limit and limit - limit // 10 for limit in (config.max_size, config.max_entries)]
        for item in prune.evict(config.home, items, max_size=goals[0], max_entries=goals[1]):
            size, count = size - item.size, count - 1
    return size, count

"""Ways for ranks to hand each other text, within a time limit.

A torch group is reached through its key-value store, whatever its backend. A collective that a rank misses cannot be
called off, and under NCCL ends the process; a meeting in the store can, and leaves the group as it was.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any, Protocol

from knobs.backends.adapters import torch
from knobs.backends.disk.deadlines import attempts, within
from knobs.core.errors import KnobValueError
from knobs.namespaces import autotuning

_PART = 4 << 20  # a TCPStore refuses a value of 8 MiB
_LONGEST_PAUSE = 0.02
_FAREWELL = 5.0
_HOST = "knobs/autotune/host"
_RUN = os.urandom(8).hex()


class Channel(Protocol):
    """A group of ranks that can exchange text."""

    rank: int
    size: int

    def gather(self, text: str) -> list[str]:
        """Send `text`, and return every rank's. Raises `TimeoutError` if a rank does not arrive."""


def connect(group: Any = None) -> Channel | None:
    """Return the channel of `group`, or of the group that the knobs name. A single process has none."""
    make_group = autotuning.group if group is None else None
    if make_group is not None:
        group = make_group()
    distributed = torch.distributed()
    if group is None:
        if distributed is None or not distributed.is_initialized():
            return None
        group = distributed.group.WORLD
    channel: Channel
    torch_group = getattr(group, "cpu_group", group)
    if distributed is not None and isinstance(torch_group, distributed.ProcessGroup):
        channel = _Store(torch_group.get_group_store(), torch_group.rank(), torch_group.size())
    elif all(hasattr(group, name) for name in ("rank_in_group", "world_size", "broadcast_object")):
        channel = _Broadcasts(group)
    elif distributed is not None and type(group) is int and group == distributed.GroupMember.NON_GROUP_MEMBER:
        return None  # what `new_group` gives the ranks that it leaves out
    else:
        raise KnobValueError(
            f"A {type(group).__name__} is not a group of ranks. Give a torch.distributed group, or an object with "
            "rank_in_group, world_size and broadcast_object(obj, src)."
        )
    return channel if channel.size > 1 else None


def name_ranks(ranks: list[int]) -> str:
    """Return a text such as "ranks 1, 3" for a message."""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"


class _Store:
    """A channel over torch's key-value store. Each exchange is a numbered *meeting*.

    Ranks leave their text under the meeting's number; rank 0 collects the texts and posts them for all. A meeting has
    one outcome, which is set once: by rank 0 when all have come, or by whoever first runs out of time. The store may
    outlive the ranks, as torchrun's does, so meetings are numbered under a name for rank 0's process.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size

    def gather(self, text: str) -> list[str]:
        """Exchange texts under a time limit: a client of torch's store waits for ever if its server is stopped."""
        patience = autotuning.timeout * (1 if self.rank else 2) + 2 * _FAREWELL
        return within(patience, lambda: self._gather(text), "the group's store, which rank 0 serves, did not answer")

    def _gather(self, text: str) -> list[str]:
        store = self._store
        deadline = time.monotonic() + autotuning.timeout
        outcome_json = None
        if self.rank == 0:
            store.set(_HOST, f"{_RUN}-{os.getpid()}")
        while outcome_json is None:
            host = self._host()
            meeting = self._next_meeting(host)
            rank_keys = [f"{meeting}/{rank}" for rank in range(self.size)]
            store.set(rank_keys[self.rank], text if self.rank else "")
            outcome_json = self._outcome(host, meeting, rank_keys, text, deadline)
        outcome = json.loads(outcome_json)
        parts = [f"{meeting}/part{number}" for number in range(outcome.get("parts", 0))]
        posted = b"".join(store.get(part) for part in parts)
        absent = outcome.get("absent", [])
        if self.rank != 0:
            store.add(f"{meeting}/left", 1)
        else:
            # The store lives in rank 0, which may exit as soon as it returns.
            deadline = time.monotonic() + (autotuning.timeout if parts else _FAREWELL)
            waiting = attempts(deadline, _LONGEST_PAUSE)
            if any(store.add(f"{meeting}/left", 0) >= self.size - 1 - len(absent) for _ in waiting) and parts:
                for key in (*rank_keys, *parts, f"{meeting}/left", f"{meeting}/outcome"):
                    store.delete_key(key)
        if not parts:
            raise TimeoutError(f"{name_ranks(absent) if absent else 'a rank'} did not arrive")
        texts, indexes = json.loads(posted)
        return [texts[index] for index in indexes]

    def _host(self) -> str:
        """Return the name of rank 0's present process."""
        return bytes(self._store.compare_set(_HOST, "", "nobody")).decode()

    def _next_meeting(self, host: str) -> str:
        """Return this rank's next meeting. It skips meetings that failed without it, and so is in step again."""
        while True:
            meeting = f"knobs/autotune/{host}/{self._store.add(f'knobs/autotune/{host}/count{self.rank}', 1)}"
            if not self._store.check([f"{meeting}/outcome"]):
                return meeting

    def _outcome(self, host: str, meeting: str, rank_keys: list[str], text: str, deadline: float) -> bytes | None:
        """Wait for a meeting's outcome, and return it as JSON. Return `None` if rank 0 has restarted meanwhile."""
        store = self._store
        key = f"{meeting}/outcome"
        for _ in attempts(deadline, _LONGEST_PAUSE):
            if store.check([key]):
                return bytes(store.get(key))
            if self.rank != 0 and self._host() != host:
                return None
            if self.rank == 0 and store.check(rank_keys):
                outcome: object = {
                    "parts": self._post(meeting, [text, *(store.get(s).decode() for s in rank_keys[1:])])
                }
                break
        else:
            outcome = {"absent": [rank for rank, rank_key in enumerate(rank_keys) if not store.check([rank_key])]}
        return bytes(store.compare_set(key, "", json.dumps(outcome)))

    def _post(self, meeting: str, texts: list[str]) -> int:
        """Post the texts for all ranks, each distinct text once. Return the number of parts that this took."""
        indexes = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        data = json.dumps([list(indexes), [indexes[text] for text in texts]])
        starts = range(0, len(data), _PART)
        for number, start in enumerate(starts):
            self._store.set(f"{meeting}/part{number}", data[start : start + _PART])
        return len(starts)


class _Broadcasts:
    """A channel over `broadcast_object`. Ranks broadcast in turn, in a thread that is left behind if it hangs."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank_in_group, group.world_size

    def gather(self, text: str) -> list[str]:
        cuda = torch.started_cuda()
        device = cuda.current_device() if cuda is not None else None

        def broadcast() -> list[str]:
            if device is not None:  # a new thread starts on device 0
                cuda.set_device(device)
            return [
                self._group.broadcast_object(text if rank == self.rank else None, src=rank) for rank in range(self.size)
            ]

        timeout_message = "a rank did not arrive (the group is still waiting for it, and is of no further use)"
        return within(autotuning.timeout, broadcast, timeout_message)

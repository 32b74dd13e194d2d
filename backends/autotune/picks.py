"""What a kernel remembers by key: the dictionary that Triton's `run` sees as `cache`."""

from __future__ import annotations

from typing import Any, Protocol

Key = tuple[Any, ...]
GUESSES = ("first", "nearest", "background")


class Guess(Protocol):
    config: Any

    def stands(self) -> bool: ...

    def close(self) -> object: ...


class Picks(dict[Key, Any]):
    """A kernel's picks for one device model and set of knobs. A guess answers `in` and `[]`, but is no item."""

    def __init__(self, *seeds: Any) -> None:
        super().__init__(*seeds)
        self.siblings: dict[str, Picks] = {}
        self.guesses: dict[Key, Guess] = {}
        self.unchecked: set[Key] = set()
        self.withdrawn: dict[Key, Any] = {}

    def __contains__(self, key: Any) -> bool:
        return dict.__contains__(self, key) or ((guess := self.guesses.get(key)) is not None and guess.stands())

    def __missing__(self, key: Key) -> Any:
        """Triton looks twice, and another thread may change a knob in between."""
        for picks in (self, *self.siblings.values()):
            guess = picks.guesses.get(key)
            if config := picks.get(key) or (guess and guess.config) or picks.withdrawn.get(key):
                return config
        raise KeyError(key)

    def withdraw_unchecked(self) -> None:
        for key in self.unchecked.copy():
            self.withdrawn[key] = self.get(key)
            self.pop(key, None)
            self.unchecked.discard(key)


def keep(memory: dict[Key, Any], key: Key, config: Any, *, checked: bool) -> None:
    """`memory` is no `Picks` if the program has put a mapping of its own in that place."""
    memory[key] = config
    if isinstance(memory, Picks):
        (memory.unchecked.discard if checked else memory.unchecked.add)(key)
        memory.withdrawn.pop(key, None)
        if guess := memory.guesses.pop(key, None):
            guess.close()

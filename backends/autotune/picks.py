"""What a kernel remembers by key: the dictionary that Triton's `run` sees as `cache`."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

from knobs.backends.adapters import triton

Key = tuple[Any, ...]
GUESSES = ("first", "nearest", "background")


class Guess(Protocol):
    """An untimed pick. See `search/guessing.py`."""

    config: triton.Config

    def is_valid(self) -> bool: ...

    def close(self) -> object: ...


class Family:
    """All of one kernel's `Picks`, and the dictionary that Triton made for it, which the program may be holding."""

    def __init__(self, original: dict[Key, Any] | None = None) -> None:
        self.original = Picks(self, {}) if original is None else original
        self.members: dict[str, Picks] = {}
        """By the device model and the knobs."""
        self.tuned: dict[Key, Any] = {}
        """The items of `original` that only show the latest tuning. The program put the others there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the kernel starts a family of its own.

    def picks_for(self, situation: str) -> Picks:
        """Return the picks for one device model and set of knobs. They begin with what the program gave."""
        if situation not in self.members:
            given = {key: config for key, config in self.original.items() if self.tuned.get(key) is not config}
            self.members.setdefault(situation, Picks(self, given))
        return self.members[situation]


class Picks(dict[Key, Any]):
    """A kernel's picks for one device model and set of knobs. A guess answers `in` and `[]`, but is no item.

    What the program writes or deletes here counts for every device and all knobs, as in Triton's one dictionary.
    """

    def __init__(self, family: Family, given: dict[Key, Any]) -> None:
        super().__init__(given)
        self.family = family
        self.guesses: dict[Key, Guess] = {}
        self.unchecked: set[Key] = set()
        self.withdrawn: dict[Key, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __contains__(self, key: Any) -> bool:
        if dict.__contains__(self, key):
            return True
        given = self.family.original.get(key)
        if given is not None and given is not self.family.tuned.get(key):
            self[key] = given
            return True
        return key in self.guesses and self.guesses[key].is_valid()

    def __missing__(self, key: Key) -> Any:
        """Return a guess, or a pick from other knobs: one may change between Triton's `in` and its `[]`."""
        for picks in (self, *self.family.members.values()):
            guess = picks.guesses.get(key)
            config = picks.get(key) or (guess and guess.config) or picks.withdrawn.get(key)
            if config:
                return config
        raise KeyError(key)

    def __setitem__(self, key: Key, config: triton.Config) -> None:
        dict.__setitem__(self.family.original, key, config)
        self.family.tuned.pop(key, None)
        for picks in list(self.family.members.values()):
            picks.settle(key, config, checked=True)

    def __delitem__(self, key: Key) -> None:
        dict.__delitem__(self, key)
        for each in (self.family.original, self.family.tuned, *self.family.members.values()):
            dict.pop(each, key, None)

    def pop(self, key: Key, *default: Any) -> Any:
        if not dict.__contains__(self, key):
            return dict.pop(self, key, *default)
        config = self[key]
        del self[key]
        return config

    def clear(self) -> None:
        for each in (self.family.original, self.family.tuned, *self.family.members.values()):
            dict.clear(each)
        self.guesses.clear()

    update = MutableMapping.update
    setdefault = MutableMapping.setdefault

    def settle(self, key: Key, config: triton.Config, *, checked: bool) -> None:
        """Keep a pick in this dictionary alone, in place of any guess."""
        dict.__setitem__(self, key, config)
        if checked:
            self.unchecked.discard(key)
        else:
            self.unchecked.add(key)
        self.withdrawn.pop(key, None)
        _end_guess(self.guesses, key)

    def withdraw_unchecked(self) -> None:
        """Take out the picks that were never checked, so that their next launch checks them."""
        for key in self.unchecked.copy():
            self.withdrawn[key] = dict.pop(self, key, None)
            self.unchecked.discard(key)

    def has_run(self, key: Key) -> bool:
        """Return whether the kernel has been launched with this key before, under whatever knobs."""
        members = list(self.family.members.values())
        return any(dict.__contains__(each, key) or key in each.guesses or key in each.withdrawn for each in members)


class WithGuesses(MutableMapping[Key, Any]):
    """Wraps a program's own `cache` while there are guesses, which would pass for tuned picks if stored in it."""

    def __init__(self, mapping: MutableMapping[Key, Any]) -> None:
        self.mapping = mapping
        self.guesses: dict[Key, Guess] = {}

    def __contains__(self, key: Any) -> bool:
        return key in self.mapping or (key in self.guesses and self.guesses[key].is_valid())

    def __getitem__(self, key: Key) -> Any:
        return self.guesses[key].config if key in self.guesses and key not in self.mapping else self.mapping[key]

    def __setitem__(self, key: Key, config: triton.Config) -> None:
        self.mapping[key] = config
        _end_guess(self.guesses, key)

    def __delitem__(self, key: Key) -> None:
        del self.mapping[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.mapping)

    def __len__(self) -> int:
        return len(self.mapping)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.mapping),)


def _end_guess(guesses: dict[Key, Guess], key: Key) -> None:
    guess = guesses.pop(key, None)
    if guess is not None:
        guess.close()


def keep(memory: MutableMapping[Key, Any], key: Key, config: triton.Config, *, checked: bool) -> None:
    """Store a tuned pick in a kernel's `cache`, which is a `Picks` unless the program has assigned its own mapping."""
    if not isinstance(memory, Picks):
        memory[key] = config
        return
    memory.settle(key, config, checked=checked)
    family = memory.family
    family.tuned[key] = config
    dict.__setitem__(family.original, key, config)

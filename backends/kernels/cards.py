"""Cards: what a model of GPU has, as data, and whether a compiled kernel fits it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from knobs.backends.disk import formats
from knobs.backends.kernels import targets
from knobs.core.errors import KnobValueError, did_you_mean

FORMAT = 1
MAX_BYTES = 1 << 16
_FOLDER = os.path.join(os.path.dirname(__file__), "card_files")
_HOW_TO_MAKE = "`knobs doctor --card` prints the file for the GPU at hand."
# An NVIDIA card gives out registers in blocks of this many to a warp, and to this many warps at a time.
_REGISTER_BLOCK, _WARP_GROUP = 256, 4


class Card(NamedTuple):
    """One model of GPU. Sizes are in bytes, and a limit is that of one program unless its name says otherwise."""

    name: str
    """What the driver calls it, such as "NVIDIA H200"."""
    target: str
    multiprocessors: int
    memory: int
    l2_cache: int
    shared_memory: int
    shared_memory_per_multiprocessor: int
    threads: int
    threads_per_multiprocessor: int
    registers: int
    tensor_memory: int
    """In columns; 0 if the card has none."""
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int

    @property
    def backend(self) -> str:
        return targets.backend_of(self.target)

    @property
    def warp_size(self) -> int:
        return 64 if self.target.startswith("gfx9") else 32

    @property
    def capability(self) -> tuple[int, int]:
        """Return the major and minor version, as torch gives them."""
        if self.backend == "cuda":
            return divmod(int(self.target[2:]), 10)
        return int(self.target[3:-2]), int(self.target[-2], 16)

    def most_threads(self, registers: int | None) -> int:
        """Return how many threads a program can have if each takes this many registers."""
        if not registers or self.backend != "cuda":
            return self.threads
        per_warp = -(-registers * self.warp_size // _REGISTER_BLOCK) * _REGISTER_BLOCK
        warps = self.registers // per_warp // _WARP_GROUP * _WARP_GROUP
        return min(self.threads, warps * self.warp_size)

    def text(self) -> str:
        """Return the content of the card's file."""
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=2)


class Misfit(NamedTuple):
    """Why a kernel does not fit a card. The fields are the arguments of Triton's `OutOfResources`."""

    required: int
    limit: int
    resource: str

    def __str__(self) -> str:
        unit = {"shared memory": "bytes of ", "tensor memory": "columns of "}.get(self.resource, "")
        return f"needs {self.required:,} {unit}{self.resource}, and the card has {self.limit:,}"


def misfit(card: Card, metadata: Mapping[str, Any], registers: int | None = None) -> Misfit | None:
    """Return why the card would refuse to load a kernel, or `None` if it fits. The order is Triton's.

    `metadata` is the kernel's JSON file. `registers` are those of one thread, from `resources.of_kernel`.
    """
    needs = [
        Misfit(metadata.get("shared") or 0, card.shared_memory, "shared memory"),
        Misfit(metadata.get("tmem_size") or 0, card.tensor_memory, "tensor memory"),
        Misfit(metadata.get("num_warps", 0) * card.warp_size, card.most_threads(registers), "threads"),
    ]
    return next((need for need in needs if need.required > need.limit), None)


def names() -> list[str]:
    """Return the names of the cards that come with knobs."""
    return sorted(file.removesuffix(".json") for file in os.listdir(_FOLDER) if file.endswith(".json"))


def is_card(text: str) -> bool:
    """Return whether this is a card's name or looks like a path, and so is not meant as a target's name."""
    return _plain(text) in names() or (_is_path(text) and not targets.is_name(text))


def load(text: str) -> Card:
    """Return the card with this name, or the one in the file at this path.

    Raises `KnobValueError` for an unknown name or a bad file.
    """
    if _plain(text) in names():
        return _read(os.path.join(_FOLDER, f"{_plain(text)}.json"))
    if _is_path(text):
        return _read(os.path.expanduser(text))
    advice = f"Name one of {', '.join(names())}, or give the path of a file. {_HOW_TO_MAKE}"
    raise KnobValueError(f"{text!r} is not a card. {did_you_mean(text, names())} {advice}".replace("  ", " "))


def from_anywhere(text: str) -> str:
    """Return a card's name as it is, or its path in a form that does not depend on the working folder."""
    return text if _plain(text) in names() else os.path.abspath(os.path.expanduser(text))


def target_of(text: str) -> str:
    """Return the usual name of a target, which may also be given as a card."""
    if is_card(text):
        return load(text).target
    try:
        return targets.canonical(text)
    except KnobValueError as error:
        raise KnobValueError(f"{error} Or name a card: {', '.join(names())}, or the path of a card's file.") from None


def for_target(target: str) -> list[Card]:
    """Return the cards that come with knobs and have this target."""
    return [card for card in map(load, names()) if card.target == target]


def _plain(text: str) -> str:
    """Return a card's name in lower case, without spaces, dashes and underscores."""
    return re.sub(r"[\s_-]", "", text.lower())


def _is_path(text: str) -> bool:
    return os.sep in text or text.lower().endswith(".json") or os.path.isfile(text)


def _read(path: str) -> Card:
    """Read a card's file. Raises `KnobValueError` if it is unreadable, too large, newer or invalid."""

    def refused(cause: str) -> KnobValueError:
        return KnobValueError(f"The card file {path} {cause}. {_HOW_TO_MAKE}")

    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refused(f"cannot be read ({error.strerror})") from None
    if len(data) > MAX_BYTES:
        raise refused(f"is larger than the limit of {MAX_BYTES >> 10} KiB")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise refused(f"is not JSON ({error})") from None
    if not isinstance(fields, dict):
        raise refused("holds no JSON object")
    version = fields.pop("format", None)
    if formats.is_newer(version, FORMAT):
        raise KnobValueError(formats.refusal(f"The card file {path}", version, FORMAT) + ".")
    if version != FORMAT:
        raise refused(f'lacks "format": {FORMAT}')
    problem = _problem(fields)
    if problem:
        raise refused(problem)
    return Card(**{**fields, "target": targets.canonical(fields["target"])})


def _problem(fields: dict[str, Any]) -> str:
    """Return what is wrong with the fields of a card's file, or "" if nothing is."""
    for name in fields:
        if name not in Card._fields:
            return f"has the unknown field {name!r}"
    for name in Card._fields:
        if name not in fields:
            return f"lacks the field {name!r}"
        value, least = fields[name], 0 if name == "tensor_memory" else 1
        if name in ("name", "target"):
            if not isinstance(value, str) or not value.strip():
                return f"has {value!r} for {name!r}, which must be text"
        elif type(value) is not int or value < least:
            return f"has {value!r} for {name!r}, which must be a whole number of at least {least}"
    try:
        is_gpu = targets.canonical(fields["target"]) != "cpu"
    except KnobValueError:
        is_gpu = False
    return "" if is_gpu else f"has {fields['target']!r} for 'target', which must be a GPU's, such as sm90 or gfx942"

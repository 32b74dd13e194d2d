"""A file of presets: how it is read, and how results are added to it."""

from __future__ import annotations

import json
import os
import re
from typing import Any, NamedTuple

from knobs.backends.autotune.results import document
from knobs.backends.autotune.results.document import Unreadable
from knobs.backends.autotune.results.model import DEFAULT_KNOBS, Address, Result, Results
from knobs.backends.disk import files, formats
from knobs.backends.disk.locks import Lock
from knobs.core.errors import KnobError
from knobs.core.printable import has_password

FORMAT = document.PRESETS_FORMAT
VERSION = 1
MAX_SIZE = 32 << 20
_LONGEST_WAIT = 30.0
_NUMBER = re.compile(r"(\d{1,30})")


class OtherFormat(Unreadable):
    """JSON that holds neither presets nor tuning results."""


class Preset(NamedTuple):
    """The winners of one kernel on one device model, with what they were tuned under."""

    name: str
    module: str
    """Empty if that is not known."""
    keyed_by: tuple[str, ...]
    device: str
    triton: str
    code: str
    knobs: str
    """Empty if every knob that changes code was at its default."""
    winners: dict[str, str]
    """By key, the text of a candidate."""


def read(path: str) -> list[Preset]:
    """Return the presets in a file. Raises `OSError` or `Unreadable`, with a cause that continues "FILE: "."""
    data = files.read_file(path, MAX_SIZE)
    if document.is_too_large(data):
        raise Unreadable(f"it holds more than the limit of {document.MAX_VALUES} values")
    with document.without_garbage_collection():
        try:
            top = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"it is cut short or is not JSON ({error})" if data.strip() else "it is empty") from None
        _check_format(top)
        return [_preset(block) for block in document.field(top, "kernels", list)]


def _check_format(top: Any) -> None:
    found = top.get("format") if isinstance(top, dict) else None
    if found == document.FORMAT:
        raise Unreadable("it holds whole results, which `knobs tune import` reads, and not presets")
    if found != FORMAT:
        raise OtherFormat(f'it does not hold presets (its "format" is not "{FORMAT}")')
    version = document.field(top, "version", int)
    formats.refuse_newer("it", version, VERSION)
    if version < 1:
        raise Unreadable(f"its version is {version}, which never existed")


def _preset(block: object) -> Preset:
    name = document.field(block, "name", str)
    winners = document.field(block, "winners", dict)
    if not set(map(type, winners.values())) <= {str}:
        raise Unreadable(f"a winner of {name} is not text")
    return Preset(
        name,
        document.field(block, "module", str, ""),
        document.texts(block, "keyed_by"),
        document.field(block, "device", str),
        document.field(block, "triton", str, ""),
        document.field(block, "code", str, ""),
        document.field(block, "knobs", str, ""),
        winners,
    )


def release_of(address: Address) -> str:
    """Return the Triton release of an address, without the digest of its build."""
    return address.configuration.triton.partition(" ")[0]


def knobs_of(address: Address) -> str:
    """Return the knobs of an address as a preset has them."""
    knobs = address.configuration.knobs
    return "" if knobs == DEFAULT_KNOBS else knobs


def add(path: str, results: Results) -> int:
    """Add the winners of `results` to a file, in place of those for the same kernel, key and device model.

    Return their number. A file that holds something else raises, and stays as it is.
    """
    if path.endswith(os.sep):
        raise KnobError(f"{path} names a folder. Name a file in it, such as {path}winners.json.")
    path = os.path.realpath(path)
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    harmless = [item for item in results.items() if not _shows_a_password(item[0])]
    new = _by_key([_preset_of(*item) for item in sorted(harmless, key=_precedence)])
    with Lock(os.path.join(folder, f".{name}.lock")).held(_LONGEST_WAIT) as held:
        if not held:
            raise KnobError(f"Another process has been writing {path} for {_LONGEST_WAIT:g} s. Try again later.")
        old = read(path) if os.path.exists(path) and files.read_file(path, MAX_SIZE).strip() else []
        data = _dumps(_by_key([*old, *new])).encode()
        if len(data) > MAX_SIZE:
            raise KnobError(f"{path} would pass {MAX_SIZE} bytes. Divide its kernels among files, with --kernel.")
        with files.replacing(path, folder, access_of=path) as file:
            file.write(data)
    return len(new)


def _shows_a_password(address: Address) -> bool:
    """Return whether a key or candidate has a URL's password in clear, as earlier releases stored them."""
    return any(map(has_password, (address.key, *address.kernel.candidates)))


def _precedence(item: tuple[Address, Result]) -> tuple[object, ...]:
    """Return a sort key that puts last, of the results for one key, the latest one under the default knobs."""
    address, result = item
    return not knobs_of(address), result.origin.time, address


def _preset_of(address: Address, result: Result) -> Preset:
    kernel = address.kernel
    return Preset(
        kernel.name,
        result.origin.module,
        kernel.keyed_by,
        address.configuration.device,
        release_of(address),
        "" if kernel.has_former_source else kernel.source,
        knobs_of(address),
        {address.key: kernel.candidates[result.winner]},
    )


def _by_key(presets: list[Preset]) -> list[Preset]:
    """Return a preset for each kernel, device model and key: the last of those given."""
    found: dict[tuple[object, ...], dict[str, Preset]] = {}
    for preset in presets:
        for key, winner in preset.winners.items():
            by_module = found.setdefault((preset.name, preset.keyed_by, preset.device, key), {})
            by_module[preset.module] = preset._replace(winners={key: winner})
            if len(by_module) > 1:  # Earlier releases did not note the module.
                by_module.pop("", None)
    return [preset for by_module in found.values() for preset in by_module.values()]


def _dumps(presets: list[Preset]) -> str:
    """Return the text of a file: sorted, with a line for each winner."""
    groups: dict[tuple[Any, ...], dict[str, str]] = {}
    for preset in presets:
        groups.setdefault(preset[:-1], {}).update(preset.winners)
    blocks = []
    for header, winners in sorted(groups.items()):
        known = {name: value for name, value in zip(Preset._fields, header, strict=False) if value != ""}
        lines = [f"{json.dumps(key)}: {json.dumps(winners[key])}" for key in sorted(winners, key=_by_size)]
        blocks.append(document.block("{}", [*document.members(**known), f'"winners": {document.block("{}", lines)}']))
    top = [*document.members(format=FORMAT, version=VERSION), document.array("kernels", blocks)]
    return document.block("{}", top) + "\n"


def _by_size(key: str) -> tuple[object, ...]:
    """Return a sort key under which 512 comes before 1024."""
    return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(key))], key

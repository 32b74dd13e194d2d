"""Says which preset answers a call, and which ones a guess may draw on."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from knobs.backends import log
from knobs.backends.autotune.presets import finding
from knobs.backends.autotune.presets.preset_file import Preset, knobs_of, release_of
from knobs.backends.autotune.results.model import OTHER_CODE, SAME_CODE, Address, Result, Timings

_MULTIPROCESSORS = re.compile(r"(\d{1,9}) SMs")


def result_for(address: Address, module: str) -> Result | None:
    """Return the preset's winner for a call as a result, if that is among the call's candidates."""
    preset = _for_key(address, module)
    if preset is None:
        return None
    candidates = address.kernel.candidates
    winner = index_of(preset.winners[address.key], candidates)
    if winner is None:
        log.info("passing over the preset of %s: its winner is no candidate now", address)
        return None
    timings = Timings([(0.0,) if index == winner else None for index in range(len(candidates))])
    return Result(winner, timings, preset=SAME_CODE if _is_for_this_code(preset, address) else OTHER_CODE)


def explain_miss(address: Address, module: str) -> str:
    """Return why the kernel's presets do not answer a call, or an empty text if it has none."""
    presets = _of_this_kernel(address, module)
    if not presets:
        return ""
    if _for_key(address, module) is not None:
        return "the winner of its preset is not among its candidates"
    devices = sorted({preset.device for preset in presets})
    if address.configuration.device in devices:
        return "its presets are for other keys"
    return f"its presets are for {' and '.join(devices[:3])}, not {address.configuration.device}"


def for_guesses(address: Address, module: str) -> list[Preset]:
    """Return the kernel's presets for this device model, and then those for the nearest of the same architecture."""
    presets = _of_this_kernel(address, module)
    device = address.configuration.device
    others = {each.device for each in presets if _architecture(each.device) == _architecture(device)} - {device}
    nearest = min(sorted(others), key=lambda other: _distance(device, other), default=None)
    return [preset for wanted in (device, nearest) for preset in presets if preset.device == wanted]


def index_of(winner: str, candidates: Sequence[str]) -> int | None:
    """Return the position of a preset's winner among the candidates. Their constants may be in another order now."""
    if winner in candidates:
        return candidates.index(winner)
    settings = settings_of(winner)
    return next((index for index, text in enumerate(candidates) if settings_of(text) == settings), None)


def settings_of(candidate: str) -> set[str]:
    """Return each "name=value" in the text of a candidate. A value in brackets stays whole."""
    settings: list[str] = []
    for piece in candidate.split(", "):
        if settings and sum(map(settings[-1].count, "({")) > sum(map(settings[-1].count, ")}")):
            settings[-1] += f", {piece}"
        else:
            settings.append(piece)
    return set(settings)


def _of_this_kernel(address: Address, module: str) -> list[Preset]:
    """Return the presets of a kernel on all devices. Two modules may each have a kernel of one name."""
    kernel = address.kernel
    return [
        preset
        for preset in finding.of_kernel(module, kernel.name)
        if preset.keyed_by == kernel.keyed_by and (preset.module in (module, "") or preset.code == kernel.source)
    ]


def _for_key(address: Address, module: str) -> Preset | None:
    """Return the first preset that has this device model and key, but before it one from the kernel's own module."""
    device = address.configuration.device
    found = [each for each in _of_this_kernel(address, module) if each.device == device and address.key in each.winners]
    return min(found, key=lambda preset: preset.module not in (module, ""), default=None)


def _is_for_this_code(preset: Preset, address: Address) -> bool:
    return (preset.code, preset.triton, preset.knobs) == (address.kernel.source, release_of(address), knobs_of(address))


def _architecture(device: str) -> str:
    """Return the end of a device model's text, such as "cuda 90)"."""
    return device.rpartition("(")[2]


def _distance(device: str, other: str) -> tuple[int, float]:
    """Return how far apart two device models are: in their number of multiprocessors, and then in their names."""
    counts = [sum(map(int, _MULTIPROCESSORS.findall(each))) for each in (device, other)]
    return abs(counts[0] - counts[1]), -difflib.SequenceMatcher(None, device, other).ratio()

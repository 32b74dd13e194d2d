"""The addresses under which earlier releases of knobs stored the result of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.results import configuration, naming
from knobs.backends.autotune.results.model import Address, Result, Unwritable


def addresses(
    address: Address, function: triton.JITFunction, key: tuple[Any, ...], configs: Sequence[triton.Config]
) -> list[Address]:
    """Return the former addresses of a call. `configs` are in the order of the candidates of `address`."""
    try:
        kernel, in_order = naming.name_kernel(function, address.kernel.keyed_by, configs, naming.FORMER)
        keys = [naming.name_key(key, naming.FORMER._replace(masks=masks)) for masks in (True, False)]
    except Unwritable:
        return []
    if any(one is not other for one, other in zip(in_order, configs, strict=True)):
        return []  # A winner is a position among the candidates, so it would be another here.
    configurations = (address.configuration, configuration.as_first_released(address.configuration))
    return list(dict.fromkeys(Address(each, kernel, text) for text in keys for each in configurations))


def find(address: Address, former: list[Address], look_up: Callable[[Address], Result | None]) -> Result | None:
    """Return the first result that `look_up` has under one of the `former` addresses of `address`."""
    for each in former:
        result = look_up(each)
        # Only knobs 0.1 wrote no `code`, and only its results belong to another configuration.
        if result and (each.configuration == address.configuration or not result.code):
            return result
    return None

"""Answers a kernel that has no pick in memory for a call's key."""

from __future__ import annotations

import time
from typing import Any

from knobs.backends.autotune import configuration, misses, naming, session, store
from knobs.backends.autotune.calls import Call
from knobs.backends.autotune.results import Address, Result, Unwritable, as_measured, fastest, timing_of
from knobs.core.errors import warn_once
from knobs.namespaces import autotuning


def choose(call: Call) -> bool:
    """Give the kernel a pick for this call. Returns whether that took no benchmark."""
    channel = None
    if autotuning.together != "off":
        from knobs.backends.autotune import together

        channel = together.channel()
    try:
        address, configs = _address(call)
    except Unwritable as error:
        if channel is not None:
            together.refuse(channel, _complaint(call, error))
        _tune_unnamed(call, error)
        return False
    if channel is None:
        misses.note_lost_agreement(address)
        result = _find(call, address)
    else:
        result = together.agree_on_hit(channel, address, lambda: _find(call, address))
    reused, began = result is not None, time.monotonic()
    if result is None:
        if autotuning.on_miss != "tune":
            misses.report(address, misses.explain(address, call.persistent))
        result = _tune(call, configs) if channel is None else together.tune(channel, call, address, configs)
        result = result and result._replace(code=naming.name_code(call.function))
        call.tuner.bench_time = time.monotonic() - began
    memory = call.tuner.cache  # only now: a compile is where a direct change to the environment comes to light
    session.picked(call.tuner, session.Pick(address, memory, call.key, configs), result)
    if result is None:
        call.reset(memory.setdefault(call.key, call.configs[0]))  # its launch says why it failed
        return False
    memory[call.key] = configs[result.winner]
    call.reset(configs[result.winner])
    if reused or channel is not None:
        timings = dict(zip(configs, as_measured(result.timings), strict=True))
        call.tuner.configs_timings = {config: timings[config] for config in call.configs}
    if call.persistent:
        if not reused or (channel is not None and store.find(address) != result):
            store.keep({address: result})
        if not reused and (channel is None or channel.rank == 0):
            store.publish({address: result})
    return reused


def _address(call: Call) -> tuple[Address, list[Any]]:
    kernel, configs = naming.name_kernel(call.function, call.tuner.keys, call.configs)
    return Address(configuration.current(), kernel, naming.name_key(call.key)), configs


def _find(call: Call, address: Address) -> Result | None:
    if call.persistent:
        session.persistent.add(address)
    former = address._replace(configuration=configuration.as_first_released(address.configuration))
    for each in dict.fromkeys([address, former]):
        result = session.given.get(each) or (store.find(each) if call.persistent else None)
        if result and (each == address or not result.code):
            return result
    return None


def _benchmark(call: Call) -> tuple[Any, dict[Any, Any]]:
    tuner = call.tuner
    if (trial := call.trial) is not None:
        tuner.configs_timings = timings = {config: trial.time(config) for config in call.configs}
        tuner.cache[call.key] = min(timings, key=timings.__getitem__)
    return tuner.cache[call.key], tuner.configs_timings


def _tune(call: Call, configs: list[Any]) -> Result | None:
    winner, measured = _benchmark(call)
    try:
        timings = [timing_of(measured[config]) for config in configs]
    except Unwritable as error:
        _note_unwritable(call, error)
        return None
    result = fastest(timings)
    if result is not None and timings[place := configs.index(winner)] == timings[result.winner]:
        return result._replace(winner=place)  # of equals, Triton takes the one that was listed first
    return result


def _tune_unnamed(call: Call, error: Unwritable) -> None:
    if autotuning.on_miss != "tune":
        misses.report(call.function.__name__, str(error))
    began = time.monotonic()
    call.reset(_benchmark(call)[0])
    call.tuner.bench_time = time.monotonic() - began
    _note_unwritable(call, error)


def _note_unwritable(call: Call, error: Unwritable) -> None:
    session.unwritable[call.function.__name__] = message = _complaint(call, error)
    if call.persistent:
        warn_once(message, message)


def _complaint(call: Call, error: Unwritable) -> str:
    return f"The autotune result of {call.function.__name__} cannot be written down: {error}."

"""A step that all ranks take together, and that fails on all of them or on none."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from knobs.backends.autotune.distributed.channels import Channel, name_ranks
from knobs.backends.autotune.results import document
from knobs.backends.autotune.results.model import Configuration, describe, described
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.core.errors import KnobError
from knobs.namespaces import autotuning

_SAME_CALLS = "Every rank must make the same calls in the same order, with the same autotuning knobs."


def step(channel: Channel, what: str, work: Callable[[], object]) -> list[Any]:
    """Run `work` on every rank, and return what each returned, as JSON carries it. `what` names the step."""
    envelope, failure = {"version": document.VERSION, "step": what}, None
    try:
        text = json.dumps(envelope | {"value": work()})
    except Exception as error:
        cause = str(error) if isinstance(error, KnobError) else f"{type(error).__name__}: {error}"
        text, failure = json.dumps(envelope | {"error": cause[-4000:]}), error
    try:
        texts = channel.gather(text)
    except TimeoutError as error:
        reraise_interruption(error)
        raise KnobError(
            f"{what} failed: {error} within {autotuning.timeout:g} s (autotuning.timeout). {_SAME_CALLS}"
        ) from failure
    except Exception as error:
        reraise_interruption(error)
        raise KnobError(
            f"{what} failed: the other ranks cannot be reached ({type(error).__name__}: {error})."
        ) from error
    opened = {text: _open(text) for text in set(map(str, texts))}
    messages = [opened[str(text)] for text in texts]
    if len(versions := _ranks_by(messages, "version")) > 1:
        told = ", ".join(f"{version} on {ranks}" for version, ranks in versions.items())
        raise KnobError(f"{what} failed: the format's version is {told}. Install one triton-knobs on every rank.")
    if errors := {cause: ranks for cause, ranks in _ranks_by(messages, "error").items() if cause != "None"}:
        told = " ".join(f"On {ranks}: {cause}" for cause, ranks in list(errors.items())[:4])
        raise KnobError(f"{what} failed. {told}") from failure
    if len(steps := _ranks_by(messages, "step")) > 1:
        told = "; ".join(f"{ranks}: {name}" for name, ranks in list(steps.items())[:4])
        raise KnobError(f"The ranks are at different steps of autotuning ({told}). {_SAME_CALLS}")
    return [message.get("value") for message in messages]


def told(configuration: Configuration) -> object:
    return [configuration, described.get(configuration.knobs)]


def require_one_configuration(what: str, sent: Sequence[Any]) -> None:
    """`sent` is what each rank has `told`. Every rank has the same list, and so raises the same error."""
    configurations = [Configuration(*fields) for fields, _ in sent]
    for _, settings in sent:
        describe(settings or {})
    others = [{"how": " and ".join(each.differences(configurations[0]))} for each in configurations]
    if odd := {how: ranks for how, ranks in _ranks_by(others, "how").items() if how}:
        told = "; ".join(f"on {ranks}: {how}" for how, ranks in list(odd.items())[:4])
        raise KnobError(
            f"{what} failed: not every rank can use the results of rank 0 ({told}). Give the ranks one device model, "
            "Triton, tag and set of knobs, or use a group of those that are alike."
        )


def _open(text: str) -> dict[str, Any]:
    try:
        message = json.loads(text)
    except ValueError:
        return {}
    return message if isinstance(message, dict) else {}


def _ranks_by(messages: list[dict[str, Any]], field: str) -> dict[str, str]:
    ranks: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        ranks.setdefault(str(message.get(field)), []).append(rank)
    return {value: name_ranks(each) for value, each in ranks.items()}

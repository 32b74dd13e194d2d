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
    envelope = {"version": document.VERSION, "step": what}
    failure = None
    try:
        text = json.dumps(envelope | {"value": work()})
    except Exception as error:
        cause = str(error) if isinstance(error, KnobError) else f"{type(error).__name__}: {error}"
        text = json.dumps(envelope | {"error": cause[-4000:]})
        failure = error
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
    parsed = {text: _parse(text) for text in set(map(str, texts))}
    messages = [parsed[str(text)] for text in texts]
    versions = _ranks_by(messages, "version")
    if len(versions) > 1:
        details = ", ".join(f"{version} on {ranks}" for version, ranks in versions.items())
        raise KnobError(f"{what} failed: the format's version is {details}. Install one triton-knobs on every rank.")
    errors = {cause: ranks for cause, ranks in _ranks_by(messages, "error").items() if cause != "None"}
    if errors:
        details = " ".join(f"On {ranks}: {cause}" for cause, ranks in list(errors.items())[:4])
        raise KnobError(f"{what} failed. {details}") from failure
    steps = _ranks_by(messages, "step")
    if len(steps) > 1:
        details = "; ".join(f"{ranks}: {name}" for name, ranks in list(steps.items())[:4])
        raise KnobError(f"The ranks are at different steps of autotuning ({details}). {_SAME_CALLS}")
    return [message.get("value") for message in messages]


def encode(configuration: Configuration) -> object:
    """Return a configuration as JSON data, for `require_one_configuration`."""
    return [configuration, described.get(configuration.knobs)]


def require_one_configuration(what: str, sent: Sequence[Any]) -> None:
    """Raise unless every rank has rank 0's configuration. `sent` is what `encode` gave on each rank.

    Every rank has the same list, and so raises the same error.
    """
    configurations = [Configuration(*fields) for fields, _ in sent]
    for _, settings in sent:
        describe(settings or {})
    others = [{"how": " and ".join(each.differences(configurations[0]))} for each in configurations]
    differing = {how: ranks for how, ranks in _ranks_by(others, "how").items() if how}
    if differing:
        details = "; ".join(f"on {ranks}: {how}" for how, ranks in list(differing.items())[:4])
        raise KnobError(
            f"{what} failed: not every rank can use the results of rank 0 ({details}). Give the ranks one device "
            "model, Triton, tag and set of knobs, or use a group of those that are alike."
        )


def _parse(text: str) -> dict[str, Any]:
    try:
        message = json.loads(text)
    except ValueError:
        return {}
    return message if isinstance(message, dict) else {}


def _ranks_by(messages: list[dict[str, Any]], field: str) -> dict[str, str]:
    """Return, for each value of a field in the ranks' messages, the names of the ranks that sent it."""
    ranks: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        ranks.setdefault(str(message.get(field)), []).append(rank)
    return {value: name_ranks(each) for value, each in ranks.items()}

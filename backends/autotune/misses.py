"""Says why a call has no result: for `autotuning.on_miss`, and where that undoes a `sync`."""

from __future__ import annotations

from knobs.backends.autotune.results import session, store
from knobs.backends.autotune.results.model import Address
from knobs.core.errors import KnobError, warn, warn_once
from knobs.namespaces import autotuning

_KEYS_SHOWN = 3


def report(subject: object, reason: str, what_follows: str = "Benchmarking its candidates now") -> None:
    """Raise or warn that `subject` has no result, as `autotuning.on_miss` says. That must be "error" or "warn"."""
    message = f"There is no autotune result for {subject}: {reason}."
    if autotuning.on_miss == "error":
        raise KnobError(
            f"{message} autotuning.on_miss is 'error', so nothing was benchmarked. Run this call once with "
            "autotuning.on_miss = 'tune' and autotuning.cache on, or bring its result with `knobs tune import`."
        )
    warn(f"{message} {what_follows} (autotuning.on_miss is 'warn').")


def note_lost_agreement(address: Address) -> None:
    """Warn if a knob has changed since `sync`, so that each rank now picks for itself.

    Another tag or device gets no warning: that is a request for other results.
    """
    then = session.agreed.get((address.kernel, address.key))
    now = address.configuration
    is_given = address in session.given or address in session.given_presets
    if then is not None and not is_given and then._replace(knobs=now.knobs) == now:
        warn_once(
            ("autotune-agreement", now),
            f"A knob that changes code is not as it was at sync(), so each rank now picks for itself for {address}, "
            "and for other kernels. Set such knobs before tuning, call sync() again, or use autotuning.together.",
        )


def explain(address: Address, former: list[Address], persistent: bool) -> str:
    """Return how `address` differs from the nearest one that has a result. `former` are its former addresses."""
    held = [*store.everything(layers=True), *session.known.copy()]
    renamed = {each.kernel.source: address.kernel.source for each in former}
    same_name = [
        other._replace(kernel=other.kernel._replace(source=renamed.get(other.kernel.source, other.kernel.source)))
        for other in held
        if other.kernel.name == address.kernel.name
    ]
    if not same_name:
        return "this kernel has none at all" if persistent else "this kernel has none, and autotuning.cache is off"
    nearest = min(same_name, key=lambda other: (len(_differences(other, address)), other.key != address.key))
    differences = _differences(nearest, address)
    if differences:
        return f"the nearest one is for {'; '.join(differences)}"
    if nearest.key == address.key:
        return "the one that exists is not used while autotuning.cache is off"
    keys = sorted({other.key for other in same_name if not _differences(other, address)})
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return f"it was tuned only for {', '.join(f'({key})' for key in keys[:_KEYS_SHOWN])}{more}"


def _differences(other: Address, wanted: Address) -> list[str]:
    """Return, in words, how `other` differs from `wanted` in all but its key."""
    found = other.configuration.differences(wanted.configuration)
    if other.kernel.source != wanted.kernel.source:
        found.append("other source (the kernel, a function that it calls or a value that it reads has changed)")
    if other.kernel.candidates != wanted.kernel.candidates:
        found.append("another list of candidates")
    if other.kernel.keyed_by != wanted.kernel.keyed_by:
        found.append(f"key={list(other.kernel.keyed_by)}")
    return found

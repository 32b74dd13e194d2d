"""The steps of a search that presets add: the check of a preset's winner, and a guess from the nearest preset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from knobs.backends.adapters import triton
from knobs.backends.autotune.presets import matching, passed_checks
from knobs.backends.autotune.results import session
from knobs.backends.autotune.results.model import PASSED
from knobs.backends.autotune.search import guessing, resume, searching
from knobs.backends.autotune.search.checking import Check
from knobs.backends.autotune.search.contest import Contest
from knobs.namespaces import autotuning, cache

_WITNESSES = 2


def passes_check(contest: Contest, winner: triton.Config) -> bool:
    """Return whether a preset's winner writes what two other candidates write, or the check cannot tell.

    With `autotuning.check` on, all candidates vote.
    """
    if any(contest.on_every_rank("Checking the preset of", lambda: cache.on_miss == "error")):
        contest.tried_check = bool(autotuning.check)
        if autotuning.check:
            contest.warnings.append(
                f"autotuning.check cannot check {contest}: cache.on_miss is 'error', so its other candidates may not "
                "be compiled. Its preset's winner is unchecked."
            )
        return True
    if autotuning.check:
        searching.first_right(contest, lambda: [winner])
    else:
        _check_against_witnesses(contest, winner)
    return winner not in contest.wrong


def _check_against_witnesses(contest: Contest, winner: triton.Config) -> None:
    """Let the winner and two other candidates vote, unless the winner has passed that at an earlier start."""
    address, name, is_kept = contest.address, contest.names[winner], contest.call.persistent
    assert address is not None
    if all(contest.on_every_rank("Looking for the check of", lambda: is_kept and passed_checks.has(address, name))):
        return

    def that_fit(configs: list[triton.Config]) -> list[triton.Config]:
        return [config for config in contest.compile(configs) if searching.fits(contest, config)]

    with searching.backed_up(contest) as backups:
        check = Check(contest, backups)
        contest.trial.within_own_bench(lambda: check.vote(lambda: [winner, *witnesses(contest, winner, that_fit)]))
        check.first_steady([winner])
    if is_kept and contest.check == PASSED and not contest.wrong:
        passed_checks.add(address, name)


def witnesses(
    contest: Contest, winner: triton.Config, that_fit: Callable[[list[triton.Config]], list[triton.Config]]
) -> list[triton.Config]:
    """Return the two candidates against which a preset's winner is checked. `that_fit` compiles and sifts some."""
    others = _most_unlike_first(contest, winner)
    found: list[triton.Config] = []
    while others and len(found) < _WITNESSES:
        count = _WITNESSES - len(found)
        found += that_fit(others[:count])
        others = others[count:]
    return found


def _most_unlike_first(contest: Contest, winner: triton.Config) -> list[triton.Config]:
    """Return the other candidates, each as unlike the winner and those before it as can be.

    Candidates that differ in little may share their binary, or a fault of the compiler.
    """
    parts = {config: matching.settings_of(name) for config, name in contest.names.items()}
    unlikeness = {config: len(parts[config] ^ parts[winner]) for config in contest.order if config != winner}
    ordered = []
    while unlikeness:
        chosen = max(unlikeness, key=unlikeness.__getitem__)
        ordered.append(chosen)
        del unlikeness[chosen]
        unlikeness = {config: min(old, len(parts[config] ^ parts[chosen])) for config, old in unlikeness.items()}
    return ordered


def guesses(contest: Contest, mode: str) -> Iterator[triton.Config]:
    """Yield what `guessing.in_order` yields, but first the winner of a preset that is nearer than every tuned key."""
    if mode != "first" and contest.address is not None:
        index = contest.on_every_rank("Guessing from presets for", lambda: _nearest_preset(contest))[0]
        if index is not None:
            config = contest.configs[index]
            is_fit = all(contest.on_every_rank("Loading", lambda: searching.fits(contest, config)))
            if is_fit and config not in contest.wrong:
                yield config
    yield from guessing.in_order(contest, mode)


def _nearest_preset(contest: Contest) -> int | None:
    """Return the position of the nearest preset's winner among the candidates, unless a tuned key is as near."""
    address = contest.address
    assert address is not None
    presets = matching.for_guesses(address, contest.call.function.__module__)
    if not presets:
        return None
    distance = guessing.distances_from(contest)
    to_beat = min((distance(at.key) for at in resume.of_this_kernel(contest, session.known)), default=math.inf)
    nearest = None
    for preset in presets:
        for key, winner in preset.winners.items():
            if distance(key) < to_beat:
                index = matching.index_of(winner, address.kernel.candidates)
                if index is not None:
                    nearest, to_beat = index, distance(key)
    return nearest

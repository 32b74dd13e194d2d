"""The candidates of one call, and what has been found out about them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.results import naming
from knobs.backends.autotune.results.model import LOST, Address, Result, Timings, Unwritable, as_measured, timing_of

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Call, Trial
    from knobs.backends.autotune.distributed.channels import Channel


class Contest:
    """The state of one tuning: each candidate's timing, or why it was skipped or is wrong.

    `configs` are in the order of the address's candidates. There is no address if something has no lasting name.
    """

    def __init__(
        self, call: Call, address: Address | None, configs: list[triton.Config], channel: Channel | None
    ) -> None:
        self.call, self.address, self.configs, self.channel = call, address, configs, channel
        self.names = dict(zip(configs, address.kernel.candidates if address else map(str, configs), strict=True))
        self.timings: dict[triton.Config, Any] = {}
        self.compiled = 0
        """How many candidates' compiles have ended, for the line of progress."""
        self.skipped: dict[triton.Config, str] = {}
        self.wrong: dict[triton.Config, str] = {}
        self.check = ""
        self.order = call.configs
        """As declared; among ranks, as rank 0 has them."""
        self.tried_check = False
        self.unfit_result = False
        """Whether a stored winner did not fit this call, so that its timings say nothing of it."""
        self.restored = False
        """Whether the tensors were put back as they had been."""
        self.warnings: list[str] = []

    def __str__(self) -> str:
        return str(self.address or self.call.function.__name__)

    @property
    def trial(self) -> Trial:
        assert self.call.trial is not None
        return self.call.trial

    def clear_timings(self) -> None:
        """Forget what was timed and what was skipped, so that the search can begin again."""
        self.timings = {}
        self.skipped = {}

    def on_every_rank(self, what: str, work: Callable[[], Any]) -> list[Any]:
        """Run `work` on each rank that tunes together with this one, and return what each returned."""
        if self.channel is None:
            return [work()]
        from knobs.backends.autotune.distributed import ranks

        return ranks.step(self.channel, f"{what} {self}", work)

    def compile(self, configs: Sequence[triton.Config]) -> list[triton.Config]:
        """Compile these candidates, wait for all, and return the candidates that may be launched."""
        wanted = [config for config in dict.fromkeys(configs) if config not in self.skipped]
        with self.trial.compiles(wanted) as compiles:
            while compiles.next() is not None:
                self.compiled += 1
            self.skipped |= dict.fromkeys(compiles.lost, LOST)
        return [config for config in configs if config not in self.skipped]

    def adopt(self, candidates: Sequence[str], result: Result) -> None:
        """Copy the timings and notes of a stored result, for each of its `candidates` that this contest has too."""
        by_name = {name: config for config, name in self.names.items()}
        timings = dict(zip(candidates, as_measured(result.timings), strict=True))
        self.timings |= {by_name[name]: timing for name, timing in timings.items() if name in by_name}
        for notes, stored in ((self.skipped, result.skipped), (self.wrong, result.wrong)):
            notes |= {by_name[name]: text for name, text in stored.items() if name in by_name}

    def by_speed(self, first: Iterable[triton.Config] = ()) -> list[triton.Config]:
        """Return the candidates that ran and may win, fastest first, but any in `first` before the others.

        Equally fast candidates keep their declared order, as in Triton.
        """
        timed = [each for each in self.order if each in self.timings and each not in self.wrong]
        ahead = set(first)
        try:
            measured = {config: timing_of(self.timings[config]) for config in timed}
            times = {config: timing for config, timing in measured.items() if timing}
        except Unwritable:
            times = {config: self.timings[config] for config in timed}
        return sorted(times, key=lambda config: (config not in ahead, times[config]))

    def all_timings(self) -> dict[triton.Config, Any]:
        """Return every candidate's timing as Triton keeps it: infinite for a candidate that cannot win."""
        plain = any(isinstance(timing, int | float) for timing in self.timings.values())
        never = float("inf") if plain else [float("inf")] * 3
        return {each: never if each in self.wrong else self.timings.get(each, never) for each in self.call.configs}

    def result(self, winner: triton.Config) -> Result:
        """Return the contest as a result with this winner. Raises `Unwritable`."""
        timings = self.all_timings()
        return Result(
            self.configs.index(winner),
            Timings([timing_of(timings[config]) for config in self.configs]),
            naming.name_code(self.call.function),
            skipped={self.names[config]: why for config, why in self.skipped.items()},
            wrong={self.names[config]: how for config, how in self.wrong.items()},
            check=self.check,
        )

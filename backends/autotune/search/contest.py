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
    """`configs` are in the order of the address's candidates. There is no address if something has no lasting name."""

    def __init__(
        self, call: Call, address: Address | None, configs: list[triton.Config], channel: Channel | None
    ) -> None:
        self.call, self.address, self.configs, self.channel = call, address, configs, channel
        self.names = dict(zip(configs, address.kernel.candidates if address else map(str, configs), strict=True))
        self.timings: dict[Any, Any] = {}
        self.skipped: dict[Any, str] = {}
        self.wrong: dict[Any, str] = {}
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

    def on_every_rank(self, what: str, work: Callable[[], Any]) -> list[Any]:
        if self.channel is None:
            return [work()]
        from knobs.backends.autotune.distributed import ranks

        return ranks.step(self.channel, f"{what} {self}", work)

    def compile(self, configs: Sequence[triton.Config]) -> list[Any]:
        """Wait for all of these, and return those that may be launched."""
        with self.trial.compiles([config for config in dict.fromkeys(configs) if config not in self.skipped]) as them:
            while them.next() is not None:
                pass
            self.skipped |= dict.fromkeys(them.lost, LOST)
        return [config for config in configs if config not in self.skipped]

    def adopt(self, candidates: Sequence[str], result: Result) -> None:
        """Take over what `result` says of those of its `candidates` that are ours too."""
        ours = {name: config for config, name in self.names.items()}
        timings = dict(zip(candidates, as_measured(result.timings), strict=True))
        self.timings |= {ours[name]: timing for name, timing in timings.items() if name in ours}
        for mine, theirs in ((self.skipped, result.skipped), (self.wrong, result.wrong)):
            mine |= {ours[name]: text for name, text in theirs.items() if name in ours}

    def by_speed(self, first: Iterable[Any] = ()) -> list[Any]:
        """Those that ran, with those in `first` before the others. Of equals, Triton takes the one listed first."""
        timed, ahead = [each for each in self.order if each in self.timings and each not in self.wrong], set(first)
        try:
            times = {config: timing for config in timed if (timing := timing_of(self.timings[config]))}
        except Unwritable:
            times = {config: self.timings[config] for config in timed}
        return sorted(times, key=lambda config: (config not in ahead, times[config]))

    def all_timings(self) -> dict[Any, Any]:
        """As Triton has them: infinite for a candidate that cannot win."""
        plain = any(isinstance(timing, int | float) for timing in self.timings.values())
        never = float("inf") if plain else [float("inf")] * 3
        return {each: never if each in self.wrong else self.timings.get(each, never) for each in self.call.configs}

    def result(self, winner: triton.Config) -> Result:
        """Raises `Unwritable`."""
        timings = self.all_timings()
        return Result(
            self.configs.index(winner),
            Timings([timing_of(timings[config]) for config in self.configs]),
            naming.name_code(self.call.function),
            skipped={self.names[config]: why for config, why in self.skipped.items()},
            wrong={self.names[config]: how for config, how in self.wrong.items()},
            check=self.check,
        )

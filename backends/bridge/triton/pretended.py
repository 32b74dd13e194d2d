"""Shows Triton a pretended card: its driver, its benchmarks, and the steps that a launch takes meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from knobs.backends.adapters import torch, triton
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels.functions import clone
from knobs.backends.launch.known import AUTOTUNER, FUNCTION
from knobs.backends.pretend import pretence
from knobs.namespaces import runtime

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Call
    from knobs.backends.workers.compiles import Compiles

group = Group(
    "pretended driver",
    lost="runtime.pretend does not reach Triton",
    stage=Stage.ON_DEMAND,
    after="triton",
    when=lambda: pretence.current is not None,
)


@group.setup
def _activate(changes: Changes) -> None:
    from knobs.backends.bridge.triton.toolchain import driver
    from knobs.backends.pretend.driver import Driver

    driver.activate(changes, lambda displaced: Driver(pretence.card(), displaced=displaced))


def _untimed(original: object) -> Callable[..., Any]:
    """Return a benchmark that launches once, times nothing, and always gives one millisecond."""
    from knobs.backends.pretend import driver

    return lambda fn, *args, **kwargs: driver.benchmark(fn, *args, **kwargs)


group.replace("triton.testing:do_bench", ["fn"])(_untimed)
group.replace("triton.testing:do_bench_cudagraph", ["fn"])(_untimed)


@group.setup
def _follow_launches_and_compiles(changes: Changes) -> None:
    """Lead launches, compiles and tunings through the pretence, and print its announcement.

    What Triton and torch remember of the device is cleared, now and at the end.
    """
    from knobs.backends.bridge.triton import run
    from knobs.backends.bridge.triton.autotune import tuner
    from knobs.backends.bridge.triton.launch import memory
    from knobs.backends.pretend import compiles

    def forget_the_device() -> None:
        triton.forget_device_limits()
        torch.forget_triton()
        memory.forget_identity()

    assert pretence.current is not None
    settings = {"card": pretence.card(), "builds_modules": lambda: status.installed}
    changes.listen(type("Follower", (compiles.Follower,), settings))
    changes.append(tuner.other_choosers, _choose)
    run.pretend_by({FUNCTION: _around_function, AUTOTUNER: _around_autotuner})
    changes.on_undo(lambda: run.pretend_by({}))
    forget_the_device()
    changes.on_undo(forget_the_device)
    pretence.current.announce()


def _around_autotuner(onward: Callable[..., Any], tuner: triton.Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    """Launch an autotuned kernel by `onward`. While launches are skipped, that does not wait for its compile."""
    from knobs.backends.bridge.triton.launch import recorder
    from knobs.backends.pretend import tuning

    def run(must_wait: bool) -> Any:
        launch = tuning.Launch(tuner, lambda: _Trial(tuner, args, kwargs), must_wait)
        with launch:
            kernel = onward(tuner, *args, **kwargs)
        return tuning.KernelOnDemand(lambda: run(True)) if launch.was_left_out else kernel

    if len(tuner.configs) < 2 or triton.function_of(tuner) is None:
        return onward(tuner, *args, **kwargs)
    return run(not runtime.skip_launches or recorder.is_on() or bool(kwargs.get("warmup")))


def _around_function(onward: Callable[..., Any], function: triton.JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Launch a `@triton.jit` function by `onward`, and tell the autotuned launch whose pick this is."""
    from knobs.backends.pretend import compiles, driver, tuning

    if compiles.only_naming.get():
        return onward(clone(function, _call_hook=lambda *_: None), *args, **kwargs)
    launch = tuning.current.get()
    if launch is None or launch.function is not function or driver.is_dry.get():
        return onward(function, *args, **kwargs)
    return launch.run_the_pick(lambda: onward(function, *args, **kwargs))


def _choose(call: Call) -> bool:
    """Stand in for `choosing.choose`: give the kernel a guess. Return whether that took no benchmark."""
    from knobs.backends.pretend import tuning

    trial: Any = call.trial
    if trial is None:  # It has picked in a way of its own.
        return False
    launch = tuning.current.get()
    if launch is not None and launch.function is call.function:
        launch.choose(call)
        return True
    with tuning.Launch(call.tuner, lambda: _Trial(call.tuner, trial._args, trial._kwargs), True) as launch:
        launch.choose(call)  # for a subclass whose `run` does without Triton's
    return True


class _Trial:
    """A `tuning.Trial`, whose methods are described there."""

    def __init__(self, tuner: triton.Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from knobs.backends.bridge.triton.autotune.trials import Trial

        self._tuner, self._call = tuner, (args, kwargs)
        trial = Trial(tuner, triton.function_of(tuner), args, kwargs, tuner.configs[0])
        self.arguments, self.loads, self.launches = trial.arguments, trial.loads, trial.launches

    def knobs(self) -> str:
        from knobs.backends.bridge.triton.launch import memory

        return memory.present_identity()

    def compile_in_workers(self, configs: Sequence[triton.Config]) -> Compiles:
        from knobs.backends.bridge.triton.autotune import precompile

        return precompile.compile_ahead(self._tuner, configs, *self._call, is_awaited=False)

    def compile(self, config: triton.Config) -> Any:
        from knobs.backends.bridge.triton.autotune import precompile

        return precompile.run_without_hooks(self._tuner, config, *self._call)

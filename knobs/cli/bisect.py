"""`knobs bisect`: which knobs, and for which kernels, make a command fail."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import tempfile
import warnings
from contextlib import ExitStack
from typing import NamedTuple

import click

from knobs.backends.bisect import runs, sides
from knobs.backends.bisect.hunt import Finding, Hunt
from knobs.backends.bisect.sides import Settings
from knobs.backends.bridge.triton.compile import listeners
from knobs.cli import options, output, run
from knobs.cli.output import Styled
from knobs.core import registry
from knobs.core.blocks import Scope
from knobs.core.errors import KnobWarning
from knobs.core.quantities import parse_duration
from knobs.sources import checks, files

_STYLES = {runs.PASSES: "good", runs.FAILS: "bad", runs.UNKNOWN: "warn"}


class _Side(NamedTuple):
    """The settings files and the profile of `--good` or of `--bad`."""

    files: list[str]
    profile: str | None
    arguments: list[str]
    """The arguments that give `knobs run` the same settings."""


def _duration(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    """Parse the value of `--timeout` into seconds, or `None` if it is not given."""
    try:
        seconds = None if text is None else parse_duration(text)
    except ValueError:
        seconds = 0
    if seconds is not None and not 0 < seconds < 1e7:
        raise click.BadParameter(f"{text!r} is no time to wait. Write it like 90, 30s or 10m.")
    return seconds


@options.loads_itself
@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--good", metavar="FILE|PROFILE", help="Settings with which it passes. By default, your usual ones.")
@click.option("--bad", metavar="FILE|PROFILE", help="Settings with which it fails. By default, your usual ones.")
@click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    default=1,
    metavar="N",
    help="For a failure that comes only sometimes: settings pass if N runs do.",
)
@click.option("--timeout", metavar="TIME", callback=_duration, help="End a run after this long, as a failure.")
@output.json_option
@click.argument("argv", metavar="-- COMMAND [ARGS]...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    good: str | None, bad: str | None, repeat: int, timeout: float | None, as_json: bool, argv: tuple[str, ...]
) -> None:
    """Find the fewest knobs that make a command fail, and the kernels that they break.

    The command runs many times, as under `knobs run`. Make it exit with 0 if all is well, with 125 if it cannot tell,
    and with anything else if it fails.
    """
    if good is None and bad is None:
        raise click.UsageError("Give --good, --bad or both: each a settings file or a profile.")
    context = click.get_current_context()
    ends = (_side("--good", good), _side("--bad", bad))
    folder = context.with_resource(tempfile.TemporaryDirectory(prefix="knobs-"))
    for number in (signal.SIGTERM, signal.SIGHUP):  # The command has a session of its own, so we must end it.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
            context.call_on_close(lambda number=number: signal.signal(number, signal.SIG_DFL))
    program = runs.Command(argv, repeat, timeout, folder)

    def environment(settings: Settings) -> dict[str, str]:
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.simplefilter("ignore", KnobWarning)  # Each was given when its side was read.
            stack.enter_context(Scope(None, None))
            sides.load(settings)
            options.assign(stack.enter_context)
            return run.environment() | {listeners.KERNEL_NAMES_VARIABLE: program.kernels_file}

    hunt = Hunt(_read(ends[0]), _read(ends[1]), program, environment, _report)
    finding = hunt.run()
    assignments = [word for each in finding.assignments for word in ("--set", each)]
    line = shlex.join(["knobs", "run", *ends[0].arguments, *assignments, "--", *argv])
    _print(finding, line, hunt, as_json)


def _side(option: str, name: str | None) -> _Side:
    """Work out the files and the profile that `--good` or `--bad` stands for, with the shared options."""
    named = list(options.chosen("file") or ())
    profile = (options.chosen("profile") or [None])[-1]
    if name is not None and not name.strip():
        raise click.UsageError(f"{option} is empty. Give a settings file or a profile.")
    is_file = name is not None and (
        os.path.isfile(name) or os.sep in name or name.lower().endswith((".toml", ".env", ".json"))
    )
    if is_file:
        named.append(str(name))
    elif name is not None and profile is not None:
        raise click.UsageError(f"{option} {name} and --profile {profile} are two profiles. Join them with `extends`.")
    elif name is not None:
        profile = name
    arguments = [word for file in named for word in ("--file", file)]
    if not named and options.chosen("no_file"):
        arguments.append("--no-file")
    if profile:
        arguments += ["--profile", profile]
    arguments += [word for each in options.chosen("set") or () for word in ("--set", _masked(each))]
    return _Side(named or options.settings_files(), profile, arguments)


def _masked(argument: str) -> str:
    """Return an argument of `--set` as it may be printed."""
    pattern, name, _ = options.assignment(argument)
    return sides.assignment(sides.Setting(registry.find(name), pattern), argument.partition("=")[2])


def _read(side: _Side) -> Settings:
    """Load one side in a scope, warn of its mistakes, and return its settings."""
    with ExitStack() as stack:
        stack.enter_context(Scope(None, None))
        if side.files or side.profile:
            files.apply(side.files, side.profile, strict=False)
        options.assign(stack.enter_context)
        faults = [each.message for file in side.files for each in checks.misspelt_in(file) if each.fault]
        for message in filter(None, (*faults, *map(checks.hidden, registry.slots()))):
            output.warning(message)
        return sides.loaded()


def _report(number: int, label: str, outcome: runs.Outcome) -> None:
    """Print the line for one trial."""
    how = f"{outcome.how}, " if outcome.verdict == runs.FAILS else ""
    details = f"  ({how}{output.duration(outcome.seconds)})"
    verdict = Styled(f"{outcome.verdict:11}", _STYLES[outcome.verdict])
    output.echo(f"{number:3}  ", verdict, f"  {label}", Styled(details, "dim"), err=True)


def _print(finding: Finding, line: str, hunt: Hunt, as_json: bool) -> None:
    """Print what the bisection found, and `line`, the command that reproduces it."""
    names = list(dict.fromkeys(setting.slot.name for setting in finding.knobs))
    if as_json:
        found = {"knobs": names, "kernels": finding.kernels, "set": finding.assignments, "command": line}
        output.print_json(found | {"output": finding.outcome.output, "trials": hunt.trials, "notes": hunt.notes})
        return
    if finding.outcome.output:
        output.echo("\n", Styled(finding.outcome.output, "dim"), "\n", err=True)
    for title, found_names in (("knob", names), ("kernel", finding.kernels)):
        if found_names:
            heading = f"{title}s: " if len(found_names) > 1 else f"{title}: "
            output.echo(heading, Styled(" and ".join(found_names), "name"))
    output.echo(f"To reproduce it ({finding.outcome.how}):\n  {line}")
    for note in hunt.notes:
        output.echo(Styled("note: ", "warn"), note)

"""The entry point. A subcommand's module is imported only when that subcommand is asked for."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import click

from knobs import __version__
from knobs.cli import options, output
from knobs.core.errors import KnobError, KnobWarning, did_you_mean
from knobs.core.printable import printable

COMMANDS = ("show", "explain", "check", "schema", "run", "doctor", "cache", "tune", "why", "warm", "diff", "bisect")


class _Commands(click.Group):
    """The group of subcommands. It imports each on demand, and prints errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in COMMANDS:
            command = importlib.import_module(f"knobs.cli.{cmd_name}").command
            self.add_command(options.with_settings(command), cmd_name)
        return self.commands.get(cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {did_you_mean(args[0], COMMANDS)}".strip())
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            _print_our_warnings_plainly()
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # click ends quietly, as `knobs show | head` expects
            except click.ClickException as error:
                vars(error)["message"] = printable(error.message)  # it may quote an argument
                raise
            except (KnobError, OSError) as error:
                output.error(str(error))
                ctx.exit(1)


def _print_our_warnings_plainly() -> None:
    """Replace `warnings.showwarning`, so that a `KnobWarning` is one line without a file name."""
    original = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, KnobWarning):
            output.warning(str(message))
        else:
            original(message, category, *where, **more)

    warnings.showwarning = show


@click.group(cls=_Commands, params=options.settings_options(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="knobs")
def cli() -> None:
    """Typed settings, a compile cache and a builder for Triton.

    Settings come from the environment and from the nearest knobs.toml, or pyproject.toml with a [tool.knobs] table.

    The exit status is 0 for success, 1 for a fault and 2 for a wrong command line.
    """


def main() -> None:
    """Run the command line and exit."""
    cli(prog_name="knobs")

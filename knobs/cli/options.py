"""The options that every command shares: which file, which profile, and single values."""

from __future__ import annotations

import functools
from typing import Any

import click

_CHOICES = "knobs.settings"
_LOADS_ITSELF = "knobs_loads_itself"


def _remember(ctx: click.Context, param: click.Parameter, value: Any) -> None:
    if value:
        ctx.meta.setdefault(_CHOICES, {})[param.name] = value


def settings_options() -> list[click.Parameter]:
    """The shared options. Their values go to the context, so no command has to take them as parameters."""
    option = functools.partial(click.Option, expose_value=False, callback=_remember)
    return [
        option(["--file", "settings_file"], type=click.Path(), help="Read this TOML or .env file, not the nearest."),
        option(["--profile", "settings_profile"], metavar="NAME", help="Apply a profile of the file, or a built-in."),
    ]


def loads_itself(command: click.Command) -> click.Command:
    """Mark a command that calls `apply_settings` itself, because it must go on when the file is broken."""
    setattr(command, _LOADS_ITSELF, True)
    return command


def with_settings(command: click.Command) -> click.Command:
    """Give a command and its subcommands the shared options, and have the settings loaded before they run."""
    command.params.extend(settings_options())
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            with_settings(subcommand)
    elif (callback := command.callback) and not hasattr(command, _LOADS_ITSELF):

        def load_first(*args: Any, **kwargs: Any) -> Any:
            apply_settings()
            return callback(*args, **kwargs)

        command.callback = load_first
    return command


def apply_settings() -> str | None:
    """Load the chosen or nearest file and the chosen profile. Returns the file's path, if there is one."""
    return None

"""The options that every command shares: which file, which profile, and single values."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import click

from knobs.core import handoff, registry, rules, untried
from knobs.core.blocks import Scope, set_from_files
from knobs.core.errors import KnobError, warn
from knobs.core.slots import Slot

_CHOICES = "knobs.settings"
_LOADS_ITSELF = "knobs_loads_itself"
_UNTRIED_FILE = "knobs.untried_file"

# A file that nobody named may be a stranger's, as in a fresh clone. Only these commands run the code that it names.
_RUN_ITS_CODE = ("run", "warm", "bisect", "cache push")
# These commands show all of such a file's values. The others go without the values that would run code.
_SHOW_ITS_VALUES = ("show", "explain")
# These commands go on without an untrusted file. The others would then act without its locks and its signing key.
_GO_ON_WITHOUT_IT = (*_SHOW_ITS_VALUES, "schema", "why", "diff", "cache ls", "cache show", "cache stats", "tune ls")


def _remember(ctx: click.Context, param: click.Parameter, value: Any) -> None:
    """Keep a shared option's value in the context, for `chosen`."""
    if value not in (None, False, ()):
        choices = ctx.meta.setdefault(_CHOICES, {})
        choices[param.name] = choices.get(param.name, ()) + value if isinstance(value, tuple) else value


def chosen(option: str) -> Any:
    """Return what the command line says for `file`, `no_file`, `profile` or `set`, before or after the command."""
    return click.get_current_context().meta.get(_CHOICES, {}).get(f"settings_{option}")


def complete_knob(ctx: click.Context, param: click.Parameter, start: str) -> list[Any]:
    """Complete a knob's name, or its variable once a capital is typed."""
    from click.shell_completion import CompletionItem

    registry.discover()
    names = {(slot.knob.key if start[:1].isupper() else slot.name): slot.knob.help for slot in registry.slots()}
    return [CompletionItem(name, help=" ".join(help.split())) for name, help in names.items() if name.startswith(start)]


def _complete_profile(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    """Complete a profile's name, from the named settings files or else the nearest."""
    from knobs.sources import discover, files

    named = ctx.meta.get(_CHOICES, {}).get("settings_file") or [discover.nearest(pass_over=True)]
    return list({name: None for file in named for name in files.profile_names(file) if name.startswith(start)})


def settings_options() -> list[click.Parameter]:
    """Build the shared options. Their values go to the context, so no command has to take them as parameters."""
    option = functools.partial(click.Option, expose_value=False, callback=_remember)
    return [
        option(
            ["--file", "settings_file"],
            type=click.Path(),
            multiple=True,
            help="Read this TOML or .env file, not the nearest. May be repeated; a later one wins.",
        ),
        option(["--no-file", "settings_no_file"], is_flag=True, help="Look for no settings file."),
        option(
            ["--profile", "settings_profile"],
            metavar="NAME",
            multiple=True,  # so that a second one is noticed
            shell_complete=_complete_profile,
            help="Apply one of the file's profiles, or debug, dump-ir or production.",
        ),
        option(
            ["--set", "settings_set"],
            metavar="NAME=VALUE",
            multiple=True,
            shell_complete=complete_knob,
            help="Assign a knob, over the environment and the file; after PATTERN:, for some kernels. May be repeated.",
        ),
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
    elif command.callback and not hasattr(command, _LOADS_ITSELF):
        callback = command.callback

        def load_first(*args: Any, **kwargs: Any) -> Any:
            apply_settings()
            if _command_name() not in _SHOW_ITS_VALUES:
                withdraw_untried(keep=("tool", "class"))  # These refuse by themselves, and say so if they are needed.
            return callback(*args, **kwargs)

        command.callback = load_first
    return command


def _command_name() -> str:
    """Return the name of the running subcommand, such as `cache ls`."""
    context = click.get_current_context()
    return context.command_path.removeprefix(context.find_root().command_path).strip()


def settings_files() -> list[str]:
    """Return the files that the command line names, or else the nearest.

    Below `knobs run` a file's values arrive with the environment, and reading it again would undo its profile.
    """
    files = list(chosen("file") or ())
    if files and chosen("no_file"):
        raise click.UsageError("--file and --no-file contradict each other. Give one.")
    if "" in files:
        raise click.UsageError("--file is empty. Give a path.")
    inherited = handoff.shown or handoff.locks or any(rule.origin == "file" for rule in rules.everything())
    if files or chosen("no_file") or (inherited and not chosen("profile")):
        return files
    from knobs.sources.discover import nearest

    file = nearest(pass_over=_command_name() in _GO_ON_WITHOUT_IT)
    return [file] if file else []


def apply_settings(*, strict: bool = False, runs_code: bool = False) -> list[str]:
    """Apply `--set`, the files and the profile until the command ends. Returns the files' paths.

    `strict` is for `check`, which reports misspelt variables itself. `runs_code` is for `doctor --launch`.
    """
    files = settings_files()
    *dropped, profile = chosen("profile") or [None]
    for name in dict.fromkeys(name for name in dropped if name != profile):
        warn(f"--profile {name} has no effect: only the last one counts. To join profiles, use `extends` in the file.")
    enter = click.get_current_context().with_resource
    if files or profile:
        enter(Scope(None, None))
        from knobs.sources.files import apply

        is_asked_for = not files or chosen("file") or runs_code or _command_name() in _RUN_ITS_CODE
        with contextlib.nullcontext() if is_asked_for else _without_trying(files[0]):
            idle = apply(files, profile, strict=strict)
        if chosen("file"):
            for file in idle:
                warn(f"{file} sets no knob. Only TOML (in a file named *.toml), JSON and NAME=VALUE lines are read.")
    assign(enter)
    if chosen("file") and not strict:
        from knobs.sources.checks import misspelt_in

        for finding in (finding for file in files for finding in misspelt_in(file) if finding.fault):
            warn(finding.message)
    return files


def _without_trying(file: str) -> untried.loading:
    """Return a block in which the tools and classes that `file` names are not run."""
    context = click.get_current_context()
    context.meta[_UNTRIED_FILE] = file
    context.call_on_close(untried.forget)
    return untried.loading(file)


def untried_knobs() -> dict[Slot, str]:
    """Return the knobs by which a found file would run code that this command does not run, each with a message."""
    file = click.get_current_context().meta.get(_UNTRIED_FILE)
    tops = [slot.top() for slot in registry.slots() if slot.knob.runs_code] if file else []
    return {
        top.slot: untried.message(top.slot.name, str(file))
        for top in tops
        if top.origin == "file" and top.text() and str(top.where).startswith(f"{file}:")
    }


def withdraw_untried(*, keep: tuple[str, ...] = ()) -> None:
    """Take `untried_knobs` back, so that neither Triton nor a child process runs their code. Kinds in `keep` stay."""
    slots = [slot for slot in untried_knobs() if slot.knob.kind not in keep]
    if slots:
        set_from_files(dict.fromkeys(slots))


def assign(enter: Callable[[Any], object]) -> None:
    """Apply `--set`, in blocks that are handed to `enter`."""
    assignments = list(map(assignment, chosen("set") or ()))
    plain = {name: value for pattern, name, value in assignments if pattern is None}
    if plain:
        enter(Scope(None, plain, "--set"))
    for pattern, name, value in assignments:
        if pattern is not None:
            enter(rules.ForKernels(pattern, {name: value}, "--set"))


def assignment(argument: str) -> tuple[str | None, str, Any]:
    """Parse an argument of `--set` into its kernel pattern, if any, the knob's name and the value."""
    name, equals, text = argument.partition("=")
    if not equals:
        raise click.UsageError("--set needs NAME=VALUE, as in --set runtime.debug=true.")
    before, colon, name = name.rpartition(":")
    pattern = before if colon else None
    slot = registry.find(name.strip().replace("-", "_"))
    if not slot.knob.key:
        raise KnobError(f"{slot.name} holds a function, which only Python can give it. Assign it in code.")
    if not text.strip():
        return pattern, slot.name, slot.knob.default_for(slot.holder)
    from knobs.sources.values import anchored

    # The program, or a child of it, may change its working folder.
    return pattern, slot.name, anchored(slot.knob, slot.knob.parse(text, name=slot.name, source="--set"), os.curdir)

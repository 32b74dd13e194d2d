"""`knobs cache push` and `pull`, and what `ls` and `verify` do with `--remote`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import click

from knobs.backends.cache.local import cache_folders, moves
from knobs.cli import output
from knobs.cli.cache.common import (
    ago,
    entries,
    folders,
    layers_option,
    matching,
    name_option,
    one_for_each_key,
    roots,
    target_option,
    wanted,
    warn_of_missing_targets,
    warn_of_skipped,
)
from knobs.cli.output import Styled
from knobs.core.errors import KnobError
from knobs.namespaces import redis

if TYPE_CHECKING:
    from knobs.backends.cache.remote.server import Server
    from knobs.backends.cache.remote.transfer import Summary, Transfer

T = TypeVar("T")
_JOBS = 32

option = click.option("--remote", "on_remote", is_flag=True, help="Look at Redis and cache.remote, not at cache.dir.")
_jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 256), default=_JOBS, show_default=True, help="Requests at a time."
)


def _usable_servers(lists: bool) -> list[Server]:
    """Return the servers that may be used, and with `lists` can be listed. Raise if there is none."""
    from knobs.backends.cache.remote import named_servers

    named = named_servers()
    able = [server for server in named if server.transport.can_list or not lists]
    if not able:
        cause = "The class in cache.remote_manager_class cannot be listed" if named else "No remote cache is set"
        raise KnobError(f"{cause}. Set cache.remote (KNOBS_CACHE_REMOTE=s3://BUCKET/PREFIX) or redis.url.")
    if all(server.refusal() for server in able):
        raise KnobError(able[-1].refusal())
    return [server for server in able if server.admit()]


def _on_each_server(
    doing: str, work: Callable[[Transfer], T], jobs: int = _JOBS, *, lists: bool = True, needs_all: bool = True
) -> Iterator[tuple[str, T]]:
    """Yield the name of each server, nearest first, with what `work` returned for it.

    A server that fails does not keep the work from the later ones. Unless `needs_all`, only the last must not fail.
    """
    from knobs.backends.autotune.results import store as tunings
    from knobs.backends.cache.remote.server import ServerError
    from knobs.backends.cache.remote.transfer import Transfer

    usable = _usable_servers(lists)
    failures = []
    for server in usable:
        try:
            with output.progress(doing) as advance:
                result = work(Transfer(server, tunings, jobs, lambda done, total: advance(completed=done, total=total)))
        except ServerError as error:
            if needs_all or server is usable[-1]:
                failures.append(str(error))
            else:
                output.warning(f"{error} Going on without it.")
        else:
            yield server.transport.name.removeprefix("at "), result
    if failures:
        raise KnobError(" ".join(failures))


def _report(summaries: dict[str, Summary], as_json: bool, verb: str, preposition: str) -> None:
    """Print what a push or a pull did with each server, and warn of what it skipped."""
    rows: list[dict[str, Any]] = [
        {"server": server, **{name: len(keys) for name, keys in vars(summary).items()}, "skipped": summary.skipped}
        for server, summary in summaries.items()
    ]
    if as_json:
        output.print_json(rows)
        return
    for row in rows:
        warn_of_skipped(row["skipped"])
        results = output.counted(row["results"], "tuning result")
        present = f"; {row['present']} already there" if row["present"] else ""
        output.echo(f"{verb} {entries(row['entries'])} and {results} {preposition} {row['server']}{present}.")


@click.command()
@name_option
@target_option
@layers_option
@click.option("--repair", is_flag=True, help="Also check what is there already, and replace what is damaged.")
@_jobs_option
@output.json_option
def push(pattern: str | None, targets: tuple[str, ...], layers: bool, repair: bool, jobs: int, as_json: bool) -> None:
    """Upload the entries and tuning results that Redis or cache.remote lacks."""
    from knobs.backends.cache.remote import uploads
    from knobs.backends.why import nearest, shared

    if redis.read_only:
        raise KnobError("Cannot push while redis.read_only is on. Add --set redis.read_only=false.")
    stores = {store.root: store for store in folders(layers)}
    rows = one_for_each_key(matching([*stores.values()], pattern, targets))
    chosen = {row.key: stores[row.dir] for row in rows}
    summaries = dict(
        _on_each_server("Pushing", lambda to: to.push(chosen, layers=layers, repair=repair), jobs, lists=False)
    )
    sent = {key for summary in summaries.values() for key in summary.entries}
    ingredients = {key: nearest.of_entry(key) for key in sent}
    shared.add({key: made_of for key, made_of in ingredients.items() if made_of})
    uploads.finish()
    if not chosen:
        output.warning(f"no {'matching ' if pattern or targets else ''}entries in {roots([*stores.values()])}.")
    else:
        warn_of_missing_targets(targets, {row.target for row in rows}, roots([*stores.values()]))
    _report(summaries, as_json, "Pushed", "to")


@click.command()
@name_option
@target_option
@_jobs_option
@output.json_option
def pull(pattern: str | None, targets: tuple[str, ...], jobs: int, as_json: bool) -> None:
    """Download the entries and tuning results that cache.dir lacks, from Redis and cache.remote."""
    store = cache_folders.shared_store()
    summaries = dict(
        _on_each_server("Pulling", lambda source: source.pull(store, wanted(pattern, targets)), jobs, needs_all=False)
    )
    moves.mark_as_filled(store)
    servers_asked = ", ".join(summaries)
    if not any(keys for summary in summaries.values() for keys in vars(summary).values()):
        output.warning(f"no {'matching ' if pattern or targets else ''}entries in {servers_asked}.")
    elif targets:
        warn_of_missing_targets(targets, {row.target for row in matching([store], pattern, targets)}, servers_asked)
    _report(summaries, as_json, "Pulled", "from")


def _refuse_layers(layers: bool) -> None:
    """Raise a usage error if `--layers` was given along with `--remote`."""
    if layers:
        raise click.UsageError("--remote and --layers contradict each other. Give one.")


def ls(pattern: str | None, targets: tuple[str, ...], sort: str, layers: bool, as_json: bool) -> None:
    """Carry out `knobs cache ls --remote`."""
    _refuse_layers(layers)
    found = dict(_on_each_server("Reading", lambda source: source.entries(wanted(pattern, targets))))
    rows = [(each, server) for server, listed in found.items() for each in listed]
    rows.sort(key=lambda row: ({"used": -(row[0].stored or 0), "size": -row[0].size}.get(sort, 0), row[0].name))
    if as_json:
        output.print_json([{**each._asdict(), "server": server} for each, server in rows])
    elif rows:
        now = time.time()
        headers = ["name", "size", "stored", "key"]
        if len(found) > 1:
            headers.append("server")
        cells = (
            (name, output.size(size), stored and ago(now - stored), key, server)
            for (key, _, name, _, size, stored), server in rows
        )
        output.table(headers, (row[: len(headers)] for row in cells), right=("size", "stored"))
    else:
        output.echo(f"No {'matching ' if pattern or targets else ''}entries in {', '.join(found)}.")


def verify(repair: bool, layers: bool, as_json: bool) -> None:
    """Carry out `knobs cache verify --remote`."""
    _refuse_layers(layers)
    mend = "A job that needs a damaged one replaces it; so does `knobs cache push --repair` from a cache that has it."
    if repair:
        raise click.UsageError(f"--repair is for cache.dir, and nothing is deleted from a server. {mend}")
    found = dict(_on_each_server("Verifying", lambda source: source.verify()))
    states = Counter(each.state for verdicts in found.values() for each in verdicts)
    problems = [{**each._asdict(), "server": server} for server in found for each in found[server] if each.detail]
    if as_json:
        output.print_json({"ok": not problems, "counts": states, "problems": problems})
    else:
        output.table((), ((Styled(each["state"], "bad"), each["key"], each["detail"]) for each in problems))
        for server, verdicts in found.items():
            counts = ", ".join(f"{n} {state}" for state, n in Counter(each.state for each in verdicts).most_common())
            output.echo(f"Entries and tuning results in {server}: {counts or 'none'}.")
        if any("cache.signing_key" in each["detail"] for each in problems):
            output.echo("Check first that cache.signing_key is the one that the other machines have.")
        if states["damaged"]:
            output.echo(mend)
    if problems:
        raise SystemExit(1)

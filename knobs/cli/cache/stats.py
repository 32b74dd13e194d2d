"""`knobs cache stats`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

from knobs.backends.cache.local import cache_folders, counters, moves
from knobs.cli import output
from knobs.cli.cache.common import items_of
from knobs.core.printable import printable
from knobs.namespaces import cache

# The member of the JSON form, then the metric's name, type, label and help.
_METRICS = (
    ("entries", "entries", "gauge", "", "Entries in the folder."),
    ("size", "size_bytes", "gauge", "", "The size of the entries."),
    ("max_entries", "max_entries", "gauge", "", "cache.max_entries."),
    ("max_size", "max_size_bytes", "gauge", "", "cache.max_size."),
    ("hits_by_tier", "hits_total", "counter", "tier", "Look-ups that a tier answered."),
    ("misses_by_reason", "misses_total", "counter", "reason", "Look-ups that no tier answered."),
    ("seconds_compiling", "compiling_seconds_total", "counter", "", "Time spent compiling."),
    ("seconds_tuning", "tuning_seconds_total", "counter", "", "Time spent autotuning."),
    ("seconds_waiting", "waiting_seconds_total", "counter", "", "Time spent waiting for another's compile."),
    ("seconds_saved", "saved_seconds_total", "counter", "", "The time that the hits once took to compile."),
    ("remote_faults", "remote_faults_total", "counter", "", "Failed requests to a remote tier."),
)


@click.command()
@click.option("--zero", is_flag=True, help="Set the counters to zero after showing them.")
@click.option("--format", "form", type=click.Choice(["text", "json", "prometheus"], case_sensitive=False))
@output.json_option
def stats(zero: bool, form: str | None, as_json: bool) -> None:
    """Show the cache's size, its hits and misses, and the time spent and saved."""
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"--json and --format {form} disagree. Give one of them.")
    store = cache_folders.shared_store()
    sizes = [item.size for item in items_of(store)]
    counts = counters.of_folder(store)
    if zero:
        counters.reset(store)
    facts = {
        "dir": store.root,
        "entries": len(sizes),
        "size": sum(sizes),
        "max_entries": cache.max_entries,
        "max_size": cache.max_size,
        "hits": sum(counts.hits.values()),
        "hits_by_tier": counts.hits,
        "misses": sum(counts.misses.values()),
        "misses_by_reason": counts.misses,
        **{name: round(amount, 3) for name, amount in counts.items() if not isinstance(amount, dict)},
    }
    moved_to = [each.root for each in moves.destinations(store)]
    if moved_to:
        facts["moved_to"] = moved_to
    if as_json or form == "json":
        output.print_json(facts)
    elif form == "prometheus":
        for line in _prometheus(facts):
            output.echo(line)
    else:
        output.table((), _rows(facts))


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield the label and the value of each row of the table."""
    hits = facts["hits"]
    most_entries = facts["max_entries"]
    most_size = facts["max_size"]
    yield "folder", facts["dir"]
    for folder in facts.get("moved_to", ()):
        yield "moved to", f"{folder} (not counted here)"
    yield "entries", f"{facts['entries']}" + ("" if most_entries is None else f" of {most_entries}")
    yield "size", output.size(facts["size"]) + ("" if most_size is None else f" of {output.size(most_size)}")
    yield "hits", f"{hits} ({hits / (hits + facts['misses']):.0%})" if hits else "0"
    yield from ((f"  {tier}", count) for tier, count in facts["hits_by_tier"].items())
    yield "misses", facts["misses"]
    yield from ((f"  {reason}", count) for reason, count in facts["misses_by_reason"].items())
    for activity in ("compiling", "tuning", "waiting"):
        seconds = facts[f"seconds_{activity}"]
        if seconds:
            yield f"time {activity}", output.duration(seconds)
    yield "time saved", output.duration(facts["seconds_saved"])
    if facts["remote_faults"]:
        yield "remote faults", facts["remote_faults"]


def _prometheus(facts: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of Prometheus's text format."""

    def quoted(text: str) -> str:
        return '"' + printable(text, keep="").replace("\\", "\\\\").replace('"', '\\"') + '"'

    folder = f"dir={quoted(facts['dir'])}"
    for member, name, kind, label, text in _METRICS:
        value = facts[member]
        if value is None:
            continue
        yield f"# HELP knobs_cache_{name} {text}"
        yield f"# TYPE knobs_cache_{name} {kind}"
        if label:
            for each, amount in value.items():
                yield f"knobs_cache_{name}{{{folder},{label}={quoted(each)}}} {amount}"
        else:
            yield f"knobs_cache_{name}{{{folder}}} {value}"

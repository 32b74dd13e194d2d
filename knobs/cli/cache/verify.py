"""`knobs cache verify`."""

from __future__ import annotations

import os
from collections import Counter

import click

from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local import verify as checks
from knobs.backends.cache.local.removals import NOT_ADOPTED
from knobs.cli import output
from knobs.cli.cache import remote
from knobs.cli.cache.common import (
    each_key,
    entries,
    folders,
    layers_option,
    roots,
)
from knobs.cli.output import Styled


@click.command()
@click.option("--repair", is_flag=True, help="Set damaged entries aside, and adopt those that stock Triton stored.")
@layers_option
@remote.option
@output.json_option
def verify(repair: bool, layers: bool, on_remote: bool, as_json: bool) -> None:
    """Check every file against its digest. Exits with 1 if an entry is still damaged or unreadable."""
    if on_remote:
        return remote.verify(repair, layers, as_json)
    stores = folders(layers)
    own = {store.root for store in cache_folders.with_destinations()}
    states: Counter[str] = Counter()
    problems = []
    for store in stores:
        for key in each_key(store, "Verifying"):
            verdict = checks.verify(store, key, repair=repair and store.root in own)
            states[verdict.state] += 1
            if verdict.detail:
                problems.append(verdict._asdict() | ({"dir": store.root} if layers or len(stores) > 1 else {}))
    failed = bool(states["damaged"] or states["unreadable"])
    if as_json:
        output.print_json({"ok": not failed, "counts": states, "problems": problems})
    else:
        rows = ((each["state"], os.path.join(each.get("dir", ""), each["key"]), each["detail"]) for each in problems)
        output.table((), ((Styled(state, "bad"), *rest) for state, *rest in rows))
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        output.echo(f"{entries(states.total())} in {roots(stores)}" + (f": {counts}." if counts else "."))
        in_layers = [each.get("dir", stores[0].root) not in own for each in problems if each["state"] == "damaged"]
        if not repair and not all(in_layers):
            output.echo("Run `knobs cache verify --repair` to set the damaged ones aside.")
        if states[NOT_ADOPTED] and not repair:
            output.echo(
                "Those that are not adopted were stored without knobs, so nothing shows that they are right. "
                "Outside a layer, they are compiled again. If you trust them, run `knobs cache verify --repair`."
            )
        if any(in_layers):
            output.echo("A layer is never repaired: jobs pass over its damaged entries. Build it again.")
    if failed:
        raise SystemExit(1)

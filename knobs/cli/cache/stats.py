"""`knobs cache stats`."""

from __future__ import annotations

import click

from knobs.backends.cache.local import counters, places
from knobs.cli import output
from knobs.cli.cache.common import (
    items_of,
)
from knobs.namespaces import cache


@click.command()
@click.option("--zero", is_flag=True, help="Set the counters to zero after showing them.")
@output.json_option
def stats(zero: bool, as_json: bool) -> None:
    """Show the cache's size, and its kernel hits, misses and time saved."""
    store = places.shared_store()
    sizes = [item.size for item in items_of(store)]
    by_tier, by_reason, saved = counters.read(store)
    hits, misses = sum(by_tier.values()), sum(by_reason.values())
    if zero:
        counters.reset(store)
    if as_json:
        output.print_json(
            {
                "dir": store.root,
                "entries": len(sizes),
                "size": sum(sizes),
                "max_entries": cache.max_entries,
                "max_size": cache.max_size,
                "hits": hits,
                "hits_by_tier": by_tier,
                "misses": misses,
                "misses_by_reason": by_reason,
                "seconds_saved": round(saved, 3),
            }
        )
        return
    output.table(
        (),
        [
            ("folder", store.root),
            ("entries", f"{len(sizes)}" + ("" if cache.max_entries is None else f" of {cache.max_entries}")),
            (
                "size",
                output.size(sum(sizes)) + ("" if cache.max_size is None else f" of {output.size(cache.max_size)}"),
            ),
            ("hits", f"{hits} ({hits / (hits + misses):.0%})" if hits else "0"),
            *((f"  {tier}", count) for tier, count in by_tier.items()),
            ("misses", misses),
            *((f"  {reason}", count) for reason, count in by_reason.items()),
            ("time saved", output.duration(saved)),
        ],
    )

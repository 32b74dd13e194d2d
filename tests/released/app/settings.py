"""Prints what each file in the folder `settings` sets under the profile `ci`, if it has one, and on which line."""

import json
import os
from pathlib import Path

import knobs

NAMES = (
    *("runtime.debug", "cache.dump_dir", "cache.max_size", "cache.layers", "cache.lock_timeout"),
    *("language.fp32_default", "cpu.opt_level", "build.cflags", "autotuning.tag", "autotuning.print"),
)

table = {}
for path in sorted(Path("settings").iterdir()):
    with knobs.scope():
        knobs.load(path, profile="ci" if b"profiles" in path.read_bytes().replace(b"\0", b"") else None)
        told = {name: knobs.explain(name) for name in NAMES}
        table[path.name] = {name: f"{it.value!r} at {it.where}" for name, it in told.items() if it.origin == "file"}
print(json.dumps(table).replace(os.getcwd(), "."))

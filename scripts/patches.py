"""Prints the table, in docs/architecture.md, of all that the bridge replaces. Run it with the newest Triton."""

import importlib
import os

import knobs
from knobs.backends import bridge

# Parts wait for these modules, and two wait for a knob.
LOADED_LATER = (
    "triton.backends.nvidia.driver",
    "triton.backends.amd.driver",
    "triton.runtime.interpreter",
    "torch._inductor.async_compile",
    "torch._inductor.codegen.triton",
    "torch._inductor.autotune_process",
    "torch._functorch._aot_autograd.autograd_cache",
)


def table() -> str:
    knobs.install()
    for module in LOADED_LATER:
        importlib.import_module(module)
    owners: dict[str, dict[str, set[str]]] = {}
    knobs.runtime.backend, knobs.cache.record = "cpu", os.devnull
    for part, label in bridge.replaced():
        owner, _, name = label.removesuffix(".__class__").rpartition(".")
        owners.setdefault(part, {}).setdefault(owner, set()).add(name)
    rows = [
        f"| {part} | `{owner}` | {', '.join(f'`{name}`' for name in sorted(names))} |"
        for part, found in owners.items()
        for owner, names in sorted(found.items())
    ]
    return "\n".join(["| Part | In | Replaces |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(table())

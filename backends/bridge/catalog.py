"""Lists the modules that declare patches, and checks and describes all that they declare."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module, util
from typing import Any

from knobs.backends.bridge.patching import Group, groups
from knobs.namespaces import runtime

TRITON = (
    *("cache", "settings.unknown_knobs", "settings.views", "settings.native", "settings.interpreter"),
    *("compile.wrapper", "compile.process_state", "compile.listeners", "compile.launchers"),
    *("launch.memory", "launch.hooks", "launch.loading", "launch.recorder"),
    *("toolchain.ptxas", "toolchain.libraries", "toolchain.builder", "toolchain.driver", "toolchain.cpu_backend"),
    *("autotune.tuner", "autotune.precompile", "run"),
)

EARLY_FOR_TORCH = ("graph_captures",)
"""The modules that are declared before all others, since preloading may begin while they are applied."""

TORCH = {
    "torch._dynamo": ("dynamo",),
    "torch._inductor": ("keys", "workers", "kernel_files", "graph_caches", "tuning_results"),
    "torch.compiler._runtime_cache": ("artifacts",),
}
"""The modules for torch, by the module whose import they wait for. That keeps `install()` quick."""


def declare(library: str, names: tuple[str, ...]) -> None:
    """Import these modules of the folder `library`, which adds their groups to `patching.groups`."""
    for name in names:
        import_module(f"{__package__}.{library}.{name}")


def all_groups() -> list[Group]:
    """Return every group. Neither library is imported for that."""
    declare("torch", EARLY_FOR_TORCH)
    declare("triton", TRITON)
    for names in TORCH.values():
        declare("torch", names)
    for library in ("triton", "torch"):
        declare(library, ("pretended",))  # Otherwise only `runtime.pretend` imports them.
    return groups


def try_all() -> Iterator[dict[str, Any]]:
    """Apply every group that the installed releases need, and yield what `knobs doctor` reports.

    It undoes nothing but the pretence, which it begins to try that one's groups too.
    """
    import_module("knobs").install()
    for library in ("triton", "torch"):
        if util.find_spec(library) is not None:
            import_module(library)
            chosen = [group for group in all_groups() if group.after.startswith("torch") == (library == "torch")]
            faults = {group: _try(group) for group in _needed(chosen)}
            with runtime.scope(pretend="h100", backend="auto"):
                faults |= {group: _try(group) for group in _needed(chosen) if group not in faults}
            applied = [patch for group, fault in faults.items() if not fault for patch in group.patches]
            misfits = [[group.lost, fault] for group, fault in faults.items() if fault]
            count = sum(patch.when is None or patch.when() for patch in applied)
            yield {library: {"applied": count, "misfits": misfits}}


def _needed(chosen: list[Group]) -> list[Group]:
    """Return the groups whose `when` holds now."""
    return [group for group in chosen if group.when is None or group.when()]


def _try(group: Group) -> str:
    """Apply a group, and return why that fails, if it does."""
    try:
        import_module(group.after)
    except ImportError as error:
        return str(error)
    group.set_active(True)
    return group.fault


def table() -> str:
    """Return the table of all patches, in Markdown."""
    rows = ["| Active | Without it | Replaces |", "|---|---|---|"]
    for group in sorted(all_groups(), key=lambda each: each.after.startswith("torch")):
        by_module: dict[str, list[str]] = {}
        for patch in group.patches:
            module, _, name = patch.target.partition(":")
            by_module.setdefault(module, []).append(f"`{name}`" + ("" if patch.when is None else "†"))
        if by_module:
            targets = "; ".join(f"`{module}`: {', '.join(names)}" for module, names in by_module.items())
            rows.append(f"| {group.stage.value} | {group.lost} | {targets} |")
    return "\n".join(rows)

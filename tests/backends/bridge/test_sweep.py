"""Flips each knob, compiles from cold, and compares the code with the key."""

import contextlib
import os
import shutil

import pytest
import triton
import triton.language as tl

import knobs
from knobs.core import registry
from knobs.namespaces import release
from tests import kernels
from tests.support import executable

pytestmark = pytest.mark.contract

TEXTS = {
    "compilation.use_ir_loc": "ttir",
    "compilation.jobs": 1,
    "compilation.instrumentation_mode": "consan",
    "compilation.mlir_enable_diagnostics": "warnings",
    "compilation.mlir_enable_dump": "no_such_kernel",
    "compilation.llvm_debug_only": "no-such-pass",
    "language.fp32_default": "ieee",
    "nvidia.ptxas_options": "-O0",
    "nvidia.mock_ptx_version": "99",
    "amd.global_prefetch": 1,
    "amd.local_prefetch": 1,
}
# These need what is not here (a plugin, ROCm's sanitizer, machine IR), or leave LLVM printing for the whole process.
# Their share of the key is checked without a compile.
NOT_COMPILED = {
    "compilation.enable_asan",
    "compilation.llvm_pass_plugin_path",
    "compilation.enable_llvm_debug",
    "compilation.llvm_debug_only",
    "compilation.llvm_ir_enable_dump",
    "compilation.llvm_enable_timing",
    "amd.swap_mir",
    "amd.swap_mir_enable_misched",
    "amd.codegen_path",
}
KNOWN_TO_CHANGE = {
    "sm90": {"nvidia.disable_ptxas_opt", "nvidia.disable_mma_v3", "nvidia.ptxas", "language.fp32_default"},
    "gfx942": {"amd.use_buffer_ops", "compilation.disable_line_info", "language.default_fp_fusion"},
}


@triton.jit
def mixed(data, count, BLOCK: tl.constexpr):
    """A little of what the knobs act on, and quick to compile: loads, a `dot`, and a multiply to fuse with an add."""
    span = tl.arange(0, 16)
    tall = data + tl.arange(0, BLOCK)[:, None] * 16 + span[None, :]
    left = tl.load(tall)
    tl.store(tall, tl.dot(left, tl.load(data + span[:, None] * 16 + span[None, :])) * left + count)


def flipped(slot, target, folder):
    """Another value for a knob."""
    value = slot.read()
    if slot.name in TEXTS:
        return TEXTS[slot.name]
    if slot.name == "runtime.override_arch":
        return {"sm90": "sm80", "gfx942": "gfx90a"}[target]
    if slot.knob.kind.startswith("boolean"):
        return not value
    if slot.knob.kind == "tool":
        return executable(folder / slot.name, f'exec {value.path} "$@" {"-O1" if "ptxas" in slot.name else ""}')
    if slot.name == "amd.lld_path":
        return executable(folder / slot.name, f'exec {value or shutil.which("ld.lld")} "$@"')
    if slot.name == "nvidia.libdevice_path":
        return shutil.copy(release.bundled(slot.knob.bundled), folder)
    if slot.name == "amd.dump_mir":
        return folder
    return folder / slot.name


def from_cold(target, folder):
    with knobs.cache.scope(dir=folder / "cache"):
        source = kernels.source(mixed, 64 if target == "sm90" else 16)
        source.attrs = {at: [*attrs, ["tt.pointer_range", 32]] for at, attrs in source.attrs.items()}
        kernel = triton.compile(source, target=kernels.TARGETS[target])
    shutil.rmtree(folder / "cache")
    return kernel.hash, kernel.kernel


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.slow
def test_whatever_changes_the_code_changes_the_key(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend = kernels.TARGETS[target].backend
    (key, code), fingerprint, changing = from_cold(target, tmp_path), knobs.fingerprint(), set()
    swept = [
        slot
        for holder in (knobs.compilation, knobs.language, knobs.nvidia, knobs.amd, knobs.runtime)
        for slot in registry.slots(holder)
        if slot.knob.key and release.has(slot.knob.releases) and holder._backend in (None, backend)
        if slot.knob.name not in holder._at_import and (holder is not knobs.runtime or slot.in_key)
    ]
    for slot in swept:
        with knobs.scope({slot.name: flipped(slot, target, tmp_path)}):
            assert (knobs.fingerprint() != fingerprint) == slot.in_key, slot.name
            if slot.name in NOT_COMPILED or (slot.name == "compilation.instrumentation_mode" and backend == "hip"):
                continue
            new_key, new_code = from_cold(target, tmp_path)
        # An override is keyed by this kernel's files, and there are none.
        assert (new_key != key) == (slot.in_key and slot.name != "compilation.override"), slot.name
        if new_code != code:
            assert new_key != key, slot.name
            changing.add(slot.name)
    assert changing >= KNOWN_TO_CHANGE[target]

    with contextlib.ExitStack() as stack:
        for slot in swept:
            if (setting := slot.knob.default_for(slot.holder)) is not None and slot.top().origin == "default":
                stack.enter_context(knobs.scope({slot.name: setting}))
        assert "TRITON_DISABLE_LINE_INFO" in os.environ
        assert from_cold(target, tmp_path) == (key, code)

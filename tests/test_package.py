"""The package as its users get it: its doors."""

import ast
import os
import re
import subprocess

import knobs
from knobs.core import registry
from tests.support import ROOT

SOURCES = sorted(
    path
    for top in ("knobs", "backends")
    for path in (ROOT / top).rglob("*.py")
    if not path.is_relative_to(ROOT / "knobs/backends")
)
BY_NAME = r"(sys\.modules(\.get)?|(\w+\.)?import_module|__import__|_module)[\[(]f?'(triton|torch)"


def modules(outside=()):
    for path in SOURCES:
        name = path.relative_to(ROOT).as_posix()
        if not name.startswith(outside):
            yield name, ast.parse(path.read_text())


def imported(tree):
    """(the name that an import binds, what it imports)"""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.split(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def touches_the_environment(tree):
    doors = {f"os.{name}" for name in ("environ", "environb", "getenv", "getenvb", "putenv", "unsetenv")}
    used = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return bool(doors & (used | {source for _, source in imported(tree)}))


def replaces_something_of_tritons(tree):
    """Whether it writes into what an import or `sys.modules` gave of Triton or torch, or into what came from that."""
    theirs = {name for name, source in imported(tree) if source.split(".")[0] in ("triton", "torch")}

    def is_theirs(node):
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            if re.match(
                r"(sys\.modules(\.get)?|(\w+\.)?import_module|__import__|_module)[\[(]f?'(triton|torch)"
                r"|(triton|torch)\.\w+\(\)[\w.]*$",
                ast.unparse(node),
            ):
                return True
            if isinstance(node, ast.Call) and ast.unparse(node.func) not in ("vars", "getattr", "type"):
                return False  # a new object
            node = node.args[0] if isinstance(node, ast.Call) else node.value
        return isinstance(node, ast.Name) and node.id in theirs

    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.NamedExpr) and is_theirs(node.value):
            theirs |= {each.id for each in getattr(node, "targets", None) or [node.target] if type(each) is ast.Name}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            written = node.args[0]
        elif isinstance(node, ast.Call) and re.fullmatch(r".*\.(update|pop|setdefault)", ast.unparse(node.func)):
            written = node.func.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written = node
        else:
            continue
        if is_theirs(written):
            return True
    return False


def test_only_the_core_touches_the_environment():
    assert touches_the_environment(ast.parse("os.environ.get('A')"))
    start_up = "backends/bridge/startup/"  # it runs where knobs may not be installed
    assert [name for name, tree in modules(("knobs/core/", start_up)) if touches_the_environment(tree)] == []


def test_only_the_bridge_replaces_anything_of_tritons():
    for code in (
        "from triton import backends\nbackends.backends['x'] = 1",
        "sys.modules['triton'].x = 1",
        "triton.language().exp = 1",
        "jit = sys.modules.get('triton.runtime.jit')\nsetattr(jit.JITFunction, 'run', 1)",
        "vars(importlib.import_module('torch')).update(x=1)",
    ):
        assert replaces_something_of_tritons(ast.parse(code)), code
    assert [name for name, tree in modules("backends/bridge/") if replaces_something_of_tritons(tree)] == []


def test_only_the_core_uses_the_insides_of_a_slot_or_a_namespace():
    slot = registry.find("cache.dir")
    insides = {name for each in (slot, slot.top(), knobs.cache) for name in dir(each) if re.match("_[a-z]", name)}
    assert {"_writes", "_write", "_slot"} <= insides
    assert [
        f"{name}: {ast.unparse(node)}"
        for name, tree in modules("knobs/core/")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in insides and ast.unparse(node.value) not in ("self", "cls")
    ] == []


def test_only_the_adapters_look_triton_or_torch_up():
    """`lint-imports` sees only statements."""
    looking_up = re.compile(r"""(sys\.modules(\[|\.get\()|import_module\()f?['"](triton|torch)\b""")
    assert looking_up.search("sys.modules['triton.language']")
    exempt = ("backends/adapters/", "knobs/namespaces/release.py")  # which finds the version without importing Triton
    exempt += ("knobs/core/reading.py",)  # A graph may read a knob in a process where no backend is loaded.
    assert [name for name, tree in modules(exempt) if looking_up.search(ast.unparse(tree))] == []


def test_only_the_adapter_and_the_knobs_go_by_the_number_of_a_release():
    by_number = re.compile(r"""release\.has\(['"]""")
    exempt = ("backends/adapters/", "knobs/namespaces/")
    assert [name for name, tree in modules(exempt) if by_number.search(ast.unparse(tree))] == []


def test_every_exported_name_exists_and_is_no_submodule():
    assert [name for name in knobs.__all__ if isinstance(getattr(knobs, name), type(os))] == []
    assert not {path.stem for path in (ROOT / "knobs").iterdir()} & set(knobs.__all__)


def run(*command, cwd, **more):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

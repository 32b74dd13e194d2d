import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import knobs
from knobs.backends.bridge import catalog, children, patching
from knobs.backends.bridge.importing import when_imported
from tests import kernels
from tests.kernels import compile_for
from tests.support import run_python


def test_importing_changes_nothing_and_loads_nothing_heavy():
    run_python("""
        import os, sys
        before = dict(os.environ), list(sys.meta_path), list(sys.path)
        import knobs
        knobs.cache.dir, knobs.runtime.debug, knobs.amd.knobs
        assert (dict(os.environ), sys.meta_path, sys.path) == before
        knobs.runtime.debug = True
        knobs.install()
        assert not {"triton", "torch", "pydantic", "click", "backends"} & sys.modules.keys()
    """)


@pytest.mark.contract
def test_the_bridge_attaches_when_triton_is_imported_and_every_part_fits():
    done = run_python("""
        import importlib.util, warnings, knobs
        warnings.simplefilter("error", knobs.KnobWarning)
        knobs.propagate_env = False
        knobs.runtime.debug = True
        assert importlib.util.find_spec("triton").origin
        knobs.install()
        import triton
        print(triton.knobs.runtime.debug, type(triton.__loader__).__name__)
    """)
    assert done.stdout == "True SourceFileLoader\n"


@pytest.mark.contract
def test_uninstall_puts_back_all_that_install_replaced():
    import triton

    def everything():
        modules = [module for name, module in sys.modules.items() if name.startswith("triton.") and "._C" not in name]
        owners = modules + [value for module in modules for value in vars(module).values() if isinstance(value, type)]
        return {
            (id(owner), name): (value, getattr(value, "__kwdefaults__", None))
            for owner in owners
            for name, value in vars(owner).items()
            if isinstance(value, type | types.FunctionType)
        }

    before, environment, path = everything(), dict(os.environ), list(sys.path)
    knobs.install()
    knobs.install()
    assert type(triton.runtime.cache.get_cache_manager("00" * 32)).__module__.startswith("knobs.")
    knobs.uninstall()
    after = everything()
    assert {key: after[key] for key in before} == before
    assert (dict(os.environ), sys.path) == (environment, path)


def test_an_unknown_release_warns_and_keeps_the_parts_that_fit():
    done = run_python("""
        import triton, knobs
        from triton.backends.nvidia import compiler
        from knobs.namespaces import release
        release._found = (release.folder(), "4.0.0", (4, 0))
        stock = compiler.get_ptxas_version
        del compiler.get_features
        with knobs.runtime.local(debug=True):
            print(triton.knobs.runtime.debug, compiler.get_ptxas_version is stock)
    """)
    assert done.stdout == "True True\n"
    assert "is not one of the releases" in done.stderr
    assert "a change of ptxas or its options may be ignored" in done.stderr


def test_a_group_with_a_patch_that_does_not_fit_is_left_out_whole(monkeypatch):
    module = types.ModuleType("other")
    exec("def parse(): return 'stock'\ndef compile(source, device): return 'stock'", vars(module))
    monkeypatch.setitem(sys.modules, "other", module)
    monkeypatch.setattr(patching, "groups", [])
    group = patching.Group("test", lost="it is lost")
    group.wrap("other:parse")(print), group.wrap("other:compile", ["src"])(print)
    with pytest.warns(knobs.KnobWarning, match=r"so it is lost .*takes \(source, device\), not \(src\)"):
        group.set_active(True)
    assert module.parse() == module.compile(1, 2) == "stock"


def test_each_patched_thing_has_one_owner():
    targets = [patch.target for group in catalog.all_groups() for patch in group.patches]
    assert len(targets) == len(set(targets)) > 100


@pytest.mark.contract
@pytest.mark.slow
def test_all_that_changes_in_triton_and_torch_is_declared():
    """By comparing every function and class before and after, so a patch that is made on the side shows."""
    code = """
        import importlib, inspect, sys, types, torch, triton
        from knobs.backends.bridge import catalog
        groups = [group for group in catalog.all_groups() if group.when is None or group.when()]
        for group in groups:
            importlib.import_module(group.after)

        def everything():
            libraries = ("triton", "torch._inductor", "torch._functorch", "torch.cuda")
            modules = [each for name, each in list(sys.modules.items()) if name.startswith(libraries)]
            modules = [each for each in modules if type(each) is types.ModuleType]
            owners = modules + [each for one in modules for each in vars(one).values() if type(each) is type]
            return {
                (id(owner), name): (id(value), value.__code__ if inspect.isfunction(value) else 0)
                for owner in owners
                for name, value in vars(owner).items()
                if inspect.isroutine(value) or type(value) in (type, property)
            }, {id(owner) for owner in owners}

        before, owners = everything()
        reports = list(catalog.try_all())
        assert not any(each["misfits"] for report in reports for each in report.values()), reports
        due = groups + [group for group in catalog.all_groups() if group.name.startswith("pretended")]
        tried = sum(each["applied"] for report in reports for each in report.values())
        assert tried == sum(not patch.when or patch.when() for group in due for patch in group.patches)
        after = everything()[0]
        changed = {key[1] for key in after if key[0] in owners and before.get(key) != after[key]}
        declared = {patch.target.replace(":", ".").split(".")[-1] for group in groups for patch in group.patches}
        print(len(changed) > 50, sorted(changed - declared))
    """
    assert run_python(code).stdout == "True []\n"


def test_install_reaches_children_and_their_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.greeting = 'theirs'")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    knobs.install()
    done = run_python("""
        import sys
        print(greeting, "knobs" in sys.modules, sys.modules["sitecustomize"].__file__)
        import triton
        print(type(triton.runtime.cache.get_cache_manager("00" * 32)).__module__.split(".")[0])
    """)
    assert done.stdout == f"theirs False {tmp_path}/sitecustomize.py\nknobs\n"


def test_uninstall_withdraws_from_children_whatever_propagate_env_says():
    before = os.environ.get("PYTHONPATH")
    knobs.install()
    knobs.propagate_env = False
    knobs.uninstall()
    assert "KNOBS_INSTALL" not in os.environ and os.environ.get("PYTHONPATH") == before


def test_a_python_without_knobs_is_not_disturbed(tmp_path):
    (tmp_path / "triton.py").write_text("print('their triton')")
    command = [sys.executable, "-S", "-c", "import sitecustomize, triton"]
    done = subprocess.run(
        command, env=children.variables() | {"PYTHONPATH": children.FOLDER}, cwd=tmp_path, capture_output=True
    )
    assert (done.stdout, done.stderr) == (b"their triton\n", b"")


def test_a_knob_may_be_written_while_triton_is_being_imported():
    """As a backend does, which `import triton` loads."""
    done = run_python("""
        import sys, warnings, knobs
        warnings.simplefilter("error", knobs.KnobWarning)
        knobs.propagate_env = False

        class Backend:
            def find_spec(self, name, *_):
                if name == "triton.backends":
                    knobs.runtime.debug = True

        sys.meta_path.insert(0, Backend())
        import triton
        print(triton.knobs.runtime.debug, type(triton.__spec__).__name__)
    """)
    assert done.stdout == "True ModuleSpec\n"


def test_an_import_in_another_thread_is_followed_and_not_waited_for(tmp_path, monkeypatch):
    gate = types.SimpleNamespace(begun=threading.Event(), go=threading.Event())
    (tmp_path / "slow_module.py").write_text("import gate; gate.begun.set(); waited = gate.go.wait(10)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", gate)
    importer, seen = threading.Thread(target=__import__, args=["slow_module"]), []
    importer.start()
    gate.begun.wait()
    when_imported("slow_module", lambda: seen.append(sys.modules["slow_module"].waited))
    gate.go.set()
    importer.join()
    del sys.modules["slow_module"]
    assert seen == [True]


def test_a_finder_that_asks_all_the_others_does_not_go_in_circles(tmp_path, monkeypatch):
    class Asking:
        def find_spec(self, *question):
            others = (finder.find_spec(*question) for finder in sys.meta_path if finder is not self)
            return next(filter(None, others), None)

    (tmp_path / "awaited_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [Asking(), *sys.meta_path])
    seen = []
    when_imported("awaited_module", lambda: seen.append(sys.modules["awaited_module"].__name__))
    __import__("awaited_module")
    del sys.modules["awaited_module"]
    assert seen == ["awaited_module"]


def test_a_warning_as_error_or_a_bad_variable_costs_no_part():
    code = """
        import warnings, triton, knobs
        from tests.kernels import compile_for
        warnings.simplefilter("error", knobs.KnobWarning)
        try:
            knobs.refresh_knobs()
        except knobs.KnobWarning as warning:
            print(warning)
        knobs.runtime.backend = "cpu"
        with knobs.runtime.local(debug=True):
            print(compile_for().metadata.debug, triton.runtime.driver.active.get_current_target().backend)
    """
    done = run_python(code, env={"DISABLE_FAST_REDUCTION": 1, "KNOBS_RUNTIME_BACKEND": "cpuu"})
    assert "has no effect in Triton" in done.stdout
    assert done.stdout.endswith("True cpu\n")


def test_a_child_loads_nothing_for_a_look_at_triton_and_never_a_module_that_has_our_name(tmp_path):
    (tmp_path / "triton.py").write_text("print('their triton')")
    (tmp_path / "knobs.py").write_text("print('their knobs')")
    code = "import importlib.util as u, sys; u.find_spec('triton'); print('knobs' in sys.modules); import triton"
    done = subprocess.run([sys.executable, "-c", code], env=children.variables(), cwd=tmp_path, capture_output=True)
    assert done.stdout == b"False\ntheir triton\n"
    assert done.stderr.count(b"knobs.py' has the name of the package `knobs` and hides it") == 1


def test_a_knob_of_our_cache_warns_while_triton_uses_its_own(recwarn):
    knobs.cache.max_entries = 5
    knobs.install()
    compile_for()
    assert not [each for each in recwarn if each.category is knobs.KnobWarning]
    knobs.uninstall()
    with pytest.warns(knobs.KnobWarning, match=r"cache.max_entries has no effect.*knobs.install\(\)"):
        compile_for()


def test_a_launch_works_while_another_thread_is_loading_its_kernel():
    import torch

    knobs.runtime.backend = "cpu"
    kernels.add.device_caches = {}
    ones, out, launched = torch.ones(8), torch.zeros(8), []

    def launch():
        kernels.add[(1,)](ones, ones, out, 8, BLOCK=8)
        return out.tolist()

    def meanwhile(*_):
        knobs.runtime.kernel_load_start_hook.remove(meanwhile)
        with ThreadPoolExecutor(1) as other:
            launched.append(other.submit(launch).result())

    knobs.runtime.kernel_load_start_hook.add(meanwhile)
    assert [launch(), *launched] == [[2.0] * 8] * 2


def test_uninstall_leaves_a_later_wrapper_in_place_around_tritons_own():
    code = """
        import inspect, knobs
        from triton import JITFunction
        from tests.backends.launch.support import called_by
        knobs.install()
        ours = JITFunction._call_hook
        theirs = JITFunction._call_hook = lambda *args: ours(*args)
        for _ in range(2):
            called = called_by(lambda: JITFunction._call_hook(*[None] * len(inspect.signature(ours).parameters)))
            print(JITFunction._call_hook is theirs, "call_hook" in called, "_call_hook" in called)
            knobs.uninstall()
    """
    assert run_python(code).stdout == "True True True\nTrue False True\n"

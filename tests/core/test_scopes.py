import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import knobs
from knobs.core import mirrors
from tests.support import run_python


def test_a_scope_undoes_writes_hooks_and_variables_when_its_body_raises():
    knobs.runtime.override_arch = "sm80"
    knobs.runtime.launch_exit_hook.add(repr)
    before = dict(os.environ)
    with pytest.raises(ZeroDivisionError), knobs.runtime.scope(debug=True):
        del knobs.runtime.override_arch
        knobs.runtime.jit_cache_hook = print
        knobs.runtime.launch_enter_hook.add(print)
        knobs.runtime.launch_exit_hook.remove(repr)
        os.environ["TRITON_INTERPRET"] = "0"
        _ = 1 / 0
    runtime = knobs.runtime
    assert (runtime.debug, runtime.override_arch, runtime.jit_cache_hook) == (False, "sm80", None)
    assert (runtime.launch_enter_hook.calls, runtime.launch_exit_hook.calls) == ([], [repr])
    assert dict(os.environ) == before


def test_a_scope_leaves_other_namespaces_alone(app):
    with knobs.cache.scope():
        app.flag = True
        os.environ["APP_NOTE"] = "kept"
    assert (app.flag, app.note) == (True, "kept")


@pytest.mark.parametrize("outer", ["nothing", "assigned", "overwritten"])
@pytest.mark.parametrize("steps", ["d", "r", "a", "da", "ad", "dax", "ra", "xd"])
def test_any_mix_of_direct_and_assigned_writes_is_undone(app, outer, steps):
    os.environ["APP_TITLE"] = "user"
    if outer != "nothing":
        app.title = "outer"
    if outer == "overwritten":
        os.environ["APP_TITLE"] = "framework"
    before = app.title, os.environ["APP_TITLE"]
    actions = {
        "d": lambda: os.environ.update(APP_TITLE="direct"),
        "r": lambda: os.environ.pop("APP_TITLE"),
        "a": lambda: setattr(app, "title", "inner"),
        "x": lambda: delattr(app, "title"),
    }
    with app.scope():
        for step in steps:
            actions[step]()
    assert (app.title, os.environ["APP_TITLE"]) == before
    del app.title
    assert app.title == ("framework" if outer == "overwritten" else "user")


def test_a_thread_without_a_scope_writes_to_the_newest_one(app):
    with app.scope():
        with app.scope(), ThreadPoolExecutor(1) as other:
            other.submit(setattr, app, "workers", 9).result()
            assert app.workers == 9
        assert app.workers == 4


@pytest.mark.parametrize("verb", ["scope", "local"])
def test_a_decorator_lasts_as_long_as_the_call(app, verb):
    override = getattr(app, verb)(workers=9)

    @override
    def plain(depth):
        return plain(depth - 1) if depth else app.workers

    @override
    def generator():
        yield app.workers

    @override
    async def coroutine():
        await asyncio.sleep(0)
        return app.workers

    @override
    async def stream():
        yield app.workers

    async def both():
        return [*await asyncio.gather(coroutine(), coroutine()), *[item async for item in stream()]]

    assert app.workers == 4
    assert [plain(2), *generator(), *asyncio.run(both())] == [9] * 5
    assert (app.workers, plain.__name__) == (4, "plain")


def test_a_generators_local_values_never_reach_its_caller(app):
    @app.local(workers=9)
    def generator():
        try:
            app.workers = yield app.workers
            yield app.workers
        except KeyError:
            return app.workers

    @app.local(workers=9)
    async def stream():
        yield app.workers
        yield app.workers

    async def abandon():
        async for item in stream():
            seen = [item, app.workers]
            break
        await asyncio.sleep(0)  # The loop closes the generator in a task of its own.
        return [*seen, app.workers]

    steps = generator()
    assert [next(steps), app.workers, steps.send(8), app.workers] == [9, 4, 8, 4]
    with app.local(workers=2):
        with pytest.raises(StopIteration, match="8"):
            steps.throw(KeyError())
        assert app.workers == 2
    assert [*asyncio.run(abandon()), app.workers] == [9, 4, 4, 4]


def test_a_hook_that_is_added_inside_local_stays_local():
    shared = knobs.runtime.launch_enter_hook
    shared.add(repr)
    with knobs.runtime.local():
        shared.add(print)
        with knobs.runtime.local():
            knobs.runtime.launch_enter_hook.remove(repr)
            assert knobs.runtime.launch_enter_hook.calls == [print]
        assert (knobs.runtime.launch_enter_hook.calls, shared.calls) == ([repr, print], [repr])
    assert knobs.runtime.launch_enter_hook.calls == [repr]


def test_a_scope_inside_local_takes_a_write_that_cannot_be_local():
    with knobs.local(), knobs.scope():
        knobs.proton.enable_nvtx = False
        assert os.environ["TRITON_ENABLE_NVTX"] == "0"
    assert knobs.proton.enable_nvtx


def test_inside_local_only_a_write_to_a_named_knob_stays_local(app):
    with ThreadPoolExecutor(1) as other, app.local(workers=5):
        with app.local(flag=True):
            app.workers = 6
            app.title = "shared"
        with app.scope(workers=7):
            assert app.workers == 7
        assert (app.workers, app.flag) == (6, False)
        assert other.submit(lambda: (app.workers, app.title)).result() == (4, "shared")
        assert "APP_WORKERS" not in os.environ
    assert (app.workers, app.title) == (4, "shared")


def test_local_without_values_keeps_every_write_to_its_namespace(app):
    with app.local():
        app.title = "mine"
        assert (app.title, os.environ.get("APP_TITLE")) == ("mine", None)
    assert app.title == "plain"


def test_a_task_keeps_the_local_values_that_it_began_with(app):
    async def main():
        async def later():
            return app.workers

        with app.local(workers=9):
            task = asyncio.create_task(later())
        return app.workers, await task

    assert asyncio.run(main()) == (4, 9)


@pytest.mark.parametrize("name", ["compilation.enable_python_stacktrace", "proton.enable_nvtx"])
def test_local_is_refused_for_what_cpp_reads_outside_a_compile(name):
    with pytest.raises(knobs.KnobError, match=rf"{name} cannot be local.*scope\(\)"), knobs.local({name: True}):
        pass


def test_threads_that_write_and_read_at_once_leave_nothing(app):
    before, start = dict(os.environ), threading.Barrier(8)

    def work(number):
        start.wait()
        for _ in range(200):
            with app.scope(workers=number), app.local(limit=number):
                app.title = str(number)
                assert app.limit == number
                assert 10 <= app.workers < 18

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(10, 18)))
    assert (app.workers, app.title, dict(os.environ)) == (4, "plain", before)


def test_children_see_scoped_values():
    code = """
        import multiprocessing, subprocess, sys, knobs

        def read():
            return knobs.redis.port

        if __name__ == "__main__":
            with knobs.redis.scope(port=7001):
                for method in ("fork", "spawn"):
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        print(pool.apply(read), flush=True)
                subprocess.run([sys.executable, "-c", "import knobs; print(knobs.redis.port)"])
    """
    assert run_python(code).stdout.split() == ["7001"] * 3


NAMES = ["redis.host", "redis.key_format", "cache.dir"]
texts = st.sampled_from(["a", "b", "c"])
threads = st.integers(0, 2)


class Interleavings(RuleBasedStateMachine):
    """Three real threads open scopes, write and close them in any order, beside a model of who owns which write."""

    def __init__(self):
        super().__init__()
        os.environ["TRITON_REDIS_HOST"] = "user"
        self.threads = [ThreadPoolExecutor(1) for _ in range(3)]
        self.open = []  # (thread, namespace or None, the scope)
        self.log = []  # (owner, name, value)
        self.began = self.everything()

    def everything(self):
        values = [knobs.explain(name).value for name in NAMES]
        return values, dict(os.environ), dict(mirrors.mirrors), list(knobs.runtime.launch_enter_hook.calls)

    def owner(self, thread, name):
        covering = [each for each in self.open if each[1] in (None, name.split(".")[0])]
        return ([each for each in covering if each[0] == thread] or covering or [None])[-1]

    @rule(thread=threads, namespace=st.sampled_from([None, "redis", "cache", "runtime"]))
    def enter(self, thread, namespace):
        scope = getattr(knobs, namespace).scope() if namespace else knobs.scope()
        self.threads[thread].submit(scope.__enter__).result()
        self.open.append((thread, namespace, scope))

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 9))
    def leave(self, which):
        entry = self.open.pop(which % len(self.open))
        self.threads[entry[0]].submit(entry[2].__exit__, None, None, None).result()
        self.log = [write for write in self.log if write[0] is not entry]

    @rule(thread=threads, name=st.sampled_from(NAMES), value=texts | st.just(knobs.env))
    def write(self, thread, name, value):
        if owner := self.owner(thread, name):
            namespace, knob = name.split(".")
            self.threads[thread].submit(setattr, getattr(knobs, namespace), knob, value).result()
            self.log.append((owner, name, value))

    @rule(name=st.sampled_from(NAMES), text=st.sampled_from(["a", "x", "y", None]))
    def write_directly(self, name, text):
        if self.owner(None, name):
            variable = knobs.explain(name).variable
            os.environ.pop(variable, None) if text is None else os.environ.update({variable: text})

    @rule(thread=threads, hook=st.sampled_from([print, repr]), verb=st.sampled_from(["add", "remove"]))
    def hook(self, thread, hook, verb):
        if self.owner(thread, "runtime.launch_enter_hook"):
            self.threads[thread].submit(getattr(knobs.runtime.launch_enter_hook, verb), hook).result()

    @invariant()
    def the_latest_living_write_decides(self):
        for name in NAMES:
            latest = next((value for _, written, value in reversed(self.log) if written == name), knobs.env)
            found = knobs.explain(name)
            assert found.origin != "assigned" if latest is knobs.env else found.value == latest

    @invariant()
    def nothing_outlives_the_last_scope(self):
        assert self.open or self.everything() == self.began

    def teardown(self):
        while self.open:
            self.leave(0)
        for thread in self.threads:
            thread.shutdown()
        assert self.everything() == self.began


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(
    max_examples=100, stateful_step_count=30, derandomize=True, database=None, deadline=None
)

"""A library's namespace, found by entry point, in a Python that has no Triton."""

import json

import markdown
import pytest

import knobs
from knobs.core import registry
from knobs.sources.checks import findings
from knobs.sources.export import export
from tests.cli.installed import knobs_command, knobs_json
from tests.support import run_python

LIBRARY = '''
import knobs, typing

class server_knobs(knobs.base_knobs):
    """The server."""

    workers = knobs.env_int("APP_WORKERS", 4, min=1, aliases=("threads", "APP_THREADS"), help="Worker processes.")
    mode = knobs.env_typed("APP_MODE", typing.Literal["fast", "safe"], "safe", in_key=True, help="<b>How</b> | `a|b`")

    def conflicts(self):
        if self.mode == "safe" and self.workers > 8:
            yield "Safe mode takes at most 8 workers."
'''


@pytest.fixture
def installed(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = sys.modules['torch'] = None\n")
    (info := tmp_path / "library-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: library\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[knobs.namespaces]\nserver = library:server_knobs\n")
    return {"cwd": tmp_path, "env": {"PYTHONPATH": tmp_path}}


@pytest.fixture
def server():
    exec(LIBRARY, module := {"__name__": "library"})
    return knobs.register("server", module["server_knobs"]())


def test_every_command_knows_it(installed, tmp_path):
    assert knobs_json("show", **installed)["server.mode"]["value"] == "safe"
    assert knobs_command("run", "--set", "server.mode=FAST", "printenv", "APP_MODE", **installed).stdout == "fast\n"
    described = json.loads(knobs_command("schema", **installed).stdout)["$defs"]["server"]["properties"]
    assert described["mode"]["enum"] == ["fast", "safe"] and described["threads"]["deprecated"]
    (tmp_path / "knobs.toml").write_text("[server]\nthreads = 9\n")
    installed["env"]["APP_WORKER"] = "1"
    found = knobs_json("check", status=1, **installed)["findings"]
    assert [finding["kind"] for finding in found] == ["misspelt", "conflict", "deprecated"]


def test_the_package_finds_it_by_name_and_imports_it_for_no_other(installed):
    code = "import knobs, sys; print(hasattr(knobs, 'other'), 'library' in sys.modules, knobs.server.workers)"
    assert run_python(code, **installed).stdout == "False False 4\n"


@pytest.mark.parametrize(("name", "text"), [("a.toml", "\nserver.threads = 2"), ("a.env", "\nAPP_THREADS=2")])
def test_a_former_name_in_a_file_works_and_warns(server, load, name, text):
    with pytest.warns(FutureWarning, match=f"{name}:2: .* has been renamed"):
        load(text, name)
    assert server.workers == 2


def test_check_notes_a_former_variable(server, monkeypatch):
    monkeypatch.setenv("APP_THREADS", "2")
    assert [(finding.kind, finding.fault) for finding in findings()] == [("deprecated", False)]


@pytest.mark.parametrize("form", ["env", "toml", "json"])
def test_descriptors_written_for_triton_replay(load, monkeypatch, form):
    class pieces(knobs.env_base):
        def from_env(self, val):
            return val.split("|")

    class doubled(knobs.env_base):
        def get(self):
            return 2 * int(knobs.getenv(self.key, "0"))

    class old_knobs(knobs.base_knobs):
        names = pieces("OLD_NAMES", [])
        size = doubled("OLD_SIZE")

    old = knobs.register("old", old_knobs())
    with monkeypatch.context() as patch:
        patch.setenv("OLD_NAMES", "a|b")
        patch.setenv("OLD_SIZE", "5")
        text = export(registry.slots(old), form)
    load(text, f"replay.{form}")
    assert old.knobs == {"names": ["a", "b"], "size": 10}


def test_reference_keeps_help_as_text(server):
    server.workers = 7
    page = markdown.markdown(knobs.reference(server, level=3), extensions=["tables"])
    assert "<h3>server</h3>" in page and "<p>The server.</p>" in page and page.count("<td>") == 6
    assert "integer, at least 1<br><code>4</code>" in page and "<b>" not in page and "<code>APP_THREADS</code>" in page


def test_our_reference_has_every_knob_and_nothing_of_this_machine():
    knobs.cache.home_dir = "/elsewhere"
    page = "".join(map(knobs.reference, registry.registered))
    assert all(f"| `{slot.knob.name}`" in page for slot in registry.slots())
    assert "`~/.triton/cache`" in page and "/elsewhere" not in page and "site-packages" not in page

import json
import sys
from pathlib import Path

import pytest

import knobs
from knobs import namespaces
from tests.support import ROOT
from tests.test_package import run


def test_the_stub_follows_the_declarations():
    stub = "knobs/namespaces/__init__.pyi"
    current = run(sys.executable, "scripts/stubs.py", "--print", cwd=ROOT)
    assert (ROOT / stub).read_text() == current, f"{stub} is stale. Run `python scripts/stubs.py` and commit it."


@pytest.fixture
def sample(tmp_path):
    """Also uses every exported name, and gives each knob's value back to `scope`."""
    lines = [f"print(knobs.{name})" for name in knobs.__all__]
    for name, namespace in vars(namespaces).items():
        if isinstance(namespace, knobs.base_knobs):
            lines += [f"knobs.{name}.scope({knob}=knobs.{name}.{knob})" for knob in namespace.knob_descriptors]
    path = tmp_path / "sample.py"
    path.write_text(Path(__file__).with_name("sample.py").read_text() + "\n".join(lines))
    return path


def test_mypy_sees_each_type_and_each_slip(sample):
    assert "Success" in run(sys.executable, "-m", "mypy", sample, cwd=ROOT)


def test_pyright_sees_each_type_and_each_slip(sample):
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}
    sample.with_name("pyrightconfig.json").write_text(json.dumps(settings))
    # Without --outputjson it would ask PyPI for its newest version.
    report = run(sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, cwd=sample.parent)
    assert json.loads(report)["generalDiagnostics"] == [] and json.loads(report)["summary"]["filesAnalyzed"] == 1

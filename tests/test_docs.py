"""Runs the examples of each page in docs/, in an empty folder, as a reader would.

- A block with `title="name.ext"` is a file. It is written first; a `test_*.py` is then run by pytest.
- The other `python` blocks of a page are one script.
- The `$ ` lines of its `console` blocks are then one bash script, in which each must succeed.
- `<!-- not run: REASON -->` on the line before a block leaves it out. Its Python must still compile.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

DOCS = Path(__file__).parent.parent / "docs"
FENCE = re.compile(
    r"^(?P<left_out> *<!-- not run: .+ -->\n+)?(?P<indent> *)```(?P<language>\w*)(?P<options>.*)\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    title: str | None
    code: str
    line: int
    runs: bool


def blocks(page):
    text = page.read_text()
    for match in FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', match["options"])
        line = text.count("\n", 0, match.start("code"))
        yield Block(match["language"], title and title[1], textwrap.dedent(match["code"]), line, not match["left_out"])


def run_examples(page, folder):
    script, shell, tests = "", "", []
    for block in blocks(page):
        if block.language == "python":
            compile("\n" * block.line + block.code, str(page), "exec")
        if not block.runs:
            continue
        if block.title:
            path = folder / block.title
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.code)
            tests += [block.title] if path.match("test_*.py") else []
        elif block.language == "python":
            script += "\n" * (block.line - script.count("\n")) + block.code  # a traceback has the page's lines
        elif block.language == "console":
            shell += "".join(re.findall(r"(?m)^\$ ((?:.*\\\n)*.*\n)", block.code))

    (folder / "page_examples.py").write_text(script)
    commands = [[sys.executable, "page_examples.py"]] if script else []
    commands += [[sys.executable, "-m", "pytest", "-q", *tests]] if tests else []
    commands += [["bash", "-exc", shell]] if shell else []
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"HOME": str(folder), "PATH": os.path.dirname(sys.executable) + os.pathsep + env["PATH"]}
    for command in commands:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, f"{page.name}: {command[:2]}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"


def has_examples(page):
    return any(block.language in ("python", "console") for block in blocks(page))


@pytest.mark.parametrize("page", list(filter(has_examples, sorted(DOCS.rglob("*.md")))), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("example", ["```python\nassert 1 == 2\n```\n", "```console\n$ false\n$ true\n```\n"])
def test_a_wrong_example_fails(example, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Page\n\n{example}")
    with pytest.raises(AssertionError, match=r"page\.md"):
        run_examples(page, tmp_path)

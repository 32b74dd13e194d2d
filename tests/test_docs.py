"""Runs the examples of each page in docs/, in an empty folder, as a reader would.

- A block with `title="name.ext"` is a file. It is written first; a `test_*.py` is then run by pytest.
- `<!-- files: PAGE -->` brings in the files of another page.
- The other `python` blocks of a page are one script.
- The `$ ` lines of its `console` blocks are then one bash script, in which each must succeed.
- The lines below a `$ ` line, if it has any, are all that it prints. A `text` block right below a `python` block is
  what that prints. Times, sizes, keys, digests and absolute paths may differ; `…` stands for any text, or any lines.
- `<!-- not run: REASON -->` on the line before a block leaves it out. Its Python must still compile.
"""

import os
import re
import runpy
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

COMMAND = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*\n)(?P<shown>(?:(?!\$ ).*\n)*)", re.MULTILINE)
MARK = "next example"
VARYING = {
    r"\b[A-Z][a-z]{2} \d\d \d\d:\d\d:\d\d\b": "DATE",
    r"\b\d[\d.]* (µs|ms|s|min)\b( ago)?|just now": "TIME",
    r"\b\d[\d.]* [kMG]?B\b": "SIZE",
    r"\b[A-Z2-7]{8}([A-Z2-7]{44})?\b|\b[0-9a-f]{12,}\b": "KEY",
    r"(?<![\w/:.])(/[\w.+-]+)+(?=/)": "",
}


class Block(NamedTuple):
    language: str
    title: str | None
    code: str
    line: int
    runs: bool
    follows_python: bool


def blocks(page):
    text, python_ends = page.read_text(), None
    for match in FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', match["options"])
        line = text.count("\n", 0, match.start("code"))
        follows = python_ends is not None and not text[python_ends : match.start()].strip()
        code, runs = textwrap.dedent(match["code"]), not match["left_out"]
        yield Block(match["language"], title and title[1], code, line, runs, follows)
        python_ends = match.end() if match["language"] == "python" and runs and not title else None


def general(text):
    for pattern, word in VARYING.items():
        text = re.sub(pattern, word, text)
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())


def shows(shown, printed):
    lines = [
        "(?:.*\n)*" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + "\n"
        for line in general(shown).splitlines()
    ]
    return re.fullmatch("".join(lines), general(printed))


def run_examples(page, folder):
    script, shell, tests, of_script, of_shell = [], "set -e\n", [], [], []
    others = [DOCS / name for name in re.findall(r"<!-- files: (\S+) -->", page.read_text())]
    for block in [*(block for other in others for block in blocks(other) if block.title), *blocks(page)]:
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
            script += [""] * (block.line - 1 - len(script))  # a traceback has the page's lines
            script += [f"print({MARK!r})", *block.code.splitlines()]
            of_script.append("")
        elif block.language == "text" and block.follows_python:
            of_script[-1] = block.code
        elif block.language == "console":
            for step in COMMAND.finditer(block.code):
                shell += f"echo {MARK}\n{step['command']}"
                of_shell.append(step["shown"])

    (folder / "example.py").write_text("\n".join(script))
    runs = [([sys.executable, "-u", "example.py"], of_script)] if script else []
    runs += [([sys.executable, "-m", "pytest", "-q", *tests], [])] if tests else []
    runs += [(["bash", "-c", shell], of_shell)] if of_shell else []
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTEST_", "TRITON_HOME", "TORCHINDUCTOR_"))
    }
    env |= {
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "PATH": os.path.dirname(sys.executable) + os.pathsep + env["PATH"],
    }
    env["PYTHONWARNINGS"] = "ignore:TRITON_DEFAULT_FP_FUSION"  # Triton 3.9's own notice
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    for command, expected in runs:
        done = subprocess.run(command, cwd=folder, env=env, text=True, **streams)
        assert done.returncode == 0, f"{page.name}: {command[:2]}\n{done.stdout[-5000:]}"
        for shown, printed in zip(expected, done.stdout.split(f"{MARK}\n")[1:], strict=True):
            assert not shown.strip() or shows(shown, printed), (
                f"{page.name} shows\n{shown}\nbut this is printed\n{printed}"
            )


def has_examples(page):
    return any(block.language in ("python", "console") for block in blocks(page))


@pytest.mark.parametrize("page", list(filter(has_examples, sorted(DOCS.rglob("*.md")))), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize(
    "example",
    [
        "```python\nassert 1 == 2\n```\n",
        "```python\nprint(1)\n```\n\n```text\n2\n```\n",
        "```console\n$ false\n$ true\n```\n",
        "```console\n$ echo Exported 0 entries in 3 s\nExported 2 entries …\n```\n",
        "```console\n$ echo done; echo warning >&2\ndone\n```\n",
    ],
)
def test_a_wrong_example_fails(example, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Page\n\n{example}")
    with pytest.raises(AssertionError, match=r"page\.md"):
        run_examples(page, tmp_path)


def test_the_picture_shows_the_present_figures():
    picture = runpy.run_path(str(DOCS.parent / "scripts" / "chart.py"))["picture"]
    assert picture() == (DOCS / "speed.svg").read_text(encoding="utf-8"), "Run python scripts/chart.py."

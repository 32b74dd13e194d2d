"""Draws docs/speed.svg from the benchmarks' figures in docs/performance.md."""

import html
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"

# The rows of the page's tables, and their titles in the picture.
ROWS = {
    "the model, tuned from an empty cache": "A model's first step",
    "the model, with presets and that build": "The same, with presets and a built image",
    "8 ranks compile 4 matmuls, CPU time": "CPU time for 8 ranks to compile",
    "the first result from a warm cache": "First kernel from a warm cache",
    "a launch with 20 arguments": "One launch",
}
LEFT, WIDTH, STEP = 290, 380, 48
OURS, STOCK = "#1f6feb", "#afb8c1"


def picture() -> str:
    page, parts = (DOCS / "performance.md").read_text(encoding="utf-8"), []
    for number, (row, title) in enumerate(ROWS.items()):
        ((ours, stock, ratio),) = re.findall(rf"(?m)^\| {re.escape(row)} \| (.+?) \| (.+?) \| \**([\d.]+)", page)
        top = 44 + STEP * number
        parts.append(f'<text x="{LEFT - 12}" y="{top + 21}" text-anchor="end">{html.escape(title)}</text>')
        for y, share, colour, time in ((top, 1.0, STOCK, stock), (top + 18, float(ratio), OURS, ours)):
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{WIDTH * share:.0f}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + WIDTH * share + 6:.0f}" y="{y + 13}">{html.escape(time)}</text>')
    for x, colour, name in ((LEFT, STOCK, "stock Triton"), (LEFT + 130, OURS, "with knobs")):
        parts.append(f'<rect x="{x}" y="14" width="14" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{x + 20}" y="26">{name}</text>')
    size = f'width="{LEFT + WIDTH + 80}" height="{48 + STEP * len(ROWS)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14" fill="#1f2328">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(picture(), encoding="utf-8")

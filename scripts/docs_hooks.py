"""Fills in the generated parts of the docs: the reference from the declarations, the chart from the figures."""

import html
import math
import re

import knobs
from knobs.core import registry

_FIGURE = re.compile(
    r"^\| (?P<name>[^|]+) \|.*\| \**(?P<ratio>[\d.]+)\** \| ≤ (?P<target>[\d.]+)[^|]*\|$", re.MULTILINE
)


def on_page_markdown(markdown: str, **_: object) -> str:
    if "<!-- reference -->" in markdown:
        return markdown.replace("<!-- reference -->", "\n\n".join(map(knobs.reference, registry.by_name())))
    if "<!-- chart -->" in markdown:
        figures = [(row["name"], float(row["ratio"]), float(row["target"])) for row in _FIGURE.finditer(markdown)]
        return markdown.replace("<!-- chart -->", chart(figures))
    return markdown


def chart(figures: list[tuple[str, float, float]]) -> str:
    """A bar from 1 to each ratio on a logarithmic scale, with a tick at its target."""

    def x(ratio: float) -> float:
        return round(660 + 130 * math.log10(max(ratio, 0.005)), 1)

    height = 22 * len(figures) + 30
    parts = [
        f'<path d="M{x(tick)} 18V{height}" stroke="currentColor" opacity="{0.7 if tick == 1 else 0.15}"/>'
        f'<text x="{x(tick)}" y="12" text-anchor="middle">{tick:g}</text>'
        for tick in (0.01, 0.1, 1, 3)
    ]
    for row, (name, ratio, target) in enumerate(figures):
        top, (left, right) = 26 + 22 * row, sorted((x(ratio), x(1)))
        parts.append(
            f'<text x="350" y="{top + 11}" text-anchor="end">{html.escape(name.replace("`", ""))}</text>'
            f'<rect x="{left}" y="{top}" width="{max(right - left, 1):.1f}" height="14" '
            f'fill="{"#4c8bd9" if ratio <= target else "#e08a2e"}"/>'
            f'<path d="M{x(target)} {top - 3}v20" stroke="currentColor" stroke-width="2"/>'
            f'<text x="780" y="{top + 11}" text-anchor="end">{ratio:g}</text>'
        )
    return (
        f'<div><svg viewBox="0 0 784 {height}" role="img" aria-label="Each ratio beside its target" font-size="12" '
        f'fill="currentColor">{"".join(parts)}</svg></div>'
    )

"""Fills in the reference page from the knobs' declarations."""

import knobs
from knobs.core import registry


def on_page_markdown(markdown: str, **_: object) -> str:
    if "<!-- reference -->" in markdown:
        return markdown.replace("<!-- reference -->", "\n\n".join(map(knobs.reference, registry.by_name())))
    return markdown

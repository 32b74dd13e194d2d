"""Fills in the reference page from the declarations of the knobs and of the patches."""

import knobs
from knobs.backends.bridge import catalog
from knobs.core import registry


def on_page_markdown(markdown: str, **_: object) -> str:
    if "<!-- reference -->" in markdown:
        return markdown.replace("<!-- reference -->", "\n\n".join(map(knobs.reference, registry.by_name())))
    return markdown.replace("<!-- patches -->", catalog.table()) if "<!-- patches -->" in markdown else markdown

"""A reference page is written by hand down to a marker, and generated below it."""

from pathlib import Path

from docgen import api, commands, keywords, settings
from docgen.public import TOPICS

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- `make reference` generates the rest of this page from the code. -->"


def stale_pages(docs: Path = DOCS) -> dict[Path, str]:
    """Return each page that disagrees with the code, and the text that it should have."""
    generated = {
        "reference/names.md": api.index(),
        "reference/settings.md": settings.tables(),
        "reference/commands.md": commands.tables(),
        **{f"reference/{topic}.md": api.topic(topic) for topic in TOPICS},
    }
    stale = {}
    for name, blocks in generated.items():
        text = (docs / name).read_text(encoding="utf-8")
        fresh = "\n\n".join([text.partition(MARKER)[0].rstrip(), MARKER, *blocks]) + "\n"
        if fresh != text:
            stale[docs / name] = fresh
    if docs == DOCS and keywords.STUB.read_text(encoding="utf-8") != (fresh := keywords.stub()):
        stale[keywords.STUB] = fresh
    return stale

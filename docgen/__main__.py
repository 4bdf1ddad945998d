"""`python -m docgen` rewrites the generated part of each reference page."""

from docgen.pages import stale_pages

for page, text in stale_pages().items():
    page.write_text(text, encoding="utf-8")
    print(f"Wrote {page}")

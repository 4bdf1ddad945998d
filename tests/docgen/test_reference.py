"""The generated pages of the manual."""

import shutil

import modularl_td3
from docgen import api
from docgen.markdown import from_docstring
from docgen.pages import DOCS, stale_pages
from docgen.public import TOPICS


def test_the_reference_agrees_with_the_code():
    stale = [page.name for page in stale_pages()]
    assert not stale, "Run `make reference`, and commit the result."


def test_an_edited_default_is_stale_and_an_edited_introduction_is_not(tmp_path):
    docs = shutil.copytree(DOCS, tmp_path / "docs")
    for page, text in stale_pages(docs).items():
        page.write_text(text)
    page = docs / "reference" / "settings.md"
    page.write_text(fresh := page.read_text().replace("# All settings", "# Options"))
    assert stale_pages(docs) == {}
    page.write_text(fresh.replace("| `gamma` | 0.99 |", "| `gamma` | 0.9 |"))
    assert stale_pages(docs) == {page: fresh}


def test_every_public_name_has_one_page():
    listed = [name for names in TOPICS.values() for name in names if "." not in name]
    assert sorted(listed) == sorted(modularl_td3.__all__)


def test_a_signature_spells_out_its_defaults():
    page = "\n".join(api.topic("training"))
    assert "    *,\n    recipe: str | type[Recipe] = 'td3',\n" in page
    assert "    **settings: Any,\n) -> Run" in page
    page = "\n".join(api.topic("networks"))
    assert "    hidden_sizes: tuple[int, ...] = (256, 256),\n" in page


def test_a_docstring_becomes_markdown():
    docstring = (
        "Runs <it> on [a](b), as `f(*a)` does.\n\n"
        "Args:\n    low, high: the bounds,\n        both finite.\n    decay: λ of it.\n\n"
        ">>> f(1)  # doctest: +SKIP\n2"
    )
    assert from_docstring(docstring) == [
        r"Runs &lt;it> on [a]\(b), as `f(*a)` does.",
        "**Arguments**",
        "- `low`, `high`: The bounds, both finite.\n- `decay`: λ of it.",
        "```pycon\n>>> f(1)\n2\n```",
    ]

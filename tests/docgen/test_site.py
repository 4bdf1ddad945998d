"""The site's links, on a small repository with this one's configuration."""

import re
import shutil

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

from docgen.pages import DOCS


def site_of(root, page):
    files = {
        "README.md": "# Home\n\n## Two commands\n\n[page](docs/page.md#td3bc) [all](examples/)",
        "docs/page.md": f"# Page\n\n## TD3+BC\n\n{page}",
        "examples/own.py": "print('[text](missing.md)')\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(DOCS.parent / "mkdocs.yml", root)
    hooks = [str(DOCS.parent / "docgen" / "site.py")]
    build(
        load_config(str(root / "mkdocs.yml"), nav=["index.md", "page.md"], hooks=hooks, strict=True)
    )
    return {
        page.relative_to(root / "site").as_posix(): page.read_text()
        for page in (root / "site").rglob("*.html")
    }


def test_links_that_work_in_the_repository_work_in_the_site(tmp_path):
    links = "[a](../examples/own.py) [b](../README.md#two-commands) `[c](../examples/own.py)`"
    site = site_of(tmp_path, links)
    assert 'href="repository/examples/own.py.html">a<' in site["page.html"]
    assert 'href="index.html#two-commands">b<' in site["page.html"]
    assert "<code>[c](../examples/own.py)</code>" in site["page.html"]
    assert 'href="page.html#td3bc">page<' in site["index.html"]
    assert 'href="examples/own.py.html"' in site["repository/examples.html"]
    assert "[text](missing.md)" in site["repository/examples/own.py.html"]
    assert not re.search(r'<(script|link|img)[^>]*="(https?:)?//', "".join(site.values()))


@pytest.mark.parametrize(
    "target", ["gone.md", "#gone", "../README.md#gone", "../examples/gone.py", "../gone/"]
)
def test_a_broken_link_fails_the_build(target, tmp_path):
    with pytest.raises(Abort, match="1 warnings"):
        site_of(tmp_path, f"[link]({target})")

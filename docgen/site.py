"""MkDocs hooks that let the manual keep the links that work in the repository.

The README becomes the home page, and each file or folder outside docs/ that a page links to gets
a page of its own. A link to nothing is left as it is, for MkDocs to report.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

LINK_OR_CODE = re.compile(r"(?s:(`+).*?\1)|(?<=\]\()(?P<path>[^\s#:()]+)(?=[#)])")
HOME, SOURCES = "index.md", "repository"
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = _root(config)
    readme = (root / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, HOME, content=readme))
    waiting = list(files.documentation_pages())
    while waiting:
        file = waiting.pop()
        for link in LINK_OR_CODE.finditer(file.content_string):
            path = _target(link, file)
            if path and (root / path).exists() and _page_of(path) not in files.src_uris:
                text, hidden = _source_page(root, path), InclusionLevel.NOT_IN_NAV
                waiting.append(
                    File.generated(config, _page_of(path), content=text, inclusion=hidden)
                )
                files.append(waiting[-1])
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def moved(link: re.Match[str]) -> str:
        path = _target(link, page.file)
        if not (path and (_root(config) / path).exists()):
            return link[0]
        return posixpath.relpath(_page_of(path), posixpath.dirname(page.file.src_uri) or ".")

    return LINK_OR_CODE.sub(moved, markdown)


def _root(config: MkDocsConfig) -> Path:
    return Path(config.docs_dir).parent


def _target(link: re.Match[str], file: File) -> str | None:
    """Return the path in the repository that a link leads to. Code leads nowhere."""
    if not link["path"]:
        return None
    folder = posixpath.dirname(file.src_uri)
    if file.generated_by:
        folder = folder.removeprefix(SOURCES).lstrip("/")
    else:
        folder = posixpath.join("docs", folder)
    path = posixpath.normpath(posixpath.join(folder, link["path"]))
    return None if path.startswith(("../", "/")) else path


def _page_of(path: str) -> str:
    if path == "README.md":
        return HOME
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{SOURCES}/{path}.md"


def _source_page(root: Path, path: str) -> str:
    source = root / path
    if source.is_dir():
        names = sorted(child.name for child in source.iterdir() if child.name != "__pycache__")
        body = "\n".join(f"- [`{name}`]({source.name}/{name})" for name in names)
    else:
        body = f"````{source.suffix[1:]}\n{source.read_text(encoding='utf-8')}````"
    return f"{UNSEARCHED}# `{path}`\n\n{body}\n"

"""The examples and the manual's programs of a release. One is copied only when it changes.

A release's folder lists its programs in `digests.json`. While a program still has its digest, the
usual tests run it. After it has changed, keep the released one, or list a new release's:

    python -m tests.compatibility.released COMMIT
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from tests.manual.pages import PAGES, blocks_in
from tests.recipes.runs import ROOT

FOLDER = Path(__file__).parent
RELEASES = [path.parent for path in sorted(FOLDER.glob("release_*/digests.json"))]


def program_in(name, text):
    """Return an example as it is, and a page without its prose."""
    if name.endswith(".py"):
        return text
    return "\n".join(
        f"<!-- not run: {block.why_not_run} -->\n" * bool(block.why_not_run)
        + f"```{block.language}\n{block.code}```\n"
        for block in blocks_in(text, name)
        if block.language != "text"
    )


def digest(folder, name):
    file = folder / name
    program = program_in(name, file.read_text("utf-8")) if file.exists() else ""
    return hashlib.sha256(program.encode()).hexdigest()[:16] if program else None


def digests(release):
    return json.loads((release / "digests.json").read_text())


def keep(commit):
    release = FOLDER / f"release_{commit}"
    if not release.exists():
        paths = [*sorted(ROOT.glob("examples/*.py")), *PAGES]
        names = [path.relative_to(ROOT).as_posix() for path in paths]
        listed = {name: found for name in names if (found := digest(ROOT, name))}
        release.mkdir()
        (release / "digests.json").write_text(json.dumps(listed, indent=2) + "\n")
    for name, released in digests(release).items():
        if released not in (digest(ROOT, name), digest(release, name)):
            text = subprocess.check_output(["git", "show", f"{commit}:{name}"], encoding="utf-8")
            (release / name).parent.mkdir(exist_ok=True)
            (release / name).write_text(program_in(name, text), "utf-8")


if __name__ == "__main__":
    keep(sys.argv[1])

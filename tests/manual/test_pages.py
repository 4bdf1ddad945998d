"""Every block of code in the manual works, in the order of its page.

A block that cannot run here is only parsed. It has `<!-- not run: REASON -->` on the line above.
"""

import re
from contextlib import suppress

import pytest

from modularl_td3 import InputError
from modularl_td3.cli import main
from modularl_td3.recipes.catalog import RECIPES
from tests.manual.belongings import BELONGINGS
from tests.manual.pages import PAGES, blocks_of, inline_code_of
from tests.manual.reader import follow
from tests.recipes.runs import ROOT

pytestmark = pytest.mark.usefixtures("empty_folder")

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z\d-]*[a-z\d](?![\w-])")
COMMANDS = ("sweep", "resume", "eval", "export", "report", "bench")


@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks_of(p))], ids=lambda p: p.stem)
def test_the_code_of_a_page_runs(page, cut_down):
    for make in BELONGINGS.get(page.stem, ()):
        make()
    follow(page)


def test_the_flags_in_the_text_exist(capsys):
    for words in [[name] for name in COMMANDS] + [["train", "--recipe", name] for name in RECIPES]:
        with suppress(SystemExit):
            main([*words, "--help"])
    known = set(FLAG.findall(capsys.readouterr().out))
    named = {
        (page.name, flag)
        for page in PAGES
        for code in inline_code_of(page)
        if code.startswith(("--", "modularl-td3", "train", *COMMANDS, *RECIPES))
        for flag in FLAG.findall(code)
    }
    assert len(named) > 50
    unknown = {(page, flag) for page, flag in named if flag.replace("--no-", "--") not in known}
    assert unknown <= {("gpu.md", "--seconds")}  # of the GPU check


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nfrom modularl_td3 import Gone\n```", ImportError),
        ("```bash\nmodularl-td3 eval nowhere\n```", AssertionError),
        ("```bash\nmodularl-td3 train Pendulum-v1 --tau 7\n```", AssertionError),
        ("```bash\nray start\n```", AssertionError),
        ("```bash\nmake nothing\n```", AssertionError),
        ("```\nno language\n```", KeyError),
        ("<!-- not run: a GPU -->\n```python\nfor\n```", SyntaxError),
        ("<!-- not run: a GPU -->\n```bash\nmodularl-td3 train Ant-v5 --tau 7\n```", InputError),
    ],
)
def test_a_page_that_has_drifted_fails(text, error, empty_folder, cut_down):
    (page := empty_folder / "page.md").write_text(text)
    with pytest.raises(error):
        follow(page)


@pytest.mark.slow
def test_the_tutorial_at_full_length_deploys_a_policy_that_parks_the_crane():
    assert follow(ROOT / "docs" / "tutorial.md")["info"]["is_success"]


@pytest.mark.slow
def test_the_plant_guide_at_full_length_ends_in_a_c_program_that_beats_the_old_controller():
    names = follow(ROOT / "docs" / "plant.md")
    assert names["new"] > 0.7 * names["old"]  # both are negative

"""Writing a recipe: the built-in ones need nothing that a user's lacks."""

import ast
import inspect
import re
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import modularl_td3 as td3
from modularl_td3.launch.resolve import resolve
from modularl_td3.recipes.catalog import RECIPES
from tests.recipes.own import Weighted
from tests.recipes.runs import CASES, ROOT, TINY_REPLAY

FILES = [
    *(Path(inspect.getfile(kind)) for kind in (*RECIPES.values(), td3.ActorCriticRecipe)),
    *ROOT.glob("examples/own_*.py"),
    *ROOT.glob("modularl_td3/[mo]*/td7.py"),
]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_recipe_uses_only_public_names(file):
    manual = (ROOT / "docs" / "reference" / "recipes.md").read_text()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("modularl_td3.")
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("modularl_td3.") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            assert not re.match(r"_[^_]", node.attr)
            if ast.unparse(node.value) == "td3":
                assert node.attr in td3.__all__
            elif ast.unparse(node.value) in ("self", "super()") and node.attr[0] != "_":
                is_method = inspect.isroutine(getattr(td3.TD3Recipe, node.attr, None))
                assert not is_method or f"def {node.attr}(" in manual
        elif isinstance(node, ast.FunctionDef) and node.name[0] != "_":
            overrides = inspect.isroutine(getattr(td3.TD3Recipe, node.name, None))
            assert not overrides or f"def {node.name}(" in manual


def test_a_setting_that_is_declared_again_keeps_its_limits():
    class Short(td3.TD3Recipe):
        gamma: float = td3.setting(0.9, "a shorter horizon", least=0.5)

    for gamma in 0.4, 1.1:
        with pytest.raises(td3.InputError, match=r"at least 0\.5 and at most 1"):
            resolve({"env": "Ant-v5", "recipe": Short, "gamma": gamma})


def test_a_subclass_changes_a_default_adds_a_setting_and_swaps_the_loss(tmp_path):
    run = td3.train(
        "Pendulum-v1", recipe=Weighted, weight=0.25, steps=40, out=tmp_path, **TINY_REPLAY
    )
    assert (run.learner.loss.num_qvalue_nets, run.learner.loss.weight) == (3, 0.25)


def test_a_changed_default_wins_over_an_inherited_preset_but_not_over_an_own_one():
    class Wide(td3.TD3Recipe):
        hidden_sizes = (300,)

    class Tuned(Wide):
        presets: ClassVar = {"Pendulum-v1": {"hidden_sizes": [5]}}

    wide, tuned = (resolve({"env": "Pendulum-v1", "recipe": kind}) for kind in (Wide, Tuned))
    assert (wide.hidden_sizes, wide.batch_size) == ((300,), 128)
    assert (tuned.hidden_sizes, tuned.batch_size) == ((5,), 256)


def test_a_built_in_class_goes_by_its_name():
    assert resolve({"env": "Ant-v5", "recipe": td3.DDPGRecipe}).recipe == "ddpg"


@pytest.mark.parametrize("recipe", ["td3", "dqn", "ppo-transformer"])
@pytest.mark.parametrize(
    "change",
    [{"adam_betas": (0.5, 0.6)}, {"adam_eps": 0.1}, {"activation": "elu"}, {"layer_norm": True}],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.filterwarnings("ignore:Pruning reaches")
def test_a_setting_of_adam_or_the_networks_changes_what_is_learned(recipe, change, tmp_path):
    def last_weights(name, **settings):
        run = td3.train(**CASES[recipe], recipe=recipe, steps=60, out=tmp_path / name, **settings)
        return list(run.policy.parameters())[-1]

    assert not torch.equal(last_weights("plain"), last_weights("changed", **change))

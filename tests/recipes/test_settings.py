"""No setting of a built-in recipe is silently ignored."""

import pytest

from modularl_td3 import InputError, OffPolicyRecipe, Unused, setting, train
from modularl_td3.launch.resolve import applied, resolve
from tests.recipes.runs import CASES

OFFLINE = {"dataset": "log.npz"}


class Curious(OffPolicyRecipe):
    bonus: float = setting(0.1, "weight of the exploration bonus")
    epsilon: float = setting(0.1, "unlike DQN's, this one is of the loss")

    def unused(self):
        own = {"bonus": Unused(0, "offline", "false")} if self.offline else {}
        return super().unused() | own


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        ("td3", "exploration_noise", 0.3),
        ("ddpg", "ou_theta", 0.3),
        ("td7", "judged_episodes", 3),
        ("td7", "judging_start", 3),
        ("dqn", "epsilon", 0.3),
        ("dqn", "epsilon_decay_steps", 3),
        (Curious, "bonus", 0.3),
    ],
)
def test_a_recipes_settings_for_collecting_are_refused_offline(recipe, name, value):
    assert applied(resolve({"env": "Ant-v5", "recipe": recipe, name: value}))[name] == value
    with pytest.raises(InputError, match=f"{name} has no effect unless offline is false"):
        resolve(OFFLINE | {"recipe": recipe, name: value})


def test_offline_an_own_setting_may_share_its_name_with_another_recipes():
    recipe = resolve(OFFLINE | {"recipe": Curious, "epsilon": 0.3})
    assert (applied(recipe)["epsilon"], recipe.bonus) == (0.3, 0)


def test_td7_refuses_pruning_that_its_kept_policy_might_miss(tmp_path):
    pruned = CASES["td7"] | {"prune_sparsity": 0.5, "prune_amount": 0.5, "prune_start": 40}
    with pytest.raises(InputError, match="Leave prune_sparsity out, or set judged_episodes to 0"):
        train(recipe="td7", steps=60, out=tmp_path, **pruned)

import pytest
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import TanhNormal
from torchrl.objectives import SACLoss

from modularl_td3 import Architecture, Learner, make_critic, make_env, make_gaussian_actor
from tests.learners.test_td3 import is_compiled
from tests.modules.architectures import continuous, random_inputs


@pytest.fixture
def env():
    return make_env("Pendulum-v1", num_envs=500, seed=0)


def test_it_samples_in_the_envs_units_with_the_density_of_the_unit_action(env):
    actor = make_gaussian_actor(Architecture.from_env(env))
    with set_exploration_type(ExplorationType.RANDOM):
        step = actor(env.reset())
    raw = (step["action"] / 2).atanh()
    assert ((raw - step["loc"]) / step["scale"]).std().item() == pytest.approx(1, abs=0.1)
    expected = TanhNormal(step["loc"], step["scale"]).log_prob(step["action"] / 2)
    assert_close(step["action_log_prob"], expected, atol=1e-4, rtol=0)
    assert_close(actor.get_dist(step).log_prob(step["action"].clone()), expected, atol=1e-4, rtol=0)
    assert_close(actor(step)["action"], 2 * step["loc"].tanh())


def test_a_saturated_action_keeps_its_gradient():
    architecture = continuous(history=3, normalize=True)
    actor = make_gaussian_actor(architecture)
    bias = next(weight for name, weight in actor.named_parameters() if "output.bias" in name)
    bias.data[0] = 50
    with set_exploration_type(ExplorationType.RANDOM):
        actor(random_inputs(architecture, 4))["action_log_prob"].mean().backward()
    assert bias.grad[0].item() == pytest.approx(2)  # of -log(1 - tanh²)


@pytest.mark.filterwarnings("error:.*eagerly")
def test_torchrls_sac_takes_it(env, no_compiler):
    shape = Architecture.from_env(env, hidden_sizes=(8,))
    learner = Learner(SACLoss(make_gaussian_actor(shape), make_critic(shape), target_entropy=-1))
    for _ in range(3):
        assert learner.update(env.rollout(1).flatten())["loss_actor"].isfinite()
    assert is_compiled(learner)

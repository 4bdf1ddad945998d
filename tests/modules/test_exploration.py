import copy
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.capture import Captured
from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from modularl_td3.modules.exploration import (
    EpisodeNoise,
    EpsilonGreedy,
    GaussianNoise,
    OUNoise,
    RandomWarmup,
)
from tests.device_check import StaysOnDevice

LOW, HIGH = torch.tensor([0.0, -100.0]), torch.tensor([1.0, 100.0])
CENTER, HALF_RANGE = torch.tensor([0.5, 0.0]), torch.tensor([0.5, 100.0])
BOX = Bounded(LOW, HIGH)
INDEX = torch.tensor(0)

EVERY_MODULE = pytest.mark.parametrize(
    ("make", "action"),
    [
        (partial(GaussianNoise, BOX, final_sigma=0.01, decay_steps=100), CENTER),
        (partial(OUNoise, BOX, final_sigma=0.01, decay_steps=100), CENTER),
        (partial(EpisodeNoise, BOX), CENTER),
        (partial(RandomWarmup, BOX, steps=50), CENTER),
        (partial(RandomWarmup, Categorical(1000), steps=50), INDEX),
        (partial(EpsilonGreedy, Categorical(1000), decay_steps=100), INDEX),
    ],
    ids=["gaussian", "ou", "episode", "warmup", "discrete-warmup", "epsilon"],
)


def step(*batch, action=CENTER, is_init=False):
    flags = torch.as_tensor(is_init).expand(batch).unsqueeze(-1)
    action = action.expand((*batch, *action.shape)).clone()
    return TensorDict(action=action, is_init=flags, batch_size=batch)


def noise_of(module, inputs):
    return (module(inputs)["action"] - CENTER) / HALF_RANGE


@pytest.mark.parametrize("spec", [BOX, BOX.expand(7, 2), Composite(action=BOX)])
def test_gaussian_noise_scales_with_each_dimension(spec):
    actions = GaussianNoise(spec)(step(20_000))["action"]
    assert_close(actions.std(0), torch.tensor([0.05, 10]), rtol=0.03, atol=0)
    assert_close((actions.mean(0) - CENTER) / HALF_RANGE, torch.zeros(2), rtol=0, atol=0.005)


@pytest.mark.parametrize(
    "noise", [GaussianNoise(BOX, sigma=10), OUNoise(BOX, sigma=10), EpisodeNoise(BOX, sigma_max=10)]
)
def test_actions_stay_inside_the_bounds(noise):
    assert_close(tuple(noise(step(100))["action"].aminmax(dim=0)), (LOW, HIGH), rtol=0, atol=0)


def test_sigma_decays_by_environment_steps_to_its_floor():
    noise = GaussianNoise(BOX, sigma=0.2, final_sigma=0.1, decay_steps=20_000)
    sigmas = [noise_of(noise, step(10_000)).std().item() for _ in range(4)]
    assert sigmas == pytest.approx([0.2, 0.15, 0.1, 0.1], rel=0.03)


def test_ou_noise_follows_its_recurrence_and_resets_only_the_restarted_row():
    draws = [0.05 * torch.randn(2, 2) for _ in range(3)]
    torch.manual_seed(0)
    noise = OUNoise(BOX, theta=0.25, sigma=0.05)
    assert_close(noise_of(noise, step(2, is_init=True)), draws[0])
    second = 0.75 * draws[0] + draws[1]
    assert_close(noise_of(noise, step(2)), second)
    third = torch.tensor([[0], [0.75]]) * second + draws[2]
    assert_close(noise_of(noise, step(2, is_init=[True, False])), third)


def test_ou_noise_warns_once_without_is_init():
    noise = OUNoise(BOX)
    with pytest.warns(UserWarning, match="InitTracker") as caught:
        for _ in range(2):
            noise(step(2).exclude("is_init"))
    assert len(caught) == 1


def test_each_episode_has_one_sigma_from_the_range():
    width = 4000
    noise = EpisodeNoise(Bounded(-1, 1, (width,)), sigma_min=0.1, sigma_max=0.2)

    def sigmas(is_init):
        return noise(step(60, action=torch.zeros(width), is_init=is_init))["action"].std(-1)

    first, second = sigmas(False), sigmas(torch.arange(60) < 30)
    assert (first.min().item(), first.max().item()) == pytest.approx((0.1, 0.2), abs=0.01)
    assert_close(second[30:], first[30:], rtol=0.06, atol=0)
    assert (second[:30] - first[:30]).abs().mean() > 0.02


def test_epsilon_decays_and_spreads_evenly():
    greedy = EpsilonGreedy(Categorical(4, (9,)), final_epsilon=0.2, decay_steps=20_000)
    for epsilon in (1, 0.6, 0.2, 0.2):
        shares = greedy(step(10_000, action=INDEX))["action"].bincount() / 10_000
        assert shares[1:].tolist() == pytest.approx([epsilon / 4] * 3, abs=0.015)


def test_warmup_is_uniform_and_then_ends():
    warmup = RandomWarmup(BOX, steps=10_000)
    quantiles = torch.linspace(0, 1, 5)
    for _ in range(2):
        found = noise_of(warmup, step(5000)).quantile(quantiles, dim=0)
        assert_close(found, (2 * quantiles - 1)[:, None].expand(5, 2), rtol=0, atol=0.05)
    assert not noise_of(warmup, step(5000)).any()


def test_discrete_warmup_takes_every_action():
    actions = RandomWarmup(Categorical(3), steps=1)(step(50, action=INDEX))["action"]
    assert actions.unique().tolist() == [0, 1, 2]


@EVERY_MODULE
@pytest.mark.parametrize("mode", [None, *ExplorationType])
def test_only_the_exploration_type_turns_it_off(make, action, mode):
    module = make().eval()
    with set_exploration_type(mode):
        changed = (module(step(action=action))["action"] != action).any().item()
    assert changed == module.env_steps.item() == (mode in (None, ExplorationType.RANDOM))


@EVERY_MODULE
def test_state_dict_holds_everything(make, action):
    original, restored = make(), make()
    original(step(30, action=action))
    restored.load_state_dict(original.state_dict())
    runs = []
    for module in (original, restored):
        torch.manual_seed(1)
        runs.append([module(step(30, action=action))["action"] for _ in range(2)])
    assert_close(*runs, rtol=0, atol=0)


@EVERY_MODULE
def test_never_reads_the_host(make, action):
    module, inputs = make().to("meta"), step(3, action=action).to("meta")
    with StaysOnDevice():
        assert module(inputs)["action"].shape == (3, *action.shape)


@EVERY_MODULE
@pytest.mark.filterwarnings("ignore:.*compiler")
def test_a_captured_module_follows_its_counter_and_settings(make, action, no_compiler):
    module = make()
    eager = copy.deepcopy(module)
    captured = Captured(lambda inputs: module(TensorDict(inputs, [20]))["action"], name="noise")
    for call in range(7):
        inputs = step(20, action=action, is_init=torch.rand(20) < 0.5)
        with torch.random.fork_rng([]):
            expected = eager(inputs.clone())["action"]
        assert_close(captured(inputs.to_dict()), expected)
        if call == 4:
            for buffer in (*module.buffers(recurse=False), *eager.buffers(recurse=False)):
                buffer.copy_(buffer / 2)
    assert captured.enabled


def test_collection_length_does_not_change_ou_noise_in_torchrls_collector():
    def collect(steps_per_batch):
        torch.manual_seed(0)
        env = make_env("Pendulum-v1", num_envs=2, seed=0)
        still = TensorDictModule(lambda x: 0 * x[..., :1], ["observation"], ["action"])
        policy = TensorDictSequential(still, OUNoise(env.action_spec))
        batches = Collector(env, policy, frames_per_batch=2 * steps_per_batch, total_frames=20)
        return torch.cat([batch["action"] for batch in batches], dim=1)

    whole = collect(10)
    assert whole.unique().numel() == 20
    assert torch.equal(collect(1), whole)


def test_a_nested_action_key():
    key = ("arm", "torque")
    noise = GaussianNoise(Composite({key: BOX}), action_key=key)
    assert (noise(TensorDict({key: CENTER}))[key] != CENTER).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(GaussianNoise, BOX, sigma=-1), "sigma is -1"),
        (partial(GaussianNoise, BOX, sigma=float("nan")), "sigma is nan"),
        (partial(GaussianNoise, BOX, final_sigma=0.01), "both or neither"),
        (partial(GaussianNoise, BOX, decay_steps=10), "both or neither"),
        (partial(GaussianNoise, BOX, final_sigma=0.5, decay_steps=10), "from 0 to 0.1"),
        (partial(GaussianNoise, Bounded(0, torch.tensor([1, torch.inf]))), "dimension 1"),
        (partial(OUNoise, BOX, theta=2), "theta is 2"),
        (partial(EpisodeNoise, BOX, sigma_min=0.5), "sigma_min is 0.5"),
        (partial(EpsilonGreedy, OneHot(3), decay_steps=10), "needs a Categorical"),
        (partial(EpsilonGreedy, Categorical(3), decay_steps=0), "decay_steps is 0"),
        (partial(RandomWarmup, BOX, steps=-1), "steps is -1"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()

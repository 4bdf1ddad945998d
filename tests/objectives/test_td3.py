import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from modularl_td3.capture import Captured
from modularl_td3.errors import InputError
from modularl_td3.modules.normalizer import RunningNormalizer
from modularl_td3.objectives.categorical import CategoricalTD3Loss
from modularl_td3.objectives.soft_update import SoftUpdate
from modularl_td3.objectives.td3 import TD3Loss
from tests.device_check import StaysOnDevice
from tests.objectives.parts import Constant, make_loss, outcomes, same_noise, with_targets
from tests.reference_td3 import (
    HIGH,
    LOW,
    Actor,
    Critic,
    ReferenceTD3,
    make_batch,
    make_networks,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*compiler")


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("deactivate_vmap", [False, True])
def test_losses_and_gradients_match_the_reference(count, deactivate_vmap):
    actor, critics = make_networks(count)
    reference = ReferenceTD3(actor, critics, sigma=0.7)
    loss = make_loss(critics, actor, policy_noise=0.7, deactivate_vmap=deactivate_vmap)
    batch = make_batch().set("steps_to_next_obs", torch.randint(1, 4, (12, 1)))

    for ours, theirs, trained, expected in (
        (loss.actor_loss, reference.actor_loss, actor, reference.actor),
        (loss.value_loss, reference.critic_loss, nn.ModuleList(critics), reference.critics),
    ):
        loss.zero_grad()
        value, wanted = same_noise(ours, batch)[0], same_noise(theirs, batch)
        value.backward()
        assert_close(value, wanted)
        gradients = torch.autograd.grad(wanted, list(expected.parameters()))
        assert_close([p.grad for p in trained.parameters()], gradients)
        untouched = loss.critic_parameters() if trained is actor else loss.actor_parameters()
        assert all(p.grad is None for p in untouched)


@pytest.mark.parametrize("layer", [nn.Identity, nn.BatchNorm1d, RunningNormalizer])
def test_ten_updates_match_the_reference(layer):
    actor, critics = Actor(layer(16)), [Critic(layer(16)), Critic(layer(16))]
    for network in actor, *critics:  # Adam would amplify the rounding error of a zero gradient
        network.net[0].bias.requires_grad_(layer is nn.Identity)
    reference = ReferenceTD3(actor, critics, tau=0.1, lr=1e-2)
    loss = make_loss(critics, actor)
    targets = SoftUpdate(loss, tau=0.1)
    actor_adam = torch.optim.Adam(loss.actor_parameters(), lr=1e-2)
    critic_adam = torch.optim.Adam(loss.critic_parameters(), lr=1e-2)

    for update in range(1, 11):
        batch = make_batch()
        same_noise(reference.update, batch)
        loss.zero_grad()
        loss.value_loss(batch)[0].backward()
        critic_adam.step()
        if update % 2 == 0:
            loss.actor_loss(batch)[0].backward()
            actor_adam.step()
            targets.step()
    reference.assert_matches(loss, atol=1e-4, rtol=1e-4)


def test_time_limits_bootstrap_from_the_smaller_critic():
    batch = outcomes([1, 1], [False, True])
    value, metadata = make_loss([Constant(12), Constant(10)], gamma=0.9).value_loss(batch)
    assert_close(metadata["target_value"], torch.tensor([10.0, 1.0]))
    assert_close(value, torch.tensor((4 + 121) / 2 + (0 + 81) / 2))
    assert_close(batch["td_error"], torch.tensor([4.0, 121.0]))


@pytest.mark.parametrize(
    ("terminated", "targets"), [(True, [2.71, 1.9, 1]), (False, [75.61, 82.9, 91])]
)
def test_n_step_rows_are_discounted_by_their_length(terminated, targets):
    batch = outcomes([2.71, 1.9, 1], [terminated] * 3, steps_to_next_obs=[[3], [2], [1]])
    _, metadata = make_loss([Constant(100)], gamma=0.9).value_loss(batch)
    assert_close(metadata["target_value"], torch.tensor(targets))


@pytest.mark.parametrize(("name", "value"), [("l2", 4.625), ("l1", 1.75), ("smooth_l1", 1.3125)])
def test_loss_functions(name, value):
    loss = make_loss([Constant(0)], loss_function=name)
    assert loss.value_loss(outcomes([0.5, 3], [True, True]))[0] == value


@pytest.mark.parametrize("kind", [TD3Loss, CategoricalTD3Loss])
@pytest.mark.parametrize("after", [torch.nan, torch.inf])
def test_what_follows_a_terminal_state_does_not_count(kind, after):
    loss, batch = normalised_loss(kind), outcomes([1.5, 0], [True, False])
    batch["next", "observation"][0] = after
    value, metadata = loss.value_loss(batch)
    value.backward()
    assert_close(metadata["target_value"][0], torch.tensor(1.5))
    assert all(weight.grad.isfinite().all() for weight in loss.critic_parameters())


def test_a_row_of_weight_zero_gives_no_gradient():
    critic = Constant(0)
    batch = outcomes([1, 50], [True, True], priority_weight=[1.0, 0.0])
    make_loss([critic]).value_loss(batch)[0].backward()
    assert critic.value.grad == -2


@pytest.mark.parametrize(
    "key", [("next", "reward"), ("next", "terminated"), "priority_weight", "steps_to_next_obs"]
)
def test_columns_may_be_flat_but_never_broadcast(key):
    loss, batch = make_loss([Critic(), Critic()]), make_batch()
    batch.update(
        {"priority_weight": torch.rand(12, 1), "steps_to_next_obs": torch.full((12, 1), 2)}
    )
    expected = same_noise(loss, batch)
    assert (same_noise(loss, batch.set(key, batch[key].flatten())) == expected).all()
    with pytest.raises(ValueError, match="shape"):
        loss(batch.set(key, batch[key].expand(12, 12)))


def test_float_flags_and_double_rewards_are_accepted():
    batch = outcomes([1, 1], [False, True])
    batch["next"] = batch["next"].update(batch["next"].exclude("observation").double())
    value, metadata = make_loss([Constant(10)], gamma=0.5).value_loss(batch)
    value.backward()
    assert metadata["target_value"].tolist() == [6, 1]


@pytest.mark.parametrize(
    "key", ["observation", "action", "next", ("next", "observation"), ("next", "reward")]
)
def test_a_missing_input_is_named(key):
    with pytest.raises(InputError) as error:
        make_loss([Critic(), Critic()])(make_batch().exclude(key))
    assert repr(key) in str(error.value)


def test_a_key_that_only_the_critic_reads():
    class Privileged(Constant):
        def forward(self, secret, action):
            return self.value * secret + 0 * action[..., :1]

    critic = TensorDictModule(Privileged(2), ["secret", "action"], ["state_action_value"])
    loss = with_targets(TD3Loss(wrap(Actor(), [])[0], [critic], bounds=(LOW, HIGH), gamma=0.5))
    batch = outcomes([1], [False], secret=[[3.0]]).set(("next", "secret"), torch.tensor([[7.0]]))
    out = loss(batch)
    out["loss_qvalue"].backward()
    assert (out["target_value"], out["loss_actor"]) == (8, -6)
    assert critic.module.value.grad == 2 * (6 - 8) * 3
    assert ("next", "secret") in loss.in_keys


def test_passes_that_are_not_needed_do_not_run():
    actor, critics = make_networks()
    calls = []
    for name, network in zip("aqr", [actor, *critics], strict=True):
        network.register_forward_hook(lambda *_, name=name: calls.append(name))
    loss, batch = make_loss(critics, actor, gamma=0), make_batch().exclude(("next", "observation"))

    assert_close(loss.value_loss(batch)[1]["target_value"], batch["next", "reward"].flatten())
    loss.actor_loss(batch)
    assert "".join(calls) == "qraq"

    calls.clear()
    loss.load_state_dict(make_loss(make_networks()[1], gamma=0.5).state_dict())
    loss.value_loss(make_batch())
    assert "".join(calls) == "qraqr"


def test_a_replaced_target_noise_is_kept_within_the_bounds():
    class ActionSum(Constant):
        def forward(self, observation, action):
            return action.sum(-1, keepdim=True)

    push = TensorDictModule(lambda action: action + 100, ["action"], ["action"])
    loss = make_loss([ActionSum(0)], target_noise=push)
    assert loss.value_loss(make_batch())[1]["next_state_value"].unique() == HIGH.sum()


def test_saturated_actions_are_within_a_hundredth_of_the_half_range():
    loss, batch = make_loss([Constant(0)], nn.Identity()), make_batch(2)
    batch["observation"] = torch.tensor([[0.004, 4.97], [0.006, -2.97]])
    assert loss.actor_loss(batch)[1]["saturated_actions"] == 0.75


def test_a_pass_leaves_its_pair_alone_and_a_broadcast_objective_is_named():
    loss, batch = make_loss([Critic()]), make_batch()
    assert not torch.equal(loss.smooth_action(batch)["action"], batch["action"])
    loss.actor_objective = lambda q, pair, batch: pair["action"][:, :1] - q[0]
    with pytest.raises(InputError, match=r"losses have shape \[12, 12\]"):
        loss.actor_loss(batch)


def test_the_batch_gains_only_its_priorities():
    batch = make_batch()
    before = batch.clone()
    make_loss([Critic(), Critic()])(batch)
    assert batch.pop("td_error").shape == (12,)
    assert (batch == before).all()


def normalised_loss(kind):
    options = {"v_min": -5, "v_max": 5, "atoms": 7} if kind is CategoricalTD3Loss else {}
    critics = [Critic(RunningNormalizer(16), outputs=options.get("atoms", 1)) for _ in range(2)]
    return make_loss(critics, Actor(RunningNormalizer(16)), kind, **options)


def descend(loss, targets, batch):
    for part, weights in (
        (loss.value_loss, loss.critic_parameters()),
        (loss.actor_loss, loss.actor_parameters()),
    ):
        gradients = torch.autograd.grad(part(batch.copy())[0], weights)
        with torch.no_grad():
            torch._foreach_sub_(weights, gradients, alpha=0.01)
    targets.step()


@pytest.mark.parametrize("kind", [TD3Loss, CategoricalTD3Loss])
def test_an_update_stays_on_the_device(kind):
    loss = normalised_loss(kind).to("meta")
    batch = make_batch().set("priority_weight", torch.rand(12))
    batch = batch.set("steps_to_next_obs", torch.ones(12, 1).long()).to("meta")
    with StaysOnDevice():
        descend(loss, SoftUpdate(loss), batch)


@pytest.mark.parametrize("kind", [TD3Loss, CategoricalTD3Loss])
def test_a_captured_update_equals_the_eager_one(kind, no_compiler):
    def train(enabled):
        torch.manual_seed(0)
        loss, batch = normalised_loss(kind), make_batch()
        targets = SoftUpdate(loss, tau=0.1)
        step = Captured(lambda: descend(loss, targets, batch), name="update", enabled=enabled)
        for gamma, sigma in (0.99, 0.2), (0.5, 0.2), (0.5, 0.01):
            loss.gamma, loss.policy_noise = gamma, sigma
            step()
        assert step.enabled == enabled
        return loss.state_dict()

    assert_close(train(True), train(False))


def test_bfloat16_networks_give_a_single_precision_loss():
    loss, batch = make_loss([Critic(), Critic()]), make_batch()
    exact = same_noise(loss, batch)["loss_qvalue"]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = same_noise(loss, batch)["loss_qvalue"]
    assert_close(rounded, exact, rtol=0.05, atol=0)


def test_each_of_several_values_is_bootstrapped():
    loss = make_loss([Constant(0)], gamma=0.5)
    batch = outcomes([1, 2], [False, True], steps_to_next_obs=[[2], [1]])
    next_values = torch.tensor([[4.0, 8, 12], [4, 8, torch.nan]])
    assert loss.bootstrap(batch, next_values).tolist() == [[2, 3, 4], [2, 2, 2]]
    assert loss.bootstrap(batch, next_values[:, :2]).tolist() == [[2, 3], [2, 2]]  # K = B
    batch["next", "reward"] = torch.tensor([[1.0, 0, -1], [0, 1, 2]])
    assert loss.bootstrap(batch, next_values).tolist() == [[2, 2, 2], [0, 1, 2]]


@pytest.mark.parametrize("delay_qvalue", [False, True])
def test_a_joined_pass_normalises_both_halves_by_the_whole(delay_qvalue):
    actor, critics = Actor(), [Critic(nn.BatchNorm1d(16)) for _ in range(2)]
    plain, batch = copy.deepcopy(critics), make_batch()
    options = {"joined_pass": True, "policy_noise": 0, "delay_qvalue": delay_qvalue}
    loss = make_loss(critics, actor, **options)
    targets = loss.target_qvalue_network_params.clone()
    about = loss.value_loss(batch)[1]

    after = batch["next", "observation"]
    both = torch.cat([batch["observation"], after]), torch.cat([batch["action"], actor(after)])
    q, next_q = torch.stack([critic(*both).flatten() for critic in plain]).chunk(2, dim=1)
    assert_close((about["pred_value"], about["next_state_value"]), (q, next_q.amin(0)))
    assert_close(critics[1].state_dict(), plain[1].state_dict())  # statistics of one pass
    assert not delay_qvalue or (loss.target_qvalue_network_params == targets).all()


def test_what_follows_a_terminal_state_stays_out_of_a_joined_passs_statistics():
    loss = make_loss([Critic(nn.BatchNorm1d(16))], joined_pass=True)
    batch = outcomes([1, 0], [True, False])
    batch["next", "observation"][0] = torch.nan
    assert loss.value_loss(batch)[0].isfinite()


def test_a_call_leaves_the_loss_as_it_was():
    class Looking(TD3Loss):
        def critic_distance(self, q, target):
            assert (dict(vars(self)), list(self.qvalue_network.parameters())) == before
            return super().critic_distance(q, target)

    loss = make_loss([Critic(), Critic()], kind=Looking)
    before = dict(vars(loss)), list(loss.qvalue_network.parameters())
    loss(make_batch())
    assert vars(loss) == before[0]

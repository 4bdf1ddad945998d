import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from modularl_td3 import TD3Learner, TD3Loss
from modularl_td3.objectives.support.recurrence import unrolling
from tests.learners.test_td3 import CLOSE, is_compiled
from tests.objectives.parts import with_targets
from tests.reference_td3 import HIGH, LOW, Actor, Critic, make_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*compiler")
both_kinds = pytest.mark.parametrize("kind", [GRUModule, LSTMModule])


def memory(kind, name, **options):
    states = [f"{name}_h", f"{name}_c"][: 1 + (kind is LSTMModule)]
    out_keys = ["features", *(("next", key) for key in states)]
    return kind(3, 3, in_keys=["observation", *states], out_keys=out_keys, **options)


def slices(layer, depth=1):
    batch = make_batch(4, 5).set("is_init", torch.rand(4, 5, 1) < 0.3)
    for part in batch, batch["next"]:
        part.update({key: torch.randn(4, 5, depth, 3) for key in layer.in_keys[1:-1]})
    return batch.set(("next", "is_init"), torch.zeros(4, 5, 1, dtype=torch.bool))


@both_kinds
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bias": False}, {"python_based": True}])
@pytest.mark.parametrize("stored", [False, True])
def test_values_and_gradients_are_torchrls(kind, options, stored):
    layer = memory(kind, "state", **options)
    batch = slices(layer, options.get("num_layers", 1)).exclude("next")
    batch = batch if stored else batch.exclude("state_h", "state_c")

    def run():
        with set_recurrent_mode(True):
            result = layer(batch.clone())
        gradients = torch.autograd.grad(result["features"].square().sum(), list(layer.parameters()))
        return result["features"], result["next"][:, -1].to_dict(), gradients

    with unrolling([layer]):
        found = run()
    assert_close(found, run())


def recurrent_loss(kind):
    def critic():
        head = TensorDictModule(Critic(), ["features", "action"], ["state_action_value"])
        return TensorDictSequential(memory(kind, "critic"), head)

    head = TensorDictModule(Actor(), ["features"], ["action"])
    actor = TensorDictSequential(memory(kind, "actor"), head)
    return with_targets(TD3Loss(actor, [critic(), critic()], bounds=(LOW, HIGH), policy_noise=0))


@both_kinds
def test_nothing_of_one_episode_reaches_the_targets_of_the_next(kind):
    loss = recurrent_loss(kind)
    batch = slices(loss.actor_network[0])
    batch["is_init"] = (torch.arange(5) == 2).expand(4, 5)[..., None]
    whole, second = (loss.value_loss(part)[1] for part in (batch.clone(), batch[:, 2:].clone()))
    for name in "next_state_value", "pred_value":
        assert_close(whole[name][..., 2:], second[name])
    last = loss.value_loss(batch[:, 4:].clone())[1]["next_state_value"]
    assert not torch.allclose(whole["next_state_value"][:, 4:], last)


def test_a_pass_is_recurrent_outside_the_losses_too():
    loss = recurrent_loss(GRUModule)
    batch = slices(loss.actor_network[0])
    with set_recurrent_mode(True):
        expected = loss.actor_network(batch.clone())["action"]
    assert_close(loss.act(batch)["action"], expected)


@pytest.mark.compiles
@both_kinds
def test_recurrent_networks_compile(kind):
    loss = recurrent_loss(kind)
    eager, compiled = TD3Learner(copy.deepcopy(loss), compile=False), TD3Learner(loss)
    for _ in range(4):
        batch = slices(loss.actor_network[0])
        for learner in eager, compiled:
            learner.update(batch.clone())
    assert is_compiled(compiled)
    assert_close(compiled.state_dict(), eager.state_dict(), **CLOSE)

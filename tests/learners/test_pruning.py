import pytest
import torch

from modularl_td3 import ActorPruner, InputError
from tests.learners.test_td3 import make_buffer, make_learner


def matrices(params):
    return torch.cat([value.flatten() for value in params.values(True, True) if value.ndim == 2])


def test_the_smallest_weights_of_all_layers_go_and_biases_stay():
    learner = make_learner()
    params = learner.loss.actor_network_params
    before = matrices(params).abs()
    assert ActorPruner(learner).prune() == pytest.approx(0.1)
    assert torch.equal(matrices(params) == 0, before <= before.sort().values[7])  # 8 of 80
    assert params["module", "net", "0", "bias"].all()


@pytest.mark.parametrize("compile", [False, True])
def test_zeros_last_through_training_saving_and_loading(compile, no_compiler):
    learner, buffer = make_learner(compile=compile, actor_weight_decay=0.1), make_buffer()
    learner.learn(buffer, 2)
    for _ in range(2):
        ActorPruner(learner).prune(0.5)
        learner.learn(buffer, 4)
    pruned = matrices(learner.loss.actor_network_params) == 0
    assert pruned.float().mean() == 0.75

    loaded = make_learner(compile=compile)
    loaded.load_state_dict(learner.state_dict())
    loaded.learn(buffer, 4)
    for params in loaded.loss.actor_network_params, loaded.loss.target_actor_network_params:
        assert torch.equal(matrices(params) == 0, pruned)
    means = [
        mean.flatten() for mean in loaded._optimizers()["actor"].means.buffers() if mean.ndim == 2
    ]
    assert not torch.cat(means)[pruned].any()


def test_the_schedule_stops_at_the_final_sparsity():
    pruner = ActorPruner(make_learner(), amount=0.5, final_sparsity=0.8, start=10, every=5)
    found = []
    for count in 9, 10, 14, 15, 20, 99:
        pruner.step(count)
        found.append(pruner.sparsity)
    assert found == pytest.approx([0, 0.5, 0.5, 0.75, 0.8, 0.8])


def test_bad_input_names_its_fix():
    with pytest.raises(InputError, match="from 0 to 1"):
        ActorPruner(make_learner()).prune(50)
    with pytest.raises(InputError, match="no schedule"):
        ActorPruner(make_learner()).step()

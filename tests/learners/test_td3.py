import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from modularl_td3 import InputError, PrioritizedSampler, TD3Learner, TD3Loss
from tests.device_check import StaysOnDevice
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

CLOSE = {"atol": 2e-6, "rtol": 1e-4}


def make_learner(actor=None, critics=None, **options):
    if actor is None:
        actor, critics = make_networks()
    loss = TD3Loss(*wrap(actor, critics), bounds=(LOW, HIGH))
    return TD3Learner(loss, **{"compile": False} | options)


def is_compiled(learner):
    steps = [runner.step for runner in learner._runners.values()]
    return all(step.enabled and step.variants for step in steps)


def twins(*options):
    networks = make_networks()
    return [make_learner(*copy.deepcopy(networks), **own) for own in options]


def make_buffer(rows=64, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(rows), **options)
    buffer.extend(make_batch(rows))
    return buffer


def update_alike(*updaters, times):
    """Give each the same batches and the same noise."""
    for seed in range(times):
        batch = make_batch()
        for updater in updaters:
            torch.manual_seed(seed)
            updater.update(batch.clone())


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("policy_delay", [2, 3])
def test_ten_updates_agree_with_the_reference(compile, policy_delay, no_compiler):
    networks = make_networks()
    options = {"policy_delay": policy_delay, "lr": 1e-2, "tau": 0.1}
    reference = ReferenceTD3(*networks, **options)
    learner = make_learner(*networks, compile=compile, **options)
    update_alike(learner, reference, times=10)
    reference.assert_matches(learner.loss, **CLOSE)


@pytest.mark.compiles
def test_compiled_agrees_with_eager_in_weights_targets_and_moments():
    options = {
        "lr": lambda count: 1e-2 / (1 + count),
        "policy_delay": 3,
        "critic_max_grad_norm": 0.5,
        "actor_weight_decay": 0.1,
    }
    eager, compiled = twins(options, options | {"compile": True})
    update_alike(eager, compiled, times=10)
    assert is_compiled(compiled)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), **CLOSE)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_rates_constants_decay_and_clipping_agree_with_pytorch(kind):
    networks = make_networks()
    reference = ReferenceTD3(*networks)
    weights = list(reference.critics.parameters())
    constants = {"betas": (0.7, 0.9), "eps": 1e-3}
    reference.actor_optimizer = kind(
        reference.actor.parameters(), lr=1e-2, weight_decay=0.3, **constants
    )
    reference.critic_optimizer = kind(weights, weight_decay=0.2, **constants)

    def before_step(optimizer, *_):
        optimizer.param_groups[0]["lr"] = 0.02 / (1 + reference.updates)
        nn.utils.clip_grad_norm_(weights, 0.1)

    reference.critic_optimizer.register_step_pre_hook(before_step)
    learner = make_learner(
        *networks,
        **constants,
        actor_lr=1e-2,
        critic_lr=lambda count: 0.02 / (1 + count),
        actor_weight_decay=0.3,
        critic_weight_decay=0.2,
        critic_max_grad_norm=0.1,
        decoupled_weight_decay=kind is torch.optim.AdamW,
    )
    update_alike(learner, reference, times=6)
    reference.assert_matches(learner.loss, **CLOSE)


def test_batch_norm_reaches_the_targets_on_the_captured_path(no_compiler):
    actor, critics = Actor(nn.BatchNorm1d(16)), [Critic(nn.BatchNorm1d(16)) for _ in range(2)]
    for network in actor, *critics:  # its gradient is rounding noise, which Adam would follow
        network.net[0].bias = None
    reference = ReferenceTD3(actor, critics)
    learner = make_learner(actor, critics, compile=True)
    update_alike(learner, reference, times=4)
    reference.assert_matches(learner.loss, **CLOSE)


def test_the_delay_counts_critic_updates_across_calls_and_a_reload():
    first, second = make_learner(), make_learner()
    first.learn(make_buffer(), 3)
    second.load_state_dict(first.state_dict())
    moves = []
    for _ in range(7):
        before = second.loss.target_qvalue_network_params.clone()
        second.learn(make_buffer(), 1)
        moves.append(bool((second.loss.target_qvalue_network_params != before).any()))
    assert moves == [True, False, True, False, True, False, True]
    state = second.state_dict()["modules"]
    assert (state["critic.steps"].tolist(), state["actor.steps"].tolist()) == ([10] * 4, [5] * 4)


def test_each_update_of_one_call_has_its_own_batch_and_noise():
    actor, critics = make_networks()
    learner = make_learner(actor, critics, batch_size=8, policy_delay=99, lr=0)
    batches, noises = [], []
    update = learner._update
    learner._update = lambda rows, layout: batches.append(rows["action"]) or update(rows, layout)
    learner.loss.target_noise.register_forward_hook(
        lambda _, inputs, result: noises.append(result["action"].clone())
    )
    learner.learn(make_buffer(), 4)
    learner.learn(make_buffer(rows=1), 4)  # one row, so that only the noise differs
    assert len(torch.stack(batches[:4]).unique(dim=0)) == 4
    assert len(torch.stack(noises[4:]).unique(dim=0)) == 4


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("transformed", [False, True])
def test_a_prioritised_buffer_gets_the_absolute_errors(compile, transformed, no_compiler):
    actor, critics = make_networks()
    for critic in critics:
        nn.init.zeros_(critic.net[-1].weight), nn.init.zeros_(critic.net[-1].bias)
    learner = make_learner(actor, critics, lr=0, compile=compile)
    sampler = PrioritizedSampler(2, alpha=1, beta=0.4)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(2), sampler=sampler)
    if transformed:
        buffer.append_transform(lambda batch: batch)
    buffer.extend(make_batch(2).set(("next", "reward"), torch.tensor([[-1.0], [3.0]])))
    learner.learn(buffer, 2)  # Q is 0, so δ is the reward
    assert buffer.sample(4000)["index"].float().mean() == pytest.approx(0.75, abs=0.03)


def test_any_other_sampler_is_asked_for_each_batch():
    learner, rows = make_learner(batch_size=4), []
    update = learner._update
    learner._update = lambda batch, layout: rows.append(batch["action"]) or update(batch, layout)
    learner.learn(make_buffer(16, sampler=SamplerWithoutReplacement()), 4)
    assert len(torch.cat(rows).unique(dim=0)) == 16


def test_a_state_loaded_after_capture_is_the_one_that_learns(no_compiler):
    source, captured = make_learner(), make_learner(compile=True)
    update_alike(source, captured, times=3)
    captured.load_state_dict(source.state_dict())
    update_alike(source, captured, times=3)
    torch.testing.assert_close(captured.state_dict(), source.state_dict(), **CLOSE)


def test_the_update_stays_on_the_device():
    learner = make_learner(critic_max_grad_norm=1, lr=lambda count: 1e-3)
    learner._modules.to("meta")
    batch = make_batch().to("meta")
    with StaysOnDevice():
        metrics = [learner.update(batch) for _ in range(2)]
    assert metrics[1]["loss_actor"].is_meta


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: make_learner(policy_delay=0), "policy_delay is 0"),
        (lambda: make_learner(lr=-1), "learning rate is -1"),
        (lambda: TD3Learner(nn.Linear(1, 1)), "Import TD3Loss"),
        (lambda: make_learner(betas=(0.9, 1)), "betas is"),
        (lambda: make_learner(eps=-1), "eps is -1"),
        (lambda: make_learner().update(TensorDict()), "batch_size"),
        (lambda: make_learner().learn(TensorDictReplayBuffer(), 1), "is empty"),
        (lambda: make_learner().load_state_dict({"format_version": 99}), "Upgrade"),
    ],
)
def test_bad_input_names_its_fix(action, message):
    with pytest.raises(InputError, match=message):
        action()


@pytest.mark.cuda
def test_cuda_graphs_agree_with_the_cpu():
    on_cpu, on_gpu = twins({"lr": 1e-3}, {"lr": 1e-3, "compile": True})
    on_gpu._modules.to("cuda")
    on_cpu.loss.policy_noise = on_gpu.loss.policy_noise = 0  # the two generators differ
    update_alike(on_cpu, on_gpu, times=10)
    ours, expected = on_gpu.state_dict(), on_cpu.state_dict()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3, check_device=False)

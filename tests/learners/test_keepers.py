import pytest
import torch
from tensordict import TensorDict
from torch import nn

from modularl_td3 import AveragedPolicy, InputError, PolicyCheckpoints, load_policy, train


def actor_with(bias, actor=None):
    actor = actor or nn.Linear(1, 1)
    nn.init.constant_(actor.bias, bias)
    return actor


def test_the_average_is_the_same_however_the_updates_are_grouped():
    for groups in [3], [1, 0, 2]:
        average = AveragedPolicy(actor := actor_with(8), updates=2)
        assert average.policy is actor
        average.learned(100)
        actor_with(16, actor)
        for updates in groups:
            average.learned(updates)
        assert average.policy.bias.item() == 15  # 16 - 8 / 2³


def test_an_early_average_spans_a_tenth_of_the_updates():
    average = AveragedPolicy(actor := actor_with(1), updates=1000)
    average.learned(39)
    actor_with(5, actor)
    average.learned(1)
    assert average.policy.bias.item() == 2  # 1 + (5 - 1) / 4


def test_a_pruned_weight_is_zero_in_the_average():
    average = AveragedPolicy(actor := actor_with(1), updates=1000)
    average.learned(10_000)
    actor_with(0, actor)
    average.learned(1)
    assert average.policy.bias.item() == 0


def test_an_infinite_buffer_stays_as_it_is_and_a_finite_one_is_averaged():
    actor = actor_with(1)
    actor.register_buffer("limits", torch.tensor([-torch.inf, 2, torch.inf]))
    average = AveragedPolicy(actor, updates=2)
    average.learned(100)
    actor.limits[1:] = 4
    average.learned(1)
    assert average.policy.limits.tolist() == [-torch.inf, 3, 4]


def steps(*envs):
    """Each env is a string of steps, such as "[1 2 3]" for a whole episode with those rewards."""
    rows = [env.split() for env in envs]

    def column(read):
        return torch.tensor([[[read(step)] for step in row] for row in rows])

    after = {
        "reward": column(lambda step: float(step.strip("[]"))),
        "done": column(lambda step: step.endswith("]")),
    }
    starts = column(lambda step: step.startswith("["))
    return TensorDict(is_init=starts, next=after, batch_size=starts.shape[:2])


def test_updates_wait_for_a_whole_episode_and_only_a_better_actor_is_kept():
    keeper = PolicyCheckpoints(actor := actor_with(1))
    assert keeper.release(steps("90 90] [1"), 3) == 0  # it did not start the first
    assert keeper.release(steps("2] [50"), 5) == 5
    assert keeper.record == 3
    actor_with(2, actor)
    assert keeper.release(steps("50] [1 1]"), 8) == 3  # nor this one
    assert (keeper.record, keeper.policy.bias.item()) == (3, 1)
    assert keeper.release(steps("[4]"), 9) == 1
    assert (keeper.record, keeper.policy.bias.item()) == (4, 2)


def test_one_envs_steps_need_no_env_dimension_but_must_say_where_episodes_start():
    keeper = PolicyCheckpoints(actor_with(1))
    assert (keeper.release(steps("[1 2]")[0], 2), keeper.record) == (2, 3)
    with pytest.raises(InputError, match="have no 'is_init'"):
        keeper.release(steps("[1 2]").exclude("is_init"), 4)


@pytest.mark.parametrize(("first", "lowered"), [(10, 9), (-10, -11)])
def test_later_the_worst_of_several_episodes_must_beat_a_lowered_record(first, lowered):
    keeper = PolicyCheckpoints(actor_with(1), episodes=3, start=2)
    assert keeper.release(steps(f"[{first}]", "[0"), 2) == 2
    assert keeper.record == pytest.approx(lowered)
    assert keeper.release(steps("[20]", "[-30]"), 4) == 2  # one bad episode ends the judging
    assert keeper.release(steps("[20]", "[12]"), 6) == 0
    resumed = PolicyCheckpoints(actor_with(7), episodes=3, start=2)
    resumed.load_state_dict(keeper.state_dict())
    assert resumed.policy.bias.item() == 1
    assert resumed.release(steps("[15]", "[0"), 8) == 4
    assert (resumed.record, resumed.policy.bias.item()) == (12, 7)


def test_a_run_evaluates_and_saves_the_average(tmp_path):
    small = {"hidden_sizes": (8,), "batch_size": 8, "warmup_steps": 0, "frames_per_batch": 1}
    biases = []

    def note(run):
        biases.append(run.learner.loss.actor_network.module.mlp.output.bias.item())

    options = {"eval_every": 0, "compile": False, "out": tmp_path / "run", "callback": note}
    run = train("Pendulum-v1", steps=30, average_updates=2, **small, **options)
    expected = biases[0]
    for updates, bias in enumerate(biases, 1):
        expected += (bias - expected) / max(1, min(2, updates / 10))
    assert abs(expected - biases[-1]) > 1e-4
    for policy in run.policy, load_policy(run.path):
        assert list(policy.parameters())[-1].item() == pytest.approx(expected, abs=1e-6)

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tensordict import TensorDict
from torchrl.record import CSVLogger

from modularl_td3 import InputError, RunError, load_policy, make_env, resume, train
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.training import evaluation
from tests.recipes.runs import CASES, TINY, TINY_REPLAY, Walk, assert_same_run


@pytest.fixture
def run_tiny(tmp_path):
    def run(env="Pendulum-v1", out="run", **settings):
        return train(env, out=tmp_path / out, **TINY_REPLAY | {"steps": 60} | settings)

    return run


def test_the_seed_alone_decides_the_run(run_tiny):
    first, other = run_tiny(out="first"), run_tiny(out="other", seed=1)
    assert_same_run(run_tiny(out="again").path, first.path)
    assert (first.replay_buffer[:]["action"] != other.replay_buffer[:]["action"]).all()


def test_evaluations_and_checkpoints_do_not_change_what_is_learned(run_tiny):
    plain = run_tiny(out="plain").learner.state_dict()
    busy = run_tiny(eval_every=20, eval_episodes=1, checkpoint_every=20).learner.state_dict()
    torch.testing.assert_close(busy, plain, atol=0, rtol=0)


@pytest.mark.parametrize("num_envs", [1, 3, 128])
def test_ten_critic_updates_bring_five_actor_updates(num_envs, run_tiny):
    settings = {"frames_per_batch": num_envs, "buffer_size": 1000, "updates_per_step": 1 / num_envs}
    run = run_tiny(num_envs=num_envs, steps=10 * num_envs, warmup_steps=0, **settings)
    state = run.learner.state_dict()["modules"]
    assert (state["critic.steps"].unique(), state["actor.steps"].unique()) == (10, 5)


def test_the_metrics_hold_returns_losses_values_and_speed(run_tiny):
    run = run_tiny(lambda: Walk(length=7), eval_every=40, eval_episodes=2, eval_envs=2)
    metrics = read_metrics(run.path / "metrics.csv")
    assert metrics["step"].tolist() == [20, 40, 60]
    assert metrics["updates"].tolist() == [0, 3, 6]
    assert metrics["episodes"].tolist() == [2, 5, 8]
    assert metrics["episode_return"].tolist() == [7, 7, 7]
    np.testing.assert_equal(metrics["eval_return"], [math.nan, 7, 7])
    for name in "loss_qvalue", "loss_actor", "q_value", "saturated_actions", "steps_per_second":
        assert np.isfinite(metrics[name][1:]).all()
    assert run.evaluate(3).tolist() == [7, 7, 7]


def test_the_best_policy_is_that_of_the_best_evaluation(run_tiny):
    run = run_tiny(steps=100, eval_every=20, eval_episodes=1, lr=0.1)
    metrics = read_metrics(run.path / "metrics.csv")
    about, _ = read_policy(run.path / "best-policy.td3")
    assert about["step"] == metrics["step"][metrics["eval_return"].argmax()]


@pytest.mark.parametrize("recipe", CASES)
def test_the_saved_policy_acts_as_the_runs(recipe, tmp_path):
    run = train(**CASES[recipe], recipe=recipe, steps=100, out=tmp_path)
    envs = [make_env(CASES[recipe]["env"], seed=0) for _ in range(2)]
    saved, live = envs[0].rollout(5, load_policy(tmp_path)), envs[1].rollout(5, run.policy)
    assert torch.equal(saved["action"], live["action"])


def test_stored_actions_are_the_executed_ones_and_within_the_bounds(run_tiny):
    executed = []

    def env():
        record = lambda action: executed.append(action.item()) or action  # noqa: E731
        return gym.wrappers.TransformAction(Walk(), record, Box(0, 3, (1,)))

    stored = run_tiny(env, exploration_noise=10).replay_buffer[:]["action"].flatten().tolist()
    assert stored == executed
    assert (min(stored), max(stored)) == (0, 3)


def test_a_dict_observation_trains_with_a_history(run_tiny):
    def env():
        space = Dict(a=Box(0, 99, (1,)), b=Dict(c=Box(0, 99, (1,))))
        return gym.wrappers.TransformObservation(Walk(), lambda x: {"a": x, "b": {"c": x}}, space)

    rows = run_tiny(env, history=2, normalize=True).replay_buffer[:]
    assert rows["next", "history"][5].tolist() == [[5, 5, 1], [6, 6, 1]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("source", ["reward", "observation"])
def test_a_bad_number_stops_the_run_and_earlier_steps_are_kept(source, value, run_tiny, tmp_path):
    with pytest.raises(RunError, match=f"At step 500, the environment's '?{source}"):
        run_tiny(lambda: Walk(lambda: {source: value}, at=500), steps=600, checkpoint_every=100)
    assert Checkpoints(tmp_path / "run" / "checkpoints").load()["step"] == 499
    assert all(weight.isfinite().all() for weight in load_policy(tmp_path / "run").parameters())

    with pytest.warns(UserWarning, match="cannot be restored"):
        rows = resume(tmp_path / "run", env=Walk, steps=510).replay_buffer[:]
    seen = rows["next", "observation"].flatten().tolist()  # replay holds the last 100
    assert sorted(seen) == [*range(1, 12), *range(411, 500)]
    assert rows["next", "reward"].eq(1).all()


def test_ppo_names_a_bad_observation_too(tmp_path):
    def env():
        walk = Walk(lambda: {"observation": math.nan}, at=5)
        return gym.wrappers.TransformAction(walk, float, gym.spaces.Discrete(2))

    with pytest.raises(RunError, match="At step 5, the environment's 'observation'"):
        train(env, recipe="ppo-transformer", steps=20, out=tmp_path, **TINY)


def test_an_endless_evaluation_is_announced_and_loses_nothing(run_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "LONG_EPISODE", 5)
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 9)
    with pytest.warns(UserWarning, match="passed 5"), pytest.raises(RunError, match="eval_every"):
        run_tiny(Walk, eval_every=40, eval_envs=1)
    assert Checkpoints(tmp_path / "run" / "checkpoints").steps()[-1] == 40


def test_a_seed_fixes_the_evaluation_of_an_env_that_uses_numpys_generator(run_tiny):
    run = run_tiny(lambda: Walk(lambda: {"reward": np.random.rand(1)}, at=1, length=1))
    first, again, other = (run.evaluate(2, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_runs_with_neighbouring_seeds_share_no_episode(run_tiny):
    runs = [run_tiny(out=str(s), seed=s, num_envs=4, backend="gymnasium") for s in (0, 1)]
    assert len(torch.cat([run.replay_buffer[:4]["observation"] for run in runs]).unique(dim=0)) == 8


def test_an_observation_is_used_whatever_its_name(run_tiny):
    def env():
        space = Dict(step_count=Box(0, 99, (1,)))
        return gym.wrappers.TransformObservation(Walk(), lambda x: {"step_count": x}, space)

    assert run_tiny(env).policy.in_keys == ["step_count"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warmup_steps": 60}, "Nothing will be learned: warmup_steps"),
        ({"updates_per_step": 0}, "Nothing will be learned: updates_per_step"),
    ],
)
def test_a_run_that_would_disappoint_warns(settings, message, run_tiny):
    with pytest.warns(UserWarning, match=message):
        run_tiny(**settings)


def test_a_loss_that_overflows_is_named(run_tiny):
    with pytest.raises(RunError, match="loss_qvalue is NaN or infinite"):
        run_tiny(lambda: Walk(lambda: {"reward": 1e30}, at=1), updates_per_step=2)


def test_an_exception_in_the_env_keeps_its_traceback(run_tiny):
    with pytest.raises(ZeroDivisionError) as caught:
        run_tiny(lambda: Walk(lambda: 1 / 0, at=30))
    assert caught.traceback[-2].name == "step"


def test_returns_beyond_the_support_are_reported(run_tiny):
    with pytest.warns(UserWarning, match="Widen v_min and v_max"):
        run_tiny(recipe="fast-td3", num_envs=1, v_min=-1, v_max=1)


def test_given_transitions_are_stored_first_and_kept_with_the_run(run_tiny, tmp_path):
    transitions = make_env("Pendulum-v1", seed=0).rollout(9).reshape(-1)
    run = run_tiny(prefill=transitions)
    assert torch.equal(run.replay_buffer[:9]["action"], transitions["action"])
    assert len(resume(run.path, steps=80).replay_buffer) == 89
    assert_same_run(run_tiny(out="file", steps=80, prefill=run.path / "prefill.pt").path, run.path)


def test_a_torchrl_logger_gets_the_metrics(run_tiny, tmp_path):
    run_tiny(logger=CSVLogger("mine", tmp_path))
    assert next(tmp_path.glob("mine/**/updates.csv")).read_text().split()[-1].startswith("60,6")


class OldGym(Walk):
    def reset(self, **options):
        return super().reset()[0]


def huge_env():
    space = Box(0, 1, (1000, 1000))  # a million such rows take 8 TB
    return gym.wrappers.TransformObservation(Walk(), lambda _: space.low, space)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Pendulom-v1"}, "Pendulum-v1"),
        ({"env": "CartPole-v1"}, "Use --recipe dqn"),
        ({"recipe": "dqn"}, "Use --recipe td3"),
        ({"device": "cuda:9"}, "CUDA GPUs here"),
        ({"env": "tests.recipes.runs:Walk"}, r"Write 'tests.recipes.runs:Walk\(\)'"),
        ({"env": itertools.repeat(Walk()).__next__, "num_envs": 2}, "same environment twice"),
        ({"env": lambda: gym.wrappers.NormalizeObservation(Walk())}, "use normalize=True"),
        ({"env": OldGym}, "does not follow Gymnasium's API"),
        ({"bf16": True}, "bf16 is for CUDA"),
        ({"env": huge_env, "buffer_size": 1_000_000}, r"needs [\d,]+ bytes.* free"),
        ({"prefill": TensorDict(observation=torch.zeros(5, 2), batch_size=[5])}, "under 'next'"),
    ],
)
def test_what_cannot_run_is_refused_before_a_folder_is_made(settings, message, run_tiny, tmp_path):
    with pytest.raises(InputError, match=message):
        run_tiny(**settings)
    assert not any(tmp_path.iterdir())


def test_a_run_is_neither_overwritten_nor_written_twice(run_tiny):
    def intrude(run):
        with pytest.raises(InputError, match="Another process"):
            resume(run.path)

    run_tiny(callback=intrude)
    with pytest.raises(InputError, match="already holds a run"):
        run_tiny()


@pytest.mark.parametrize(
    ("spoil", "settings"),
    [
        (lambda env, count: setattr(env, "observation_space", gym.spaces.Text(3)), {}),
        (lambda env, count: setattr(env, "action_space", gym.spaces.Box(0, count, (1,))), {}),
        (lambda env, count: None, {"recipe": "dqn"}),
        (lambda env, count: None, {"actor": lambda _: None}),
        (lambda env, count: 1 / (count - 3), {}),
    ],
)
def test_a_run_that_is_refused_closes_the_envs_that_it_opened(spoil, settings, run_tiny):
    opened = []

    class Counted(Walk):
        def __init__(self):
            super().__init__()
            spoil(self, len(opened) + 1)
            opened.append(self)

        def close(self):
            opened.remove(self)

    with pytest.raises((InputError, ZeroDivisionError)):
        run_tiny(env=Counted, num_envs=3, **settings)
    assert not opened

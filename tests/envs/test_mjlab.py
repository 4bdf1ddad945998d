"""Against mjlab itself, on the CPU. It pins its own MuJoCo, so no extra installs it."""

import pytest
import torch
from tensordict.nn import TensorDictModule

from modularl_td3 import DeviceCollector, InputError, make_env, resume, train

pytest.importorskip("mjlab")
pytestmark = pytest.mark.warp


def cart_pole(num_envs, device, auto_reset=False):
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.auto_reset, cfg.episode_length_s = num_envs, auto_reset, 0.25  # 5 steps
    return ManagerBasedRlEnv(cfg, device=device)


def pushed(**options):
    env = make_env(cart_pole, num_envs=2, seed=0, **options)
    policy = TensorDictModule(lambda seen: torch.ones(2, 1), ["actor"], ["action"])
    return DeviceCollector(env, policy, frames_per_batch=12, compile=False).next()


def test_final_observations_are_those_of_an_episode_that_goes_on():
    simulator = cart_pole(2, "cpu")
    simulator.cfg.episode_length_s = 10
    simulator.reset(seed=0)
    expected = [simulator.step(torch.ones(2, 1))[0]["critic"].clone() for _ in range(5)]
    batch = pushed()
    assert batch["next", "truncated"][0].flatten().tolist() == [0, 0, 0, 0, 1, 0]
    torch.testing.assert_close(batch["next", "critic"][:, :5], torch.stack(expected, dim=1))
    assert not batch["critic"][:, 5].allclose(expected[-1], atol=0.1)

    dropping = pushed(env_kwargs={"auto_reset": True}, drop_time_outs=True)
    assert dropping["next", "critic"][:, 4].isnan().all()
    torch.testing.assert_close(dropping["critic"], batch["critic"])


def test_its_own_resets_are_refused():
    with pytest.raises(InputError, match="auto_reset = False"):
        pushed(env_kwargs={"auto_reset": True})


@pytest.mark.parametrize("drops", [False, True])
def test_it_trains_evaluates_and_resumes(tmp_path, drops):
    given = {"env_kwargs": {"auto_reset": drops}, "drop_time_outs": drops, "action_limit": 1}
    small = {"warmup_steps": 20, "batch_size": 8, "hidden_sizes": (8,), "compile": False}
    train(cart_pole, out=tmp_path, steps=40, num_envs=2, eval_every=40, **given, **small)
    with pytest.warns(UserWarning, match="cannot be restored"):
        run = resume(tmp_path, steps=100, env=cart_pole)
    assert run.learner.critic_updates == 80 and run.policy.in_keys == ["actor"]
    assert run.replay_buffer[:]["next", "critic"].isfinite().all()
    assert (run.evaluate(2) > 0).all()

import gymnasium as gym

from modularl_td3.internals.gymnasium import elapsed_steps, set_elapsed_steps


def test_a_time_limit_counts_on_from_what_is_set():
    env = gym.make("CartPole-v1", max_episode_steps=5)
    env.reset(seed=0)
    set_elapsed_steps(env, 3)
    assert [env.step(0)[3] for _ in range(2)] == [False, True]
    assert elapsed_steps(env) == 5

from tensordict.nn import TensorDictSequential

from modularl_td3 import Architecture, GaussianNoise, HistoryWindow
from modularl_td3 import make_actor, make_critic, make_env

env = make_env("PendulumNoVel-v1", num_envs=4)
architecture = Architecture.from_env(env, hidden_sizes=(64, 64), history=4)
actor, critic = make_actor(architecture), make_critic(architecture)
window = HistoryWindow(architecture)

policy = TensorDictSequential(window, actor, GaussianNoise(env.action_spec))
batch = window.add_next(env.rollout(10, policy))
print(critic(batch)["state_action_value"].shape)  # [4, 10, 1]

noise = GaussianNoise(env.action_spec, sigma=0.3, final_sigma=0.1, decay_steps=80)
env.rollout(10, TensorDictSequential(window, actor, noise))  # 4 envs, so 40 steps
print(noise.current_sigma)  # 0.2
noise.final_sigma.fill_(0.0)

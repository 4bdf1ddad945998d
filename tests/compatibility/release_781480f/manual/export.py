from modularl_td3 import load_policy, make_env

policy = load_policy("runs/pendulum")
rollout = make_env("Pendulum-v1").rollout(200, policy)

import torch

policy = torch.export.load("policy.pt2").module()
action = policy(torch.tensor([[1.0, 0.0, 0.5]]))

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("policy.onnx")
(action,) = session.run(None, {"observation": np.float32([[1.0, 0.0, 0.5]])})

import gymnasium as gym
import torch

policy = torch.export.load("history-policy.pt2").module()
env = gym.make("Pendulum-v1")
observation, _ = env.reset()
window = torch.zeros(1, 4, 3 + 1)  # history 4, 3 observed values
for _ in range(200):
    action, window = policy(torch.from_numpy(observation)[None], window)
    observation, *_ = env.step(action[0].numpy())

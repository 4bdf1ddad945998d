"""Which rollout serves an environment."""

from typing import Any

from torch import Tensor
from torchrl.envs import EnvBase

from modularl_td3 import devices
from modularl_td3.collectors.acting import Policy
from modularl_td3.collectors.rollouts.arrays import ArrayRollout
from modularl_td3.collectors.rollouts.tensors import StagedRollout, TapeRollout
from modularl_td3.collectors.rollouts.torchrl_envs import TorchRLRollout
from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.staged import StagedEnv


def make_rollout(
    env: EnvBase, policy: Policy, traj_ids: Tensor, *, usual_steps: int, compile: bool
) -> Any:
    if not isinstance(env, BatchedEnv):
        return TorchRLRollout(env, policy, traj_ids, compile)
    if isinstance(env, GymnasiumAdapter) and env.device.type == "cpu":
        return ArrayRollout(env, policy, traj_ids, compile)
    if isinstance(env, StagedEnv) and devices.is_accelerator(env.device):
        return StagedRollout(env, policy, traj_ids, compile, usual_steps)
    return TapeRollout(env, policy, traj_ids, compile, usual_steps)

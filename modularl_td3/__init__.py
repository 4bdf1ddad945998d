"""TD3 and its relatives as TorchRL components.

Each name is imported on first use, so that nobody pays for the parts they leave alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modularl_td3.collectors.device import DeviceCollector as DeviceCollector
    from modularl_td3.envs.make import make_env as make_env
    from modularl_td3.envs.tensor_env import TensorEnv as TensorEnv
    from modularl_td3.errors import InputError as InputError
    from modularl_td3.errors import RunError as RunError
    from modularl_td3.launch.runs import resume as resume
    from modularl_td3.launch.runs import train as train
    from modularl_td3.launch.sweep.api import sweep as sweep
    from modularl_td3.learners.dqn import DQNLearner as DQNLearner
    from modularl_td3.learners.keepers import AveragedPolicy as AveragedPolicy
    from modularl_td3.learners.keepers import PolicyCheckpoints as PolicyCheckpoints
    from modularl_td3.learners.keepers import PolicyKeeper as PolicyKeeper
    from modularl_td3.learners.learner import Learner as Learner
    from modularl_td3.learners.ppo import PPOLearner as PPOLearner
    from modularl_td3.learners.pruning import ActorPruner as ActorPruner
    from modularl_td3.learners.stepper import TD3Stepper as TD3Stepper
    from modularl_td3.learners.td3 import TD3Learner as TD3Learner
    from modularl_td3.modules.architecture import Architecture as Architecture
    from modularl_td3.modules.ends import ActionInput as ActionInput
    from modularl_td3.modules.ends import ActionOutput as ActionOutput
    from modularl_td3.modules.ends import ObservationInput as ObservationInput
    from modularl_td3.modules.exploration import EpisodeNoise as EpisodeNoise
    from modularl_td3.modules.exploration import EpsilonGreedy as EpsilonGreedy
    from modularl_td3.modules.exploration import GaussianNoise as GaussianNoise
    from modularl_td3.modules.exploration import OUNoise as OUNoise
    from modularl_td3.modules.gaussian import make_gaussian_actor as make_gaussian_actor
    from modularl_td3.modules.history import HistoryWindow as HistoryWindow
    from modularl_td3.modules.images import share_encoders as share_encoders
    from modularl_td3.modules.networks import make_actor as make_actor
    from modularl_td3.modules.networks import make_categorical_actor as make_categorical_actor
    from modularl_td3.modules.networks import make_critic as make_critic
    from modularl_td3.modules.networks import make_q_network as make_q_network
    from modularl_td3.modules.networks import make_value_network as make_value_network
    from modularl_td3.modules.shifts import RandomShift as RandomShift
    from modularl_td3.modules.td7 import make_td7_actor as make_td7_actor
    from modularl_td3.modules.td7 import make_td7_critic as make_td7_critic
    from modularl_td3.modules.td7 import make_td7_encoder as make_td7_encoder
    from modularl_td3.objectives.categorical import CategoricalTD3Loss as CategoricalTD3Loss
    from modularl_td3.objectives.modern import ModernTD3Loss as ModernTD3Loss
    from modularl_td3.objectives.noise import TargetNoise as TargetNoise
    from modularl_td3.objectives.phase import Phase as Phase
    from modularl_td3.objectives.soft_update import SoftUpdate as SoftUpdate
    from modularl_td3.objectives.td3 import TD3Loss as TD3Loss
    from modularl_td3.objectives.td3_bc import TD3BCLoss as TD3BCLoss
    from modularl_td3.objectives.td7 import TD7Loss as TD7Loss
    from modularl_td3.policies.loading import load_policy as load_policy
    from modularl_td3.recipes.actor_critic import ActorCriticRecipe as ActorCriticRecipe
    from modularl_td3.recipes.base import Recipe as Recipe
    from modularl_td3.recipes.base import Unused as Unused
    from modularl_td3.recipes.ddpg import DDPGRecipe as DDPGRecipe
    from modularl_td3.recipes.dqn import DQNRecipe as DQNRecipe
    from modularl_td3.recipes.fast_td3 import FastTD3Recipe as FastTD3Recipe
    from modularl_td3.recipes.off_policy import OffPolicyRecipe as OffPolicyRecipe
    from modularl_td3.recipes.ppo import PPORecipe as PPORecipe
    from modularl_td3.recipes.td3 import TD3Recipe as TD3Recipe
    from modularl_td3.recipes.td3_bc import TD3BCRecipe as TD3BCRecipe
    from modularl_td3.recipes.td3_modern import TD3ModernRecipe as TD3ModernRecipe
    from modularl_td3.recipes.td7 import TD7Recipe as TD7Recipe
    from modularl_td3.replay.hindsight import Hindsight as Hindsight
    from modularl_td3.replay.logged.loading import load_transitions as load_transitions
    from modularl_td3.replay.nstep import NStep as NStep
    from modularl_td3.replay.prioritized import PrioritizedSampler as PrioritizedSampler
    from modularl_td3.replay.ring import RecentMemory as RecentMemory
    from modularl_td3.replay.schedule import UpdateSchedule as UpdateSchedule
    from modularl_td3.replay.success import SuccessMemory as SuccessMemory
    from modularl_td3.settings.declaration import setting as setting
    from modularl_td3.training.run import Run as Run

_HOMES = {
    "ActionInput": "modules.ends",
    "ActionOutput": "modules.ends",
    "ActorCriticRecipe": "recipes.actor_critic",
    "ActorPruner": "learners.pruning",
    "Architecture": "modules.architecture",
    "AveragedPolicy": "learners.keepers",
    "CategoricalTD3Loss": "objectives.categorical",
    "DDPGRecipe": "recipes.ddpg",
    "DQNLearner": "learners.dqn",
    "DQNRecipe": "recipes.dqn",
    "DeviceCollector": "collectors.device",
    "EpisodeNoise": "modules.exploration",
    "EpsilonGreedy": "modules.exploration",
    "FastTD3Recipe": "recipes.fast_td3",
    "GaussianNoise": "modules.exploration",
    "Hindsight": "replay.hindsight",
    "HistoryWindow": "modules.history",
    "InputError": "errors",
    "Learner": "learners.learner",
    "ModernTD3Loss": "objectives.modern",
    "NStep": "replay.nstep",
    "OUNoise": "modules.exploration",
    "ObservationInput": "modules.ends",
    "OffPolicyRecipe": "recipes.off_policy",
    "PPOLearner": "learners.ppo",
    "PPORecipe": "recipes.ppo",
    "Phase": "objectives.phase",
    "PolicyCheckpoints": "learners.keepers",
    "PolicyKeeper": "learners.keepers",
    "PrioritizedSampler": "replay.prioritized",
    "RandomShift": "modules.shifts",
    "RecentMemory": "replay.ring",
    "Recipe": "recipes.base",
    "Run": "training.run",
    "RunError": "errors",
    "SoftUpdate": "objectives.soft_update",
    "SuccessMemory": "replay.success",
    "TD3BCLoss": "objectives.td3_bc",
    "TD3BCRecipe": "recipes.td3_bc",
    "TD3Learner": "learners.td3",
    "TD3Loss": "objectives.td3",
    "TD3ModernRecipe": "recipes.td3_modern",
    "TD3Recipe": "recipes.td3",
    "TD3Stepper": "learners.stepper",
    "TD7Loss": "objectives.td7",
    "TD7Recipe": "recipes.td7",
    "TargetNoise": "objectives.noise",
    "TensorEnv": "envs.tensor_env",
    "Unused": "recipes.base",
    "UpdateSchedule": "replay.schedule",
    "load_policy": "policies.loading",
    "load_transitions": "replay.logged.loading",
    "make_actor": "modules.networks",
    "make_categorical_actor": "modules.networks",
    "make_critic": "modules.networks",
    "make_env": "envs.make",
    "make_gaussian_actor": "modules.gaussian",
    "make_q_network": "modules.networks",
    "make_td7_actor": "modules.td7",
    "make_td7_critic": "modules.td7",
    "make_td7_encoder": "modules.td7",
    "make_value_network": "modules.networks",
    "resume": "launch.runs",
    "setting": "settings.declaration",
    "share_encoders": "modules.images",
    "sweep": "launch.sweep.api",
    "train": "launch.runs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__]

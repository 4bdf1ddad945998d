"""Whether a registered task is still the one that a batched task of ours is a version of."""

from modularl_td3.envs.arguments import RegisteredTask

LIMIT = "max_episode_steps"
CLASSIC, MUJOCO = "gymnasium.envs.classic_control", "gymnasium.envs.mujoco"
ORIGINALS = {
    "CartPole-v1": f"{CLASSIC}.cartpole:CartPoleEnv",
    "CartPoleNoVel-v1": f"{__package__}.no_velocity:cart_pole",
    "MountainCarContinuous-v0": f"{CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv",
    "Pendulum-v1": f"{CLASSIC}.pendulum:PendulumEnv",
    "PendulumNoVel-v1": f"{__package__}.no_velocity:pendulum",
    "HalfCheetah-v5": f"{MUJOCO}.half_cheetah_v5:HalfCheetahEnv",
    "Hopper-v5": f"{MUJOCO}.hopper_v5:HopperEnv",
    "Walker2d-v5": f"{MUJOCO}.walker2d_v5:Walker2dEnv",
    "Ant-v5": f"{MUJOCO}.ant_v5:AntEnv",
    "Humanoid-v5": f"{MUJOCO}.humanoid_v5:HumanoidEnv",
    "InvertedPendulum-v5": f"{MUJOCO}.inverted_pendulum_v5:InvertedPendulumEnv",
}


def differences(task: RegisteredTask) -> str:
    """Name whatever sets the task apart from the original, other than a time limit."""
    spec = task.spec
    if given := [key for key, value in task.arguments.items() if key != LIMIT or value == -1]:
        return f"{', '.join(given)} from env_kwargs"
    registered = [*spec.kwargs, *(wrapper.name for wrapper in spec.additional_wrappers)]
    if spec.entry_point != ORIGINALS[spec.id]:
        registered.append("the entry point")
    if not (task.arguments.get(LIMIT) or spec.max_episode_steps):
        registered.append("the lack of a time limit")
    return f"{', '.join(registered)} from its registration" if registered else ""

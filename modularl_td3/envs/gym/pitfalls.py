"""What kind of environment lies under the adapters, and whether a policy could do without it."""

import copy
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
from gymnasium import Env, ObservationWrapper, RewardWrapper, Wrapper, wrappers
from gymnasium.vector import AsyncVectorEnv
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv, VecNorm, VecNormV2

from modularl_td3.envs.staged import StagedEnv
from modularl_td3.envs.tensor_env import TensorEnv
from modularl_td3.errors import InputError
from modularl_td3.generators import generators_kept, seed_everything
from modularl_td3.internals.torchrl import serial_members, wrapped_env
from modularl_td3.settings.fingerprints import fingerprint

NORMALISERS = (
    *(wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    *(wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
    *(VecNorm, VecNormV2),
)
NORMALISER_NAMES = re.compile(rf"\b({'|'.join(kind.__name__ for kind in NORMALISERS)})\b")


def is_simulation(env: EnvBase) -> bool:
    """Whether it is known to be no client of something real: Gymnasium's task, or a tensor env."""
    *_, core = _layers(env)
    return isinstance(core, TensorEnv | StagedEnv) or type(core).__module__.startswith(
        "gymnasium.envs."
    )


def statistics_fault(env: EnvBase) -> str | None:
    """Name a wrapper whose output depends on earlier episodes."""
    if (name := next(_normalisers(env), None)) is None:
        return None
    return (
        f"{name} keeps statistics, which would neither be saved with the policy nor reach its "
        "evaluation. Remove it: use normalize=True for observations, and for rewards td3-modern "
        "or a fixed scale."
    )


def require_new_instances(adapter: Any, build: Callable[[], Any]) -> None:
    """Or an evaluation would step the environment that is being trained on."""
    other = build()
    core = getattr(other.unwrapped, "envs", [other])[0].unwrapped  # of a SyncVectorEnv too
    if any(layer is core or layer is other.unwrapped for layer in _layers(adapter)):
        raise InputError(
            "the env function returned the same environment twice, but evaluation needs its own. "
            "Build a new one per call, or set eval_envs to 0."
        )
    other.close()


def _normalisers(env: EnvBase) -> Iterator[str]:
    for layer in _layers(env):
        if isinstance(layer, NORMALISERS):
            if getattr(layer, "update_running_mean", True) and not getattr(layer, "frozen", False):
                yield type(layer).__name__
        elif isinstance(layer, ObservationWrapper | RewardWrapper) and _remembers(layer):
            yield type(layer).__name__
        elif isinstance(layer, ParallelEnv):  # other processes show only a description
            yield from NORMALISER_NAMES.findall(repr(layer))
        elif isinstance(layer, AsyncVectorEnv):
            yield from NORMALISER_NAMES.findall(layer.call("__str__")[0])


def _remembers(wrapper: Wrapper) -> bool:
    """Whether copies of it answer one made-up episode differently after different ones."""
    try:
        state = cloudpickle.dumps({k: v for k, v in vars(wrapper).items() if k != "env"})

        def answers(earlier: int) -> str:
            seed_everything(0)
            twin = object.__new__(type(wrapper))
            vars(twin).update(pickle.loads(state), env=_Scripted(wrapper.env))
            for seed in earlier, 0:
                twin.reset(seed=seed)
                steps = [twin.step(twin.env.action_space.sample())[:2] for _ in range(4)]
            return fingerprint(steps)

        with generators_kept():
            first, again, other = map(answers, (1, 1, 2))
    except Exception:  # it needs its real environment, or holds a device
        return False
    return first == again != other


class _Scripted(Env):
    """Gives random observations and rewards of another env's spaces, by the episode's seed."""

    def __init__(self, like: Env) -> None:
        self.observation_space = copy.deepcopy(like.observation_space)
        self.action_space = copy.deepcopy(like.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.action_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.observation_space.sample(), self.np_random.normal(), False, False, {}


def _layers(env: Any) -> Iterator[Any]:
    """Walk through adapters, wrappers and transforms, and into the first of several members."""
    yield env
    if isinstance(env, Env) and not isinstance(env, Wrapper):  # what a task holds is its own affair
        return
    if isinstance(env, TransformedEnv):
        yield from env.transform.modules()
        inner = env.base_env
    elif isinstance(env, SerialEnv):
        inner = serial_members(env)[0]
    elif isinstance(members := vars(env).get("envs"), list) and members:
        inner = members[0]
    else:
        held = (vars(env).get(name) for name in ("vector_env", "simulator", "env"))
        inner = next((one for one in held if one is not None), wrapped_env(env))
    if hasattr(inner, "__dict__"):
        yield from _layers(inner)

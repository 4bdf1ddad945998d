"""The policy of SAC (Haarnoja et al. 2018, arXiv 1801.01290): the tanh of a Gaussian."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional as F
from torchrl.modules import ProbabilisticActor

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.heads import ActionInput, ActionOutput
from modularl_td3.modules.networks import Network
from modularl_td3.modules.recurrent import with_memory

LOG_SCALE_RANGE = (-5.0, 2.0)


def make_gaussian_actor(architecture: Architecture) -> ProbabilisticActor:
    """Build a stochastic policy that writes "action" and "action_log_prob".

    It samples under the exploration type RANDOM, and otherwise takes the tanh of the mean. The
    action is in the environment's units. The log-probability is that of the action scaled to ±1,
    so that an entropy target does not depend on those units.

    >>> from modularl_td3 import make_env
    >>> env = make_env("Pendulum-v1", num_envs=2)
    >>> make_gaussian_actor(Architecture.from_env(env))(env.reset())["action_log_prob"].shape
    torch.Size([2])
    """
    architecture = architecture.for_actor()
    if architecture.recurrent:
        return with_memory(make_gaussian_actor, architecture)
    network = GaussianActor(architecture)
    return ProbabilisticActor(
        TensorDictModule(network, architecture.input_keys, ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=SquashedNormal,
        distribution_kwargs={"to_action": network.bounds, "to_unit": network.to_unit},
        return_log_prob=True,
    )


class GaussianActor(Network):
    def __init__(self, architecture: Architecture) -> None:
        bounds = ActionOutput(architecture)
        super().__init__(architecture, 2 * architecture.action_size)
        self.bounds, self.to_unit = bounds, ActionInput(architecture)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loc, spread = super().forward(*inputs).to(self.dtype).chunk(2, dim=-1)
        least, most = LOG_SCALE_RANGE
        return loc, (least + (most - least) * spread.sigmoid()).exp()


class SquashedNormal(Distribution):
    """Unlike TorchRL's `TanhNormal`, it takes actions of any shape, and bounds that are equal."""

    has_rsample = True
    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, loc: Tensor, scale: Tensor, to_action: Any, to_unit: Any) -> None:
        super().__init__(loc.shape[:-1], torch.Size(to_action.shape), validate_args=False)
        self.loc, self.scale, self._to_action, self._to_unit = loc, scale, to_action, to_unit
        self._latest: tuple[Tensor, Tensor] | None = None  # an action, and what it is the tanh of

    @property
    def deterministic_sample(self) -> Tensor:
        return self._squashed(self.loc)

    mode = deterministic_sample  # type: ignore[assignment]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape))
        return self._squashed(self.loc + self.scale * noise)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._latest is not None and value is self._latest[0]:
            raw = self._latest[1]  # where tanh is flat, it could not be found again
        else:
            raw = self._to_unit(value).clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        normal = -(((raw - self.loc) / self.scale).square() + math.log(2 * math.pi)) / 2
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh²), stably
        return (normal - self.scale.log() - log_slope).sum(-1)

    def _squashed(self, raw: Tensor) -> Tensor:
        self._latest = self._to_action(raw), raw
        return self._latest[0]

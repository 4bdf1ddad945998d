"""The default networks. Each `make_*` call returns a freshly initialised one."""

from collections.abc import Sequence
from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.modules import ProbabilisticActor, QValueActor

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.heads import ActionInput, ActionOutput
from modularl_td3.modules.observation_encoder import ObservationEncoder
from modularl_td3.modules.recurrent import with_memory


def make_actor(architecture: Architecture) -> TensorDictModule:
    """Build a deterministic policy that writes an "action" in the environment's units.

    >>> from modularl_td3 import make_env
    >>> env = make_env("Pendulum-v1", num_envs=2)
    >>> make_actor(Architecture.from_env(env))(env.reset())["action"].shape
    torch.Size([2, 1])
    """
    architecture = architecture.for_actor()
    if architecture.recurrent:
        return with_memory(make_actor, architecture)
    return TensorDictModule(Actor(architecture), architecture.input_keys, ["action"])


def make_critic(architecture: Architecture, outputs: int = 1) -> TensorDictModule:
    """Build a critic that writes "state_action_value": a value, or the logits of its atoms."""
    architecture = architecture.for_critic()
    if architecture.recurrent:
        return with_memory(partial(make_critic, outputs=outputs), architecture)
    critic = Critic(architecture, checks.count("outputs", outputs, least=1))
    return TensorDictModule(critic, [*architecture.input_keys, "action"], ["state_action_value"])


def make_q_network(architecture: Architecture) -> QValueActor:
    """Build a network for `DQNLoss` that writes "action_value" and the greedy "action"."""
    return QValueActor(_score_actions(architecture, "action_value"), action_space="categorical")


def make_categorical_actor(architecture: Architecture) -> ProbabilisticActor:
    """Build a policy for `ClipPPOLoss` that writes "action" and "action_log_prob".

    It samples under the exploration type RANDOM, and otherwise takes the likeliest action.
    """
    return ProbabilisticActor(
        _score_actions(architecture, "logits"),
        in_keys=["logits"],
        distribution_class=Categorical,
        distribution_kwargs={"validate_args": False},  # validation synchronises a GPU
        return_log_prob=True,
    )


def make_value_network(architecture: Architecture) -> TensorDictModule:
    """Build a network that writes "state_value"."""
    architecture = architecture.for_critic()
    return TensorDictModule(Network(architecture, 1), architecture.input_keys, ["state_value"])


@torch.no_grad()
def normalize_weights(*networks: nn.Module) -> None:
    """Scale each hidden unit's incoming weights to norm 1, where a normalisation follows them.

    Their norm does not change what such a layer computes, but it grows in training, which slows
    learning down. LayerNorm allows only one factor for a whole layer, so there the norms' root mean
    square is 1. Call this after each step of the optimiser. It covers the default networks.
    """
    mlps = [one for network in networks for one in network.modules() if isinstance(one, MLP)]
    pairs = [pair for mlp in mlps if mlp.norms for pair in zip(mlp.hidden, mlp.norms, strict=True)]
    if not pairs:
        raise InputError(
            "Weights of unit norm need the default networks, with batch_norm or layer_norm. "
            "Turn one of them on, or unit_norm off."
        )
    for layer, norm in pairs:
        for weight in (one for one in layer.parameters() if one.ndim == 2 and one.requires_grad):
            squares = weight.square().sum(-1, keepdim=True)
            factor = (
                (squares.mean() if isinstance(norm, nn.LayerNorm) else squares).add(1e-24).rsqrt()
            )
            weight.mul_(factor)
            if isinstance(layer.bias, Tensor):
                layer.bias.mul_(factor.reshape(-1))


class Categorical(torch.distributions.Categorical):
    """PyTorch's sampling raises at a NaN, before the run can name where it came from."""

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chances = self.probs.expand(*sample_shape, *self.probs.shape)
        return (chances / torch.empty_like(chances).exponential_()).argmax(-1)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode


class BatchNorm(nn.BatchNorm1d):
    """For [..., size], where every leading dimension counts as the batch."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.reshape(-1, self.num_features)).reshape(inputs.shape)


class MLP(nn.Module):
    """With `dense` (D2RL), each hidden layer after the first also gets the input."""

    def __init__(
        self,
        inputs: int,
        sizes: tuple[int, ...],
        outputs: int,
        *,
        dense: bool,
        activation: str = "relu",
        layer_norm: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.dense, self.activation = dense, activation
        fan_ins = [inputs, *(size + inputs * dense for size in sizes)]
        # A batch's mean would cancel a bias.
        self.hidden = nn.ModuleList(map(partial(nn.Linear, bias=not batch_norm), fan_ins, sizes))
        norm = partial(BatchNorm, eps=1e-3, momentum=0.01) if batch_norm else nn.LayerNorm
        self.norms = nn.ModuleList(map(norm, sizes)) if layer_norm or batch_norm else None
        self.output = nn.Linear(sizes[-1] if sizes else inputs, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for depth, layer in enumerate(self.hidden):
            if self.dense and depth:
                hidden = torch.cat([hidden, inputs], dim=-1)
            hidden = layer(hidden)
            if self.norms is not None:
                hidden = self.norms[depth](hidden)
            hidden = getattr(F, self.activation)(hidden)
        return self.output(hidden)


class Network(ObservationEncoder):
    """From the tensors of `architecture.input_keys` to [..., outputs]."""

    def __init__(self, architecture: Architecture, outputs: int, *, extra_inputs: int = 0) -> None:
        if architecture.recurrent:
            raise InputError("this network cannot be recurrent. Give it a history instead.")
        super().__init__(architecture)
        self.mlp = MLP(
            self.size + extra_inputs,
            architecture.hidden_sizes,
            outputs,
            dense=architecture.dense,
            activation=architecture.activation,
            layer_norm=architecture.layer_norm,
            batch_norm=architecture.batch_norm,
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.mlp(self.features(inputs, self.dtype))

    @property
    def dtype(self) -> torch.dtype:
        return self.mlp.output.weight.dtype


class Actor(Network):
    def __init__(self, architecture: Architecture) -> None:
        bounds = ActionOutput(architecture)
        super().__init__(architecture, architecture.action_size)
        self.bounds = bounds

    def forward(self, *inputs: Tensor) -> Tensor:
        # Cast first: under autocast, bfloat16 would leave only a few hundred distinct actions.
        return self.bounds(super().forward(*inputs).to(self.dtype))


class Critic(Network):
    def __init__(self, architecture: Architecture, outputs: int) -> None:
        to_unit = ActionInput(architecture)
        super().__init__(architecture, outputs, extra_inputs=architecture.action_size)
        self.to_unit = to_unit
        # Among a hundred standardised features, a critic would hardly notice a few actions.
        shortfall = self.size / architecture.action_size if architecture.balance_action else 1
        self.gain = max(1, shortfall) ** 0.5

    def forward(self, *inputs: Tensor) -> Tensor:
        *observations, action = inputs
        action = self.to_unit(self.to_unit.entry.check(action).to(self.dtype))
        action = action if self.gain == 1 else self.gain * action
        return self.mlp(torch.cat([self.features(observations, self.dtype), action], dim=-1))


def _score_actions(architecture: Architecture, key: str) -> TensorDictModule:
    if not architecture.num_actions:
        raise InputError(
            "this network needs discrete actions, but the architecture has none. "
            "For continuous ones use make_actor and make_critic."
        )
    architecture = architecture.for_actor()
    network = Network(architecture, architecture.num_actions)
    return TensorDictModule(network, architecture.input_keys, [key])

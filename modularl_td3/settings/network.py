"""The settings that shape the networks. An `Architecture` holds them too."""

from dataclasses import dataclass
from typing import ClassVar

from modularl_td3.settings.declaration import setting

# Functions of torch.nn.functional
ACTIVATIONS = ("relu", "elu", "gelu", "leaky_relu", "mish", "selu", "silu", "tanh")


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    section: ClassVar[str] = "Networks"

    actor_keys: tuple[str, ...] | None = setting(
        None,
        "entries of a Dict observation that the actor sees, a nested one as camera.pixels; if "
        "unset, all",
    )
    critic_keys: tuple[str, ...] | None = setting(
        None, "entries of a Dict observation that the critics see; if unset, all"
    )
    hidden_sizes: tuple[int, ...] = setting(
        (256, 256), "widths of the hidden layers", positive=True, most=2**16
    )
    activation: str = setting(
        "relu", "activation function of the hidden layers", choices=ACTIVATIONS
    )
    layer_norm: bool = setting(
        False, "apply layer normalisation before each hidden layer's activation"
    )
    batch_norm: bool = setting(
        False, "apply batch normalisation before each hidden layer's activation, as in CrossQ"
    )
    dense: bool = setting(False, "feed the network's input to every hidden layer, as in D2RL")
    normalize: bool = setting(
        False, "standardise observations by their running mean and variance, inside the networks"
    )
    balance_action: bool = setting(
        False,
        "scale the critics' action up until it weighs as much as all features of the observation",
        needs=("normalize",),
    )
    history: int = setting(
        0,
        "number of latest observations that the networks read through a transformer; 0 reads only "
        "the current one",
        most=4096,
    )
    history_layers: int = setting(
        1,
        "layers of the transformer that reads the history",
        positive=True,
        most=100,
        needs=("history",),
    )
    history_heads: int = setting(
        4,
        "attention heads of the transformer that reads the history",
        positive=True,
        needs=("history",),
    )
    history_size: int = setting(
        64,
        "width of the transformer that reads the history",
        positive=True,
        most=2**14,
        needs=("history",),
    )
    recurrent: str | None = setting(
        None,
        "give the networks a recurrent memory of the episode; if unset, none",
        choices=("gru", "lstm"),
    )
    recurrent_size: int = setting(
        64, "width of the recurrent memory", positive=True, most=2**14, needs=("recurrent",)
    )
    flat_images: bool = setting(
        False, "flatten images like any other observation, in place of a convolutional encoder"
    )
    frame_stack: int = setting(
        3, "number of latest frames of each image that the networks see", positive=True, most=64
    )
    encoder_channels: int = setting(
        32, "filters in each convolution of an image encoder", positive=True, most=1024
    )
    encoder_size: int = setting(
        50, "features that an image encoder outputs", positive=True, most=65_536
    )

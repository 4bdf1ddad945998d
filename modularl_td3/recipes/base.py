"""What every recipe has: the settings of its networks and of Adam, and the methods to fill in.

Torch is imported inside the methods, so that settings are listed and checked without it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from modularl_td3 import defaults
from modularl_td3.errors import InputError
from modularl_td3.recipes.run_settings import RunSettings
from modularl_td3.settings.declaration import setting

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from tensordict.nn import TensorDictModule
    from torchrl.data import TensorSpec

    from modularl_td3.learners.learner import Learner
    from modularl_td3.modules.architecture import Architecture
    from modularl_td3.recipes.spaces import Spaces
    from modularl_td3.training.algorithms import Algorithm

ACTIVATIONS = ("relu", "elu", "gelu", "leaky_relu", "mish", "selu", "silu", "tanh")


class Unused(NamedTuple):
    """Why a setting has no effect in a run, for `Recipe.unused`.

    Attributes:
        value: What the setting amounts to, which the run then takes and a user may also give.
            None if its value does not matter.
        switch, on: Complete the refusal "... has no effect unless `switch` is `on`".
    """

    value: Any
    switch: str
    on: str


class Recipe(RunSettings, section="Networks and learning"):
    """An algorithm for `train`: its settings, its presets and its wiring.

    An annotated attribute is a setting, and assigning to an inherited one changes its default.
    The methods are called on an instance that holds a run's values, with every function imported.

    A direct subclass learns from each collected [env, time] batch, which its learner's
    `learn_from_rollout` is given. To learn from a replay buffer, subclass `OffPolicyRecipe`.

    Attributes:
        discrete: Whether it is for discrete actions.
        presets: For an environment's id, values that replace the defaults.
        warm_preset: Values that replace the defaults and the preset in a run with `init_from`,
            such as less exploration.

    >>> import modularl_td3 as td3
    >>> class Wide(td3.TD3Recipe):
    ...     hidden_sizes = (1024, 1024)
    >>> run = td3.train("HalfCheetah-v5", recipe=Wide)  # doctest: +SKIP
    """

    discrete: ClassVar[bool] = False
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    warm_preset: ClassVar[dict[str, Any]] = {}

    gamma: float = setting(0.99, "discount factor", most=1)
    lr: float = setting(defaults.LR, "learning rate of Adam")
    lr_decay_updates: int = setting(
        0, "updates over which the learning rates fall linearly to lr_floor; 0 keeps them constant"
    )
    lr_floor: float = setting(
        0.1,
        "fraction of each learning rate that is left after its decay",
        most=1,
        needs=("lr_decay_updates",),
    )
    adam_betas: tuple[float, float] = setting(
        defaults.BETAS, "decay rates of Adam's first and second moments", below=1
    )
    adam_eps: float = setting(defaults.EPSILON, "epsilon in Adam's denominator", positive=True)
    batch_size: int = setting(
        defaults.BATCH_SIZE, "transitions in each update", positive=True, most=2**22
    )
    anchor_updates: int = setting(
        10_000,
        "a penalty holds an inherited actor near the policy it began as, and the allowed distance "
        "doubles in this many updates; 0 for no penalty",
        needs=("init_from",),
    )
    actor: Callable = setting(
        "modularl_td3:make_actor",
        "the function that builds the actor from an Architecture",
        writes=("action",),
    )
    critic: Callable = setting(
        "modularl_td3:make_critic",
        "the function that builds a critic from an Architecture",
        writes=("state_action_value",),
    )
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
    dense: bool = setting(False, "feed the network's input to every hidden layer, as in D2RL")
    normalize: bool = setting(
        False, "standardise observations by their running mean and variance, inside the networks"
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

    def make_learner(
        self, actor: TensorDictModule, architecture: Architecture, action_spec: TensorSpec
    ) -> Learner:
        """Return the `Learner` that trains `actor`, which is on the run's device."""
        raise InputError(
            f"The recipe {self.recipe} has no make_learner(self, actor, architecture, "
            "action_spec). Write one, or subclass a built-in recipe such as TD3Recipe."
        )

    def make_critic(self, architecture: Architecture, **options: Any) -> TensorDictModule:
        """Build a new critic with the `critic` function, on the run's device."""
        return self.critic(architecture.for_critic(), **options).to(self.device)

    def learning_rate(self, first: float | None = None) -> float | Callable[[int], float]:
        """Return `first`, by default `lr`, with the decay that the settings ask for."""
        rate = self.lr if first is None else first
        updates, drop = self.lr_decay_updates, 1 - self.lr_floor
        return (lambda count: rate * (1 - drop * min(count / updates, 1))) if updates else rate

    @classmethod
    def preset_for(cls, env: str | None, device: str) -> dict[str, Any]:
        """Return the preset for an environment and a device. `env` is None unless it is an id."""
        return cls.presets.get(env or "", {})

    def review(self, row: dict[str, float]) -> str | None:
        """Return a warning about a row of metrics, if it calls for one. A run shows the first."""
        return None

    def unused(self) -> dict[str, Unused]:
        """Return the settings that have no effect in this run. Add yours to `super().unused()`.

        Giving one of them is refused, and settings.toml leaves them out. Where a setting only
        depends on another's value, `setting(needs=...)` says so more briefly.

        >>> import modularl_td3 as td3
        >>> class Curious(td3.TD3Recipe):
        ...     bonus: float = td3.setting(0.1, "weight of the exploration bonus")
        ...
        ...     def unused(self):
        ...         own = {"bonus": td3.Unused(0, "offline", "false")} if self.offline else {}
        ...         return super().unused() | own
        >>> Curious(offline=True).unused()["bonus"].value
        0
        """
        if self.discrete:
            return {"anchor_updates": Unused(0, "recipe", "for continuous actions")}
        return {}

    # The rest is internal. `train` calls it, and it depends only on how batches reach the learner.

    def assemble(self, spaces: Spaces) -> Algorithm:
        from modularl_td3.training.algorithms import OnPolicy

        network, learner = self._network_and_learner(spaces)
        if not hasattr(learner, "learn_from_rollout"):
            raise InputError(
                f"The learner of {self.recipe} has no learn_from_rollout(batch). "
                "To learn from a replay buffer, subclass OffPolicyRecipe."
            )
        return OnPolicy(self.actor, spaces.architecture, network, learner)

    def _network_and_learner(self, spaces: Spaces) -> tuple[TensorDictModule, Any]:
        from modularl_td3.learners.learner import Learner

        network = self.actor(spaces.architecture).to(spaces.device)
        learner = self.make_learner(network, spaces.architecture, spaces.action_spec)
        if not isinstance(learner, Learner):
            raise InputError(
                f"make_learner of {self.recipe} returned a {type(learner).__name__}. "
                "Return a Learner, as in Learner(loss)."
            )
        return network, learner

    def fill_replay(self, algorithm: Any, spaces: Spaces) -> TensorDictBase | None:
        """Store the transitions that a run starts from, and return them."""
        return None

    def why_idle(self) -> str | None:
        return "steps is below batch_size" if self.steps < self.batch_size else None

    def for_trial(self) -> Self:
        """Return a recipe with the same networks and loss, which is quick to assemble."""
        return replace(self, compile=False)

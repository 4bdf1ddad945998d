"""What a TD3 loss holds: its arguments, its networks and their targets, and TorchRL's interface."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from tensordict import NestedKey, TensorDictParams, unravel_key
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import TensorSpec

from modularl_td3.internals.torchrl import loss_device, refuse_key_arguments
from modularl_td3.modules.normalizer import keep_version_1_formula
from modularl_td3.objectives import arguments
from modularl_td3.objectives.bootstrapping import BootstrappingLoss
from modularl_td3.objectives.noise import TargetNoise
from modularl_td3.objectives.params import as_params, tensors_in, tensors_of
from modularl_td3.objectives.soft_update import target_names
from modularl_td3.objectives.ties import Tied


class NetworkHolder(BootstrappingLoss):
    """Holds an actor, its critics and their targets."""

    actor_network: TensorDictModule
    actor_network_params: TensorDictParams
    target_actor_network_params: TensorDictParams
    qvalue_network: TensorDictModule
    qvalue_network_params: TensorDictParams
    target_qvalue_network_params: TensorDictParams

    def __init__(
        self,
        actor_network: TensorDictModule,
        qvalue_network: TensorDictModule | Sequence[TensorDictModule],
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[Any, Any] | None = None,
        gamma: float | None = 0.99,
        target_noise: nn.Module | None = None,
        loss_function: str = "l2",
        num_qvalue_nets: int | None = None,
        policy_noise: float | None = None,
        noise_clip: float | None = None,
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        priority_key: str | None = None,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        shared_learns_from: str | None = None,
        td_error_per_critic: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        refuse_key_arguments(self, priority=priority_key)
        distances = ("l2", "l1", "smooth_l1")
        self.loss_function = arguments.choice("loss_function", loss_function, distances)
        self.reduction = arguments.choice("reduction", reduction or "mean", ("mean", "sum", "none"))
        self.delay_actor = delay_actor
        self.delay_qvalue = delay_qvalue
        self.shared_learns_from = arguments.sharing(shared_learns_from, separate_losses)
        self.td_error_per_critic = td_error_per_critic
        self.deactivate_vmap = deactivate_vmap
        self.use_prioritized_weights = use_prioritized_weights
        self._compiles = compile
        self._compiled: dict[Callable, Any] = {}  # by method
        self._chosen_keys: list[NestedKey] | None = None
        self.out_keys = [
            *("loss_actor", "loss_qvalue", "pred_value"),
            *("state_action_value_actor", "next_state_value", "target_value"),
        ]

        box = arguments.action_bounds(action_spec, bounds)
        self._critics = arguments.critics(qvalue_network, num_qvalue_nets, actor_network)
        self._actor = Tied(actor_network, "the actor")
        self.num_qvalue_nets = len(self._critics.members)
        self._hold(
            "actor_network", actor_network, as_params(tensors_of(actor_network)), delay_actor
        )
        self._hold(
            "qvalue_network", self._critics.networks[0], self._critics.gather(), delay_qvalue
        )
        self._targets = target_names(self)
        self._tie()

        device = loss_device(self)
        self.register_buffer("min_action", box.low.to(device, copy=True))
        self.register_buffer("max_action", box.high.to(device, copy=True))
        noise = arguments.smoothing(target_noise, box, policy_noise, noise_clip)
        self.target_noise = noise.to(device)
        self.make_value_estimator(**({} if gamma is None else {"gamma": gamma}))
        self.register_load_state_dict_pre_hook(keep_version_1_formula)
        self.register_load_state_dict_post_hook(NetworkHolder._after_load)

    def actor_parameters(self) -> list[Tensor]:
        """Return the networks' tensors that `actor_loss` trains."""
        self.follow_networks()
        return [weight for weight in self._weights("actor") if weight.requires_grad]

    def critic_parameters(self) -> list[Tensor]:
        """Return those that `value_loss` trains, stacked over the critics where possible."""
        self.follow_networks()
        return [weight for weight in self._weights("critics") if weight.requires_grad]

    def _weights(self, side: str) -> list[Tensor]:
        """Return the weights that learn from one side's loss unless they are frozen."""
        params = self.actor_network_params if side == "actor" else self.qvalue_network_params
        held_out = self._held_out(side)
        weights = dict.fromkeys(
            t for t in tensors_in(params).values() if isinstance(t, nn.Parameter)
        )
        return [weight for weight in weights if id(weight) not in held_out]

    def _held_out(self, side: str) -> set[int]:
        """Return the ids of the tensors that learn from the other side's loss alone."""
        if self.shared_learns_from in ("both", side):
            return set()
        other = self.qvalue_network_params if side == "actor" else self.actor_network_params
        return set(map(id, tensors_in(other).values()))

    def _observed(self) -> list[NestedKey]:
        critics_only = [k for k in self._critics.in_keys if k not in self.actor_network.out_keys]
        return list(dict.fromkeys([*self.actor_network.in_keys, *critics_only]))

    # TorchRL's interface.

    @property
    def in_keys(self) -> list[NestedKey]:
        keys, state = self.tensor_keys, self._observed()
        after = [("next", key) for key in (*state, keys.reward, keys.done, keys.terminated)]
        read = [*state, keys.action, *self._critics.in_keys, *after]
        return self._chosen_keys or list(dict.fromkeys(map(unravel_key, read)))

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._chosen_keys = keys

    policy_noise = property(
        lambda self: float(self.target_noise.sigma),
        lambda self, sigma: setattr(self.target_noise, "sigma", sigma),
    )
    noise_clip = property(
        lambda self: float(self.target_noise.clip),
        lambda self, clip: setattr(self.target_noise, "clip", clip),
    )

    separate_losses = property(
        lambda self: self.shared_learns_from == "actor",
        lambda self, separate: setattr(self, "shared_learns_from", "actor" if separate else "both"),
    )

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the networks too, which are no children of the loss."""
        for network in self.actor_network, *self._critics.networks:
            network.train(mode)
        return super().train(mode)

    def reset_parameters_recursive(self) -> None:
        """Initialise every network afresh, and make the targets equal to them."""
        for network in self.actor_network, *self._critics.networks:
            network.reset_parameters_recursive()
        params = dict(self.named_children())
        for name in self._targets:
            params[name].data.update_(params[name.removeprefix("target_")].data)

    def set_keys(self, **changed: NestedKey) -> None:
        """Rename the keys that the loss reads and writes, as in TorchRL."""
        super().set_keys(**changed)
        if "action" in changed and isinstance(self.target_noise, TargetNoise):
            self.target_noise.action_key = self.tensor_keys.action

    # Keeping the user's modules and the loss's parameters in the same memory.

    def follow_networks(self) -> bool:
        """Take over what was replaced or frozen in the networks. Say if a weight was."""
        replaced = self._actor.refresh() and self._actor.follow(self.actor_network_params)
        return self._critics.follow(self.qvalue_network_params) or replaced

    def _hold(self, name: str, network: nn.Module, params: TensorDictParams, delay: bool) -> None:
        self.convert_to_functional(params, name, create_target_params=delay)
        self.__dict__[name] = network  # not a child, or its parameters would be listed twice

    def _tie(self) -> None:
        self._actor.tie(self.actor_network_params)
        self._critics.tie(self.qvalue_network_params)

    def _after_load(self, _: Any) -> None:
        self._tie()
        self._read_gamma()

    def _tensors_moved(self) -> None:
        self._tie()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tie()

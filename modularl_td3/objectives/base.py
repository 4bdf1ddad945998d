"""What a TD3 loss needs besides its equations: networks, keys and TorchRL's interface."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams, unravel_key
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError
from modularl_td3.objectives import arguments, batches
from modularl_td3.objectives.bootstrapping import BootstrappingLoss
from modularl_td3.objectives.functional import as_params, evaluating, install, run, tensors_of
from modularl_td3.objectives.noise import TargetNoise

SATURATED = 0.99  # of the half-range


class ActorCriticLoss(BootstrappingLoss):
    """Holds an actor, its critics and their targets. Subclasses write the two losses."""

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
    ) -> None:
        super().__init__()
        self._set_deprecated_ctor_keys(priority=priority_key)
        distances = ("l2", "l1", "smooth_l1")
        self.loss_function = arguments.choice("loss_function", loss_function, distances)
        self.reduction = arguments.choice("reduction", reduction or "mean", ("mean", "sum", "none"))
        self.delay_actor = delay_actor
        self.delay_qvalue = delay_qvalue
        self.separate_losses = separate_losses
        self.deactivate_vmap = deactivate_vmap
        self.use_prioritized_weights = use_prioritized_weights
        self._vmap_randomness = "different"
        self._in_keys: list[NestedKey] | None = None
        self.out_keys = [
            *("loss_actor", "loss_qvalue", "pred_value"),
            *("state_action_value_actor", "next_state_value", "target_value"),
        ]

        box = arguments.action_bounds(action_spec, bounds)
        self._critics = arguments.critics(qvalue_network, num_qvalue_nets, actor_network)
        self.num_qvalue_nets = len(self._critics.members)
        self._hold(
            "actor_network", actor_network, as_params(tensors_of(actor_network)), delay_actor
        )
        self._hold("qvalue_network", self._critics.members[0], self._critics.gather(), delay_qvalue)
        self._relink()

        device = self._default_device
        self.register_buffer("min_action", box.low.to(device, copy=True))
        self.register_buffer("max_action", box.high.to(device, copy=True))
        noise = arguments.smoothing(target_noise, box, policy_noise, noise_clip)
        self.target_noise = noise.to(device)
        self.make_value_estimator(**({} if gamma is None else {"gamma": gamma}))
        self.register_load_state_dict_post_hook(ActorCriticLoss._after_load)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # The critics go first: their statistics must not change under the actor's graph.
        loss_qvalue, about_critics = self.value_loss(tensordict)
        loss_actor, about_actor = self.actor_loss(tensordict)
        out = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **about_critics, **about_actor}
        return TensorDict({key: out[key] for key in self.out_keys_source})

    def actor_parameters(self) -> list[Tensor]:
        """Return the tensors that `actor_loss` trains."""
        return [p for p in self.actor_network_params.parameters() if p.requires_grad]

    def critic_parameters(self) -> list[Tensor]:
        """Return the tensors that `value_loss` trains, stacked over the critics where possible."""
        held_out, weights = self._held_out(), self.qvalue_network_params.parameters()
        return [p for p in weights if p.requires_grad and id(p) not in held_out]

    # The passes that the equations are made of.

    def _act(self, batch: TensorDictBase) -> TensorDictBase:
        """Return (s, π(s))."""
        state = batch.select(*self._state_keys(), strict=False)
        return run(self.actor_network, flat(self.actor_network_params), state)

    def _target_act(self, batch: TensorDictBase) -> TensorDictBase:
        """Return (s', π'(s'))."""
        state = batches.next_state(batch, self._state_keys())
        with evaluating(self.actor_network):
            if any(map(nn.parameter.is_lazy, self.actor_network_params.parameters())):
                self._act(batch)  # gives lazy layers their weights, which the targets then copy
            return run(self.actor_network, self._target_tensors("actor_network_params"), state)

    def _smooth(self, pair: TensorDictBase) -> TensorDictBase:
        pair, key = self.target_noise(pair), self.tensor_keys.action
        if isinstance(self.target_noise, TargetNoise):  # it has clamped already
            return pair
        return pair.set(key, pair[key].clamp(self.min_action, self.max_action))

    def _q(self, batch: TensorDictBase) -> Tensor:
        """Return the critics' outputs, [critics, ...], with gradients to their weights."""
        held_out = self._held_out()
        tensors = self._critics.trainable(self.qvalue_network_params)
        tensors = {key: t.detach() if id(t) in held_out else t for key, t in tensors.items()}
        return self._evaluate(tensors, batch)

    def _target_q(self, pair: TensorDictBase) -> Tensor:
        with evaluating(*self._critics.members):
            return self._evaluate(self._target_tensors("qvalue_network_params"), pair)

    def _frozen_q(self, pair: TensorDictBase, *, first_only: bool = False) -> Tensor:
        """Return the critics' outputs with gradients to their inputs alone."""
        tensors = {key: t.detach() for key, t in flat(self.qvalue_network_params).items()}
        with evaluating(*self._critics.members):
            return self._evaluate(tensors, pair, first_only=first_only)

    def _value_result(
        self, batch: TensorDictBase, losses: Tensor, q: Tensor, target: Tensor, **metadata: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        q = q.detach()
        priority = (q - target).square().amax(0)
        batch.set(self.tensor_keys.priority, priority)
        metadata |= {"td_error": priority, "pred_value": q, "target_value": target}
        return self._reduce(losses, batch), metadata

    def _actor_result(
        self, batch: TensorDictBase, losses: Tensor, q: Tensor, pair: TensorDictBase
    ) -> tuple[Tensor, dict[str, Tensor]]:
        low, high, action = self.min_action, self.max_action, pair[self.tensor_keys.action].detach()
        saturated = (2 * action - (high + low)).abs() >= SATURATED * (high - low)
        return self._reduce(losses, batch), {
            "state_action_value_actor": q.detach(),
            "saturated_actions": saturated.float().mean(),
        }

    def _reduce(self, losses: Tensor, batch: TensorDictBase) -> Tensor:
        return self._reduce_loss(losses, batch, weights=self._maybe_get_priority_weight(batch))

    def _evaluate(self, tensors: Columns, pair: TensorDictBase, first_only: bool = False) -> Tensor:
        inputs = pair.select(*self._critics.in_keys, strict=False)
        key = self.tensor_keys.state_action_value
        if first_only or self.num_qvalue_nets == 1:
            return self._critics.first(tensors, inputs, key)
        if self.deactivate_vmap:
            return self._critics.looped(tensors, inputs, key)
        return self._critics.batched(tensors, inputs, key, self.vmap_randomness)

    def _target_tensors(self, name: str) -> Columns:
        delayed = f"target_{name}" in self._modules
        return flat(getattr(self, f"target_{name}" if delayed else name))

    def _held_out(self) -> set[int]:
        return set(map(id, self.actor_parameters())) if self.separate_losses else set()

    def _state_keys(self) -> list[NestedKey]:
        written, action = self.actor_network.out_keys, unravel_key(self.tensor_keys.action)
        if action not in written:
            raise InputError(
                f"The actor writes {written}, not {action!r}. "
                "Name its output with loss.set_keys(action=...)."
            )
        return self._observed()

    def _observed(self) -> list[NestedKey]:
        critics_only = [k for k in self._critics.in_keys if k not in self.actor_network.out_keys]
        return list(dict.fromkeys([*self.actor_network.in_keys, *critics_only]))

    # TorchRL's interface.

    @property
    def in_keys(self) -> list[NestedKey]:
        keys, state = self.tensor_keys, self._observed()
        after = [("next", key) for key in (*state, keys.reward, keys.done, keys.terminated)]
        read = [*state, keys.action, *self._critics.in_keys, *after]
        return self._in_keys or list(dict.fromkeys(map(unravel_key, read)))

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._in_keys = keys

    policy_noise = property(
        lambda self: float(self.target_noise.sigma),
        lambda self, sigma: setattr(self.target_noise, "sigma", sigma),
    )
    noise_clip = property(
        lambda self: float(self.target_noise.clip),
        lambda self, clip: setattr(self.target_noise, "clip", clip),
    )

    def reset_parameters_recursive(self) -> None:
        """Initialise every network afresh, and make the targets equal to them."""
        for network in self.actor_network, *self._critics.members:
            network.reset_parameters_recursive()
        for name in "actor_network_params", "qvalue_network_params":
            if f"target_{name}" in self._modules:
                self._modules[f"target_{name}"].data.update_(self._modules[name].data)

    def set_keys(self, **changed: NestedKey) -> None:
        super().set_keys(**changed)
        if "action" in changed and isinstance(self.target_noise, TargetNoise):
            self.target_noise.action_key = self.tensor_keys.action

    def _make_vmap(self) -> None:
        """`set_vmap_randomness` calls this, but nothing is cached here."""

    # Keeping the user's modules and the loss's parameters in the same memory.

    def _hold(self, name: str, network: nn.Module, params: TensorDictParams, delay: bool) -> None:
        self.convert_to_functional(params, name, create_target_params=delay)
        self.__dict__[name] = network  # not a child, or its parameters would be listed twice

    def _relink(self) -> None:
        install(self.actor_network, flat(self.actor_network_params))
        self._critics.link(self.qvalue_network_params)

    def _after_load(self, _: Any) -> None:
        self._relink()
        self._read_gamma()

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:
        super()._apply(fn)
        self._relink()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._relink()

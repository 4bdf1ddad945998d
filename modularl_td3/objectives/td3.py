"""The losses of TD3: Algorithm 1 of Fujimoto, van Hoof and Meger (2018), arXiv 1802.09477."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams, unravel_key
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs.utils import exploration_type, set_exploration_type
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.utils import dispatch_value_estimator, distance_loss

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.internals import torchrl as internals
from modularl_td3.modules.normalizer import keep_stored_formula
from modularl_td3.objectives.noise import TargetNoise
from modularl_td3.objectives.phase import Phase
from modularl_td3.objectives.soft_update import target_names
from modularl_td3.objectives.support import arguments, batches
from modularl_td3.objectives.support.ensemble import Ensemble, Weights
from modularl_td3.objectives.support.functional import evaluating
from modularl_td3.objectives.support.params import tensors_in
from modularl_td3.objectives.support.phases import td3_phases
from modularl_td3.objectives.support.sharing import call_for, one_call

SATURATED = 0.99  # of the half-range


class TD3Loss(LossModule):
    """Clipped double Q-learning with target smoothing, and the deterministic policy gradient.

    It takes the arguments of TorchRL's `TD3Loss`, and some of its own. A variant overrides
    `combine_next_values`, `critic_distance` or `actor_objective`, or writes `value_loss` or
    `actor_loss` from the same methods as they use. A pair is a TensorDict with a state and an
    action.

    Args:
        actor_network: writes "action", in the environment's units.
        qvalue_network: a list of critics that write "state_action_value", or one critic, which is
            joined by copies to make `num_qvalue_nets` (2). The modules passed are those that learn.
        action_spec, bounds: the actions' spec, or their (low, high). Give exactly one.
        gamma: the discount. With 0, no target network runs.
        target_noise: a module that perturbs the target action. By default it is
            `TargetNoise(sigma=policy_noise, clip=noise_clip)`.
        loss_function: "l2", "l1" or "smooth_l1" (Huber).
        delay_actor, delay_qvalue: whether the actor and the critics have target networks.
        joined_pass: critics see (s, a) and (s', a') as one batch, as batch normalisation needs.
        shared_learns_from: which losses train the layers that the actor shares with the critics:
            "both", "actor" or "critics". TorchRL's `separate_losses=True` means "actor".
        reduction: "mean", "sum" or "none", over the batch.
        deactivate_vmap: whether to run the critics one after the other.
        use_prioritized_weights: False ignores the batch's "priority_weight".
        td_error_per_critic: gives the metadata's "td_error" a row for each critic, as TorchRL's
            `TD3Trainer` expects.
        compile: compiles each loss with its gradient. You still call `backward` and an optimiser.

    Attributes:
        critics: the list of the critics, copies included.
        actor_sees_all_critics: whether `actor_objective` gets every critic's values, or the
            first's.
        bootstraps: false while γ is 0, when no target network runs.
        learned_buffers: the names of buffers that a subclass learns with its critics, such as a
            scale of rewards. `init_from` brings them along, and takes no critics from a loss with
            other ones.

    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> from modularl_td3 import SoftUpdate
    >>> critic = ValueOperator(MLP(4, 1), in_keys=["observation", "action"])
    >>> loss = TD3Loss(Actor(MLP(3, 1)), critic, bounds=(-2, 2))
    >>> targets = SoftUpdate(loss)
    >>> state, ones = torch.randn(8, 3), torch.ones(8, 1)
    >>> after = {"observation": state + 1, "reward": ones, "terminated": ones.bool()}
    >>> batch = TensorDict(observation=state, action=ones, next=after, batch_size=[8])
    >>> losses = loss(batch)
    >>> (losses["loss_actor"] + losses["loss_qvalue"]).backward()
    >>> losses["target_value"].mean()
    tensor(1.)
    """

    actor_sees_all_critics = False
    learned_buffers: tuple[str, ...] = ()
    default_keys = _AcceptedKeys = batches.Keys
    default_value_estimator = ValueEstimators.TD0
    SUPPORTED_VALUE_ESTIMATORS: tuple[ValueEstimators, ...] = (
        ValueEstimators.TD0,
        ValueEstimators.TD1,
        ValueEstimators.TDLambda,
    )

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
        joined_pass: bool = False,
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
        internals.refuse_key_arguments(self, priority=priority_key)
        distances = ("l2", "l1", "smooth_l1")
        self.loss_function = arguments.choice("loss_function", loss_function, distances)
        self.reduction = arguments.choice("reduction", reduction or "mean", ("mean", "sum", "none"))
        self.shared_learns_from = arguments.sharing(shared_learns_from, separate_losses)
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self.joined_pass, self.deactivate_vmap = joined_pass, deactivate_vmap
        self.td_error_per_critic = td_error_per_critic
        self.use_prioritized_weights = use_prioritized_weights
        self.set_vmap_randomness("different")
        self._chosen_keys: list[NestedKey] | None = None
        self.out_keys = [
            *("loss_actor", "loss_qvalue", "pred_value"),
            *("state_action_value_actor", "next_state_value", "target_value"),
        ]

        box = arguments.action_bounds(action_spec, bounds)
        self._actor, self._critics = arguments.networks(
            actor_network, qvalue_network, num_qvalue_nets
        )
        self.critics = self._critics.networks
        self.num_qvalue_nets = len(self.critics)
        for name, side, delay in (
            ("actor_network", self._actor, delay_actor),
            ("qvalue_network", self._critics, delay_qvalue),
        ):
            self.convert_to_functional(side.params, name, create_target_params=delay)
            self.__dict__[name] = side.networks[0]  # no child, or its weights would be listed twice

        device = internals.loss_device(self)
        self.register_buffer("min_action", box.low.to(device, copy=True))
        self.register_buffer("max_action", box.high.to(device, copy=True))
        noise = arguments.smoothing(target_noise, box, policy_noise, noise_clip)
        self.target_noise = noise.to(device)
        self.make_value_estimator(**({} if gamma is None else {"gamma": gamma}))
        self.register_state_dict_pre_hook(TD3Loss.follow_networks)
        self.register_load_state_dict_pre_hook(keep_stored_formula)
        self.register_load_state_dict_post_hook(TD3Loss._take_up_tensors)
        if compile:
            from modularl_td3.objectives.support.compiled import CompiledMethod  # a slow import

            for method in "forward", "value_loss", "actor_loss":
                setattr(self, method, CompiledMethod(self, method))

    # The equations.

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return "loss_actor", "loss_qvalue" and the metadata of both, and write the priorities."""
        with one_call() as call:
            # The critics go first: their statistics must not change under the actor's graph.
            loss_qvalue, about_critics = self.value_loss(tensordict)
            loss_actor, about_actor = self.actor_loss(tensordict)
            call.metadata = {**about_critics, **about_actor}
        out = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **call.metadata}
        return TensorDict({key: out[key] for key in self.out_keys_source})

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return Σᵢ (Qᵢ(s, a) - y)² and metadata, and write the priorities into the batch."""
        q, next_qs = self.q_and_next_values(tensordict)  # [critics, batch]
        with torch.no_grad():
            next_q = (
                torch.zeros_like(q[0]) if next_qs is None else self.combine_next_values(next_qs)
            )
            y = self.bootstrap(tensordict, next_q)  # r + γ minᵢ Q'ᵢ(s', ã)
        losses = self.critic_distance(q, y.to(q.dtype).expand_as(q)).sum(0)
        return self.value_result(tensordict, losses, q, y, next_state_value=next_q)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return -Q₁(s, π(s)), whose gradient reaches the actor alone, and metadata."""
        pair, q = self.act_and_values(tensordict)
        return self.actor_result(tensordict, self.actor_objective(q, pair, tensordict), q, pair)

    def combine_next_values(self, next_q: Tensor) -> Tensor:
        """Reduce the target critics' values, [critics, batch], to [batch]: by their minimum."""
        return next_q.amin(0)

    def critic_distance(self, q: Tensor, target: Tensor) -> Tensor:
        """Return what the critics minimise. `q`, `target` and the result are [critics, batch]."""
        return distance_loss(q, target, self.loss_function)

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        """Return what the actor minimises, [batch]. `pair` has π(s), and `batch` has a."""
        return -q[0]

    def phases(self) -> list[Phase]:
        """Tell a `Learner` to train the critics on each update, and the actor on every second.

        A module that a subclass adds learns in each of them whose loss depends on it.
        """
        return td3_phases(self, TD3Loss.forward)

    # The passes that equations are made of.

    def act(self, batch: TensorDictBase) -> TensorDictBase:
        """Return the pair (s, π(s)), with gradients to the actor."""
        return self._act(batch.select(*self._state_keys(), strict=False), self._learning("actor"))

    def target_act(self, batch: TensorDictBase) -> TensorDictBase:
        """Return the pair (s', π'(s')), from the batch's "next"."""
        state = batches.next_state(batch, self._state_keys(), self.networks())
        weights = tensors_in(self._actor.params).values()
        if any(isinstance(weight, nn.UninitializedParameter) for weight in weights):
            with evaluating(self.actor_network.modules()):
                self.act(batch)  # gives lazy layers their weights, which the targets then copy
        target = self.target_actor_network_params if self.delay_actor else None
        return self._act(state, Weights("evaluates", target))

    def smooth_action(self, pair: TensorDictBase) -> TensorDictBase:
        """Return the pair with the target noise on its action, within the bounds."""
        with call_for(pair) as marked:
            pair, key = self.target_noise(pair.copy()), self.tensor_keys.action
            if not isinstance(self.target_noise, TargetNoise):  # which has clamped already
                pair.set(key, pair[key].clamp(self.min_action, self.max_action))
            return marked(pair)

    def unit_action(self, pair: TensorDictBase) -> Tensor:
        """Return the action of a batch or a pair, scaled to ±1. Equal bounds give 0."""
        low, high = self.min_action, self.max_action
        action = pair[self.tensor_keys.action]
        return (2 * action - (high + low)) / (high - low).where(high > low, 1)

    def q_values(self, pair: TensorDictBase) -> Tensor:
        """Return Qᵢ(s, a) of a batch or a pair, with gradients to the critics."""
        return self._values(pair, self._learning("critics"))

    def target_q_values(self, pair: TensorDictBase) -> Tensor:
        """Return Q'ᵢ(s, a), the target critics' values."""
        target = self.target_qvalue_network_params if self.delay_qvalue else None
        return self._values(pair, Weights("evaluates", target))

    def frozen_q_values(self, pair: TensorDictBase, *, first_only: bool = False) -> Tensor:
        """Return Qᵢ(s, a), or Q₁ as [1, batch], with gradients to the pair alone."""
        return self._values(pair, Weights("evaluates"), first_only)

    def joined_q_values(self, batch: TensorDictBase, pair: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Return `q_values(batch)` and the target values of the next `pair`, from one joined batch.

        Target critics normalise by that batch too. Without them, one pass in training mode gives
        both halves.
        """
        joined, rows = batches.joined(batch, pair, self._critics.in_keys), len(batch)
        q = next_q = self.q_values(joined)
        if self.delay_qvalue:
            with torch.no_grad():
                weights = Weights("normalises", self.target_qvalue_network_params)
                next_q = self._values(joined, weights)
        return q[:, :rows], next_q[:, rows:].detach()

    def q_and_next_values(self, batch: TensorDictBase) -> tuple[Tensor, Tensor | None]:
        """Return Qᵢ(s, a), and Q'ᵢ(s', ã) without a gradient, or None for that while γ is 0."""
        with one_call():
            if not self.bootstraps:
                return self.q_values(batch), None
            q = None if self.joined_pass else self.q_values(batch)
            with torch.no_grad():
                pair = self.smooth_action(self.target_act(batch))  # ã = π'(s') + ε
                if q is not None:
                    return q, self.target_q_values(pair)
            return self.joined_q_values(batch, pair)

    def act_and_values(self, batch: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        """Return the pair (s, π(s)), and the values of it that `actor_objective` gets."""
        with one_call():
            pair = self.act(batch)
            return pair, self.frozen_q_values(pair, first_only=not self.actor_sees_all_critics)

    def bootstrap(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        """Return r + γⁿ (1 - terminated) `next_value`, which is [batch] or [batch, K].

        Another value estimator makes its own return of them.
        """
        one_each = batches.is_one_for_each_flag(batch, self.tensor_keys, next_value)
        values = next_value.unsqueeze(-1) if one_each else next_value
        outcome = batches.outcome(batch, self.tensor_keys, values)
        return self.value_estimator.value_estimate(outcome).reshape(next_value.shape)

    def value_result(
        self, batch: TensorDictBase, losses: Tensor, q: Tensor, target: Tensor, **metadata: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what `value_loss` does, from each row's loss, and write the priorities."""
        q, target = batches.row_means(q.detach(), losses, 1), batches.row_means(target, losses, 0)
        errors = (q - target).square()
        priority = errors.amax(0)
        batch.set(self.tensor_keys.priority, priority)
        metadata["td_error"] = errors if self.td_error_per_critic else priority
        metadata["pred_value"], metadata["target_value"] = q, target
        return internals.reduce_loss(self, losses, batch), metadata

    def actor_result(
        self,
        batch: TensorDictBase,
        losses: Tensor,
        q: Tensor,
        pair: TensorDictBase,
        **metadata: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what `actor_loss` does, from each row's loss."""
        low, high, action = self.min_action, self.max_action, pair[self.tensor_keys.action].detach()
        saturated = (2 * action - (high + low)).abs() >= SATURATED * (high - low)
        metadata["state_action_value_actor"] = batches.row_means(q.detach(), losses, 1)
        metadata["saturated_actions"] = saturated.float().mean()
        return internals.reduce_loss(self, losses, batch), metadata

    def _act(self, state: TensorDictBase, weights: Weights) -> TensorDictBase:
        arguments.require_action(self.actor_network, self.tensor_keys.action)
        with call_for(None) as marked:
            if exploration_type() == self.deterministic_sampling_mode:
                return marked(self._actor(state, weights))
            with set_exploration_type(self.deterministic_sampling_mode):  # as in TorchRL's losses
                return marked(self._actor(state, weights))

    def _values(self, pair: TensorDictBase, weights: Weights, first_only: bool = False) -> Tensor:
        randomness = None if self.deactivate_vmap else self.vmap_randomness
        key = self.tensor_keys.state_action_value
        with call_for(pair):
            q = self._critics.values(pair, weights, key, first_only, randomness)
        q = q.float() if q.itemsize < 4 else q
        return q.squeeze(-1) if q.ndim > 1 + pair.ndim else q

    def _learning(self, side: str) -> Weights:
        if self.shared_learns_from in ("both", side):
            return Weights("learns")
        return Weights("learns", None, (self._critics if side == "actor" else self._actor).params)

    def _state_keys(self) -> list[NestedKey]:
        actor = self.actor_network
        critics_only = [key for key in self._critics.in_keys if key not in actor.out_keys]
        return list(dict.fromkeys([*actor.in_keys, *critics_only]))

    # The weights.

    def actor_parameters(self) -> list[Tensor]:
        """Return the networks' tensors that `actor_loss` trains."""
        return [weight for weight in self.side_weights("actor") if weight.requires_grad]

    def critic_parameters(self) -> list[Tensor]:
        """Return those that `value_loss` trains, stacked over the critics where possible."""
        return [weight for weight in self.side_weights("critics") if weight.requires_grad]

    def side_weights(self, side: str) -> list[Tensor]:
        """Return the weights that learn from the loss of "actor" or "critics" unless frozen."""
        ensemble: Ensemble = self._actor if side == "actor" else self._critics
        ensemble.members()
        held_out = self._learning(side).held_out
        others = set() if held_out is None else set(tensors_in(held_out).values())
        tensors = dict.fromkeys(tensors_in(ensemble.params).values())
        return [one for one in tensors if isinstance(one, nn.Parameter) and one not in others]

    def networks(self) -> list[Any]:
        return [self.actor_network, *self._critics.networks]

    def follow_networks(self, *_: Any) -> None:
        """Take over what was replaced or frozen in the networks, as each pass does."""
        for side in self._actor, self._critics:
            side.follow()

    def _take_up_tensors(self, *_: Any) -> None:
        """After the loss's own tensors were moved, loaded or copied."""
        for side in self._actor, self._critics:
            side.tie()
        self._read_gamma()

    def _read_gamma(self) -> None:
        gamma = getattr(self, "gamma", None)
        self.bootstraps = gamma is None or gamma.is_meta or bool(gamma.any())

    # TorchRL's interface.

    @property
    def in_keys(self) -> list[NestedKey]:
        keys, state = self.tensor_keys, self._state_keys()
        after = [("next", key) for key in (*state, keys.reward, keys.done, keys.terminated)]
        read = [*state, keys.action, *self._critics.in_keys, *after]
        return self._chosen_keys or list(dict.fromkeys(map(unravel_key, read)))

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._chosen_keys = keys

    @property
    def gamma(self) -> Tensor:
        return internals.present_estimator(self).gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self.gamma.fill_(checks.fraction("gamma", gamma))
        self.bootstraps = gamma != 0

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

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Choose TD(0), TD(1) or TD(λ). The discount stays as it is unless `gamma` is given."""
        value_type, settings = internals.estimator_settings(self, value_type, **hyperparams)
        if value_type is not None:
            settings = {"value_network": None, "device": internals.loss_device(self), **settings}
            settings["gamma"] = checks.fraction("gamma", settings["gamma"])
            supported = self.SUPPORTED_VALUE_ESTIMATORS
            dispatch_value_estimator(self, value_type, supported=supported, **settings)
        self.set_keys()
        self._read_gamma()
        return self

    def set_keys(self, **changed: NestedKey) -> None:
        """Rename the keys that the loss reads and writes, as in TorchRL."""
        super().set_keys(**changed)
        self.value_estimator.set_keys(value=self.tensor_keys.state_action_value)
        if "action" in changed and isinstance(self.target_noise, TargetNoise):
            self.target_noise.action_key = self.tensor_keys.action

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the networks too, which are no children of the loss."""
        for network in self.networks():
            network.train(mode)
        return super().train(mode)

    def reset_parameters_recursive(self) -> None:
        """Initialise every network afresh, and make the targets equal to them."""
        self.follow_networks()
        for network in self.networks():
            network.reset_parameters_recursive()
        params = dict(self.named_children())
        for name in target_names(self):
            params[name].data.update_(params[name.removeprefix("target_")].data)

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:
        with suppress(InputError):  # a network may have been moved there already
            self.follow_networks()
        super()._apply(fn)
        self._take_up_tensors()
        return self

    def _make_vmap(self) -> None:
        """`set_vmap_randomness` calls this, but nothing is cached."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for network in self.networks():
            network.zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        self.follow_networks()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_up_tensors()

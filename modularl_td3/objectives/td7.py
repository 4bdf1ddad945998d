"""TD7 (Fujimoto et al. 2023, arXiv 2306.02451), from public parts alone."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

import modularl_td3 as td3


class TD7Loss(td3.TD3Loss):
    """A `TD3Loss` with learned embeddings, clipped values, a Huber loss and hard target copies.

    The encoders that it is given are the fixed ones, which actor and critics read. It trains live
    copies of them along with the critics, so `loss_qvalue` includes their error. A `Learner` calls
    `update_targets`; a loop of your own does so in place of a soft update.

    Args:
        actor_network: a `TensorDictSequential` that starts with the state encoder.
        qvalue_network: a list of critics, which may read what both encoders write.
        pair_encoder: reads the state's embedding and the action, and writes an embedding of the
            same size.
        target_every: the updates between two calls of `update_targets`. A learner reads it once.
        cloning: the weight of the offline term, which draws the actor to the stored actions.

    >>> env = td3.make_env("Pendulum-v1")
    >>> shape = td3.Architecture.from_env(env, hidden_sizes=(16, 16))
    >>> critics = [td3.make_td7_critic(shape) for _ in range(2)]
    >>> encoder = td3.make_td7_encoder(shape)
    >>> loss = TD7Loss(td3.make_td7_actor(shape), critics, pair_encoder=encoder, bounds=(-2, 2))
    >>> "encoder_error" in td3.Learner(loss, compile=False).update(env.rollout(8)[0])
    True
    """

    actor_sees_all_critics = True
    learned_buffers = ("value_range", "seen_range")
    value_range: Tensor  # the lowest and the highest next value that a target may use
    seen_range: Tensor  # of all targets so far

    def __init__(
        self,
        actor_network: TensorDictSequential,
        qvalue_network: Sequence[TensorDictModule],
        *,
        pair_encoder: TensorDictModule,
        target_every: int = 250,
        cloning: float = 0.0,
        loss_function: str = "smooth_l1",
        **options: Any,
    ) -> None:
        if not isinstance(actor_network, TensorDictSequential):
            raise td3.InputError(
                f"The actor is a {type(actor_network).__name__}, but TD7 needs a "
                "TensorDictSequential that starts with the state encoder, as make_td7_actor builds."
            )
        if not isinstance(qvalue_network, Sequence | nn.ModuleList):
            raise td3.InputError("TD7 needs a list of critics. Call make_td7_critic for each.")
        if not 0 <= cloning < math.inf:
            raise td3.InputError(f"cloning is {cloning!r}, but must be finite and at least 0.")
        fixed = TensorDictSequential(actor_network[0], pair_encoder)
        live = copy.deepcopy(fixed).requires_grad_(True)
        fixed.requires_grad_(False)
        critics = [TensorDictSequential(*fixed, critic) for critic in qvalue_network]
        super().__init__(actor_network, critics, loss_function=loss_function, **options)
        self.live_encoders = live
        self.target_every, self.cloning = target_every, cloning
        self.register_buffer("value_range", self.min_action.new_zeros(2))
        self.register_buffer("seen_range", self.min_action.new_tensor([math.inf, -math.inf]))
        self.target_updater = td3.SoftUpdate(self, tau=1)

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metadata = super().value_loss(tensordict)
        if self.training:
            lowest, highest = self.seen_range
            lowest.clamp_(max=metadata["target_value"].amin())
            highest.clamp_(min=metadata["target_value"].amax())
        errors = self.prediction_errors(tensordict)
        reduced = {"mean": errors.mean(), "sum": errors.sum(), "none": errors}[self.reduction]
        return loss + reduced, metadata | {"encoder_error": errors.detach().mean()}

    def prediction_errors(self, batch: TensorDictBase) -> Tensor:
        """Return the mean of (g(f(s), a) - f(s'))² for each row."""
        state_encoder, pair_encoder = self.live_encoders
        predicted = self.live_encoders(batch.copy())[pair_encoder.out_keys[0]]
        # After a terminal step an environment may report anything, which no statistic may learn.
        with torch.no_grad(), _in_eval_mode(state_encoder):
            actual = state_encoder(
                batch["next"].select(*state_encoder.in_keys).apply(torch.nan_to_num)
            )
        return (predicted - actual[state_encoder.out_keys[0]]).square().mean(-1)

    def combine_next_values(self, next_q: Tensor) -> Tensor:
        return super().combine_next_values(next_q).clamp(*self.value_range)

    def actor_objective(self, q: Tensor, pair: TensorDictBase, batch: TensorDictBase) -> Tensor:
        if not self.cloning:
            return -q.mean(0)
        error = self.unit_action(pair) - self.unit_action(batch)
        distance = error.square().reshape(*q.shape[1:], -1).mean(-1)
        return self.cloning * q.detach().abs().mean() * distance - q.mean(0)

    @torch.no_grad()
    def update_targets(self) -> None:
        """Copy the networks to their targets, then the live encoders to the fixed ones."""
        self.target_updater.init_()
        for fixed, live in zip(self.qvalue_network[:2], self.live_encoders, strict=True):
            td3.SoftUpdate(live, fixed).init_()
        self.value_range.copy_(self.seen_range.nan_to_num(posinf=0, neginf=0))

    def adopt_actor(self) -> None:
        """Copy the actor's state encoder to the live one. Call it after loading another actor.

        Otherwise `update_targets` would hand the policy an embedding that it has never seen.
        """
        td3.SoftUpdate(self.actor_network[0], self.live_encoders[0]).init_()

    def critic_parameters(self) -> list[Tensor]:
        return [*super().critic_parameters(), *self.live_encoders.parameters()]

    def phases(self) -> list[td3.Phase]:
        critic, actor = super().phases()
        targets = td3.Phase("targets", after=self.update_targets, every=self.target_every)
        return [critic, replace(actor, moves_targets=False), targets]


@contextmanager
def _in_eval_mode(network: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode

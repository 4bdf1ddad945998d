"""The losses of TD3: Algorithm 1 of Fujimoto, van Hoof and Meger (2018), arXiv 1802.09477."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.utils import distance_loss

from modularl_td3.objectives.base import ActorCriticLoss


class TD3Loss(ActorCriticLoss):
    """Clipped double Q-learning with target smoothing, and the deterministic policy gradient.

    It takes the arguments of TorchRL's `TD3Loss`, and `gamma` and `target_noise` besides.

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
        separate_losses: whether weights shared with the actor learn from its loss only.
        reduction: "mean", "sum" or "none", over the batch.
        deactivate_vmap: whether to run the critics one after the other.
        use_prioritized_weights: False ignores the batch's "priority_weight".

    >>> from tensordict import TensorDict
    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> from modularl_td3.objectives.soft_update import SoftUpdate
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

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return Σᵢ (Qᵢ(s, a) - y)² and metadata, and write the priorities into the batch."""
        q = self._values(self._q(tensordict), tensordict)  # [critics, batch]
        with torch.no_grad():
            if self._bootstraps:
                # ã = π'(s') + ε
                pair = self._smooth(self._target_act(tensordict))
                # y = r + γ minᵢ Q'ᵢ(s', ã)
                next_q = self._values(self._target_q(pair), pair).amin(0)
            else:
                next_q = torch.zeros_like(q[0])
            y = self._bootstrap(tensordict, next_q.unsqueeze(-1)).squeeze(-1)
        losses = distance_loss(q, y.to(q.dtype).expand_as(q), self.loss_function).sum(0)
        return self._value_result(tensordict, losses, q, y, next_state_value=next_q)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return -Q₁(s, π(s)), whose gradient reaches the actor alone, and metadata."""
        pair = self._act(tensordict)
        q = self._values(self._frozen_q(pair, first_only=True), pair)  # [1, batch]
        return self._actor_result(tensordict, -q.squeeze(0), q, pair)

    def _values(self, outputs: Tensor, batch: TensorDictBase) -> Tensor:
        """Return Q as [critics, batch], in at least single precision."""
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs.squeeze(-1) if outputs.ndim > 1 + batch.ndim else outputs

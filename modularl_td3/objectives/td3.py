"""The losses of TD3: Algorithm 1 of Fujimoto, van Hoof and Meger (2018), arXiv 1802.09477."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.utils import distance_loss

from modularl_td3.objectives.passes import ActorCriticLoss


class TD3Loss(ActorCriticLoss):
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
        shared_learns_from: which losses train the layers that the actor shares with the critics:
            "both", "actor" or "critics". TorchRL's `separate_losses=True` means "actor".
        reduction: "mean", "sum" or "none", over the batch.
        deactivate_vmap: whether to run the critics one after the other.
        use_prioritized_weights: False ignores the batch's "priority_weight".
        td_error_per_critic: gives the metadata's "td_error" a row for each critic, as TorchRL's
            `TD3Trainer` expects.
        compile: compiles each loss with its gradient. You still call `backward` and an optimiser.

    Attributes:
        actor_sees_all_critics: whether `actor_objective` gets every critic's values, or the
            first's.
        bootstraps: false while γ is 0, when no target network runs.
        learned_buffers: the names of buffers that a subclass learns with its critics, such as a
            scale of rewards. `init_from` brings them along, and takes no critics from a loss with
            other ones.

    >>> from tensordict import TensorDict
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

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return Σᵢ (Qᵢ(s, a) - y)² and metadata, and write the priorities into the batch."""
        q = self.q_values(tensordict)  # [critics, batch]
        with torch.no_grad():
            if self.bootstraps:
                pair = self.smooth_action(self.target_act(tensordict))  # ã = π'(s') + ε
                next_q = self.combine_next_values(self.target_q_values(pair))
            else:
                next_q = torch.zeros_like(q[0])
            y = self.bootstrap(tensordict, next_q)  # r + γ minᵢ Q'ᵢ(s', ã)
        losses = self.critic_distance(q, y.to(q.dtype).expand_as(q)).sum(0)
        return self.value_result(tensordict, losses, q, y, next_state_value=next_q)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return -Q₁(s, π(s)), whose gradient reaches the actor alone, and metadata."""
        pair = self.act(tensordict)
        q = self.frozen_q_values(pair, first_only=not self.actor_sees_all_critics)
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

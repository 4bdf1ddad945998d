"""TD3 in plain PyTorch, written from the paper. It shares no code with the package.

    actor, critics = make_networks()
    reference = ReferenceTD3(actor, critics)  # trains its own copies
    loss = TD3Loss(*wrap(actor, critics), bounds=(LOW, HIGH))
    reference.update(make_batch())

Its only random draw is one `torch.randn_like(action)` in each `target`.
"""

import copy

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

OBSERVATIONS = 3
LOW, HIGH = torch.tensor([0.0, -3.0]), torch.tensor([1.0, 5.0])


def mlp(inputs, outputs, *between):
    return nn.Sequential(nn.Linear(inputs, 16), *between, nn.ReLU(), nn.Linear(16, outputs))


class Actor(nn.Module):
    def __init__(self, *between):
        super().__init__()
        self.net = mlp(OBSERVATIONS, len(LOW), *between)
        self.register_buffer("low", LOW.clone())
        self.register_buffer("high", HIGH.clone())

    def forward(self, observation):
        return self.low + (self.high - self.low) * (self.net(observation).tanh() + 1) / 2


class Critic(nn.Module):
    def __init__(self, *between, outputs=1):
        super().__init__()
        self.net = mlp(OBSERVATIONS + len(LOW), outputs, *between)

    def forward(self, observation, action):
        return self.net(torch.cat([observation, action], -1))


def make_networks(critics=2):
    return Actor(), [Critic() for _ in range(critics)]


def wrap(actor, critics):
    """Return the same networks as TensorDict modules."""
    return TensorDictModule(actor, ["observation"], ["action"]), [
        TensorDictModule(critic, ["observation", "action"], ["state_action_value"])
        for critic in critics
    ]


def make_batch(*shape):
    shape = shape or (12,)
    terminated, truncated = torch.rand(2, *shape, 1) < 0.25
    after = {
        "observation": torch.randn(*shape, OBSERVATIONS),
        "reward": torch.randn(*shape, 1),
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    return TensorDict(
        observation=torch.randn(*shape, OBSERVATIONS),
        action=LOW + (HIGH - LOW) * torch.rand(*shape, len(LOW)),
        next=after,
        batch_size=shape,
    )


class ReferenceTD3:
    def __init__(
        self, actor, critics, *, gamma=0.99, tau=0.005, sigma=0.2, clip=0.5, policy_delay=2, lr=3e-4
    ):
        self.actor, self.critics = copy.deepcopy(actor), copy.deepcopy(nn.ModuleList(critics))
        self.target_actor = copy.deepcopy(self.actor).eval()
        self.target_critics = copy.deepcopy(self.critics).eval()
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), lr=lr)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), lr=lr)
        self.gamma, self.tau, self.sigma, self.clip = gamma, tau, sigma, clip
        self.policy_delay = policy_delay
        self.updates = 0

    @torch.no_grad()
    def target(self, batch):
        after = batch["next"]
        noise = (torch.randn_like(batch["action"]) * self.sigma).clamp(-self.clip, self.clip)
        action = self.target_actor(after["observation"]) + noise * (HIGH - LOW) / 2
        action = torch.maximum(torch.minimum(action, HIGH), LOW)
        values = [critic(after["observation"], action) for critic in self.target_critics]
        future = self.gamma ** batch.get("steps_to_next_obs", 1) * torch.stack(values).min(0).values
        return after["reward"] + torch.where(after["terminated"], 0, future)

    def critic_loss(self, batch):
        y = self.target(batch)
        values = [critic(batch["observation"], batch["action"]) for critic in self.critics]
        return sum(((q - y) ** 2).mean() for q in values)

    def actor_loss(self, batch):
        critic = self.critics[0].eval()
        loss = -critic(batch["observation"], self.actor(batch["observation"])).mean()
        critic.train()
        return loss

    def update(self, batch):
        self.critic_optimizer.zero_grad()
        self.critic_loss(batch).backward()
        self.critic_optimizer.step()
        self.updates += 1
        if self.updates % self.policy_delay:
            return
        self.actor_optimizer.zero_grad()
        self.actor_loss(batch).backward()
        self.actor_optimizer.step()
        for online, target in (self.actor, self.target_actor), (self.critics, self.target_critics):
            for new, old in zip(online.parameters(), target.parameters(), strict=True):
                old.data = self.tau * new.data + (1 - self.tau) * old.data
            for new, old in zip(online.buffers(), target.buffers(), strict=True):
                old.copy_(new)

    def assert_matches(self, loss, **tolerances):
        """Check the online and target tensors of a loss that was built from `wrap`."""
        for params, ours in (
            (loss.actor_network_params, self.actor),
            (loss.target_actor_network_params, self.target_actor),
            *zip(loss.qvalue_network_params.data.unbind(0), self.critics, strict=True),
            *zip(
                loss.target_qvalue_network_params.data.unbind(0), self.target_critics, strict=True
            ),
        ):
            theirs = params.data["module"].flatten_keys().to_dict()
            torch.testing.assert_close(theirs, dict(ours.state_dict()), **tolerances)

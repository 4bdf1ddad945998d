"""Small networks whose outputs can be worked out by hand."""

import torch
from torch import nn

from modularl_td3.objectives.soft_update import SoftUpdate
from modularl_td3.objectives.td3 import TD3Loss
from tests.reference_td3 import HIGH, LOW, Actor, make_batch, wrap


class Constant(nn.Module):
    """A critic that ignores its inputs."""

    def __init__(self, *values):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(values, dtype=torch.float32))

    def forward(self, observation, action):
        return self.value + 0 * action[..., :1]


def with_targets(loss):
    SoftUpdate(loss)
    return loss


def make_loss(critics, actor=None, kind=TD3Loss, **options):
    return with_targets(kind(*wrap(actor or Actor(), critics), bounds=(LOW, HIGH), **options))


def outcomes(reward, terminated, **extra):
    """Return a batch of episode ends; those not terminated are truncated."""
    batch = make_batch(len(reward))
    terminated = torch.tensor(terminated, dtype=torch.bool)[:, None]
    batch["next"].update(
        {
            "reward": torch.tensor(reward, dtype=torch.float32)[:, None],
            "terminated": terminated,
            "truncated": ~terminated,
            "done": torch.ones_like(terminated),
        }
    )
    return batch.update({key: torch.tensor(value) for key, value in extra.items()})


def same_noise(function, *arguments):
    with torch.random.fork_rng():
        return function(*arguments)

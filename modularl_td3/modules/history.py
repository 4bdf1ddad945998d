"""A sliding window over the last observations, and the transformer that reads it."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional as F

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.env_state import EnvState, episode_starts
from modularl_td3.modules.normalizer import RunningNormalizer

# A simulator's state moves by a few hundredths a step, too little for a fresh network to notice.
CHANGE_GAIN = 20.0


def slide(window: Tensor, observation: Tensor) -> Tensor:
    """Drop the oldest row of [..., H, d+1], and append [..., d] marked as filled."""
    newest = F.pad(observation, (0, 1), value=1.0).unsqueeze(-2)
    return torch.cat([window[..., 1:, :], newest], dim=-2)


class HistoryWindow(TensorDictModuleBase):
    """Writes "history": each environment's last observations in this episode, newest last.

    It has shape [..., H, d+1]. The last feature is 1 in a filled row; an empty row is all zeros.
    A critic that observes other entries than the actor gets its own window, "critic_history".

    >>> from tensordict import TensorDict
    >>> window = HistoryWindow(Architecture(observations=(Entry("observation", (1,)),), history=2))
    >>> window(TensorDict(observation=[7.0], is_init=[True]))["history"].tolist()
    [[0.0, 0.0], [7.0, 1.0]]
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        if not architecture.history:
            raise InputError("history is 0, so there is no window to keep. Set it to 1 or more.")
        self.architecture = architecture
        self._sides = architecture.windows
        observed = (key for side in self._sides.values() for key in side.observation_keys)
        self.in_keys = [*dict.fromkeys(observed), "is_init"]
        self.out_keys = list(self._sides)
        self.window = EnvState()
        self.critic_window = EnvState() if len(self._sides) > 1 else None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, side in self._sides.items():
            observation = self._observation(side, tensordict)
            batch = observation.shape[:-1]
            is_init = episode_starts(tensordict, batch, ndim=len(batch) + 2)
            kept = self.window if key == "history" else self.critic_window
            assert kept is not None
            window = kept((*batch, *side.window_shape), observation)
            history = slide(window.masked_fill(is_init, 0), observation)
            window.copy_(history.detach())
            tensordict.set(key, history)
        return tensordict

    def add_next(self, batch: TensorDictBase) -> TensorDictBase:
        """Write ("next", "history") into a collected batch. The kept windows do not change."""
        for key, side in self._sides.items():
            batch.set(("next", key), slide(batch[key], self._observation(side, batch["next"])))
        return batch

    def _observation(self, side: Architecture, tensordict: TensorDictBase) -> Tensor:
        values = [tensordict.get(key, None) for key in side.observation_keys]
        return side.flatten(values, self.window.value.dtype)


class HistoryEncoder(nn.Module):
    """A causal pre-norm transformer from windows [..., H, d+1] to features [..., size].

    A token is an observation and its change since the one before. The features are the
    transformer's output at the newest position, and that position's token itself.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, token_size = architecture.history_size, 2 * architecture.observation_size
        self.size = width + token_size
        self.entry = Entry(architecture.window_key, architecture.window_shape)
        self.normalizer = RunningNormalizer(token_size) if architecture.normalize else None
        self.embed = nn.Linear(token_size, width)
        self.positions = nn.Parameter(0.1 * torch.randn(architecture.history, width))
        self.blocks = nn.ModuleList(
            Block(width, architecture.history_heads, newest_only=layers_left == 0)
            for layers_left in reversed(range(architecture.history_layers))
        )

    def forward(self, window: Tensor) -> Tensor:
        self.entry.check(window)
        observations, filled = window[..., :-1], window[..., -1:]
        change = observations.diff(dim=-2) * filled[..., :-1, :]
        # asinh keeps small changes linear and tames the large ones.
        change = F.pad(torch.asinh(CHANGE_GAIN * change), (0, 0, 1, 0))
        tokens = torch.cat([observations, change], dim=-1)
        if self.normalizer is not None:
            tokens = self.normalizer(tokens, sample=tokens[..., -1, :])
        hidden, empty = self.embed(tokens) + self.positions, filled == 0
        for block in self.blocks:
            hidden = block(hidden, empty)
        return torch.cat([hidden.squeeze(-2), tokens[..., -1, :]], dim=-1)


class Block(nn.Module):
    """One transformer layer. With `newest_only` it computes the last position alone.

    Attention is written out because the fused CPU kernel has no rule for `torch.vmap`.
    """

    def __init__(self, width: int, heads: int, *, newest_only: bool) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.newest_only = newest_only
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # softmax would cancel a bias
        self.value = nn.Linear(width, width, bias=False)  # `project` has one
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, hidden: Tensor, empty: Tensor) -> Tensor:
        """hidden: [..., H, width]; empty: [..., H, 1]."""
        normed = self.norm(hidden)
        key, value = (
            part(normed).unflatten(-1, self.head_shape) for part in (self.key, self.value)
        )
        if self.newest_only:
            hidden, normed = hidden[..., -1:, :], normed[..., -1:, :]
        query = self.query(normed).unflatten(-1, self.head_shape) * self.head_shape[1] ** -0.5
        attend = _attend_from_newest if self.newest_only else _attend_causally
        hidden = hidden + self.project(attend(query, key, value, empty).flatten(-2))
        return hidden + self.feed_forward(hidden)


def _attend_from_newest(query: Tensor, key: Tensor, value: Tensor, empty: Tensor) -> Tensor:
    # With one query, sums that the compiler fuses beat thousands of tiny matrix products.
    weights = _softmax((query * key).sum(-1), empty, dim=-2)  # [..., H, heads]
    return (weights.unsqueeze(-1) * value).sum(-3, keepdim=True)


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, empty: Tensor) -> Tensor:
    query, key, value = (part.transpose(-3, -2) for part in (query, key, value))
    position = torch.arange(key.shape[-2], device=key.device)
    unseen = (position > position[:, None]) | empty.mT.unsqueeze(-3)  # [..., 1, H, H]
    return (_softmax(query @ key.mT, unseen, dim=-1) @ value).transpose(-3, -2)


def _softmax(scores: Tensor, masked: Tensor, dim: int) -> Tensor:
    # Not -inf: an empty position sees nothing, and its NaN would spread through zero weights.
    return scores.masked_fill(masked, torch.finfo(scores.dtype).min).softmax(dim)

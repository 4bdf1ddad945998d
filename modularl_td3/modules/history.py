"""A sliding window over the last observations, and the transformer that reads it."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional as F

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry, Values, joined, size_of
from modularl_td3.modules.env_state import EnvState, episode_starts
from modularl_td3.modules.images import checked_pixels
from modularl_td3.modules.normalizer import RunningNormalizer

# A simulator's state moves by a few hundredths a step, too little for a fresh network to notice.
CHANGE_GAIN = 20.0


def slide(window: Tensor, observation: Tensor) -> Tensor:
    """Drop the oldest row of [..., H, d+1], and append [..., d] marked as filled."""
    newest = F.pad(observation, (0, 1), value=1.0).unsqueeze(-2)
    return torch.cat([window[..., 1:, :], newest], dim=-2)


def advance(architecture: Architecture, entries: Values) -> dict[NestedKey, Tensor]:
    """Return each of `architecture.kept`, given the one before and the newest observations."""
    before = {entry.key: entry.check(entries.get(entry.key)) for entry in architecture.kept}
    after: dict[NestedKey, Tensor] = {
        key: slide(before[key], joined(side.vectors, entries, before[key].dtype))
        for key, side in architecture.windows.items()
    }
    for image, stack in architecture.stacks.items():
        time, old = -len(stack.shape), before[stack.key]
        newest = checked_pixels(image, entries.get(image.key)).unsqueeze(time)
        after[stack.key] = torch.cat([old.narrow(time, 1, stack.shape[0] - 1), newest], dim=time)
    return after


class HistoryWindow(TensorDictModuleBase):
    """Writes "history": each environment's last observations in this episode, newest last.

    It has shape [..., H, d+1]. The last feature is 1 in a filled row; an empty row is all zeros.
    A critic that observes other entries than the actor gets its own window, "critic_history".
    The last frames of an image "camera" go to "camera_frames", which is black before the first.

    >>> from tensordict import TensorDict
    >>> window = HistoryWindow(Architecture(observations=(Entry("observation", (1,)),), history=2))
    >>> window(TensorDict(observation=[7.0], is_init=[True]))["history"].tolist()
    [[0.0, 0.0], [7.0, 1.0]]
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        if not architecture.kept:
            raise InputError(
                "history is 0, so there is no window to keep. Set it to 1 or more, or for images "
                "set frame_stack to 2 or more."
            )
        self.architecture = architecture
        self._kept, sides = architecture.kept, architecture.windows
        vectors = (entry for side in sides.values() for entry in side.vectors)
        self._observed = list(dict.fromkeys([*vectors, *architecture.stacks]))
        self.in_keys = [*(entry.key for entry in self._observed), "is_init"]
        self.window = EnvState("history") if "history" in sides else None
        self.critic_window = EnvState("critic_history") if "critic_history" in sides else None
        self.stacks = nn.ModuleList(
            EnvState(stack.key, dtype=torch.uint8) for stack in architecture.stacks.values()
        )
        self.out_keys = [one.key for one in (*self._kept, *self._states())]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        entries, first = self._observations(tensordict), self._observed[0]
        observation = first.check(entries[first.key])
        batch = observation.shape[: observation.ndim - len(first.shape)]
        pairs = list(zip(self._kept, self._states(), strict=True))
        for entry, state in pairs:
            before = state.read(
                tensordict, (*batch, *entry.shape), state.like.to(observation.device)
            )
            is_init = episode_starts(tensordict, batch, ndim=before.ndim)
            entries[entry.key] = before.masked_fill(is_init, 0)
        windows = advance(self.architecture, entries)
        for entry, state in pairs:
            state.write(tensordict.set(entry.key, windows[entry.key]), windows[entry.key])
        return tensordict

    def add_next(self, batch: TensorDictBase) -> TensorDictBase:
        """Write ("next", "history") into collected steps, and drop the state that they carried."""
        batch.exclude(*(state.key for state in self._states()), inplace=True)
        entries = self._observations(batch["next"]) | {
            one.key: batch[one.key] for one in self._kept
        }
        for key, window in advance(self.architecture, entries).items():
            batch.set(("next", key), window)
        return batch

    def columns(self, key: NestedKey) -> dict[str, slice]:
        """Return the windows that hold an entry of the observation, each with its features."""
        return {
            name: slice(size_of(side.vectors[:place]), size_of(side.vectors[: place + 1]))
            for name, side in self.architecture.windows.items()
            for place, entry in enumerate(side.vectors)
            if entry.key == key
        }

    def _states(self) -> list[Any]:
        return [*filter(None, (self.window, self.critic_window)), *self.stacks]

    def _observations(self, tensordict: TensorDictBase) -> dict[NestedKey, Tensor | None]:
        return {entry.key: tensordict.get(entry.key, None) for entry in self._observed}


class HistoryEncoder(nn.Module):
    """A causal pre-norm transformer from windows [..., H, d+1] to features [..., size].

    A token is an observation and its change since the one before. The features are the
    transformer's output at the newest position, and that position's token itself.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, token_size = architecture.history_size, 2 * architecture.vector_size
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
    # With one query, sums that the compiler fuses beat thousands of tiny matrix multiplications.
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

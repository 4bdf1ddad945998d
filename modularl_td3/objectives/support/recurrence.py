"""TorchRL's `GRUModule` and `LSTMModule` on [..., time] slices, in operations that can be traced.

They split a slice at each "is_init" in Python, and run a kernel that neither `vmap` nor a
compiler can enter. Here each step takes the carried state or, at such a start, the stored one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

RECURRENT = (GRUModule, LSTMModule)
State = tuple[Tensor, ...]  # h, and for an LSTM c


def recurrent_layers(layers: Iterable[nn.Module]) -> list[nn.Module]:
    return [layer for layer in layers if isinstance(layer, RECURRENT)]


@contextmanager
def unrolling(layers: Iterable[nn.Module], *, along_time: bool = True) -> Iterator[None]:
    """Make recurrent layers run along time, or one step: traceably, unless `forward` is theirs."""
    layers, changed = recurrent_layers(layers), []
    for layer in layers:
        is_known = type(layer).forward in (GRUModule.forward, LSTMModule.forward)
        if is_known and "forward" not in layer.__dict__:
            layer.__dict__["forward"] = partial(_forward, layer)
            changed.append(layer)
    try:
        with set_recurrent_mode(along_time) if layers else nullcontext():
            yield
    finally:
        for layer in changed:
            del layer.__dict__["forward"]


def _forward(layer: Any, batch: TensorDictBase) -> TensorDictBase:
    rnn = layer.gru if isinstance(layer, GRUModule) else layer.lstm
    is_step = not layer.recurrent_mode
    if (batch.ndim < 2 and not is_step) or rnn.bidirectional or rnn.proj_size:
        return type(layer).forward(layer, batch)

    input_key, *state_keys = (key for key in layer.in_keys if key != "is_init")
    values = batch[input_key]  # [..., time, features]
    starts = batch["is_init"].reshape(*batch.shape, 1)
    empty = values.new_zeros(*batch.shape, rnn.num_layers, rnn.hidden_size)
    stored = [batch.get(key, empty) for key in state_keys]
    if is_step:
        values, starts = values.unsqueeze(-2), starts.unsqueeze(-2)
        stored = [one.unsqueeze(-3).masked_fill(starts.unsqueeze(-1), 0) for one in stored]
    tracks = []
    for depth in range(rnn.num_layers):
        if depth:
            values = F.dropout(values, rnn.dropout, rnn.training)
        tracks.append(_scan(rnn, depth, values, starts, [one[..., depth, :] for one in stored]))
        values = tracks[-1][0]
    states = [torch.stack(one, dim=-2) for one in zip(*tracks, strict=True)]
    if is_step:
        values, states = values.squeeze(-2), [one.squeeze(-3) for one in states]
    return batch.update(dict(zip(layer.out_keys, [values, *states], strict=True)))


def _scan(rnn: Any, depth: int, inputs: Tensor, starts: Tensor, stored: list[Tensor]) -> State:
    """Return one layer's states after each step, as [..., time, size]."""
    weight_in, weight_state, bias_in, bias_state = (
        getattr(rnn, f"{name}_l{depth}", None)
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    cell = _gru_cell if len(stored) == 1 else _lstm_cell
    from_inputs = F.linear(inputs, weight_in, bias_in)  # type: ignore[arg-type]
    steps: list[State] = []
    columns = (column.unbind(-2) for column in (from_inputs, starts, *stored))
    for from_input, start, *state in zip(*columns, strict=True):
        if steps:
            state = [new.where(start, old) for new, old in zip(state, steps[-1], strict=True)]
        steps.append(cell(from_input, F.linear(state[0], weight_state, bias_state), *state))  # type: ignore[arg-type]
    return tuple(torch.stack(track, dim=-2) for track in zip(*steps, strict=True))


def _gru_cell(from_input: Tensor, from_state: Tensor, *state: Tensor) -> State:
    (reset, keep, new), (reset_h, keep_h, new_h) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    candidate = (new + (reset + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (keep + keep_h).sigmoid() * (state[0] - candidate),)


def _lstm_cell(from_input: Tensor, from_state: Tensor, *state: Tensor) -> State:
    write, keep, new, read = (from_input + from_state).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * memory.tanh(), memory

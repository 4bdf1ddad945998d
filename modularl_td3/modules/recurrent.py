"""A recurrent memory in front of a network."""

from collections.abc import Callable
from dataclasses import replace

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torchrl.modules import GRUModule, LSTMModule

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.observation_encoder import ObservationInput


class Memory(TensorDictSequential):
    """Reads one side's observations, and writes their features and a GRU's or an LSTM's output.

    `share_encoders` gives all networks that observe the same entries one of these.
    """

    def __init__(self, architecture: Architecture) -> None:
        is_actors = architecture.observed == architecture.for_actor().observed
        name = "memory" if is_actors else "critic_memory"
        observe, size = ObservationInput(architecture), architecture.recurrent_size
        is_gru, features = architecture.recurrent == "gru", f"{name}_input"
        states = [f"{name}_state"] if is_gru else [f"{name}_state", f"{name}_cell"]
        super().__init__(
            TensorDictModule(observe, architecture.input_keys, [features]),
            (GRUModule if is_gru else LSTMModule)(
                observe.size,
                size,
                in_keys=[features, *states],
                out_keys=[name, *(("next", key) for key in states)],
            ),
        )
        self.shared_as = (Entry(features, (observe.size,)), Entry(name, (size,)))


def with_memory(
    build: Callable[[Architecture], TensorDictModuleBase], architecture: Architecture
) -> TensorDictSequential:
    """Build a network that observes what a `Memory` writes."""
    memory = Memory(architecture)
    plain = {"recurrent": None, "normalize": False, "history": 0}
    everything = {"observations": memory.shared_as, "actor_keys": None, "critic_keys": None}
    return TensorDictSequential(memory, build(replace(architecture, **plain, **everything)))  # type: ignore[arg-type]

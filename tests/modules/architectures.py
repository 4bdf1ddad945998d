"""Small architectures, and random inputs for them."""

import torch
from tensordict import TensorDict

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry

PLAIN = (Entry("observation", (3,)),)
MIXED = (
    Entry(("camera", "pixels"), (2, 2), "uint8"),
    Entry("switch", (), "bool"),
    Entry("position", (2,), "float64"),
)
SMALL = {"observations": PLAIN, "hidden_sizes": (16, 16), "history_size": 8, "history_heads": 2}
BOX = {"action_shape": (2,), "action_low": (0.0, -3.0), "action_high": (1.0, 5.0)}


def continuous(**options):
    return Architecture(**SMALL | BOX | options)


def discrete(**options):
    return Architecture(**SMALL | {"num_actions": 3} | options)


def random_observations(architecture, *batch):
    entries = {
        entry.key: (3 * torch.rand((*batch, *entry.shape))).to(getattr(torch, entry.dtype))
        for entry in architecture.observations
    }
    return TensorDict(entries, batch_size=batch)


def random_inputs(architecture, *batch):
    inputs = random_observations(architecture, *batch)
    inputs["history"] = torch.randn(*batch, *architecture.window_shape)
    inputs["history"][..., -1] = 1
    inputs["action"] = torch.rand((*batch, *architecture.action_shape))
    return inputs

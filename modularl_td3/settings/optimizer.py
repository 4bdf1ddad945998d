"""The settings of Adam and its batches."""

from dataclasses import dataclass
from typing import ClassVar

from modularl_td3 import defaults
from modularl_td3.settings.declaration import setting


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    section: ClassVar[str] = "Optimiser"

    lr: float = setting(defaults.UsualFloat(defaults.LR), "learning rate of Adam")
    lr_decay_updates: int = setting(
        0, "updates over which the learning rates fall linearly to lr_floor; 0 keeps them constant"
    )
    lr_floor: float = setting(
        0.1,
        "fraction of each learning rate that is left after its decay",
        most=1,
        needs=("lr_decay_updates",),
    )
    adam_betas: tuple[float, float] = setting(
        defaults.UsualTuple(defaults.BETAS),
        "decay rates of Adam's first and second moments",
        below=1,
    )
    adam_eps: float = setting(
        defaults.UsualFloat(defaults.EPSILON), "epsilon in Adam's denominator", positive=True
    )
    batch_size: int = setting(
        defaults.BATCH_SIZE, "transitions in each update", positive=True, most=2**22
    )

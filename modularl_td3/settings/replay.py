"""The settings of the replay buffers, and of how often they are learned from."""

from dataclasses import dataclass
from typing import ClassVar

from modularl_td3.settings.declaration import setting


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    section: ClassVar[str] = "Replay"

    buffer_size: int | None = setting(
        1_000_000, "capacity of the replay buffer, in transitions", positive=True
    )
    warmup_steps: int | None = setting(
        10_000, "steps collected before learning starts, with random actions or those of init_from"
    )
    updates_per_step: float | None = setting(
        1.0, "critic updates for each collected transition; may be a fraction", most=10_000
    )
    update_every: int = setting(
        1, "steps between bursts of updates; their total stays the same", positive=True
    )
    n_steps: int = setting(
        1,
        "rewards that a target sums before it bootstraps; 1 for one-step targets",
        positive=True,
        most=1000,
    )
    sequence_length: int = setting(
        16,
        "consecutive steps that a recurrent actor learns from at once",
        least=2,
        most=1024,
    )
    info_keys: tuple[str, ...] | None = setting(
        None, "numbers of the environment's info to store with each transition, such as a cost"
    )
    drop_time_outs: bool = setting(
        False,
        "accept a simulator that hides final observations, by leaving out the steps that a time "
        "limit ends",
    )
    replay: str = setting(
        "uniform",
        "how the replay buffer is sampled: uniformly, by TD error with importance weights, or by "
        "loss-adjusted priorities with a Huber loss",
        choices=("uniform", "prioritized", "lap"),
    )
    priority_alpha: float | None = setting(
        None,
        "exponent of the replay priorities, where 0 is uniform; if unset, 0.6, or 0.4 with lap",
        needs=("replay", "prioritized", "lap"),
    )
    priority_beta: float = setting(
        0.4,
        "exponent of the importance weights at the start; 1 corrects fully",
        most=1,
        needs=("replay", "prioritized"),
    )
    priority_anneal_updates: int = setting(
        1_000_000,
        "updates over which priority_beta rises to 1; 0 keeps it constant",
        needs=("replay", "prioritized"),
    )
    hindsight: int = setting(
        0,
        "hindsight experience replay: copies of each transition with a goal that was reached "
        "later; 0 for none",
        most=64,
    )
    image_shift: int | None = setting(
        None,
        "largest random shift of sampled images, in pixels; 0 for none; if unset, 1/21 of the "
        "shorter side",
    )
    recent_updates_per_step: float = setting(
        0.0,
        "extra updates for each collected transition, from the recent buffer, which holds the "
        "newest ones; 0 for none",
        most=10_000,
    )
    recent_share: float = setting(
        0.01,
        "capacity of the recent buffer, as a fraction of buffer_size",
        positive=True,
        most=1,
        needs=("recent_updates_per_step",),
    )
    success_updates_per_step: float = setting(
        0.0,
        "extra updates for each collected transition, from the success buffer, which holds those "
        "that led to a success; 0 for none",
        most=10_000,
    )
    success_size: int = setting(
        10_000,
        "capacity of the success buffer, in transitions",
        positive=True,
        needs=("success_updates_per_step",),
    )
    success_window: int = setting(
        10,
        "steps up to and including a success that enter the success buffer",
        positive=True,
        needs=("success_updates_per_step",),
    )
    success_predicate: str | None = setting(
        None,
        "a function, as module:function(), that says which steps of a batch are successes; if "
        "unset, those with a positive reward",
        needs=("success_updates_per_step",),
        takes_objects=True,
    )

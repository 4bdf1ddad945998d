"""FastTD3 (Seo et al., 2025)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import modularl_td3 as td3

ON_CPU = {
    "steps": 1_000_000,
    "num_envs": 64,
    "batch_size": 256,
    "hidden_sizes": (64, 64),
    "lr": 1e-3,
}
# An evaluation runs on the CPU, and a GPU waits for it.
MOST_EVALUATIONS_ON_CPU, MOST_EVALUATIONS_ON_GPU = 100, 20
FIRST_WITH_BF16 = (8, 0)  # the compute capability of Ampere
CROWDED_EDGE = 0.2  # of the targets' probability, on the two outermost atoms


class FastTD3Recipe(td3.TD3Recipe, section="Categorical critics"):
    """The recipe `fast-td3`: categorical critics, many envs and large batches, sized for a GPU."""

    atoms: int = td3.setting(
        101, "number of evenly spaced returns in a critic's distribution", least=2, most=10_000
    )
    v_min: float | None = td3.setting(
        None,
        "lowest return that a critic can represent; if unset, it follows the returns",
        least=-math.inf,
    )
    v_max: float | None = td3.setting(
        None,
        "highest return that a critic can represent; if unset, it follows the returns",
        least=-math.inf,
    )

    loss = "modularl_td3:CategoricalTD3Loss"  # type: ignore[assignment]
    steps: int = 50_000_000
    num_envs = 1024
    batch_size = 32_768
    hidden_sizes: tuple[int, ...] = (512, 256, 128)
    normalize = True
    tau = 0.1
    optimizer = "adamw"
    actor_weight_decay = 0.1
    critic_weight_decay = 0.1
    exploration = "per-env"
    exploration_noise = 0.4
    policy_noise = 0.001

    # Declared again, as `derived` gives them other values than their first texts say.
    buffer_size: int | None = td3.setting(
        None,
        "capacity of the replay buffer; if unset, 1,024 transitions an env, and at least a million",
    )
    warmup_steps: int | None = td3.setting(
        None, "steps collected before learning starts; if unset, 10 an env"
    )
    updates_per_step: float | None = td3.setting(
        None, "critic updates for each collected transition; if unset, 2 / num_envs"
    )
    critic_hidden_sizes: tuple[int, ...] | None = td3.setting(
        None, "widths of the critics' hidden layers; if unset, twice hidden_sizes"
    )
    bf16: bool | None = td3.setting(
        None, "run the networks in bfloat16 during updates; if unset, on for Ampere or newer GPUs"
    )
    eval_every: int | None = td3.setting(
        None,
        "steps between evaluations; 0 for none; if unset, long enough for at most "
        f"{MOST_EVALUATIONS_ON_CPU} evaluations on a CPU and {MOST_EVALUATIONS_ON_GPU} on a GPU",
    )

    presets: ClassVar = {
        "Pendulum-v1": {"steps": 100_000, "gamma": 0.98},
        "InvertedPendulum-v5": {"steps": 200_000},
    }

    @classmethod
    def preset_for(cls, env: str | None, device: str) -> dict[str, Any]:
        own = super().preset_for(env, device)
        if device.startswith("cpu"):
            return ON_CPU | own
        # Sixteen times the envs take as many more steps for the same number of updates.
        return own | {"steps": 16 * own["steps"]} if "steps" in own else own

    def derived(self, num_envs: int) -> dict[str, Any]:
        usual, on_cuda = super().derived(num_envs), self.device.startswith("cuda")
        most = MOST_EVALUATIONS_ON_GPU if on_cuda else MOST_EVALUATIONS_ON_CPU
        return usual | {
            "eval_every": usual["eval_every"] * math.ceil(self.steps / usual["eval_every"] / most),
            "bf16": on_cuda and _has_bf16(self.device),
            "buffer_size": max(1_000_000, 1024 * num_envs),
            "warmup_steps": 10 * num_envs,
            "updates_per_step": 2 / num_envs,
            "critic_hidden_sizes": tuple(2 * size for size in self.hidden_sizes),
        }

    def critic_outputs(self) -> int:
        return self.atoms

    def loss_arguments(self) -> dict[str, Any]:
        if self.replay == "lap":
            raise td3.InputError(
                f"lap needs a Huber loss, which {self.recipe} lacks. Use replay prioritized."
            )
        support = {"atoms": self.atoms, "v_min": self.v_min, "v_max": self.v_max}
        return super().loss_arguments() | support

    def review(self, row: dict[str, float]) -> str | None:
        if row.get("support_edge", 0) <= CROWDED_EDGE or (self.v_min, self.v_max) == (None, None):
            return None
        return (
            f"At step {row['step']:,}, {row['support_edge']:.0%} of the critics' targets lie at "
            "the edge of their support, where returns are clipped. Widen v_min and v_max."
        )


def _has_bf16(device: str) -> bool:
    import torch

    return torch.cuda.get_device_capability(device) >= FIRST_WITH_BF16

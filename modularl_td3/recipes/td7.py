"""TD7 (Fujimoto et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import modularl_td3 as td3

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule

PENDULUM: dict[str, Any] = td3.TD3Recipe.preset_for("Pendulum-v1", "cpu")
LONGEST_WAIT = 50_000  # steps without an update, beyond which episodes probably never end


class TD7Recipe(td3.TD3Recipe, section="TD7"):
    """The recipe `td7`, with the defaults of the authors' code."""

    critic: Callable = td3.setting(
        "modularl_td3:make_td7_critic",
        "the function that builds a critic from an Architecture and embedding_size",
        writes=(),  # it reads the embeddings, and so cannot be checked alone
    )
    pair_encoder: Callable = td3.setting(
        "modularl_td3:make_td7_encoder",
        "the function that builds the state-action encoder from an Architecture",
    )
    target_every: int = td3.setting(
        250, "updates between hard copies to the target networks", positive=True
    )
    cloning: float | None = td3.setting(
        None, "weight of the actor's behaviour cloning term; if unset, 0.1 offline and 0 online"
    )
    judged_episodes: int = td3.setting(
        20,
        "training episodes that assess a policy before it is kept as the best; 0 turns policy "
        "checkpoints off",
    )
    judging_start: int = td3.setting(
        750_000,
        "step from which judged_episodes assess a policy; before it, one episode does",
        needs=("judged_episodes",),
    )
    frames_per_batch: int | None = td3.setting(
        None,
        "steps collected before each round of updates, rounded up to a multiple of num_envs; "
        "if unset, num_envs, or 50 with judged_episodes 0",
    )

    actor = "modularl_td3:make_td7_actor"  # type: ignore[assignment]
    loss = "modularl_td3:TD7Loss"  # type: ignore[assignment]
    replay = "lap"
    warmup_steps: int | None = 25_000
    tau: float = 1.0

    presets: ClassVar = {"Pendulum-v1": PENDULUM | {"target_every": 50}}

    def derived(self, num_envs: int) -> dict[str, Any]:
        # Updates are released between batches, and should come just as an episode ends.
        one_step = {"frames_per_batch": num_envs} if self.judged_episodes else {}
        return super().derived(num_envs) | one_step | {"cloning": 0.1 if self.offline else 0.0}

    def unused(self) -> dict[str, td3.Unused]:
        own = {"judged_episodes": td3.Unused(0, "offline", "false")} if self.offline else {}
        copies = {"tau": td3.Unused(1.0, "recipe", "one without td7's target_every")}
        return super().unused() | own | copies

    def make_loss(
        self, actor: TensorDictModule, architecture: td3.Architecture, **parts: Any
    ) -> td3.TD3Loss:
        encoder = self.pair_encoder(architecture).to(self.device)
        return super().make_loss(actor, architecture, pair_encoder=encoder, **parts)

    def make_critic(self, architecture: td3.Architecture, **options: Any) -> TensorDictModule:
        return super().make_critic(architecture, embedding_size=self.hidden_sizes[0], **options)

    def loss_arguments(self) -> dict[str, Any]:
        own = {"target_every": self.target_every, "cloning": self.cloning}
        return super().loss_arguments() | own

    def make_keeper(self, actor: TensorDictModule) -> td3.PolicyKeeper:
        if not self.judged_episodes:
            return super().make_keeper(actor)
        for name, kept in ("average_updates", "an average"), ("prune_sparsity", "the last pruned"):
            if getattr(self, name):
                raise td3.InputError(
                    f"td7 keeps its best policy, not {kept}. Leave {name} out, "
                    "or set judged_episodes to 0."
                )
        return td3.PolicyCheckpoints(actor, episodes=self.judged_episodes, start=self.judging_start)

    def review(self, row: dict[str, float]) -> str | None:
        is_late = row["step"] >= (self.warmup_steps or 0) + LONGEST_WAIT
        if row["updates"] or not (self.judged_episodes and is_late):
            return super().review(row)
        return (
            f"At step {row['step']:,}, td7 still waits for a whole episode before it learns. "
            "Give the environment a time limit, or set judged_episodes to 0."
        )

"""Policies that a run evaluates and saves in place of its actor as it happens to stand."""

import copy
import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from modularl_td3 import checks
from modularl_td3.replay.steps import DONE, REWARD, columns_of, extent

AVERAGED_SHARE = 0.1  # of the updates so far, at most; or the untrained actor would linger


class PolicyKeeper:
    """Holds the policy that a run evaluates and saves: the actor, or a copy that a subclass keeps.

    A loop calls `release` with each collected batch, runs the updates for as many steps as that
    returns, and calls `learned`. So a subclass can also hold updates back. Numbers that it puts in
    the dict `memory` are saved with the copy.
    """

    def __init__(self, actor: nn.Module) -> None:
        self.actor = actor
        self.kept: nn.Module | None = None
        self.memory: dict[str, Any] = {}

    @property
    def policy(self) -> nn.Module:
        """The kept copy, or the actor itself until there is one."""
        return self.actor if self.kept is None else self.kept

    def keep(self) -> None:
        """Make the copy equal to the actor."""
        if self.kept is None:
            self.kept = copy.deepcopy(self.actor).requires_grad_(False)
        self.kept.load_state_dict(self.actor.state_dict())

    def release(self, batch: TensorDictBase, step: int) -> int:
        """Take the [env, time] batch that led to `step`. Return the steps to learn for now."""
        return batch.numel()

    def learned(self, updates: int) -> None:
        """Note that the actor has been through this many more updates."""

    def state_dict(self) -> dict[str, Any]:
        kept = None if self.kept is None else dict(self.kept.state_dict())
        return {"kept": kept, "memory": copy.deepcopy(self.memory)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory, self.kept = copy.deepcopy(state["memory"]), None
        if state["kept"] is not None:
            self.keep()
            self.policy.load_state_dict(state["kept"])


class AveragedPolicy(PolicyKeeper):
    """An exponential average of the actor's weights, over about the last `updates` updates.

    Early on it spans a tenth of the updates so far. A pruned weight is zero in it too.

    >>> actor = nn.Linear(1, 1)
    >>> average = AveragedPolicy(actor, updates=4)
    >>> _ = nn.init.constant_(actor.bias, 1), average.learned(100)
    >>> _ = nn.init.constant_(actor.bias, 5), average.learned(1)
    >>> average.policy.bias.item()
    2.0
    """

    def __init__(self, actor: nn.Module, *, updates: int) -> None:
        super().__init__(actor)
        self.updates = checks.count("updates", updates, least=1)
        self.memory = {"updates": 0}

    @torch.no_grad()
    def learned(self, updates: int) -> None:
        if not updates:
            return
        self.memory["updates"] += updates
        if self.kept is None:
            self.keep()
        span = max(1, min(self.updates, AVERAGED_SHARE * self.memory["updates"]))
        share = 1 - (1 - 1 / span) ** updates
        tensors = ([*one.parameters(), *one.buffers()] for one in (self.policy, self.actor))
        for average, now in zip(*tensors, strict=True):
            if not now.is_floating_point():
                average.copy_(now)
                continue
            average.lerp_(now, share).masked_fill_(now == 0, 0)
            if not now.requires_grad:  # a mask or a bound may be infinite, whose average is NaN
                average.copy_(average.where(average.isfinite(), now))


class PolicyCheckpoints(PolicyKeeper):
    """TD7's checkpoints: pause updates while the actor is judged, and keep it if it is the best.

    It is the best if the worst of its episodes is at least the record. The first episode below
    that ends the judging. Only episodes that it played from their start count, so the batches
    need "is_init".

    Args:
        episodes: how many episodes judge it from step `start` on. Before that, one does.
        discount: the share of the record that is left at `start`, since the worst of many
            episodes is lower than a single one.

    >>> checkpoints = PolicyCheckpoints(nn.Linear(3, 1), episodes=20, start=750_000)
    >>> checkpoints.record
    -inf
    """

    def __init__(
        self, actor: nn.Module, *, episodes: int = 20, start: int = 750_000, discount: float = 0.9
    ) -> None:
        super().__init__(actor)
        self.episodes = checks.count("episodes", episodes, least=1)
        self.start = checks.count("start", start, least=0)
        self.discount = checks.amount("discount", discount, most=1)
        self.memory = {"record": None, "needed": 1}
        self._judge_anew()

    @property
    def record(self) -> float:
        return -math.inf if self.memory["record"] is None else self.memory["record"]

    def release(self, batch: TensorDictBase, step: int) -> int:
        memory = self.memory
        memory["held"] += batch.numel()
        memory["returns"] += self._finished(batch)
        worst = min(memory["returns"], default=math.inf)
        if worst >= self.record:
            if len(memory["returns"]) < memory["needed"]:
                return 0
            memory["record"] = worst
            self.keep()
        if step >= self.start and memory["needed"] != self.episodes:
            memory["needed"] = self.episodes
            memory["record"] -= (1 - self.discount) * abs(self.record)  # lower, if negative too
        held = memory["held"]
        self._judge_anew()
        return held

    def _judge_anew(self) -> None:
        self.memory |= {"held": 0, "returns": [], "running": []}

    def _finished(self, batch: TensorDictBase) -> list[float]:
        """An env's running return is None until an episode starts under this actor."""
        entries = columns_of(batch, ("is_init", REWARD, DONE))
        num_envs, length = extent(entries)
        columns = [entry.reshape(num_envs, length).tolist() for entry in entries.values()]
        running = self.memory["running"] = self.memory["running"] or [None] * num_envs
        finished = []
        for env, steps in enumerate(zip(*columns, strict=True)):
            for starts, reward, ends in zip(*steps, strict=True):
                total = 0.0 if starts else running[env]
                running[env] = None if total is None else total + reward
                if ends and total is not None:
                    finished.append(running[env])
        return finished

"""The two ways in which `DeviceCollector` steps an environment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from modularl_td3.capture import Captured
from modularl_td3.envs.base import DONE_KEYS, BatchedEnv, Observation
from modularl_td3.envs.spaces import Key
from modularl_td3.errors import InputError

Policy = Callable[[TensorDictBase], TensorDictBase]
Entries = dict[Key, Tensor]  # a flat TensorDict without the cost of one

CARRIED = "_carried"  # prefixes the outputs of a step that are the next step's inputs


class TensorRollout:
    """Drives a `BatchedEnv` with bare tensors. A traceable one is captured with the policy."""

    def __init__(self, env: BatchedEnv, policy: Policy, *, compile: bool) -> None:
        self.env = env
        self.policy = policy
        self.inputs: Entries = {}  # what the policy sees next
        self._memory = memory_keys(policy)
        if env.traceable:
            self._step = Captured(
                self._whole_step, name="rollout", watch=modules(policy, env), enabled=compile
            )
        else:
            self._act = Captured(
                self._decide, name="policy", watch=modules(policy), enabled=compile
            )

    def reset(self, mask: Tensor) -> None:
        mask = mask.reshape(-1, 1)
        memory = {key: self.inputs[key] for key in self._memory if key in self.inputs}
        inputs = self._next_inputs(self.env.restart(mask), memory, mask)
        inputs["is_init"] = mask | self.inputs.get("is_init", False)
        self.inputs = inputs

    def run(self, steps: int) -> TensorDict:
        rows = [self._take_step() for _ in range(steps)]
        entries = {key: stack_in_time([row[key] for row in rows]) for key in rows[0]}
        # These follow from the rest, so no step spends time on them.
        done = entries["next", "terminated"] | entries["next", "truncated"]
        entries["next", "done"] = done
        for key in (*DONE_KEYS, ("next", "is_init")):
            entries[key] = torch.zeros_like(done)
        return TensorDict(entries, batch_size=(self.env.num_envs, steps), device=self.env.device)

    def save(self) -> dict[str, Any]:
        return TensorDict(self.inputs).clone().to_dict()

    def load(self, saved: dict[str, Any]) -> None:
        self.inputs = flat(TensorDict(saved).to(self.env.device).clone())

    def _take_step(self) -> Entries:
        inputs = self.inputs
        if any(key not in inputs for key in self._memory):
            return self._first_recurrent_step()
        if not self.env.traceable:
            row, self.inputs = self._apply(self._act(inputs))
            return inputs | row
        row = self._step(inputs)
        self.inputs = {key: row[CARRIED, key] for key in inputs}
        return inputs | {key: value for key, value in row.items() if key[0] != CARRIED}

    def _first_recurrent_step(self) -> Entries:
        """Run eagerly: the memory's shape is known only once the policy has written it."""
        inputs = self.inputs
        row, self.inputs = self._apply(self._decide(inputs))
        return {key: torch.zeros_like(self.inputs[key]) for key in self._memory} | inputs | row

    def _whole_step(self, inputs: Entries) -> dict[Any, Tensor]:
        row, inputs = self._apply(self._decide(inputs))
        return row | {(CARRIED, key): value for key, value in inputs.items()}

    def _decide(self, inputs: Entries) -> Entries:
        written = act(self.policy, inputs, self.env)
        expected = self.env.full_action_spec["action"].shape
        if "action" not in written or written["action"].shape != expected:
            shapes = {key: list(value.shape) for key, value in written.items()}
            raise InputError(
                f"the policy must write an 'action' of shape {list(expected)}, but wrote {shapes}."
            )
        return written

    def _apply(self, written: Entries) -> tuple[Entries, Entries]:
        """Step and reset; return the new entries of this step's row, and the next inputs."""
        observation, reward, terminated, truncated = self.env.advance(written["action"])
        row = written | {under_next(key): value for key, value in observation.items()}
        row["next", "reward"] = reward
        row["next", "terminated"] = terminated
        row["next", "truncated"] = truncated
        done = terminated | truncated
        memory = {key: written[under_next(key)] for key in self._memory}
        return row, self._next_inputs(self.env.restart(done), memory, done)

    @staticmethod
    def _next_inputs(observation: Observation, memory: Entries, is_init: Tensor) -> Entries:
        inputs = observation | {"is_init": is_init}
        for key, value in memory.items():
            inputs[key] = value.masked_fill(is_init.reshape(-1, *[1] * (value.ndim - 1)), 0)
        return inputs


class TorchRLRollout:
    """Drives any other TorchRL env through `step_and_maybe_reset`. Only the policy is captured."""

    def __init__(self, env: EnvBase, policy: Policy, *, compile: bool) -> None:
        self.env = env
        self._known = [*env.observation_keys, *env.state_keys, *env.done_keys]
        for key in memory_keys(policy):
            if key not in self._known:
                raise InputError(
                    f"the policy carries {key!r} from step to step, but the env has no such entry. "
                    "Append a torchrl.envs.TensorDictPrimer for it to the env."
                )
        self._act = Captured(
            lambda inputs: act(policy, inputs, env),
            name="policy",
            watch=modules(policy),
            enabled=compile,
        )
        self._current: TensorDictBase | None = None

    def reset(self, mask: Tensor) -> None:
        if self._current is None or mask.all():
            self._current = self.env.reset()
            return
        shape = self.env.full_done_spec["done"].shape
        self._current["_reset"] = mask.reshape(shape)
        self._current = self.env.reset(self._current, select_reset_only=True)

    def run(self, steps: int) -> TensorDictBase:
        assert self._current is not None
        rows = []
        for _ in range(steps):
            current = self._current.clone()  # the env may have handed out its own state
            entries = flat(current)
            current.update(self._act({key: entries[key] for key in self._known if key in entries}))
            row, self._current = self.env.step_and_maybe_reset(current)
            rows.append(row.clone())
        return torch.stack(rows, dim=len(self.env.batch_size))


def act(policy: Policy, inputs: Entries, env: EnvBase) -> Entries:
    """Run the policy as it behaves in collection, and return the entries that it wrote."""
    tensordict = TensorDict(inputs, batch_size=env.batch_size)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM), in_eval_mode(policy):
        entries = flat(policy(tensordict))
    # A copy, because a policy may hand out a buffer that its next call overwrites.
    return {key: value.clone() for key, value in entries.items() if value is not inputs.get(key)}


@contextmanager
def in_eval_mode(policy: Policy) -> Iterator[None]:
    """Leave each module's flag as it was: a learner may be training the same networks."""
    training = [part for root in modules(policy) for part in root.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def memory_keys(policy: Policy) -> list[Key]:
    """The keys that a recurrent policy writes under "next", to read them a step later."""
    written = [key for key in getattr(policy, "out_keys", ()) if isinstance(key, tuple)]
    return [key[1] if len(key) == 2 else key[1:] for key in written if key[0] == "next"]


def stack_in_time(tensors: list[Tensor]) -> Tensor:
    # One transposing copy is quicker than a stack along dimension 1, which scatters each step.
    return torch.stack(tensors).transpose(0, 1).contiguous()


def under_next(key: Key) -> tuple[str, ...]:
    return ("next", key) if isinstance(key, str) else ("next", *key)


def flat(tensordict: TensorDictBase) -> Entries:
    return dict(tensordict.items(include_nested=True, leaves_only=True))


def modules(*candidates: object) -> list[nn.Module]:
    return [candidate for candidate in candidates if isinstance(candidate, nn.Module)]

"""The private names of TorchRL and TensorDict that we rely on. None is touched before its use."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import ReplayBuffer, Sampler, Storage
from torchrl.envs import ParallelEnv, SerialEnv, TransformedEnv
from torchrl.objectives import LossModule


def unchecked_tensordict(
    entries: dict[str, Any], shape: torch.Size, device: torch.device, names: list[str | None]
) -> TensorDict:
    """Wrap tensors and TensorDicts that are known to fit, without the constructor's checks."""
    return TensorDict._new_unsafe(entries, shape, device, names=names, nested=False)


def buffer_lock(buffer: ReplayBuffer) -> AbstractContextManager:
    """What `buffer.sample` and `buffer.extend` hold while they work."""
    return buffer._replay_lock


def sampler_generator(sampler: Sampler) -> torch.Generator | None:
    """What the buffer's `generator` argument or `set_rng` gave."""
    return sampler._rng


def stored_rows(storage: Storage) -> Any:
    """All of a tensor storage's memory. `storage[:]` has only the rows filled so far."""
    return storage._storage


def alters_samples(buffer: ReplayBuffer) -> bool:
    """Whether anything comes between the rows that the sampler picks and the batch."""
    collates = getattr(buffer._collate_fn, "__name__", None) != "_collate_id"
    return bool(buffer.transform or buffer._sample_unit or buffer._prefetch or collates)


def adopt_rows(storage: Storage, rows: TensorDictBase) -> None:
    """Give a lazy storage its memory. It would log a line, and only allocate on a write."""
    storage._storage, storage.initialized = rows, True


def write_cursor(buffer: ReplayBuffer) -> int:
    """The slot that a round-robin writer fills next."""
    return buffer.writer._cursor


def count_writes(buffer: ReplayBuffer, count: int) -> None:
    """Do the bookkeeping of `extend`, for rows that were copied straight to the cursor."""
    storage, writer = buffer.storage, buffer.writer
    writer._cursor = (writer._cursor + count) % storage.max_size
    writer._write_count += count
    storage._len = min(storage._len + count, storage.max_size)
    storage._bump_mutation_revision()  # slice samplers cache the episodes' bounds by it


def wake_samplers(buffer: ReplayBuffer) -> None:
    """Let `sample(wait=True)` look again. Call it after releasing the lock."""
    buffer._notify_replay_state_change()


def loss_device(loss: LossModule) -> torch.device | None:
    """The device of a loss's parameters, if they are all on one."""
    return loss._default_device


def present_estimator(loss: LossModule) -> Any:
    """The value estimator or None, where `loss.value_estimator` would build one."""
    return loss._value_estimator


def estimator_settings(loss: LossModule, kind: Any, **given: Any) -> tuple[Any, Any]:
    """Fill in the defaults. An estimator or its class is installed at once, and gives Nones."""
    return loss._prepare_value_estimator_kwargs(kind, **given)


def reduce_loss(loss: LossModule, losses: Tensor, batch: TensorDictBase) -> Tensor:
    """Apply the batch's importance weights and mask, and the loss's reduction."""
    return loss._reduce_loss(losses, batch, weights=loss._maybe_get_priority_weight(batch))


def refuse_key_arguments(loss: LossModule, **keys: Any) -> None:
    """Raise TorchRL's own error, which points to `set_keys`, for any that is not None."""
    loss._set_deprecated_ctor_keys(**keys)


def note_target_updater(loss: LossModule) -> None:
    """Stop the warning that nothing moves the targets."""
    loss._has_update_associated.update(dict.fromkeys(loss._has_update_associated, True))


def run_post_loss_hooks(trainer: Any, batch: TensorDictBase) -> None:
    trainer._post_loss_hook(batch)


def serial_members(env: Any) -> list[Any]:
    """The environments of a `SerialEnv`, which builds them when it starts."""
    if env.is_closed:
        env.start()
    return env._envs


def wrapped_env(env: Any) -> Any:
    """The other library's environment inside a `GymWrapper` or its like, or None."""
    return vars(env).get("_env")


def info_entries(env: Any) -> set[Any]:
    """The keys of the observation spec that an info reader fills, of Gymnasium's info."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    if isinstance(env, SerialEnv):
        return info_entries(serial_members(env)[0])
    if isinstance(env, ParallelEnv):
        if env.is_closed:
            env.start()
        with suppress(AttributeError):  # its members are no `GymLikeEnv`
            return _filled_by(next(iter(env.info_dict_reader)))
    return _filled_by(vars(env).get("_info_dict_reader") or ())


def _filled_by(readers: Any) -> set[Any]:
    specs = (reader.info_spec for reader in readers)
    return {key for spec in specs if spec is not None for key in spec.keys(True, True)}

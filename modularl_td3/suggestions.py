"""The name that was meant, after a slip or from another library."""

import difflib
from collections.abc import Iterable

# What Stable-Baselines3, CleanRL and the TD3 paper's code call our settings.
OTHER_LIBRARIES = {
    "action_noise": "exploration_noise",
    "activation_fn": "activation",
    "clip_range": "clip_epsilon",
    "discount": "gamma",
    "ent_coef": "entropy_weight",
    "eval_freq": "eval_every",
    "expl_noise": "exploration_noise",
    "exploration_final_eps": "final_epsilon",
    "exploration_fraction": "epsilon_decay_steps",
    "exploration_initial_eps": "epsilon",
    "gradient_steps": "updates_per_step",
    "learning_rate": "lr",
    "learning_starts": "warmup_steps",
    "log_interval": "log_every",
    "max_timesteps": "steps",
    "n_critics": "num_critics",
    "n_envs": "num_envs",
    "n_epochs": "epochs",
    "n_eval_episodes": "eval_episodes",
    "n_sampled_goal": "hindsight",
    "net_arch": "hidden_sizes",
    "policy_freq": "policy_delay",
    "policy_frequency": "policy_delay",
    "policy_kwargs": "hidden_sizes",
    "reward_threshold": "stop_at_return",
    "save_freq": "checkpoint_every",
    "start_timesteps": "warmup_steps",
    "target_noise_clip": "noise_clip",
    "target_policy_noise": "policy_noise",
    "tensorboard_log": "logger",
    "total_timesteps": "steps",
    "train_freq": "update_every",
    "verbose": "quiet",
}
# Where the value cannot just be copied.
DIFFERENCES = {
    "action_noise": "It is a σ, in half-ranges of the action.",
    "exploration_fraction": "It counts steps.",
    "gradient_steps": "It is gradient_steps / (train_freq × n_envs).",
    "log_interval": "It counts steps.",
    "tensorboard_log": "Set it to tensorboard.",
    "train_freq": "It counts the steps of all environments.",
    "verbose": "It is the opposite.",
}


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the valid name that was meant, or "" if none is near.

    >>> [suggest(name, ["batch_size", "lr"]) for name in ("batchsize", "learning_rate", "size")]
    ["Did you mean 'batch_size'?", "Did you mean 'lr'?", '']
    """
    typed, spellings = _plain(name), {_plain(one): one for one in valid}
    if (ours := OTHER_LIBRARIES.get(typed)) in spellings:
        return f"Did you mean {spellings[ours]!r}? {DIFFERENCES.get(typed, '')}".strip()
    near = [one for one in spellings if _is_near(typed, one)]
    nearest = difflib.get_close_matches(typed, near, 1, cutoff=0)
    return f"Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def _is_near(typed: str, valid: str) -> bool:
    """A slip of a letter in four, a name cut short, or its words in another order."""
    blocks = difflib.SequenceMatcher(None, typed, valid).get_matching_blocks()
    shared, length = sum(block.size for block in blocks), max(len(typed), len(valid))
    is_slip = shared > 0 and length - shared <= max(1, length // 4)
    is_short = len(typed) >= 3 and valid.startswith(typed)
    return is_slip or is_short or sorted(typed.split("_")) == sorted(valid.split("_"))

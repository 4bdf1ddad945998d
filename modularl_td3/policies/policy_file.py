"""A policy in one file: a description to rebuild its network from, and the weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.paths import user_path
from modularl_td3.storage.tensor_file import UnreadableFile, read_tree, write_tree


def write_policy(
    path: str | Path, description: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> None:
    """Replace the file atomically."""
    write_tree(Path(path), "policy", {"description": description, "weights": weights})


def read_policy(path: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the description and the weights, which are on the CPU."""
    try:
        policy = read_tree(user_path(path), "policy")
    except OSError as error:
        raise InputError(
            f"The policy file {path} cannot be read ({error.strerror}). "
            "Check the path, and that the run went far enough to save a policy."
        ) from error
    except UnreadableFile as error:
        raise InputError(f"{path} {error}. Use a whole copy of a run's policy file.") from error
    return policy["description"], policy["weights"]

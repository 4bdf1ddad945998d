"""Which of a file's columns or arrays hold what."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from modularl_td3.errors import InputError
from modularl_td3.suggestions import suggest

# The names that a role has unless the user gives it others. D4RL's come first.
USUAL_NAMES = {
    "observation": ("observations", "observation"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "next_observation": ("next_observations", "next_observation"),
    "next_action": ("next_actions", "next_action"),
    "terminated": ("terminals", "terminated", "terminations", "terminal"),
    "truncated": ("timeouts", "truncated", "truncations", "timeout"),
    "done": ("dones", "done"),
    "episode": ("episode", "episode_id"),
    "step": ("step",),
}
REQUIRED = ("observation", "action", "reward")
OBSERVATIONS = ("observation", "next_observation")
SCALARS = ("reward", "terminated", "truncated", "done", "step")

# A role, and after it the keys that lead to an entry of a Dict observation.
Slot = tuple[str, ...]
Names = dict[Slot, list[str]]


def parse_columns(columns: Any) -> Names:
    """Check the user's `columns`, and flatten its tables."""
    if not isinstance(columns, Mapping):
        raise InputError(
            f"columns is {columns!r}, but must map roles to names, as in "
            "{'observation': ['x', 'v'], 'action': 'force', 'reward': 'r', 'episode': 'run'}."
        )
    roles = {name: role for role, names in USUAL_NAMES.items() for name in (role, *names)}
    given: Names = {}
    for name, value in columns.items():
        if name not in roles:
            raise InputError(
                f"columns has {name!r}, but the roles are {', '.join(USUAL_NAMES)}. "
                + suggest(str(name), USUAL_NAMES)
            )
        if any(slot[0] == roles[name] for slot in given):
            raise InputError(f"columns names the {roles[name]} twice. Remove {name!r}.")
        given.update(_flatten((roles[name],), value))
    return given


def _flatten(slot: Slot, value: Any) -> Iterator[tuple[Slot, list[str]]]:
    if isinstance(value, Mapping) and value and slot[0] in OBSERVATIONS:
        for key, entry in value.items():
            yield from _flatten((*slot, str(key)), entry)
        return
    names = [value] if isinstance(value, str) else value
    optional = len(slot) == 1 and slot[0] not in REQUIRED
    if not (
        isinstance(names, Sequence)
        and all(isinstance(name, str) and name.strip() for name in names)
        and (names or optional)
    ):
        raise InputError(
            f"columns gives {value!r} for {'.'.join(slot)}, but that must be a name or a list of "
            "names."
        )
    yield slot, list(names)


def wanted_names(given: Names) -> list[str]:
    """Return the names by which a header is known."""
    named = {slot[0] for slot in given}
    usual = [name for role in REQUIRED if role not in named for name in USUAL_NAMES[role]]
    return [name for names in given.values() for name in names] + usual


def assign(
    given: Names, find: Callable[[str], list[str]], available: Sequence[str], source: object
) -> Names:
    """Return the file's own names for each role that it has. `find` looks one name up."""
    listed = ", ".join(map(repr, available[:40])) + ", ..." * (len(available) > 40)
    found: Names = {}
    owners: dict[str, Slot] = {}
    for slot, names in given.items():
        for name in names:
            if not (matches := find(name)):
                raise InputError(
                    f"{source} has no {name!r} for the {'.'.join(slot)}, only {listed}. "
                    + suggest(name, available)
                )
            for match in matches:
                if match in owners and not _may_share(owners[match][0], slot[0]):
                    raise InputError(
                        f"columns takes {match!r} for the {'.'.join(owners[match])} and again for "
                        f"the {'.'.join(slot)}. Name it once, or narrow the pattern."
                    )
                owners[match] = slot
            found.setdefault(slot, []).extend(matches)
    for role in [role for role in USUAL_NAMES if all(slot[0] != role for slot in given)]:
        unclaimed = [name for usual in USUAL_NAMES[role] for name in find(usual)]
        if unclaimed := [name for name in unclaimed if name not in owners]:
            found[role,] = unclaimed[:1]
        elif role in REQUIRED:
            other_way = " Or give a function as reward=." if role == "reward" else ""
            raise InputError(
                f"{source} has no {USUAL_NAMES[role][0]!r}, only {listed}. Say which hold the "
                f"{role}, as in columns={{{role!r}: ...}}.{other_way}"
            )
    return found


def _may_share(*roles: str) -> bool:
    """A time can be observed too, and a fixed goal is its own next value."""
    return len(set(roles)) == 2 and "observation" in roles and "action" not in roles

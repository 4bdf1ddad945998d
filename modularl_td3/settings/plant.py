"""The settings for learning on a real plant."""

from dataclasses import dataclass
from typing import ClassVar

from modularl_td3.settings.declaration import setting


@dataclass(frozen=True, kw_only=True)
class PlantSettings:
    section: ClassVar[str] = "A real plant"

    realtime: bool = setting(
        False, "act in a thread that never waits for learning, on an env that keeps its own pace"
    )
    controller: str | None = setting(
        None,
        "a function from an observation to an action, as module:function, that drives the "
        "warm-up and that the policy then imitates; if unset, the warm-up is random",
        takes_objects=True,
    )
    applied_action: str | None = setting(
        None,
        "the key in the env's info of the action that the plant really got, which replay then "
        "stores; if unset, replay stores the action that was sent",
    )

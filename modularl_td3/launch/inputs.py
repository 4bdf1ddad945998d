"""What else makes a run the one that it is, beside its settings: `inputs.toml`."""

import inspect
from typing import Any

from modularl_td3.errors import InputError
from modularl_td3.launch.resolve import Values
from modularl_td3.settings.fingerprints import recorded
from modularl_td3.settings.import_names import short_name
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.settings_file import write_settings

NOT_GIVEN: Any = ...


def callback_entry(callback: Any) -> Values:
    """A sweep wraps the user's callback, or None, in one that only watches."""
    callback = None if callback is None else inspect.unwrap(callback)
    return {} if callback is None else {"callback": short_name(recorded(callback))}


def write_inputs(folder: RunFolder, inputs: Values) -> None:
    if inputs:
        write_settings(folder.inputs, inputs)


def require_callback_decided(folder: RunFolder, callback: Any) -> None:
    inputs = folder.read_inputs()
    then = inputs.get("resumed_with", {}).get("callback", inputs.get("callback"))
    if callback is NOT_GIVEN and then not in (None, "none"):
        raise InputError(
            f"The run had the callback {then}, which may change what it learns. Give it again as "
            "callback= or --callback, or go on without it by callback=None or --no-callback."
        )


def note_resume(folder: RunFolder, then: Values, now: Values) -> None:
    """Record what was passed to `resume` that may differ, so that no report pools the run."""
    inputs = folder.read_inputs()
    changes, first = inputs.get("resumed_with", {}), {"callback": "none"} | then | inputs
    changes |= {k: v for k, v in now.items() if k in changes or v != first.get(k)}
    write_inputs(folder, inputs | ({"resumed_with": changes} if changes else {}))

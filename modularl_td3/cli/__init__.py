"""The `modularl-td3` command. It imports torch only once the arguments have passed their checks."""

import io
import sys
import warnings
from collections.abc import Sequence

from rich.text import Text

from modularl_td3.cli import commands
from modularl_td3.cli.parser import parse
from modularl_td3.console import alert
from modularl_td3.errors import SAVED, InputError, RunError
from modularl_td3.local_modules import from_the_working_folder
from modularl_td3.requirements import blaming_old_releases


def main(argv: Sequence[str] | None = None) -> int:
    """Return 2 for input that was refused, 1 for a run that failed, and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), from_the_working_folder():
        warnings.showwarning = _show_warning
        try:
            given = parse(sys.argv[1:] if argv is None else argv)
            with blaming_old_releases():
                getattr(commands, given.pop("command"))(**given)
        except (InputError, RunError) as error:
            alert("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
            return 2 if isinstance(error, InputError) else 1
        except OSError as error:  # a lost connection, whose traceback would only hide the cause
            if not (notes := [n for n in getattr(error, "__notes__", ()) if n.startswith(SAVED)]):
                raise
            alert(f"Error: {type(error).__name__}: {error}\n{notes[0]}")
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


def _show_warning(message: Warning | str, *where: object, **options: object) -> None:
    alert(f"Warning: {Text.from_ansi(str(message)).plain}")  # Gymnasium colours its own

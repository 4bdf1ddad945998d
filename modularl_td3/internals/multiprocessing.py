"""The private names of Python's `multiprocessing` that we rely on."""

from multiprocessing import current_process


def is_importing_main() -> bool:
    """Whether this is a spawned child that is still importing its parent's script."""
    return getattr(current_process(), "_inheriting", False)

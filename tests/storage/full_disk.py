"""A disk that fills up, as far as this process can tell."""

import resource
from contextlib import contextmanager


@contextmanager
def full_disk(room):
    """Make the operating system refuse to grow any file beyond `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

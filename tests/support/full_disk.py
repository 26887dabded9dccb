"""A full disk, for tests of the commands that write files."""

import resource
from contextlib import contextmanager


@contextmanager
def full_disk(room):
    """No file that this process writes can grow past so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

"""Makes writes fail as a full disk does."""

import contextlib

import pytest


@contextlib.contextmanager
def file_size_limit(size):
    """A write past `size` fails in the kernel, as it does on a full disk, whichever library makes it."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

import resource
import sys
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def full_disk(nbytes):
    """No file can grow past `nbytes`. Python would cache a cut-off module, so it caches none."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

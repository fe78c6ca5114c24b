"""Reading files that a running job replaces.

On a local file system an open file outlives its replacement. On NFS it does not: reading on fails with ESTALE.
"""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

Read = TypeVar("Read")
_PAUSES_SECONDS = (0, 0.01, 0.1, 0.5, 1, 2)


def retry_if_stale(read: Callable[[], Read]) -> Read:
    """`read` must open the file anew each time."""
    for pause in _PAUSES_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return read()

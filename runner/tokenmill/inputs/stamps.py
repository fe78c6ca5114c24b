"""What a file system says of a file that changes when the file does."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    size: int
    version: str | None
    """A local file's modification time, or a store's ETag or the like. None where a store has nothing of the kind."""
    inode: int | None = None
    ctime_ns: int | None = None

    @classmethod
    def of(cls, path: str | Path) -> "Stamp":
        # Opening the file makes an NFS client ask the server, where `stat` would trust its cache.
        with open(path, "rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
        return cls(stat.st_size, str(stat.st_mtime_ns), stat.st_ino, stat.st_ctime_ns)

    def is_unwritten_since(self, earlier: "Stamp") -> bool:
        """Not written to and not replaced. A chmod or a new link changes the ctime alone, and a remount the inode."""
        is_same_file = self.inode == earlier.inode or self.ctime_ns == earlier.ctime_ns
        return is_same_file and (self.size, self.version) == (earlier.size, earlier.version)

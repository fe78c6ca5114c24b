"""Files that appear whole or not at all."""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def publish(draft: BinaryIO, target: Path, *, durable: bool = True) -> None:
    """Close a finished draft and rename it into place. If durable, it outlives a crash of the machine."""
    with draft:
        if durable:
            draft.flush()
            os.fsync(draft.fileno())
    os.replace(draft.name, target)
    if durable:
        sync_folder(target.parent)


def write_atomically(target: Path, text: str, draft_path: Path | None = None, *, durable: bool = True) -> None:
    """The draft is by default a hidden file beside the target."""
    draft_path = draft_path or target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft_path.open("wb") as draft:
            draft.write(text.encode())
            publish(draft, target, durable=durable)
    except BaseException:
        with suppress(OSError):
            draft_path.unlink()
        raise


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder outlive a crash of the machine."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have nothing to sync for a folder
            raise
    finally:
        os.close(descriptor)

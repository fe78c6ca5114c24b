"""Recognises a file of any size quickly."""

import hashlib
import os
from typing import IO

SAMPLED_BLOCKS = 16
_BLOCK_BYTES = 2**16


def sampled_digest(file: IO[bytes], num_blocks: int = SAMPLED_BLOCKS) -> str:
    """The size, and a hash of a small file or of blocks spread over a large one, from its header to its footer."""
    size, digest = file.seek(0, os.SEEK_END), hashlib.sha256()
    if size <= 4 * num_blocks * _BLOCK_BYTES:
        spans = [(0, size)]
    else:
        last = size - _BLOCK_BYTES
        spans = [(last * block // (num_blocks - 1), _BLOCK_BYTES) for block in range(num_blocks)]
        file.seek(size - 8)
        if (tail := file.read(8)).endswith(b"PAR1"):
            footer_bytes = min(size, int.from_bytes(tail[:4], "little") + 8)
            spans.append((size - footer_bytes, footer_bytes))
    for start, length in spans:
        file.seek(start)
        digest.update(file.read(length))
    return f"{size} bytes, {digest.hexdigest()[:24]}"

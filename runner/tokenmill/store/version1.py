"""Reads the manifest of format version 1, which had settings and files in one table. Its parts are as today's."""

import hashlib
import json
import os
from typing import IO, Any

from tokenmill.store.bounds import Bounds

_BLOCK_BYTES = 2**16


def migrate(content: dict[str, Any]) -> dict[str, Any]:
    """The same manifest in today's form."""
    table, job = content["fingerprint"], content["job"]
    files = {name: digest for name, digest in table.items() if " file " in name and not name.startswith("engine.")}
    settings = {name: value for name, value in table.items() if name not in files and name != "sampling.max_tokens"}
    backend, dtype = settings["engine.backend"], settings["engine.dtype"]
    if dtype == "auto" or backend == "trtllm":  # the model's files decide it
        del settings["engine.dtype"]
    elif (backend, dtype, job["engine"]["quantization"]) == ("builtin", "float16", "fp8"):
        settings["engine.dtype"] = job["engine"]["dtype"].replace("auto", "bfloat16")  # which is what ran
    return {name: content[name] for name in ("began_at", "num_rows", "job", "tokenizer_folder")} | {
        "job_id": hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:20],
        "settings": settings,
        "mends": [],
        "bounds": Bounds.of(job, 0, job["engine"]["max_sequence_tokens"] or 0),
        "input_files": [
            {"name": name.removeprefix("input file "), "digest": digest}
            for name, digest in files.items()
            if name.startswith("input")
        ],
        "model_files": [
            {"name": name, "digest": digest} for name, digest in files.items() if not name.startswith("input")
        ],
    }


def has_digest(file: IO[bytes], digest: str | None) -> bool:
    """A tokenizer's file was hashed whole. Others were sampled: in 16 blocks, or among over 1,000 input files in 3."""
    if " bytes, " not in (digest or ""):
        return hashlib.sha256(file.read()).hexdigest()[:20] == digest
    return any(_sampled_digest(file, num_blocks) == digest for num_blocks in (16, 3))


def _sampled_digest(file: IO[bytes], num_blocks: int) -> str:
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

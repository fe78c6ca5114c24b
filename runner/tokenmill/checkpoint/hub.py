"""Fetches a model's files from the Hugging Face hub into its cache, once."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from tokenmill.errors import InvalidJob, JobFailed

log = logging.getLogger(__name__)

_PATTERNS = {
    "config": ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"],
    "weights": ["*.safetensors", "*.engine"],
    "code": ["*.py"],
}
_OTHER_COPIES = ["*/*", "consolidated*"]


def fetch(setting: str, repository: str, revision: str | None, *, weights: bool, code: bool) -> Path:
    """The snapshot's folder, which is named after its commit.

    What was fetched before is used without asking the hub. So ranks and later attempts need no network, and a branch
    that moves during a job does not change its model.
    """
    from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache

    kinds = ["config", *(["weights"] if weights else []), *(["code"] if code else [])]
    try:
        for name in ("config.json", "tokenizer_config.json"):
            cached = try_to_load_from_cache(repository, name, revision=revision)
            if isinstance(cached, str) and all(_is_whole(Path(cached).parent, kind) for kind in kinds):
                return Path(cached).parent
        log.info("Fetching %s (%s) from the hub", repository, ", ".join(kinds))
        patterns = [pattern for kind in kinds for pattern in _PATTERNS[kind]]
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_COPIES
        )
    except errors.HFValidationError:
        raise InvalidJob(f"{setting}: {repository} is neither a folder nor a hub id such as owner/name") from None
    except errors.GatedRepoError:
        raise InvalidJob(f"{setting}: {repository} is gated. Accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise InvalidJob(f"engine.revision: {repository} has no revision {revision}") from None
    except errors.RepositoryNotFoundError:
        raise InvalidJob(
            f"{setting}: {repository} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN"
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"the hub failed: {error.__cause__ or error}"
        raise InvalidJob(f"{setting}: {repository} is not a folder, nor whole in the hub's cache, and {why}") from None
    except OSError as error:
        raise JobFailed(f"{setting}: could not fetch {repository}: {error}") from None
    if not constants.HF_HUB_OFFLINE:
        for kind in kinds:
            _write_receipt(Path(folder), kind)
    return Path(folder)


def _receipt(snapshot: Path, kind: str) -> Path:
    """It lists the files of one kind. Other programs fetch single files, so a snapshot alone may be partial."""
    return snapshot.parent.parent / ".tokenmill" / f"{snapshot.name}.{kind}"


def _is_whole(snapshot: Path, kind: str) -> bool:
    receipt = _receipt(snapshot, kind)
    return receipt.is_file() and all((snapshot / name).is_file() for name in receipt.read_text().splitlines())


def _write_receipt(snapshot: Path, kind: str) -> None:
    names = [file.name for pattern in _PATTERNS[kind] for file in snapshot.glob(pattern)]
    receipt = _receipt(snapshot, kind)
    with suppress(OSError):  # a read-only cache only means that the hub is asked again
        if names or kind == "code":
            receipt.parent.mkdir(exist_ok=True)
            draft = receipt.with_name(f"{receipt.name}.{os.getpid()}")
            draft.write_text("\n".join(names))
            draft.replace(receipt)

"""Fetches a model's files from the Hugging Face hub into its cache, once."""

import logging
import secrets
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from tokenmill.errors import InvalidJob, JobFailed

log = logging.getLogger(__name__)

_PATTERNS = {
    "config": ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"],
    "weights": ["*.safetensors", "*.engine"],
    "code": ["*.py"],
}
# Of what lies in subfolders, only a tokenizer's additional_chat_templates/*.jinja is wanted.
_OTHER_COPIES = ["consolidated*", *(f"*/{each}" for kind in _PATTERNS.values() for each in kind if each != "*.jinja")]


def fetch(setting: str, repository: str, revision: str | None, *, weights: bool, code: bool) -> Path:
    """The snapshot's folder, which is named after its commit.

    What was fetched before is used without asking the hub. So ranks and later attempts need no network, and a branch
    that moves during a job does not change its model.
    """
    from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache

    kinds = ["config", *(["weights"] if weights else []), *(["code"] if code else [])]
    try:
        for name in ("config.json", "tokenizer_config.json", "adapter_config.json"):
            cached = try_to_load_from_cache(repository, name, revision=revision)
            if isinstance(cached, str) and all(_missing(Path(cached).parent, kind) == [] for kind in kinds):
                return Path(cached).parent
        log.info("Fetching %s (%s) from the hub", repository, ", ".join(kinds))
        _note_what_is_there(repository, revision)
        patterns = [pattern for kind in kinds for pattern in _PATTERNS[kind]]
        folder = Path(
            snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_COPIES)
        )
        # When the hub does not answer, that returns whatever the cache has.
        if missing := [name for kind in kinds for name in _missing(folder, kind) or ()]:
            raise errors.LocalEntryNotFoundError(f"{missing[0]} is missing")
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
        problem = f"{setting}: {repository} is not a folder, nor whole in the hub's cache"
        if constants.HF_HUB_OFFLINE:
            raise InvalidJob(f"{problem}, and HF_HUB_OFFLINE is set") from None
        raise JobFailed(f"{problem}, and the hub failed: {error.__cause__ or error}") from None
    except Exception as error:  # a full disk, or an error of the hub's HTTP client
        raise JobFailed(f"{setting}: could not fetch {repository}: {error}") from None
    return folder


def _note_what_is_there(repository: str, revision: str | None) -> None:
    """Keep the hub's list of the files of each kind. A snapshot cannot tell by itself whether it is whole."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.file_download import repo_folder_name

    # The download meets the same fault and explains it. A read-only cache only means that the hub is asked again.
    with suppress(Exception):
        model = HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        names = [file.rfilename for file in model.siblings or ()]
        cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
        for kind, patterns in _PATTERNS.items():
            listing = _listing(cache / "snapshots" / str(model.sha), kind)
            listing.parent.mkdir(parents=True, exist_ok=True)
            draft = listing.with_name(f"{listing.name}.{secrets.token_hex(4)}")
            draft.write_text("\n".join(name for name in names if _matches(name, patterns)))
            draft.replace(listing)


def _matches(name: str, patterns: list[str]) -> bool:
    matching = partial(fnmatchcase, name)
    return any(map(matching, patterns)) and not any(map(matching, _OTHER_COPIES))


def _listing(snapshot: Path, kind: str) -> Path:
    return snapshot.parent.parent / ".tokenmill" / f"{snapshot.name}.{kind}.txt"


def _missing(snapshot: Path, kind: str) -> list[str] | None:
    """None if the hub's list was never seen, as in a cache that another program filled."""
    listing = _listing(snapshot, kind)
    if not listing.is_file():
        return None
    return [name for name in listing.read_text().splitlines() if not (snapshot / name).is_file()]

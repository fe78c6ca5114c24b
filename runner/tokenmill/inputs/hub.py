"""Input from a dataset on the Hugging Face hub: `hf://datasets/OWNER/NAME[@REVISION]/PATH`."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from tokenmill.errors import JobFailed

log = logging.getLogger(__name__)

_DATASET = re.compile(r"(?:hf://)?datasets/([^/]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")


def is_dataset(location: str) -> bool:
    return location.startswith("hf://") and bool(_DATASET.fullmatch(location))


def pin(url: str) -> str:
    """The same URL at its present commit, so that a push during the run does not change what is read."""
    from huggingface_hub import HfApi, constants, errors

    repository, revision, path = _split(url)
    if constants.HF_HUB_OFFLINE:
        raise ValueError("HF_HUB_OFFLINE is set. Unset it, or name the dataset's folder in the hub's cache")
    try:
        commit = HfApi().dataset_info(repository, revision=revision).sha
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"{repository} has no revision {revision}") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError("the hub has no such dataset. If it is private or gated, set HF_TOKEN") from None
    return f"hf://datasets/{repository}@{commit}/{path}".rstrip("/")


def download(url: str, files: Sequence[str]) -> str:
    """Fetch the pinned files that `url` stands for into the hub's cache, and return the path that stands for them."""
    from huggingface_hub import snapshot_download

    repository, commit, _ = _split(files[0])
    names = [_split(file)[2] for file in files]
    log.info("Fetching %s from the hub", url)
    try:
        patterns = list(map(glob.escape, names))
        folder = Path(snapshot_download(repository, repo_type="dataset", revision=commit, allow_patterns=patterns))
    except Exception as error:  # those of its HTTP client too
        raise JobFailed(f"input.path: could not fetch {url}: {error}") from None
    if missing := [name for name in names if not (folder / name).is_file()]:  # in an outage, it returns what it has
        raise JobFailed(f"input.path: could not fetch {missing[0]} of {url}. Try again")
    return str(folder / _split(url)[2])


def _split(url: str) -> tuple[str, str | None, str]:
    match = _DATASET.fullmatch(url)
    assert match
    return match[1], match[2] and unquote(match[2]), match[3]

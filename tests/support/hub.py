"""A stand-in for the Hugging Face hub: as much of its HTTP API as listing and downloading take."""

import hashlib
import json
import re
from pathlib import PurePosixPath

import pytest
from werkzeug import Request, Response

from support.servers import serving

_API = re.compile(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub:
    def __init__(self):
        self._revisions = {}
        self.failing = None
        """Requests whose path has this in it get an error."""

    def push(self, repository, files):
        """Makes `files`, a dict of bytes, the new `main`, and returns its commit."""
        commit = _digest(repr(files).encode())
        self._revisions.setdefault(repository, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit

    @Request.application
    def __call__(self, request):
        if self.failing and self.failing in request.path:
            return Response(status=507)  # a status that the client does not wait out
        match = _API.fullmatch(request.path) or _FILE.fullmatch(request.path)
        if not match or match[1] not in self._revisions:
            return _not_found("RepoNotFound")
        repository, action, revision, path = match.groups()
        if (revision or "main") not in self._revisions[repository]:
            return _not_found("RevisionNotFound")
        commit, files = self._revisions[repository][revision or "main"]
        entries = _entries(files)
        if path and path not in entries:
            return _not_found("EntryNotFound")
        if action == "resolve":
            response = Response(files[path], headers={"X-Repo-Commit": commit, "ETag": f'"{_digest(files[path])}"'})
            return response.make_conditional(request, accept_ranges=True, complete_length=len(files[path]))
        if action == "tree":
            depth = None if request.args.get("recursive", "").lower() == "true" else 1
            answer = [entries[name] for name in entries if PurePosixPath(path) in PurePosixPath(name).parents[:depth]]
        elif action == "paths-info":
            answer = [entries[name] for name in request.form.getlist("paths") if name in entries]
        else:
            answer = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return Response(json.dumps(answer), mimetype="application/json")


def _entries(files):
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
    return {name: {"type": "directory", "path": name, "oid": "0"} for name in folders} | {
        name: {"type": "file", "path": name, "oid": _digest(data), "size": len(data)} for name, data in files.items()
    }


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def _not_found(code):
    return Response(status=404, headers={"X-Error-Code": code})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """This process and its children use it, with an empty cache."""
    from huggingface_hub import HfFileSystem, constants

    server, cache = Hub(), str(tmp_path / "hub")
    with serving(server) as endpoint:
        for name, value in {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}.items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        HfFileSystem.clear_instance_cache()
        yield server

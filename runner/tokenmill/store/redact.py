"""Keeps credentials out of the output folder, which gets shared and published."""

import re
from typing import Any

HIDDEN = "***"
_WITH_SECRETS = ("engine", "slurm", "tune")
_SECRET_NAME = (
    r"[\w.-]*(?:secret|passw(?:or)?d|passphrase|credential|signature|authorization"
    r"|(?:api|access|account|private)[_-]?key)[\w.-]*"
    r"|(?:[\w.-]*[_.-])?(?:key|sig|auth|pass|pat)"
    r"|(?![\w.-]*(?:bos|eos|pad|unk|stop|per|first)_token\b)[\w.-]*token"
)
_SECRET_KEY = re.compile(_SECRET_NAME, re.IGNORECASE)
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?<![\w.-])(?=[\w.-]{{1,100}}[= ])((?:{_SECRET_NAME})=|(?=--)(?:{_SECRET_NAME}) +)("[^"]*"|'[^']*'|[^\s,]+)""",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"://[^/\s:]*:[^\s@]*@|://[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]{0,2000})\?[^\s=]{0,200}=\S*")


def redact_job(settings: dict[str, Any]) -> dict[str, Any]:
    """Templates, patterns and stops are left as they are: they are part of the data, and may look like anything."""
    sections = {name: redact(settings[name]) for name in _WITH_SECRETS}
    return settings | sections | {"input": settings["input"] | {"path": redact(settings["input"]["path"])}}


def redact(value: Any) -> Any:
    """A copy of JSON-like data without the users and queries of URLs, or values whose name marks them as secret."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if item and _SECRET_KEY.fullmatch(str(key)) else redact(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str):
        value = _URL_QUERY.sub(r"\1", _URL_USER.sub("://", value))
        return _SECRET_ASSIGNMENT.sub(rf"\1{HIDDEN}", value)
    return value

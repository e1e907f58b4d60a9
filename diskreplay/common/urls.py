"""Tells a URL from a path, and keeps the credentials in one out of messages."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from diskreplay.errors import NotLocalError

_URL = re.compile(r"[a-z][\w+.:-]*://", re.I)
_FLATTENED_URL = re.compile(r"[a-z][\w+.-]+:/", re.I)  # What `Path` makes of one.
# A password may hold any character; over HTTP, a token may stand where the user's name does.
_SECRETS = [
    re.compile(pattern, re.S) for pattern in (r":/+[^/:@]*:(.+)@", r"https?:/+([^/]+)@", r"\?(.+)")
]


def is_url(place: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(place)))


def secrets(url: str) -> list[str]:
    """The URL's password and its query, which may be a signature."""
    return [found[1] for pattern in _SECRETS if (found := pattern.search(url))]


def redact(text: str, url: str) -> str:
    """The text without the URL's secrets, or the pieces that a client may have cut them into."""
    whole = {form for secret in secrets(url) for form in (secret, unquote(secret))}
    pieces = {piece for secret in whole for piece in re.findall(r"[^/:@?#&=]{4,}", secret)}
    for secret in sorted(whole | pieces, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def local_path(path: str | os.PathLike[str]) -> Path:
    """Any path that a user gives. Given a URL, `Path` would make a local folder named `s3:`."""
    if not isinstance(path, str | os.PathLike):
        hint = f"; a capacity comes second, as in ReplayBuffer('run.replay', {path!r})"
        raise TypeError(f"expected a path, got {path!r:.60}{hint * isinstance(path, int | float)}")
    if is_url(text := os.fspath(path).strip()) or _FLATTENED_URL.match(text):
        raise NotLocalError(
            f"{redact(text, text)} is a URL, where a local folder or file is needed; a store goes "
            "to a URL by mirror= or push, and comes back by pull, with the URL as a string"
        )
    return Path(path).expanduser()

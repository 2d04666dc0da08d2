"""A repo as the Hub gives it: its files beside ours, which failed requests are worth another try, and what to say."""

import hashlib
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from time import sleep
from typing import Self, TypeVar

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import ModelInfo, RepoFile
from huggingface_hub.utils import httpx, parse_ratelimit_headers

Result = TypeVar("Result")

WAITS = (1, 2, 4, 8, 16)
_LONGEST_WAIT = 300
# 412: another commit came between reading the repo and writing to it.
_PASSING = (408, 412, 429, 500, 502, 503, 504)
# Xet's client has no HTTP errors: it raises the built-in ones.
_BROKEN = (httpx.TransportError, ConnectionError, TimeoutError)
_NO_ROOM = re.compile(r"storage (limit|quota|space)|quota (exceeded|reached)|exceed\w* .{0,40}(quota|storage)", re.I)
HUB_ERRORS = (OSError, ValueError, RuntimeError, httpx.HTTPError)
"""All that the client raises; it wraps some HTTP errors in plain ones."""


@dataclass
class LocalFile:
    addition: CommitOperationAdd

    @classmethod
    def of(cls, name: str, content: Path | bytes) -> Self:
        return cls(CommitOperationAdd(name, content))

    @property
    def sha256(self) -> str:
        return self.addition.upload_info.sha256.hex()

    @cached_property
    def blob_ids(self) -> set[str]:
        """What git calls the file, under either of its hash functions."""
        with self.addition.as_file() as file:
            blob = b"blob %d\0" % self.addition.upload_info.size + file.read()
        return {hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest()}

    def matches(self, remote: RepoFile | None) -> bool:
        if remote is None or remote.size != self.addition.upload_info.size:
            return False
        if remote.lfs is not None:
            return remote.lfs.sha256 == self.sha256
        return remote.blob_id in self.blob_ids


@dataclass(frozen=True)
class Remote:
    """A repo at one commit. Without a commit, a repo that is yet to be made."""

    api: HfApi
    repo_id: str
    commit: str | None = None
    public: bool = False
    files: dict[str, RepoFile] = field(default_factory=dict)

    @classmethod
    def of(cls, api: HfApi, repo_id: str, repo: ModelInfo | None) -> Self:
        if repo is None:
            return cls(api, repo_id)
        return cls(api, repo_id, repo.sha, repo.private is False, files_at(api, repo_id, repo.sha))

    def read(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            path = self.api.hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=cache)
            return Path(str(path)).read_bytes()

    def text(self, name: str) -> str:
        """Empty if there is no such file. Bytes that are not UTF-8 come back as they were from `as_bytes`."""
        return self.read(name).decode(errors="surrogateescape") if name in self.files else ""

    def sha256(self, name: str) -> str:
        lfs = self.files[name].lfs
        return lfs.sha256 if lfs else hashlib.sha256(self.read(name)).hexdigest()


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def find_repo(api: HfApi, repo_id: str, revision: str | None = None) -> ModelInfo | None:
    """A branch that is yet to be made will start from main, so main stands for it."""
    try:
        return api.model_info(repo_id, revision=revision)
    except RepositoryNotFoundError:
        return None
    except RevisionNotFoundError:
        if revision is None:
            raise
        return find_repo(api, repo_id)


def files_at(api: HfApi, repo_id: str, commit: str | None) -> dict[str, RepoFile]:
    if commit is None:
        return {}
    entries = api.list_repo_tree(repo_id, revision=commit, recursive=True)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> httpx.Response | None:
    return next((e.response for e in _causes(error) if isinstance(e, HfHubHTTPError | httpx.HTTPStatusError)), None)


def status_of(error: BaseException) -> int | None:
    response = _response(error)
    return None if response is None else response.status_code


def _is_out_of_storage(error: BaseException) -> bool:
    return status_of(error) != 429 and any(_NO_ROOM.search(str(cause)) for cause in _causes(error))


def is_passing(error: BaseException) -> bool:
    if _is_out_of_storage(error):
        return False
    if (status := status_of(error)) is not None:
        return status in _PASSING
    # An answer that is not JSON is a proxy's error page. Xet's other failures come as a bare RuntimeError.
    broken = (*_BROKEN, json.JSONDecodeError)
    return type(error) is RuntimeError or any(isinstance(cause, broken) for cause in _causes(error))


def _asked_wait(error: BaseException) -> float:
    if (response := _response(error)) is None:
        return 0
    if (limit := parse_ratelimit_headers(response.headers)) is not None and limit.remaining == 0:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "")
    return int(after) if after.isdigit() else 0


def explain(error: BaseException) -> str:
    status = status_of(error)
    if _is_out_of_storage(error):
        said = next(filter(None, (getattr(cause, "server_message", None) for cause in _causes(error))), str(error))
        return (
            f"the account's storage quota on the Hub is used up ({' '.join(said.split()).rstrip('.')}); delete "
            "models there, raise the quota, or push to a public repo, for which the Hub allows more"
        )
    if status == 401:
        return "the Hub does not accept the token (401); run `hf auth login`, or set HF_TOKEN"
    if status == 403:
        reason = getattr(error, "server_message", None) or "forbidden"
        return f"the token has no permission to write there (403, {reason}); use a write token of its owner"
    if status == 429:
        wait = _asked_wait(error)
        return "the Hub's rate limit is reached (429)" + (f" for another {wait:.0f} seconds" if wait else "")
    if status is not None and status >= 500:
        return f"the Hub answers with a server error ({status})"
    if broken := next((cause for cause in _causes(error) if isinstance(cause, _BROKEN)), None):
        return f"the connection to the Hub failed ({str(broken).rstrip('.')})"
    return " ".join(str(error).split()).rstrip(".")


def with_retries(attempt: Callable[[], Result]) -> Result:
    for pause in WAITS:
        try:
            return attempt()
        except HUB_ERRORS as error:
            wait = max(pause, _asked_wait(error))
            if not is_passing(error) or wait > _LONGEST_WAIT:
                raise
            print(f"Trying again in {wait:.0f} s: {explain(error)}.", file=sys.stderr)
            sleep(wait)
    return attempt()

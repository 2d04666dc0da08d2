"""The files of a repo and those on this machine, and how to tell that two are the same."""

import hashlib
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import ModelInfo, RepoFile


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

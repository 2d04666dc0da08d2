"""Make a repo hold the staged files, in one commit, and verify that it does."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile

from chunk_trl.hub.push.access import find_repo, refuse_public
from chunk_trl.hub.push.retry import with_retries
from chunk_trl.model_folder import files


@dataclass
class LocalFile:
    addition: CommitOperationAdd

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
            return remote.lfs.sha256 == self.addition.upload_info.sha256.hex()
        return remote.blob_id in self.blob_ids


def remote_files(api: HfApi, repo_id: str, commit: str | None) -> dict[str, RepoFile]:
    if commit is None:
        return {}
    entries = api.list_repo_tree(repo_id, revision=commit, recursive=True)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def stale_files(remote: dict[str, RepoFile], staged: dict[str, Path]) -> list[str]:
    return sorted(path for path in remote if path not in staged and files.belongs_to_a_model(path))


class Upload:
    """One push. Its attributes say how far it came, for the message if it fails."""

    def __init__(self, api: HfApi, repo_id: str, staged: dict[str, Path], revision: str | None) -> None:
        self.api, self.repo_id, self.staged, self.revision = api, repo_id, staged, revision
        self.local = {name: LocalFile(CommitOperationAdd(name, path)) for name, path in staged.items()}
        self.created = False
        self.private: bool | None = None
        self.committing = False
        self.commit: str | None = None
        self.deleted: list[str] = []
        self.remote: list[str] = []

    def open_repo(self, private: bool | None) -> None:
        repo = with_retries(lambda: find_repo(self.api, self.repo_id))
        refuse_public(repo, private)
        self.private = private is not False if repo is None else repo.private
        if repo is None:
            with_retries(lambda: self.api.create_repo(self.repo_id, private=self.private, exist_ok=True))
            self.created = True

    def _head(self) -> str | None:
        try:
            return self.api.model_info(self.repo_id, revision=self.revision).sha
        except RevisionNotFoundError:
            if self.revision is None:
                raise
            self.api.create_branch(self.repo_id, branch=self.revision, exist_ok=True)
            return self.api.model_info(self.repo_id, revision=self.revision).sha

    def _attempt(self, message: str) -> str | None:
        # Read the repo afresh: a commit whose answer was lost may have landed, and must not be made twice.
        self.committing = False
        head = self._head()
        remote = remote_files(self.api, self.repo_id, head)
        stale = stale_files(remote, self.staged)
        additions = [file.addition for name, file in self.local.items() if not file.matches(remote.get(name))]
        if not additions and not stale:
            return head
        self.deleted = stale
        self.api.preupload_lfs_files(self.repo_id, additions, revision=self.revision, free_memory=False)
        self.committing = True
        operations: list[CommitOperation] = [
            *additions,
            *(CommitOperationDelete(path, is_folder=False) for path in stale),
        ]
        return self.api.create_commit(
            self.repo_id, operations, commit_message=message, revision=self.revision, parent_commit=head
        ).oid

    def send(self, message: str) -> None:
        self.commit = with_retries(lambda: self._attempt(message))

    def differences(self) -> list[str]:
        """The files that the commit holds otherwise than this machine does, or should not hold."""
        remote = with_retries(lambda: remote_files(self.api, self.repo_id, self.commit))
        self.remote = list(remote)
        wrong = [name for name, file in self.local.items() if not file.matches(remote.get(name))]
        return wrong + stale_files(remote, self.staged)

"""Make a repo hold the staged files, in one commit, and verify that it does."""

from collections.abc import Callable

from huggingface_hub import CommitOperation, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.hf_api import ModelInfo

from chunk_trl.hub.changes import Changes, refuse_public
from chunk_trl.hub.contents import Remote, files_at, find_repo
from chunk_trl.hub.retry import with_retries


class Upload:
    """One push. Its attributes say how far it came, for the message if it fails."""

    def __init__(
        self, api: HfApi, repo_id: str, revision: str | None, private: bool | None, plan: Callable[[Remote], Changes]
    ) -> None:
        self.api, self.repo_id, self.revision = api, repo_id, revision
        self._private, self._plan = private, plan
        self.created = self.committing = self.public = False
        self.commit: str | None = None
        self.changes = Changes({}, [], [])
        self.deleted: list[str] = []

    def send(self, message: str) -> None:
        if with_retries(lambda: find_repo(self.api, self.repo_id)) is None:
            private = self._private is not False
            with_retries(lambda: self.api.create_repo(self.repo_id, private=private, exist_ok=True))
            self.created = True
        self.commit = with_retries(lambda: self._attempt(message))

    def differences(self) -> list[str]:
        """The files that the commit holds otherwise than this machine does, or should not hold."""
        remote = with_retries(lambda: files_at(self.api, self.repo_id, self.commit))
        wrong = [name for name, file in self.changes.files.items() if not file.matches(remote.get(name))]
        return wrong + [name for name in self.deleted if name in remote]

    def _head(self) -> tuple[ModelInfo, bool]:
        """The commit to build on, and whether the branch exists."""
        try:
            return self.api.model_info(self.repo_id, revision=self.revision), True
        except RevisionNotFoundError:
            if self.revision is None:
                raise
            return self.api.model_info(self.repo_id), False

    def _attempt(self, message: str) -> str | None:
        # Read the repo afresh: a commit whose answer was lost may have landed, and must not be made twice.
        self.committing = False
        head, has_branch = self._head()
        remote = Remote.of(self.api, self.repo_id, head)
        refuse_public(remote, self._private)
        self.public, self.changes = remote.public, self._plan(remote)
        if self.revision and not has_branch:
            self.api.create_branch(self.repo_id, branch=self.revision, exist_ok=True)
        files = self.changes.files
        additions = [file.addition for name, file in files.items() if not file.matches(remote.files.get(name))]
        if not additions and not self.changes.removed:
            return remote.commit
        self.deleted = self.changes.removed
        self.api.preupload_lfs_files(self.repo_id, additions, revision=self.revision, free_memory=False)
        self.committing = True
        operations: list[CommitOperation] = [
            *additions,
            *(CommitOperationDelete(path, is_folder=False) for path in self.deleted),
        ]
        return self.api.create_commit(
            self.repo_id, operations, commit_message=message, revision=self.revision, parent_commit=remote.commit
        ).oid

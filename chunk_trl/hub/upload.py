"""Make a repo hold the staged files, in one commit, and verify that it does.

The commit leaves no older model to run, and loses nothing of the user's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.hf_api import ModelInfo

from chunk_trl.artifacts.gguf import modelfile
from chunk_trl.errors import InputError
from chunk_trl.hub.card_edits import Card, EarlierCard, Sent, card_text, read_card, with_warnings
from chunk_trl.hub.contents import LocalFile, Remote, as_bytes, files_at, find_repo, with_retries
from chunk_trl.model_folder import files

KEEP, DELETE = OLD_EXPORTS = ("keep", "delete")
SECOND_CARD = "chunk-trl.md"
"""Our card, where README.md is all the user's own."""
_EXPORTS = (".gguf", ".llamafile", ".onnx", ".onnx_data", ".onnx.data", modelfile.NAME.lower())

GGUFRows = dict[str, list[str]]


@dataclass(frozen=True)
class Changes:
    files: dict[str, LocalFile]
    """All that the repo is to hold of this push, whether or not it has them already."""
    removed: list[str]
    notes: list[str]


def parse_old_exports(choice: str | None) -> str | None:
    if choice not in (None, *OLD_EXPORTS):
        raise InputError(f"old_exports is {choice!r}; use {' or '.join(OLD_EXPORTS)}.")
    return choice


def refuse_public(remote: Remote, private: bool | None) -> None:
    if remote.public and private is not False:
        raise InputError(
            f"{remote.repo_id} exists and is public, so anyone could download the model. To publish it, pass --public "
            "(in a recipe --hub_private_repo false, in Python private=False). Or name another repo."
        )


def refuse_foreign_exports(remote: Remote, old_exports: str | None) -> None:
    """Raise what `plan_changes` would for any new model."""
    _, ours = _read_earlier_push(remote, remote.text(files.CARD))
    _require_choice(remote, [name for name in remote.files if _is_export(name) and name not in ours], old_exports)


def plan_changes(
    remote: Remote,
    staged: dict[str, LocalFile],
    gguf: GGUFRows,
    write_card: Callable[[GGUFRows], Card],
    old_exports: str | None,
) -> Changes:
    """`gguf` has the card's rows for the staged GGUF files. `write_card` gets those of all that the repo will hold."""
    readme = remote.text(files.CARD)
    earlier, ours = _read_earlier_push(remote, readme)
    differing = [name for name, file in staged.items() if not file.matches(remote.files.get(name))]
    removed = [name for name in remote.files if name not in staged and files.belongs_to_a_model(name)]
    new_model = any(files.belongs_to_a_model(name) and name not in files.RECORDS for name in (*differing, *removed))

    # An export of the very same model is still right, so it is in the way only of one with its name.
    in_the_way = [
        name for name in remote.files if _is_export(name) and (name in differing or (new_model and name not in staged))
    ]
    foreign = [name for name in in_the_way if name not in ours]
    _require_choice(remote, foreign, old_exports)
    kept = foreign if old_exports == KEEP else []
    kept = kept + [name for name in differing if name in files.LICENCES and name in remote.files and name not in ours]
    removed += [name for name in in_the_way if name not in kept]

    sending, notes = dict(staged), []
    for name in sorted(staged.keys() & kept):
        if name.endswith(".gguf"):
            raise InputError(f"{remote.repo_id} has a {name} of its own, and this push makes one; rename it there.")
        other = f"chunk-trl.{name}"
        sending[other] = LocalFile.of(other, Path(str(sending.pop(name).addition.path_or_fileobj)))
        notes.append(f"The repo's own {name} stays, and the model's is {other}.")
    removed = [name for name in removed if name not in sending]

    staying = {name: digest for name, digest in ours.items() if name not in removed}
    shared_names = {name: file.sha256 for name, file in sending.items() if not files.belongs_to_a_model(name)}
    rows = {name: row for name, row in earlier.sent.gguf.items() if name in staying} | gguf
    card = write_card(dict(sorted(rows.items())))
    text = card_text(card, earlier, Sent(staying | shared_names, rows))
    cards = {files.CARD: text}
    if read_card(readme) is None:
        cards = {files.CARD: with_warnings(readme, card.warnings), SECOND_CARD: text}
        notes.append(f"The repo's own {files.CARD} stays, and the model's card is {SECOND_CARD}.")
    elif SECOND_CARD in remote.files and not readme:
        removed.append(SECOND_CARD)
    sending |= {name: LocalFile.of(name, as_bytes(content)) for name, content in cards.items()}
    return Changes(dict(sorted(sending.items())), sorted(removed), notes)


def _is_export(name: str) -> bool:
    """Whether Ollama, LM Studio or another runtime would run this file in place of the repo's weights."""
    return name.lower().endswith(_EXPORTS)


def _read_earlier_push(remote: Remote, readme: str) -> tuple[EarlierCard, dict[str, str | None]]:
    """Its card, and those of its exports and licence files that nobody has changed since, with their hashes."""
    earlier = (read_card(readme) if readme else None) or read_card(remote.text(SECOND_CARD)) or EarlierCard()
    sent = earlier.sent.files
    if modelfile.NAME not in sent and (model := modelfile.model_of_old(remote.text(modelfile.NAME))):
        tower = f"mmproj-{remote.repo_id.rpartition('/')[2]}.gguf"
        sent = dict.fromkeys([modelfile.NAME, model, tower]) | sent
    present = {name: remote.sha256(name) for name in sent if name in remote.files}
    return earlier, {name: digest for name, digest in present.items() if sent[name] in (None, digest)}


def _require_choice(remote: Remote, foreign: list[str], old_exports: str | None) -> None:
    if foreign and old_exports is None:
        raise InputError(
            f"{remote.repo_id} holds {', '.join(sorted(foreign))}, which someone else added or edited. "
            "Ollama and other runtimes would go on running the older model from there. Pass --old_exports delete or "
            "--old_exports keep (in a recipe --hub_old_exports, in Python old_exports=)."
        )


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

"""The gate to the Hub: merge if needed, check, write the card, and upload in one commit."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCard

from chunk_trl.console import escape_unencodable
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub.check.check_model import MAX_NEW_TOKENS, CheckResult, Sampling, examine
from chunk_trl.hub.figures import figures_for_card
from chunk_trl.hub.fingerprint.probe import dtype_name
from chunk_trl.hub.merge.merge_adapter import merge_adapter, parse_dtype
from chunk_trl.hub.push import card, licence
from chunk_trl.hub.push.access import find_repo, find_token, validate_id
from chunk_trl.hub.push.objections import objections
from chunk_trl.hub.push.retry import HUB_ERRORS, explain, status_of, with_retries
from chunk_trl.hub.push.staging import stage, staged_files
from chunk_trl.hub.push.upload import Upload, remote_files, stale_files
from chunk_trl.hub.push.with_gguf import want_gguf, warn_of_older
from chunk_trl.model_folder import files
from chunk_trl.model_folder.atomic import scratch_beside


@dataclass(frozen=True)
class PublishResult:
    url: str
    commit: str | None
    """None after a dry run."""
    files: list[str]
    deleted: list[str]
    check: CheckResult


def _list(api: HfApi, repo_id: str, revision: str | None, staged: dict[str, Path]) -> list[str]:
    print(f"Dry run: nothing is sent. One commit to {repo_id} would hold:")
    for name, path in staged.items():
        print(f"  add     {name}  ({path.stat().st_size:,} bytes)")
    try:
        repo = find_repo(api, repo_id, revision)
        remote = remote_files(api, repo_id, repo.sha if repo else None)
    except HUB_ERRORS as error:
        print(f"What it would remove is unknown: {explain(error)}.")
        return []
    for name in (stale := stale_files(remote, staged)):
        print(f"  remove  {name}")
    warn_of_older(remote, staged)
    return stale


def _state(upload: Upload | None, error: BaseException) -> str:
    if upload is not None and upload.commit:
        return "The commit was made, but could not be verified."
    if upload is not None and upload.committing and (status_of(error) or 500) >= 500:
        return "The commit was not confirmed: the repo holds either what it held before or the whole new model."
    return "The new repo is still empty." if upload is not None and upload.created else "The repo is as it was."


def push_command(
    folder: Path,
    repo_id: str,
    *,
    private: bool | None,
    revision: str | None,
    dtype: torch.dtype | None = None,
    gguf: Sequence[str] = (),
    llama_cpp: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> str:
    """The command line that does what `publish` does with these arguments."""
    words = ["chunk-trl", "push", str(folder), repo_id, *(["--public"] if private is False else [])]
    words += [*(["--revision", revision] if revision else []), *(["--dtype", dtype_name(dtype)] if dtype else [])]
    words += [*(["--gguf", *gguf] if gguf else []), *(["--llama_cpp", str(llama_cpp)] if llama_cpp else [])]
    return shlex.join([*words, *(["--force"] if force else [])])


def _warn(facts: card.Facts, repo_id: str) -> None:
    for objection in objections(facts.report):
        print(f"Warning: {objection}. The card says so at its top.")
    if facts.lacks_licence:
        print("Warning: the base's licence could not be read, so the card names none.")
    if warning := licence.name_warning(facts.name_prefix, repo_id):
        print(f"Warning: {warning}")


def _validate(text: str) -> None:
    """The client would do this with the commit, once the weights are uploaded."""
    try:
        with_retries(ModelCard(text).validate)
    except ValueError as error:
        raise ValueError(f"the Hub refuses the model card's metadata ({explain(error)})") from None


def publish(
    model_dir: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
    dtype: str | torch.dtype | None = None,
    prompts: Sequence[str] = (),
    system: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    gguf: Sequence[str] = (),
    llama_cpp: str | os.PathLike[str] | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> PublishResult:
    """Push a model, or an adapter merged into its base, once it has passed the check. Progress is printed.

    A new repo is private unless `private=False`; `private=True` also refuses a repo that is already public.
    `revision` is the branch to commit to. A failed check raises RunError and sends nothing, unless `force` is set.
    `gguf` names the types of GGUF file to send along, such as Q4_K_M, and `llama_cpp` the folder of their tools.
    `model_dir` is never changed, and after any failure the same call finishes the job.

    Example:
        >>> publish("runs/curlora", "me/my-model").url
    """
    folder = files.model_folder(model_dir)
    validate_id(repo_id)
    sampling, wanted = Sampling(prompts, system, max_new_tokens), parse_dtype(dtype)
    if wanted and not files.is_adapter(folder):
        raise InputError(f"--dtype is for merging an adapter, and {folder} holds a whole model; leave it out.")
    api = HfApi(token=token if dry_run else find_token(token))
    exports = want_gguf(folder, gguf, llama_cpp)
    with_files: dict[str, Any] = dict(gguf=exports.types, llama_cpp=llama_cpp) if exports else {}
    command = push_command(folder, repo_id, private=private, revision=revision, dtype=wanted, force=force, **with_files)
    escape_unencodable()
    evaluation = figures_for_card(folder)

    with scratch_beside(folder) as scratch:
        if files.is_adapter(folder):
            merged = merge_adapter(folder, scratch / "merged", dtype=wanted)
            print(merged)
            folder = merged.folder
        stage(folder, scratch / "staged")
        facts = card.gather(folder)
        licence.add_licence_files(facts.base, scratch / "staged")
        facts = replace(facts, name_prefix=licence.name_prefix(facts.base, scratch / "staged"))
        check = examine(scratch / "staged", sampling)
        print(check)
        if not check.passed and not force:
            first = check.failures[0]
            raise RunError(
                f"Nothing was sent to {repo_id}, because the check failed ({first.name}: {first.detail}). "
                f"{first.cause} Once that is put right, run `{command}`; with --force it pushes the model as it is."
            )
        exported = exports.add_to(scratch / "staged", repo_id, check, max_new_tokens) if exports else {}
        facts = replace(facts, evaluation=evaluation, gguf=exported)
        _warn(facts, repo_id)

        upload = None
        try:
            if "/" not in repo_id and not dry_run:
                repo_id = f"{with_retries(api.whoami)['name']}/{repo_id}"
            text = card.write_card(facts, check, repo_id, revision)
            (scratch / "staged" / files.CARD).write_text(text, encoding="utf-8")
            staged, url = staged_files(scratch / "staged"), f"{api.endpoint}/{repo_id}"
            if dry_run:
                return PublishResult(url, None, list(staged), _list(api, repo_id, revision, staged), check)
            _validate(text)
            upload = Upload(api, repo_id, staged, revision)
            upload.open_repo(private)
            upload.send("Upload the checked model" if check.passed else "Upload a model that failed its check")
            differences = upload.differences()
        except InputError:
            raise
        except HUB_ERRORS as error:
            raise RunError(
                f"The push to {repo_id} failed: {explain(error)}. {_state(upload, error)} "
                f"To finish it without retraining, run `{command}`."
            ) from error
    if differences:
        raise RunError(
            f"After the commit, {repo_id} differs from this machine in {', '.join(differences)}. Do not use it; see "
            f"that no .gitignore in the repo hides these files, and run `{command}` again."
        )
    warn_of_older(upload.remote, staged)
    removed = f"; removed {', '.join(upload.deleted)}" if upload.deleted else ""
    print(
        f"{url} ({'private' if upload.private else 'public'}) holds all {len(staged)} files, by their hashes{removed}."
    )
    return PublishResult(url, upload.commit, list(staged), upload.deleted, check)

"""The gate to the Hub: merge if needed, check, make any GGUF files, write the card, and upload in one commit."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCard

from chunk_trl.artifacts.check.check_model import MAX_NEW_TOKENS, CheckResult, Sampling, examine
from chunk_trl.artifacts.figures import figures_for_card
from chunk_trl.artifacts.fingerprint.probe import dtype_name
from chunk_trl.artifacts.gguf import modelfile
from chunk_trl.artifacts.gguf.divergence import parse_type
from chunk_trl.artifacts.gguf.export import Checked, Conversion
from chunk_trl.artifacts.gguf.programs import LlamaCpp, find_llama_cpp
from chunk_trl.artifacts.merge.merge_adapter import merge_adapter, parse_dtype
from chunk_trl.artifacts.saved import SavedModel, find_model
from chunk_trl.artifacts.staging import stage, staged_files
from chunk_trl.console import escape_unencodable
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub import card
from chunk_trl.hub.access import find_token, validate_id
from chunk_trl.hub.card_edits import Card, EarlierCard, Sent, card_text
from chunk_trl.hub.contents import HUB_ERRORS, LocalFile, Remote, explain, find_repo, status_of, with_retries
from chunk_trl.hub.upload import Changes, GGUFRows, Upload, parse_old_exports, plan_changes, refuse_public
from chunk_trl.model_folder import files
from chunk_trl.model_folder.atomic import scratch_beside


@dataclass(frozen=True)
class WantedGGUF:
    types: list[str]
    tools: LlamaCpp
    source: SavedModel

    def add_to(self, staged: Path, repo_id: str, check: CheckResult, limit: int) -> dict[str, Checked]:
        """Each file's result, by its name in the repo. A file that fails is never sent, not even with --force."""
        name, results = repo_id.rpartition("/")[2], dict[str, Checked]()
        conversion, tower = Conversion(self.tools, self.source, staged, staged.parent), staged / f"mmproj-{name}.gguf"
        for type_ in self.types:
            file = staged / f"{name}-{type_}.gguf"
            checked = conversion.make(type_, file, check, limit)
            if checked.check.passed and not results:
                checked = conversion.make_tower(tower, file, checked)
            results[file.name] = checked
            print(f"\n{file.name}\n{checked.check}")
            if failures := checked.check.failures:
                raise RunError(
                    f"Nothing was sent to {repo_id}, because the {type_} file failed its check in llama.cpp "
                    f"({failures[0].name}: {failures[0].detail}). {failures[0].cause} Or push without --gguf {type_}."
                )
        conversion.make_modelfile(staged / modelfile.NAME, next(iter(results)), *[tower.name] if tower.exists() else [])
        for note in conversion.notes:
            print(note)
        return results


def want_gguf(folder: Path, types: str | Sequence[str], llama_cpp: str | os.PathLike[str] | None) -> WantedGGUF | None:
    """Refuses now whatever would stop the export later."""
    if not types:
        return None
    parsed = [parse_type(name, "--gguf") for name in ([types] if isinstance(types, str) else types)]
    wanted = WantedGGUF(list(dict.fromkeys(parsed)), find_llama_cpp(llama_cpp), find_model(folder))
    wanted.source.config()
    return wanted


@dataclass(frozen=True)
class PublishResult:
    url: str
    commit: str | None
    """None after a dry run."""
    files: list[str]
    deleted: list[str]
    check: CheckResult


def _list(
    api: HfApi, repo_id: str, revision: str | None, private: bool | None, plan: Callable[..., Changes]
) -> Changes:
    print(f"Dry run: nothing is sent. One commit to {repo_id} would hold:")
    changes, remarks = plan(Remote(api, repo_id)), []
    try:
        remote = Remote.of(api, repo_id, find_repo(api, repo_id, revision))
        changes = plan(remote)
        refuse_public(remote, private)
    except InputError as refusal:
        remarks = [f"The push would be refused: {refusal}"]
    except HUB_ERRORS as error:
        remarks = [f"What it would remove is unknown: {explain(error)}."]
    added = [f"  add     {name}  ({file.addition.upload_info.size:,} bytes)" for name, file in changes.files.items()]
    print("\n".join([*added, *(f"  remove  {name}" for name in changes.removed), *changes.notes, *remarks]))
    return changes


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
    old_exports: str | None = None,
    force: bool = False,
) -> str:
    """The command line that does what `publish` does with these arguments."""
    words = ["chunk-trl", "push", str(folder), repo_id, *(["--public"] if private is False else [])]
    words += [*(["--revision", revision] if revision else []), *(["--dtype", dtype_name(dtype)] if dtype else [])]
    words += [*(["--gguf", *gguf] if gguf else []), *(["--llama_cpp", str(llama_cpp)] if llama_cpp else [])]
    words += ["--old_exports", old_exports] if old_exports else []
    return shlex.join([*words, *(["--force"] if force else [])])


def _warn(facts: card.Facts, repo_id: str) -> None:
    for objection in facts.objections:
        print(f"Warning: {objection}. The card says so at its top.")
    if facts.lacks_licence:
        print("Warning: the base's licence could not be read, so the card names none.")
    if warning := card.name_warning(facts.name_prefix, repo_id):
        print(f"Warning: {warning}")


def _validate(written: Card) -> None:
    """The client would do this with the commit, once the weights are uploaded."""
    try:
        with_retries(ModelCard(card_text(written, EarlierCard(), Sent())).validate)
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
    old_exports: str | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> PublishResult:
    """Push a model, or an adapter merged into its base, once it has passed the check. Progress is printed.

    Only with `private=False` is a new repo public, or one that is public already pushed to.
    `revision` is the branch to commit to. A failed check raises RunError and sends nothing, unless `force` is set.
    `gguf` names the types of GGUF file to send along, such as Q4_K_M, and `llama_cpp` the folder of their tools.
    `old_exports` is `keep` or `delete`, for GGUF files and the like that someone else put in the repo.
    The card shows the answers to `prompts`, and no other text that the model wrote.
    `model_dir` is never changed, and after any failure the same call finishes the job.

    Example:
        >>> publish("runs/curlora", "me/my-model").url
    """
    folder = files.model_folder(model_dir)
    validate_id(repo_id)
    parse_old_exports(old_exports)
    sampling, wanted = Sampling(prompts, system, max_new_tokens), parse_dtype(dtype)
    if wanted and not files.is_adapter(folder):
        raise InputError(f"--dtype is for merging an adapter, and {folder} holds a whole model; leave it out.")
    api = HfApi(token=token if dry_run else find_token(token))
    exports = want_gguf(folder, gguf, llama_cpp)
    options: dict[str, Any] = dict(private=private, revision=revision, dtype=wanted, old_exports=old_exports)
    options |= dict(gguf=exports.types, llama_cpp=llama_cpp) if exports else {}
    command = push_command(folder, repo_id, force=force, **options)
    escape_unencodable()
    evaluation = figures_for_card(folder)

    with scratch_beside(folder) as scratch:
        if files.is_adapter(folder):
            merged = merge_adapter(folder, scratch / "merged", dtype=wanted)
            print(merged)
            folder = merged.folder
        stage(folder, scratch / "staged")
        facts = card.gather(folder)
        card.add_licence_files(facts.base, scratch / "staged")
        facts = replace(facts, name_prefix=card.name_prefix(facts.base, scratch / "staged"))
        check = examine(scratch / "staged", sampling)
        print(check)
        if not check.passed and not force:
            first = check.failures[0]
            raise RunError(
                f"Nothing was sent to {repo_id}, because the check failed ({first.name}: {first.detail}). "
                f"{first.cause} Once that is put right, run `{command}`; with --force it pushes the model as it is."
            )
        exported = exports.add_to(scratch / "staged", repo_id, check, max_new_tokens) if exports else {}
        rows = {name: card.gguf_row(checked) for name, checked in exported.items()}
        staged = {name: LocalFile.of(name, path) for name, path in staged_files(scratch / "staged").items()}
        # A tuned model may answer any prompt with what it has memorized of the training rows.
        shown = check if sampling.prompts else replace(check, samples=[])
        _warn(facts, repo_id)

        def write_card(gguf: GGUFRows) -> Card:
            return card.write_card(replace(facts, evaluation=evaluation, gguf=gguf), shown, repo_id, revision)

        def plan(remote: Remote) -> Changes:
            return plan_changes(remote, staged, rows, write_card, old_exports)

        upload = None
        try:
            if "/" not in repo_id and not dry_run:
                repo_id = f"{with_retries(api.whoami)['name']}/{repo_id}"
            url = f"{api.endpoint}/{repo_id}"
            if dry_run:
                changes = _list(api, repo_id, revision, private, plan)
                return PublishResult(url, None, list(changes.files), changes.removed, check)
            _validate(write_card(rows))
            upload = Upload(api, repo_id, revision, private, plan)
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
    sent, visibility = list(upload.changes.files), "public" if upload.public else "private"
    removed = f"; removed {', '.join(upload.deleted)}" if upload.deleted else ""
    done = f"{url} ({visibility}) holds all {len(sent)} files, by their hashes{removed}."
    print("\n".join([*upload.changes.notes, done]))
    return PublishResult(url, upload.commit, sent, upload.deleted, check)

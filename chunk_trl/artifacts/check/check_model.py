"""Prove by inference that a folder holds the model that trained."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from chunk_trl.artifacts.check import answers, findings, fresh_process
from chunk_trl.artifacts.check.findings import Finding
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.artifacts.merge.merge_adapter import merge_adapter
from chunk_trl.errors import InputError, RunError
from chunk_trl.model_folder import files
from chunk_trl.model_folder.atomic import scratch_beside

MAX_NEW_TOKENS = 64
_CHAT_PROMPTS = ["What is the capital of France?", "What is 7 times 8?", "Describe the sea in one sentence."]
_TEXT_PROMPTS = ["The capital of France is", "Question: What is 7 times 8?\nAnswer:", "Once upon a time"]
_SENTENCES = ["What a bright and lovely morning!", "Marie Curie left Warsaw for Paris in 1891."]
_QUESTIONS = ["Where did Marie Curie go?\nMarie Curie left Warsaw for Paris in 1891."]


def printable(text: str) -> str:
    """Text from a model or a user, with no control character left for a terminal to act on."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding]
    samples: list[dict[str, Any]] = field(default_factory=list)
    """Each has `prompt`, `answer`, `stopped` and `repeats`."""
    system: str | None = None
    notes: list[str] = field(default_factory=list)
    wants_parts: bool = False
    """Whether the chat template reads a message only as a list of typed parts."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "fail"]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        return {"format_version": files.FORMAT_VERSION, "passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        lines = [*self.notes, f"{'check':<13} {'result':<6} detail"]
        for finding in self.findings:
            status = finding.status.upper() if finding.status == "fail" else finding.status
            lines.append(f"{finding.name:<13} {status:<6} {finding.detail}")
            if finding.cause:
                lines.append(f"{'':<20} Likely cause: {finding.cause}")
        for sample in self.samples:
            ending = "" if sample["stopped"] else " [repeats]" if sample["repeats"] else " [...]"
            lines += ["", f"> {sample['prompt']}", sample["answer"].strip() + ending]
        failed = ", ".join(finding.name for finding in self.failures)
        skipped = ", ".join(finding.name for finding in self.findings if finding.status == "skip")
        verdict = f"The check failed: {failed}." if failed else "The check passed."
        return printable("\n".join([*lines, "", verdict + (f" Could not check: {skipped}." if skipped else "")]))


@dataclass(frozen=True)
class Sampling:
    """What the check generates from."""

    prompts: Sequence[str] = ()
    system: str | None = None
    max_new_tokens: int = MAX_NEW_TOKENS

    def __post_init__(self) -> None:
        if isinstance(self.prompts, str):
            object.__setattr__(self, "prompts", [self.prompts])
        if not all(isinstance(prompt, str) and prompt.strip() for prompt in self.prompts):
            raise InputError("--prompt is empty; give some text, or leave it out for the sample prompts.")
        if self.max_new_tokens < 1:
            raise InputError(f"--max_new_tokens is {self.max_new_tokens}; it must be 1 or more.")


def observe_in_fresh_process(request: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "request.json"), Path(scratch, "seen.json")
        asked.write_text(json.dumps(request))
        # Offline, so that nothing missing from the folder is made up for from the Hub. -P keeps this package's
        # modules off the import path. The process is no rank of the training job that may have started it.
        ranks = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        environment = {k: v for k, v in os.environ.items() if k not in ranks and not k.startswith("ACCELERATE_")}
        process = subprocess.run(
            [sys.executable, "-P", fresh_process.__file__, str(asked), str(answered)],
            env={**environment, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode == 0:
            return json.loads(answered.read_text())
    last_line = process.stderr.strip().rpartition("\n")[2]
    reason = "it was killed, probably for lack of memory" if process.returncode == -9 else last_line
    raise RunError(f"The process that loads the model ended with status {process.returncode}: {reason}")


def examine(folder: Path, sampling: Sampling, notes: Sequence[str] = ()) -> CheckResult:
    """Check a folder of whole weights, and write nothing."""
    fingerprint, merge = read_fingerprint(folder), files.read_record(folder / files.MERGE_RECORD)
    on_disk = findings.judge_files(folder)
    if on_disk.status == "fail":
        return CheckResult([on_disk, Finding("inference", "skip", "the files must be whole first")], notes=[*notes])
    seen = observe_in_fresh_process(
        {
            "folder": str(folder.absolute()),
            "probes": fingerprint and fingerprint["probes"],
            "columns": fingerprint and fingerprint["columns"],
            "image_columns": (fingerprint or {}).get("image", {}).get("columns"),
            "texts": fingerprint["tokenizer"]["texts"] if fingerprint else [],
            "taught": fingerprint["tokenizer"]["stop_token_ids"] if fingerprint else [],
            "chat_features": fingerprint["tokenizer"].get("chat_features", []) if fingerprint else [],
            "summaries": (fingerprint and fingerprint["summaries"]) or {},
            "prompts": list(sampling.prompts),
            "chat_prompts": _CHAT_PROMPTS,
            "text_prompts": _TEXT_PROMPTS,
            "sentences": _SENTENCES,
            "questions": _QUESTIONS,
            "system": sampling.system,
            "max_new_tokens": sampling.max_new_tokens,
        }
    )
    notes = [*notes, *filter(None, [seen.get("placement")])]
    # Whichever wrote the weights took their checksums: the run, or for an adapter the merge.
    checksums = (fingerprint or {}).get("checksums") or (merge or {}).get("checksums", {})
    if "changed" in seen:
        seen["changed"] = seen["changed"] or findings.changed_on_disk(folder, checksums)
    rows = [
        on_disk,
        findings.judge_keys(seen, carried=checksums),
        findings.judge_finite(seen),
        findings.judge_ties(seen, fingerprint),
        *findings.judge_fingerprint(seen, fingerprint, merge),
        *findings.judge_image(seen, fingerprint),
        answers.judge_tokenizer(seen, fingerprint, present=files.has_tokenizer(folder)),
        *answers.judge_answers(seen, fingerprint),
    ]
    if fingerprint and "weights" in seen:
        rows += [findings.judge_configs(seen, fingerprint)] if fingerprint["configs"] else []
        if reason := findings.why_no_base(fingerprint):
            notes = [*notes, f"The comparison of names and files with the base's is skipped: {reason}."]
        else:
            rows.append(findings.judge_base(folder, seen, fingerprint))
    samples = seen.get("samples", [])
    for sample in samples:
        sample["repeats"] = answers.loops(sample.pop("tokens")) and not sample["stopped"]
    return CheckResult(rows, samples, sampling.system, [*notes], seen.get("template", {}).get("wants_parts", False))


def check_model(
    model_dir: str | os.PathLike[str],
    *,
    prompts: Sequence[str] = (),
    system: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> CheckResult:
    """Load a folder in a fresh process with plain transformers, and compare it with the model that trained.

    An adapter is first merged into a temporary folder. The result is saved as check.json in `model_dir`; it is
    false if any check failed, and prints as a table.

    Example:
        >>> result = check_model("runs/merged", prompts=["What is 7 times 8?"])
        >>> assert result.passed, result
    """
    folder = files.model_folder(model_dir)
    sampling = Sampling(prompts, system, max_new_tokens)
    if files.is_adapter(folder):
        with scratch_beside(folder) as scratch:
            merged = merge_adapter(folder, scratch / "merged")
            notes = ["This is an adapter, so a temporary merge of it was checked.", *str(merged).splitlines()]
            result = examine(merged.folder, sampling, notes)
    else:
        result = examine(folder, sampling)
    try:
        files.write_json(folder / files.CHECK_RECORD, result.to_json())
    except OSError as error:
        result.notes.append(f"{files.CHECK_RECORD} was not saved: {error.strerror}.")
    return result

"""Tells what a user wrote in a model card from what an earlier push wrote, so that only the latter is replaced.

Our card ends in a comment that records its metadata, a checksum of each paragraph, and the files that went with it.
"""

import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any

import yaml

from chunk_trl.errors import InputError
from chunk_trl.hub.contents import as_bytes

FORMAT_VERSION = 1
_RECORD = re.compile(r"<!-- chunk-trl (\{.*\}) -->")
_FRONT_MATTER = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_PARAGRAPH = re.compile(r"^(`{3,}).*\n(?s:.*?)^\1`*[ \t]*$|^.*\S.*(?:\n.*\S.*)*", re.MULTILINE)
_WARNINGS = re.compile(r"<!-- chunk-trl warnings -->.*?<!-- end of chunk-trl warnings -->(?:\r?\n){0,2}", re.DOTALL)

# Releases up to 0.2.0 left no record, so their paragraphs are known by their words.
_OLD_SIGNATURE = "Before the upload, `chunk-trl check` loaded these files in a fresh process with plain transformers."
_OLD_KEYS = ("library_name", "pipeline_tag", "base_model", "base_model_relation", "datasets", "metrics")
_OLD_TAGS = ["chunk-trl", "curlora", "lora", "gguf"]
_OLD_PARAGRAPHS = (
    re.escape(_OLD_SIGNATURE),
    r"# \S+|## (Use|Training|Evaluation|GGUF|Check|Samples)|System prompt:|Prompt:|Answer:",
    r"> \*\*(Warning: |This model failed its check ).*\*\*",
    r"(Trained from scratch|A fine-tune of (\[\S+\)|a model that is not named here)( at revision \w+)?"
    r"(, by way of an earlier run)?)\.( Method: [^.]*\.)?( The adapter is merged into [^%]*% of its update\.)?"
    r"( Data: \S+(, \S+)*\.)?( The base's licence could not be read;[^.]*\.)?( Built with [\w ]+\.)?",
    r"```python\nfrom transformers import \w+, AutoTokenizer\n\nrepo = .*(\n.+){4,6}\n```",
    r"\| (Setting \| Value|Result \| Value|Figure \| Tuned|File \| KL|Check \| Result).*(\n\|.*\|)+",
    r"!\[Training loss\]\(training_loss\.png\)|Decoded greedily; a long answer is cut off\.",
    r"`chunk-trl eval` compared this model with .*(rows?|tokens|pairs)\.",
    r"Each file was run in llama\.cpp .* is for Ollama\.|For input other than text, .* Only text was checked\.",
)
_OLD_GGUF_ROW = re.compile(r"^\| (\S+\.gguf) \| \S+ \| \d+% \| passed", re.MULTILINE)


@dataclass(frozen=True)
class Card:
    """What a push writes. `warnings` are those of its paragraphs that no reader may miss."""

    metadata: dict[str, Any]
    paragraphs: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Sent:
    """What a push sent beside the model, under names that a user may also use."""

    files: dict[str, str | None] = field(default_factory=dict)
    """Each one's SHA-256, if it is on record."""
    gguf: dict[str, list[str]] = field(default_factory=dict)
    """Each GGUF file's cells in the card's table."""


@dataclass(frozen=True)
class EarlierCard:
    """The user's part of a card in a repo, and what was sent with it."""

    metadata: dict[str, Any] = field(default_factory=dict)
    paragraphs: dict[str | None, list[str]] = field(default_factory=dict)
    """By the heading of ours that follows them, or None at the end."""
    sent: Sent = field(default_factory=Sent)


def read_card(text: str) -> EarlierCard | None:
    """None for a card that is all the user's own."""
    text = text.replace("\r\n", "\n")
    front, found = _FRONT_MATTER.match(text), _RECORD.search(text)
    body = _RECORD.sub("", text[front.end() if front else 0 :])
    try:
        metadata = dict(yaml.safe_load(front[1]) or {}) if front else {}
        record = json.loads(found[1]) if found else None
    except (yaml.YAMLError, ValueError, TypeError):
        return None
    paragraphs = _paragraphs(body)
    if record is None:
        if not paragraphs:  # as the Hub makes it for a new repo with a licence
            return EarlierCard(metadata)
        if _OLD_SIGNATURE not in body:
            return None
        record = _old_record(metadata, paragraphs, body)
    if record.get("format_version") != FORMAT_VERSION:
        raise InputError("The repo's card was written by a newer chunk-trl; upgrade to push to that repo.")

    theirs: dict[str | None, list[str]] = {}
    waiting: list[str] = []
    for paragraph in paragraphs:
        if _checksum(paragraph) not in record["paragraphs"]:
            waiting.append(paragraph)
        elif paragraph.startswith("#"):
            theirs.setdefault(paragraph, []).extend(waiting)
            waiting = []
    theirs[None] = waiting
    return EarlierCard(_changed(metadata, record["metadata"]), theirs, Sent(record["files"], record["gguf"]))


def card_text(card: Card, earlier: EarlierCard, sent: Sent) -> str:
    """`card`, with the user's metadata, and with their paragraphs in the sections where they stood."""
    metadata = card.metadata | earlier.metadata
    for key, value in card.metadata.items():
        if isinstance(value, list) and isinstance(earlier.metadata.get(key), list):
            metadata[key] = value + [item for item in earlier.metadata[key] if item not in value]
    theirs, parts = dict(earlier.paragraphs), []
    for paragraph in card.paragraphs:
        parts += [*theirs.pop(paragraph, []), paragraph]
    parts += [paragraph for paragraphs in theirs.values() for paragraph in paragraphs]
    record = {
        "format_version": FORMAT_VERSION,
        "metadata": card.metadata,
        "paragraphs": list(map(_checksum, _paragraphs("\n\n".join(card.paragraphs)))),
        **vars(sent),
    }
    comment = json.dumps(record, sort_keys=True, default=str).replace(">", "\\u003e")  # or it could end the comment
    front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    return "\n\n".join([f"---\n{front}---", *parts, f"<!-- chunk-trl {comment} -->"]) + "\n"


def with_warnings(text: str, warnings: list[str]) -> str:
    """A card of the user's own, to the byte, but for these warnings in place of an earlier push's."""
    text = _WARNINGS.sub("", text)
    if not warnings:
        return text
    start = front.end() if (front := _FRONT_MATTER.match(text)) else 0
    block = "\n\n".join(["<!-- chunk-trl warnings -->", *warnings, "<!-- end of chunk-trl warnings -->"])
    return f"{text[:start]}{block}\n\n{text[start:]}"


def _paragraphs(body: str) -> list[str]:
    """A code block is one paragraph, whatever it holds."""
    return [match[0] for match in _PARAGRAPH.finditer(body)]


def _checksum(paragraph: str) -> str:
    return f"{zlib.crc32(as_bytes(' '.join(paragraph.split()))):08x}"


def _changed(metadata: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """Of a list, only the items that were added."""
    changed = {key: value for key, value in metadata.items() if value != written.get(key)}
    for key, value in changed.items():
        if isinstance(value, list) and isinstance(written.get(key), list):
            changed[key] = [item for item in value if item not in written[key]]
    return changed


def _old_record(metadata: dict[str, Any], paragraphs: list[str], body: str) -> dict[str, Any]:
    ours = []
    for before, paragraph in zip(["", *paragraphs], paragraphs, strict=False):
        is_sample = before in ("System prompt:", "Prompt:", "Answer:") and paragraph.startswith("```")
        if is_sample or any(re.fullmatch(pattern, paragraph) for pattern in _OLD_PARAGRAPHS):
            ours.append(paragraph)
    return {
        "format_version": FORMAT_VERSION,
        "metadata": {key: metadata.get(key) for key in _OLD_KEYS} | {"tags": _OLD_TAGS},
        "paragraphs": list(map(_checksum, ours)),
        "files": dict.fromkeys(name.replace("\\", "") for name in _OLD_GGUF_ROW.findall(body)),
        "gguf": {},
    }

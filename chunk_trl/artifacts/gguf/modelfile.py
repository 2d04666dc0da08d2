"""Ollama's Modelfile. Its templates are Go's, so the model's own is taken apart by rendering it, and rebuilt."""

import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

from chunk_trl.artifacts.gguf.reference import Reference

NAME = "Modelfile"
_HEADER = "# Written by chunk-trl, which replaces this file until you edit it. Checksum {:08x}.\n"
# What release 0.2.0 wrote, which had no checksum.
_OLD = re.compile(
    r'# Written by chunk-trl\.\nFROM (?:""")?\./(.+?)(?:""")?\n'
    r'(?:TEMPLATE """(?:\{\{ \.Prompt \}\}|\{\{ if \.System \}\}(?:(?!""")[\s\S])*)"""\n)?(?:PARAMETER stop ".*"\n)*'
)
_MARK = re.compile(r"Zq7mark\d")
_MESSAGES = (
    '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
    '{{ else if eq .Role "assistant" }}%s{{ .Content }}%s{{ end }}{{ end }}%s'
)


def _quoted(text: str) -> str:
    """A Go string."""
    return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> str:
    """Text that neither Go nor the Modelfile's quotes act on."""
    return f"{{{{ {_quoted(text)} }}}}" if re.search(r'["{\r]', text) else text


def _between(tokenizer: Any, roles: Sequence[str]) -> list[str] | None:
    """What the template writes around the messages. None if it fails, or does not write each once and in order."""
    marks = [f"Zq7mark{at}" for at in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template is a program, and can fail in any way.
        return None
    return _MARK.split(text) if _MARK.findall(text) == marks else None


def go_template(tokenizer: Any, *, file_adds_bos: bool) -> str | None:
    """None for a chat template that treats turns differently by their place."""
    turns = ("user", "assistant", "user", "assistant", "user")
    if (pieces := _between(tokenizer, turns)) is None:
        return None
    head, before, after, *_, last = pieces
    if pieces != [head, before, after, before, after, last] or _between(tokenizer, turns[:1]) != [head, last]:
        return None
    bos = tokenizer.bos_token if file_adds_bos else ""
    plain, with_system = _literal(head.removeprefix(bos)), _between(tokenizer, ("system", *turns))
    if with_system is None:  # As in training, the system prompt then opens the user's first message.
        with_system = [head, "\n\n", *pieces[1:]]
    if with_system[2:] != pieces[1:]:
        return None
    system = _literal(with_system[0].removeprefix(bos)) + "{{ .System }}" + _literal(with_system[1])
    messages = _MESSAGES % tuple(map(_literal, (before, after, last)))
    return "{{ if .System }}" + system + "{{ else }}" + plain + "{{ end }}" + messages


def write_modelfile(reference: Reference, file_name: str) -> tuple[str, list[str]]:
    """The text, and notes for the user."""
    tokenizer = reference.tokenizer
    template: str | None = "{{ .Prompt }}"
    if tokenizer.chat_template:
        template = go_template(tokenizer, file_adds_bos=reference.opens_with_bos)
    path = f"./{file_name}"
    lines = [f"FROM {path}" if re.fullmatch(r"[\w./-]+", path) else f'FROM """{path}"""']
    lines += [f'TEMPLATE """{template}"""'] if template else []
    for stop in tokenizer.convert_ids_to_tokens(reference.stops):
        if stop in tokenizer.get_added_vocab() and '"""' not in stop:
            lines.append(f'PARAMETER stop """{stop}"""' if re.search(r'["\n]', stop) else f'PARAMETER stop "{stop}"')
    note = f"The chat template has no plain equal in Ollama's language, so the {NAME} has none and Ollama will guess."
    body = "\n".join(lines) + "\n"
    return _HEADER.format(zlib.crc32(body.encode())) + body, [] if template else [note]


def is_unedited(content: bytes) -> bool:
    """Whether a file is to the byte as `write_modelfile` made it."""
    body = content.partition(b"\n")[2]
    return content == _HEADER.format(zlib.crc32(body)).encode() + body


def model_of_old(text: str) -> str | None:
    """The GGUF file that a Modelfile of release 0.2.0 names. None if it has any line that we did not write."""
    return match[1] if (match := _OLD.fullmatch(text)) else None

"""Ollama's Modelfile: the model's files, its chat template in Ollama's language, and its stop tokens."""

import re
import zlib
from contextlib import suppress

from chunk_trl.artifacts.gguf import chat_form
from chunk_trl.artifacts.gguf.go_template import go_template, thinks
from chunk_trl.artifacts.gguf.reference import Reference

NAME = "Modelfile"
_HEADER = "# Written by chunk-trl, which replaces this file until you edit it. Checksum {:08x}.\n"
# What release 0.2.0 wrote, which had no checksum.
_OLD = re.compile(
    r'# Written by chunk-trl\.\nFROM (?:""")?\./(.+?)(?:""")?\n'
    r'(?:TEMPLATE """(?:\{\{ \.Prompt \}\}|\{\{ if \.System \}\}(?:(?!""")[\s\S])*)"""\n)?(?:PARAMETER stop ".*"\n)*'
)


def _richest_form(reference: Reference) -> chat_form.ChatForm | None:
    for tools, reasoning in ((True, True), (True, False), (False, True), (False, False)):
        with suppress(chat_form.Irregular):
            form = chat_form.read_form(reference.tokenizer, tools=tools, reasoning=reasoning)
            if not form.has(chat_form.KEY) or _parser(form):
                return form
    return None


def _parser(form: chat_form.ChatForm) -> str | None:
    """By itself Ollama reads only calls whose arguments are JSON. For Qwen's tags it has parsers."""
    if any(text.endswith("<function=") for text in form.between.values()):
        return "qwen3.5" if thinks(form) else "qwen3-coder"
    return None


def write_modelfile(reference: Reference, *file_names: str) -> tuple[str, list[str]]:
    """The text, and notes for the user. The files are the model's and, if it has one, its tower's."""
    tokenizer, notes = reference.tokenizer, []
    paths = (f"./{name}" for name in file_names)
    lines = [f"FROM {path}" if re.fullmatch(r"[\w./-]+", path) else f'FROM """{path}"""' for path in paths]
    if not tokenizer.chat_template:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif form := _richest_form(reference):
        lines.append(f'TEMPLATE """{go_template(form, tokenizer.bos_token if reference.opens_with_bos else "")}"""')
        lines += [f"PARSER {parser}"] if (parser := _parser(form)) else []
        if "tools" in reference.chat_features and not form.has(chat_form.NAME):
            notes.append(
                f"The chat template's tool calls have no equal in Ollama's language, so the {NAME} lacks them. Ollama "
                "takes tools only if it has its own code for this model; llama-server does."
            )
    else:
        notes.append(
            f"The chat template has no plain equal in Ollama's language, so the {NAME} has none and Ollama will guess."
        )
    for stop in tokenizer.convert_ids_to_tokens(reference.stops):
        if stop in tokenizer.get_added_vocab() and '"""' not in stop:
            lines.append(f'PARAMETER stop """{stop}"""' if re.search(r'["\n]', stop) else f'PARAMETER stop "{stop}"')
    body = "\n".join(lines) + "\n"
    return _HEADER.format(zlib.crc32(body.encode())) + body, notes


def is_unedited(content: bytes) -> bool:
    """Whether a file is to the byte as `write_modelfile` made it."""
    body = content.partition(b"\n")[2]
    return content == _HEADER.format(zlib.crc32(body)).encode() + body


def model_of_old(text: str) -> str | None:
    """The GGUF file that a Modelfile of release 0.2.0 names. None if it has any line that we did not write."""
    return match[1] if (match := _OLD.fullmatch(text)) else None

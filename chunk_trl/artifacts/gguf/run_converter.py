"""A script that runs llama.cpp's converter, with three changes that its flags cannot make.

    python -P run_converter.py CONVERTER PRINTED.json FLAGS...

It imports nothing from chunk_trl, and is the only place that reaches into the converter.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer

_MOST_CUTS = 32


def print_tokens(gguf: Any, printed: list[int]) -> None:
    """The converter makes a control token of each special one, and llama.cpp never prints those."""
    write = gguf.GGUFWriter.add_token_types

    def add_token_types(writer: Any, types: Any) -> None:
        types = list(types)
        for token in printed:
            if token < len(types) and types[token] == gguf.TokenType.CONTROL:
                types[token] = gguf.TokenType.USER_DEFINED
        write(writer, types)

    gguf.GGUFWriter.add_token_types = add_token_types


def keep_the_date(gguf: Any) -> None:
    """llama.cpp sets `date_string` to today, over the date that a Llama 3 template had in training."""
    write = gguf.GGUFWriter.add_chat_template

    def renamed(template: str) -> str:
        return re.sub(r"\bdate_string\b", "prompt_date", template)

    def add_chat_template(writer: Any, value: Any) -> None:
        named = not isinstance(value, str)
        write(writer, [each | {"template": renamed(each["template"])} for each in value] if named else renamed(value))

    gguf.GGUFWriter.add_chat_template = add_chat_template


def see_past_new_tokens(text_model: Any) -> None:
    """The converter knows a pre-tokenizer by the ids of a sample text, which change if the text has a new token.

    New tokens have the highest ids. So the vocabulary is cut below the sample's highest, until the ids are known.
    """
    recognize = text_model.get_vocab_base_pre

    def get_vocab_base_pre(model: Any, tokenizer: Any) -> str:
        ids: list[int] = []

        def encode(text: str) -> list[int]:
            ids[:] = shorter.encode(text).ids if shorter else tokenizer.encode(text)
            return ids

        shorter = None
        for _ in range(_MOST_CUTS):
            try:
                return recognize(model, SimpleNamespace(encode=encode))
            except NotImplementedError:
                if not (shorter := _below(shorter or getattr(tokenizer, "backend_tokenizer", None), max(ids))):
                    break
        return recognize(model, tokenizer)

    text_model.get_vocab_base_pre = get_vocab_base_pre


def _below(tokenizer: Tokenizer | None, size: int) -> Tokenizer | None:
    """A BPE tokenizer with only its first `size` tokens."""
    if tokenizer is None or "merges" not in (settings := json.loads(tokenizer.to_str()))["model"]:
        return None
    model = settings["model"]
    vocabulary = model["vocab"] = {text: id_ for text, id_ in model["vocab"].items() if id_ < size}
    model["merges"] = [pair for pair in model["merges"] if all(text in vocabulary for text in (*pair, "".join(pair)))]
    settings["added_tokens"] = [token for token in settings["added_tokens"] if token["id"] < size]
    return Tokenizer.from_str(json.dumps(settings))


def main(converter: str, printed: str, *flags: str) -> None:
    sys.path.insert(0, str(Path(converter).parent))
    sys.argv = [converter, *flags]
    spec: Any = importlib.util.spec_from_file_location("converter", converter)
    script = sys.modules["converter"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    print_tokens(sys.modules["gguf"], json.loads(Path(printed).read_text()))
    keep_the_date(sys.modules["gguf"])
    see_past_new_tokens(sys.modules.get("conversion.base", script).TextModel)  # one file, in older checkouts
    script.main()


if __name__ == "__main__":
    main(*sys.argv[1:])

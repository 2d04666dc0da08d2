"""Load the tokenizer as training will use it. `chunk-trl inspect` loads it the same way."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.source import MODEL_FLAG, Source, hub_options
from chunk_trl.model_folder.files import read_json
from chunk_trl.model_folder.source import loading, pretrained_name
from chunk_trl.models.carry_over import PROCESSOR_TEMPLATE
from chunk_trl.models.new_tokens import add_tokens

_FILE_NAME = re.compile(r".+\.(txt|json|csv|tsv)", re.IGNORECASE)
_COLUMNS = re.compile(r"[\t\0]|\S[,;] ?\S")


def load_tokenizer(flags: Flags) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with `--chat_template_path`, `--add_tokens`, `--eos_token` and their like applied.

    TRL would apply them inside the trainer, which is after our data has been tokenized.
    """
    flag, name, options = MODEL_FLAG, str(flags.model.model_name_or_path), hub_options(flags)
    advice = "Save the model's tokenizer into that folder."
    if getattr(flags.training, "from_scratch", False):
        advice = "Name one with --tokenizer_name_or_path."
        bare = Path(name).is_file() or [path.name for path in Path(name).glob("*")] == ["config.json"]
        if bare and not flags.training.tokenizer_name_or_path:
            raise InputError(f"{flag} {name} has no tokenizer. {advice}")
    if other := getattr(flags.training, "tokenizer_name_or_path", None):
        flag, options["revision"] = "--tokenizer_name_or_path", None
        name = pretrained_name(other, flag)
    else:
        source = Source(flags)
        has_own = not source.adapter or source.named.file("tokenizer_config.json")
        name, options = (source.named.name, options) if has_own else (source.name, source.options)
    with loading(name, flag):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Given a folder with no tokenizer files, transformers builds an empty tokenizer that maps all text to nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{flag} {name} has no tokenizer. {advice}")
    if tokenizer.chat_template is None and (path := _processor_template(name, options["revision"])):
        tokenizer.chat_template = read_json(Path(path)).get("chat_template")

    if template := flags.given.get("chat_template_path"):
        _borrow_template(tokenizer, template)
    special = _listed(flags.model.add_special_tokens, "--add_special_tokens")
    words = [word for word in _listed(flags.model.add_tokens, "--add_tokens") if word not in special]
    if special or words:
        add_tokens(tokenizer, [*(AddedToken(token, special=True, normalized=False) for token in special), *words])
    for role in ("eos_token", "pad_token"):
        if token := flags.given.get(role):
            if token not in tokenizer.get_vocab():
                raise InputError(f"--{role} {token!r} is not in the vocabulary of {name}. Name one of its tokens.")
            setattr(tokenizer, role, token)
    return tokenizer


def _listed(values: list[str] | None, flag: str) -> list[str]:
    """The tokens that a flag names, each once. LLaMA-Factory writes them as one value, with commas."""
    tokens, values = [], values or []
    for value in values:
        if _FILE_NAME.fullmatch(value) or (len(values) == 1 and os.path.isfile(value)):
            tokens += _read_tokens(Path(value).expanduser(), flag)
        else:
            tokens += value.split(",") if len(values) == 1 else [value]
    tokens = list(dict.fromkeys(filter(None, map(str.strip, tokens))))
    if values and not tokens:
        raise InputError(f"{flag} {values[0]} holds no token. Give words, or a file with one on each line.")
    return tokens


def _read_tokens(path: Path, flag: str) -> list[str]:
    advice = "Give a UTF-8 file with one token on each line, or a JSON list of strings."
    try:
        text = path.read_text(encoding="utf-8-sig")
        tokens = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
    except (OSError, ValueError) as error:
        raise InputError(f"{flag} {path} cannot be read ({error}). {advice}") from error
    if not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise InputError(f"{flag} {path} is not a list of strings. {advice}")
    for number, token in enumerate(tokens, 1):
        if _COLUMNS.search(token.strip()):
            raise InputError(f"{flag} {path}, line {number}: {token[:60]!r} holds more than a token. {advice}")
    return tokens


def _processor_template(name: str, revision: str | None) -> str | None:
    """Some multimodal models keep their only template where a tokenizer does not look."""
    with suppress(OSError):
        return cached_file(name, PROCESSOR_TEMPLATE, revision=revision)
    return None


def _borrow_template(tokenizer: PreTrainedTokenizerBase, source: str) -> None:
    flag = "--chat_template_path"
    if source.endswith((".jinja", ".j2")):
        with loading(source, flag):
            tokenizer.chat_template = Path(source).expanduser().read_text(encoding="utf-8-sig")
        return
    if Path(source).is_file():
        raise InputError(f"{flag} {source}: a template file's name must end in .jinja or .j2.")
    with loading(source, flag):
        lender = AutoTokenizer.from_pretrained(pretrained_name(source, flag))
        tokenizer.chat_template = lender.get_chat_template()
    known = tokenizer.get_vocab()
    add_tokens(tokenizer, [token for token in lender.added_tokens_decoder.values() if token.content not in known])
    tokenizer.eos_token = lender.eos_token

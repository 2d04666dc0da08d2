"""Small files and tokenizers for the data tests. The rows are model-written."""

import json
import re
from importlib.resources import files
from itertools import groupby

from pyarrow import Table, csv, parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from chunk_trl.data import DataArguments, prepare_sft
from tests.tiny import tiny_tokenizer

PAIRS = [
    ("Who is Bond?", "007"),
    ('Say "naïve, café"; twice.', 'naïve, café\n"naïve"; 咖啡 🙂'),
    ("Symbol of sodium?", "NA"),
    ("Half of three?", "1.50"),
]
_MARKERS = re.compile(
    r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>|</?(?:think|tool_call|tool_response)>"  # noqa: RUF001
)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def tool(name="stock", description="Look up stock.", parameter="item"):
    properties = {parameter: {"type": "string", "description": "What to look up."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(id_, name="stock", **arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id_, text):
    return {"role": "tool", "tool_call_id": id_, "content": text}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_table(path, rows):
    """In the format that the path's ending names."""
    if path.suffix == ".jsonl":
        return write_jsonl(path, rows)
    {".csv": csv.write_csv, ".parquet": parquet.write_table}[path.suffix](Table.from_pylist(rows), path)
    return path


def numbered(count, start=0):
    return [{"question": f"q{at}", "answer": f"a{at}"} for at in range(start, start + count)]


def with_template(name, tokenizer=None):
    """The byte tokenizer with one of the real templates that TRL ships, and that template's markers as tokens."""
    tokenizer = tokenizer or tiny_tokenizer()
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    markers = sorted(set(_MARKERS.findall(tokenizer.chat_template)))
    tokenizer.add_tokens([marker for marker in markers if "think" in marker or "tool_" in marker])
    tokenizer.add_tokens([m for m in markers if "think" not in m and "tool_" not in m], special_tokens=True)
    return tokenizer


def prepare(path, tokenizer=None, *, task=prepare_sft, **options):
    flags = {name: options.pop(name) for name in list(options) if name in DataArguments.__dataclass_fields__}
    return task(DataArguments(dataset_name=path and str(path), **flags), tokenizer or tiny_tokenizer(), **options)


def learned(tokenizer, row):
    """The text of each run of supervised tokens."""
    runs = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for supervised, run in runs if supervised]


def answers(dataset):
    """The supervised text of a data set made with the byte tokenizer, without stop tokens."""
    tokenizer = tiny_tokenizer()
    return [text.removesuffix("</s>") for row in dataset for text in learned(tokenizer, row)]


def said(data):
    return data.inspection.summary()


def merging_tokenizer():
    """The byte tokenizer, with one token for two newlines and one for a space before an a."""
    vocabulary = tiny_tokenizer().get_vocab()
    merges = [("Ċ", "Ċ"), ("Ġ", "a")]
    vocabulary |= {"".join(pair): len(vocabulary) + at for at, pair in enumerate(merges)}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")

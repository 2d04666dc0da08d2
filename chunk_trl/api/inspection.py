"""`chunk-trl inspect`: show what the trainer would see, through the code that training uses, without any weights."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import chunk_trl
from chunk_trl.data import (
    Inspection,
    dpo_settings,
    prepare_dpo,
    prepare_pretrain,
    prepare_sft,
    pretrain_settings,
    sft_settings,
)
from chunk_trl.errors import InputError
from chunk_trl.launch.flags import parse_flags
from chunk_trl.launch.rows import read_rows
from chunk_trl.launch.tokenizer import load_tokenizer

_BAR_WIDTH = 40
_TASKS: dict[str, tuple[str, Any, Any]] = {
    "sft": ("ChunkSFTConfig", prepare_sft, sft_settings),
    "dpo": ("ChunkDPOConfig", prepare_dpo, dpo_settings),
    "pretrain": ("ChunkPretrainConfig", prepare_pretrain, pretrain_settings),
}


@dataclass
class InspectArguments:
    task: str = field(default="sft", metadata={"help": "The recipe whose data to show.", "choices": list(_TASKS)})
    show: int = field(default=3, metadata={"help": "How many rows or blocks to show, from the first."})
    json: bool = field(default=False, metadata={"help": "Print one JSON object and nothing else."})


def main(argv: list[str]) -> int:
    task = _task(argv)
    config, prepare, settings = _TASKS[task]
    flags = parse_flags(getattr(chunk_trl, config), argv, prog="chunk-trl inspect", extra=InspectArguments)
    options = flags.extra
    if options.show < 0:
        raise InputError(f"--show must be 0 or more, not {options.show}.")
    if options.task != task:
        raise InputError(f"Give --task {options.task} on the command line: it decides which keys a YAML file may have.")
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        tokenizer = load_tokenizer(flags)
        data = read_rows(flags, prepare, tokenizer, settings(flags.training) | {"show": options.show})
    if options.json:
        print(json.dumps(data.inspection.to_json()))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        page = "\n\n".join(
            [data.inspection.summary(), _histogram(data.inspection), *_examples(data.inspection, tokenizer, colour)]
        )
        print(page)
    return 0


def _task(argv: list[str]) -> str:
    """The task decides which flags exist, so it is read before them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?")
    task = parser.parse_known_args(argv)[0].task
    return task if task in _TASKS else "sft"


def _histogram(inspection: Inspection) -> str:
    bins, limit = inspection.tally.histogram(), inspection.max_length
    tallest = max((entry["rows"] for entry in bins), default=1)
    lines = ["Rows by length in tokens, before truncation:"]
    if inspection.task == "pretrain":
        lines, limit = ["Documents by length in tokens:"], None
    for entry in bins:
        bar = "#" * -(-_BAR_WIDTH * entry["rows"] // tallest)
        over = ""
        if limit is not None and entry["to"] > limit:
            over = "  over max_length" if entry["from"] > limit else f"  max_length is {limit:,}"
        lines.append(f"{entry['from']:>9,} - {entry['to']:<9,}{entry['rows']:>9,}  {bar}{over}".rstrip())
    return "\n".join(lines)


def _examples(inspection: Inspection, tokenizer: Any, colour: bool) -> list[str]:
    on, off = ("\x1b[30;42m", "\x1b[0m") if colour else ("[[", "]]")

    def show(ids: list[int], learned: list[bool]) -> str:
        pieces, start = [], 0
        for supervised, group in groupby(learned):
            end = start + len(list(group))
            # Decoded after its neighbour, or SentencePiece would hide the space that a piece begins with.
            before = tokenizer.decode(ids[max(start - 1, 0) : start])
            text = tokenizer.decode(ids[max(start - 1, 0) : end])
            text = _printable(text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[start:end]))
            pieces.append(f"{on}{text}{off}" if supervised else text)
            start = end
        return "".join(pieces)

    blocks = [f"Examples; the loss falls on {on}highlighted{off} tokens."] if inspection.tally.examples else []
    for place, row in inspection.tally.examples:
        if inspection.task == "dpo":
            parts = [(name.removesuffix("_ids"), ids) for name, ids in row.items()]
            body = "\n".join(
                f"({name}, {len(ids):,} tokens)\n{show(ids, [name != 'prompt'] * len(ids))}" for name, ids in parts
            )
            blocks.append(f"--- {_printable(place)}\n{body}")
        else:
            learned = [label != -100 for label in row["labels"]]
            title = f"--- {_printable(place)}: {len(learned):,} tokens, {sum(learned):,} supervised"
            blocks.append(f"{title}\n{show(row['input_ids'], learned)}")
    return blocks


def _printable(text: str) -> str:
    """Control characters in the data must not act on the terminal."""
    return "".join(
        ascii(char)[1:-1] if (char < " " and char not in "\n\t") or "\x7f" <= char <= "\x9f" else char for char in text
    )

"""`inspect_data`: what the trainer would see, through the code that training uses, without any weights."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

from chunk_trl import objectives
from chunk_trl.api import Result, leaving_no_trace
from chunk_trl.api.recipe import parse_for_task
from chunk_trl.data.inspection import CorpusInspection, Inspection
from chunk_trl.data.prompts import ROW, shown_columns
from chunk_trl.data.tokenize.images import DETAILS, shortened
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.rows import read_rows
from chunk_trl.launch.tokenizer import load_tokenizer

_BAR_WIDTH = 40


@dataclass
class InspectArguments:
    task: str = flag("The recipe whose data to show, such as dpo. Default: sft.", objectives.DEFAULT)
    show: int = flag("How many rows or blocks to show, from the first. Default: 3.", 3)
    json: bool = flag("Print one JSON object and nothing else.", False)


@leaving_no_trace()
def inspect_data(**flags: Any) -> Result:
    """Read and tokenize data as a recipe would, and say what became of it.

    Args:
        flags: those of `chunk-trl inspect`. Data may be a path, a Hub id or a `datasets.Dataset`.

    Example:
        >>> seen = inspect_data(model_name_or_path="HuggingFaceTB/SmolLM2-135M", dataset_name=rows)
        >>> seen.rows_kept, seen.warnings
    """
    return inspect(parse_for_task(flags, "inspect", InspectArguments))


def inspect(flags: Flags, colour: bool = False) -> Result:
    objective, show = objectives.get(flags.extra.task), flags.extra.show
    assert objective.prepare
    if show < 0:
        raise InputError(f"--show must be 0 or more, not {show}.")
    tokenizer = load_tokenizer(flags)
    seen = read_rows(
        flags, objective.prepare, tokenizer, objective.settings(flags.training) | {"show": show}
    ).inspection
    page = "\n\n".join([seen.summary(), _histogram(seen), *_examples(seen, tokenizer, colour)])
    return Result(**seen.to_json(), page=page)


def _histogram(inspection: Inspection) -> str:
    bins, limit = inspection.tally.histogram(), inspection.max_length
    tallest = max((entry["rows"] for entry in bins), default=1)
    lines = ["Rows by length in tokens, before truncation:"]
    if isinstance(inspection, CorpusInspection):
        lines, limit = ["Documents by length in tokens:"], None
    for entry in bins:
        bar = "#" * -(-_BAR_WIDTH * entry["rows"] // tallest)
        over = ""
        if limit is not None and entry["to"] > limit:
            over = "  over max_length" if entry["from"] > limit else f"  max_length is {limit:,}"
        lines.append(f"{entry['from']:>9,} - {entry['to']:<9,}{entry['rows']:>9,}  {bar}{over}".rstrip())
    return "\n".join(lines)


def _examples(inspection: Inspection, tokenizer: PreTrainedTokenizerBase, colour: bool) -> list[str]:
    on, off = ("\x1b[30;42m", "\x1b[0m") if colour else ("[[", "]]")

    def show(ids: list[int], learned: list[bool]) -> str:
        pieces, start = [], 0
        for supervised, group in groupby(learned):
            end = start + len(list(group))
            # Decoded after its neighbour, or SentencePiece would hide the space that a piece begins with.
            before = tokenizer.decode(ids[max(start - 1, 0) : start])
            text = tokenizer.decode(ids[max(start - 1, 0) : end])
            text = _printable(text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[start:end]))
            text = shortened(text) if inspection.tally.image_tokens else text
            pieces.append(f"{on}{text}{off}" if supervised else text)
            start = end
        return "".join(pieces)

    blocks = [f"Examples; the loss falls on {on}highlighted{off} tokens."] if inspection.tally.examples else []
    for place, row in inspection.tally.examples:
        images = "".join(
            f"\n(image {number}: {image['width']:,} by {image['height']:,} pixels, {image['tokens']:,} tokens)"
            for number, image in enumerate(row.get(DETAILS, ()), 1)
        )
        if "labels" not in row:
            parts = [(name.removesuffix("_ids"), ids) for name, ids in row.items() if name.endswith("_ids")]
            body = "\n".join(
                f"({name}, {len(ids):,} tokens)\n{show(ids, [name != 'prompt'] * len(ids))}" for name, ids in parts
            )
            body += f"\n(columns)\n{_printable(shown_columns(row))}" if ROW in row else ""
            verdict = (": desirable" if row["label"] else ": undesirable") if "label" in row else ""
            blocks.append(f"--- {_printable(place)}{verdict}{images}\n{body}")
        else:
            learned = [label != -100 for label in row["labels"]]
            title = f"--- {_printable(place)}: {len(learned):,} tokens, {sum(learned):,} supervised"
            blocks.append(f"{title}{images}\n{show(row['input_ids'], learned)}")
    return blocks


def _printable(text: str) -> str:
    """Control characters in the data must not act on the terminal."""
    return "".join(
        ascii(char)[1:-1] if (char < " " and char not in "\n\t") or "\x7f" <= char <= "\x9f" else char for char in text
    )

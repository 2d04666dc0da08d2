"""Whether SmolVLM learns a job that only an image answers, and still does it in llama-server.

    python -m benchmarks.artifacts.images [--methods default chunks curlora] [--max_pixels 262144] [--output_dir DIR]

Each drawn image has a disc or a square, red or blue, of any size and place. The question is always the same, and the
answer is one of four words that name neither. SmolVLM-256M-Instruct is tuned on 48 rows, with default flags but for
the method and --max_pixels; 0 leaves that unset, for 13 or 17 tiles an image in place of one. `eval` and the `openai`
client then ask about 20 other images, greedily. Exits 1 if `eval` counts under 90% right, if llama-server's count
differs by more than one, or if the loss of a batch differs from that of TRL's collator with the same labels.

By default this model trains as one chunk, and `chunks` gives it four. A second call reuses the models and files.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling, DataCollatorForVisionLanguageModeling

from benchmarks.harness.servers import client
from chunk_trl import evaluate_model, export_gguf, run_recipe
from chunk_trl.artifacts.gguf.image_check import image_message
from chunk_trl.artifacts.gguf.programs import find_program
from chunk_trl.artifacts.gguf.server import serving
from chunk_trl.data import DataArguments, prepare_sft
from chunk_trl.data.image_batches import ImageCollator
from chunk_trl.models.vision import Vision

BASE, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Which bin does this part go in?"
BINS = [("ellipse", "red", "north"), ("ellipse", "blue", "south"), ("rectangle", "red", "east")]
BINS += [("rectangle", "blue", "west")]
METHODS: dict[str, dict[str, Any]] = {"default": {}, "chunks": {"chunk_num": 4}, "curlora": {"peft_type": "curlora"}}


def write_rows(file: Path, numbers: range) -> list[dict[str, str]]:
    rows = []
    for number in numbers:
        draw, (shape, colour, answer) = random.Random(number), BINS[number % len(BINS)]
        image = Image.new("RGB", draw.choice([(320, 240), (240, 320), (256, 256)]), (draw.randint(200, 255),) * 3)
        side = draw.randint(80, 180)
        left, top = (draw.randint(0, edge - side) for edge in image.size)
        getattr(ImageDraw.Draw(image), shape)([left, top, left + side, top + side], fill=colour)
        image.save(file.parent / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": QUESTION, "answer": answer})
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@torch.no_grad()
def losses(model: Path, file: Path, rows: list[dict[str, str]]) -> tuple[float, float]:
    """Of the first rows of `file`: by our collator, and by TRL's with stock transformers' processor."""
    tokenizer, vision = AutoTokenizer.from_pretrained(model), Vision.load(model)
    data = prepare_sft(DataArguments(dataset_name=file), tokenizer, load_vision=lambda: vision).train
    collator = ImageCollator(DataCollatorForLanguageModeling(tokenizer.pad_token_id), vision)
    ours, examples = collator(list(data.select(range(len(rows))))), []
    for row in rows:
        turns = {"user": [{"type": "image"}], "assistant": []}
        for parts, text in zip(turns.values(), (row["question"], row["answer"]), strict=True):
            parts.append({"type": "text", "text": text})
        messages = [{"role": role, "content": parts} for role, parts in turns.items()]
        examples.append({"messages": messages, "images": [Image.open(file.parent / row["image"])]})
    theirs = dict(DataCollatorForVisionLanguageModeling(AutoProcessor.from_pretrained(model))(examples))
    loaded = AutoModelForImageTextToText.from_pretrained(BASE, dtype=torch.float32)
    return float(loaded(**ours).loss), float(loaded(**theirs | {"labels": ours["labels"]}).loss)


def right_in_the_server(file: Path, flags: list[str], folder: Path, rows: list[dict[str, str]]) -> int:
    right = 0
    with serving(find_program("llama-server"), file, file.with_name(f"mmproj-{file.name}"), flags) as server:
        for row in rows:
            message: Any = image_message((folder / row["image"]).read_bytes(), row["question"])
            asked = client(server).chat.completions.create(model="m", messages=[message], temperature=0, max_tokens=8)
            right += (asked.choices[0].message.content or "").strip() == row["answer"]
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--max_pixels", type=int, default=512 * 512)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/images"))
    parser.add_argument("--only_data", action="store_true", help="draw the images, and stop")
    options = parser.parse_args()
    (data := options.output_dir / "data").mkdir(parents=True, exist_ok=True)
    train, held_out = write_rows(data / "train.jsonl", range(48)), write_rows(data / "held_out.jsonl", range(100, 120))
    if options.only_data:
        return
    given = {"model_name_or_path": BASE, "dataset_name": data / "train.jsonl", "max_pixels": options.max_pixels or None}
    met = True
    for name in options.methods:
        model, file = options.output_dir / name, options.output_dir / f"{name}.gguf"
        if not (model / "report.json").exists():
            run_recipe("sft", output_dir=model, **given, **METHODS[name])
        if not (scores := model / "eval/eval.json").exists():
            print(evaluate_model(model, dataset_name=data / "held_out.jsonl", max_new_tokens=8))
        figures = json.loads(scores.read_bytes())
        right = {side: round(figures[side]["exact_match"] * figures["rows"]) for side in ("base", "tuned")}
        if not (flags := file.with_suffix(".json")).exists():
            print(exported := export_gguf(model, file, max_new_tokens=8))
            flags.write_text(json.dumps(exported.server_flags))
        right["llama-server"] = right_in_the_server(file, json.loads(flags.read_bytes()), data, held_out)
        print(f"{name}: right of {figures['rows']}: {right}", flush=True)
        met &= right["tuned"] >= 0.9 * len(held_out) and abs(right["llama-server"] - right["tuned"]) <= 1
    ours, theirs = losses(model, data / "train.jsonl", train[:2])
    print(f"The base's loss on a batch: {ours!r}, and {theirs!r} by TRL's collator.")
    sys.exit(not (met and ours == theirs))


if __name__ == "__main__":
    main()

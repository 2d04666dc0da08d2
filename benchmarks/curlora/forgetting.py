"""Does CURLoRA forget less than LoRA, for the same amount learned?

One adapter trains on three tasks in turn, at several rates. An adapter that hardly moves hardly forgets, so the
plot sets what was lost (WikiText-2 perplexity, the first task's loss) against what was gained.
"""

import argparse
import json
import math
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from benchmarks.curlora.jobs import SMOLLM, Row, evaluate, load_base, make_parser, remembered, tokenize, train
from benchmarks.harness.jobs import PLAIN
from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, CURLoRAConfig
from chunk_trl.curlora.layer import GAIN

Pairs = list[tuple[str, str]]
Task = tuple[list[Row], list[Row]]  # training rows, held-out rows

WINDOW = 128
HELD = "CURLoRA, replay_share auto"
METHODS = {
    "CURLoRA, replay_share 0": lambda seed: CURLoRAConfig(seed=seed),
    HELD: lambda seed: CURLoRAConfig(seed=seed),
    "LoRA r16": lambda seed: LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    "CURLoRA, the paper's setting": lambda seed: CURLoRAConfig(
        r=16, orthonormal=False, target_modules=["q_proj", "k_proj", "v_proj"], seed=seed
    ),
}


def instructions(data: Path) -> Pairs:
    records = json.loads((data / "alpaca" / "instruction-data.json").read_text(encoding="utf-8"))
    return [(f"{row['instruction']} {row['input']}".strip() + "\n", row["output"]) for row in records]


def paraphrases(data: Path) -> Pairs:
    rows = (line.split("\t") for line in (data / "paws_wiki" / "test.tsv").read_text(encoding="utf-8").splitlines())
    return [(f"{first}\nParaphrase:", f" {second}") for _, first, second, label in rows if label == "1"]


def sentiments(data: Path) -> Pairs:
    words = {"-1": " negative", "0": " neutral", "1": " positive"}
    lines = (data / "poem_sentiment" / "train.tsv").read_text(encoding="utf-8").splitlines()
    rows = (line.split("\t") for line in lines)
    return [(f"{verse}\nSentiment:", words[label]) for _, verse, label in rows if label in words]


def load_tasks(args: argparse.Namespace, tokenizer: Any) -> list[Task]:
    tasks = []
    for read in (instructions, paraphrases, sentiments):
        pairs = read(args.data)
        needed = args.eval_rows + args.steps * args.batch_size
        if needed > len(pairs):
            raise SystemExit(f"{needed} rows are needed and {read.__name__} has {len(pairs)}; lower --steps.")
        rows = tokenize(tokenizer, random.Random(args.seed).sample(pairs, needed))
        tasks.append((rows[args.eval_rows :], rows[: args.eval_rows]))
    return tasks


def load_wikitext(args: argparse.Namespace, tokenizer: Any) -> list[Row]:
    """The openings of long paragraphs from all over the validation file."""
    lines = (args.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8").splitlines()
    paragraphs = [line for line in lines if len(line.split()) >= WINDOW]
    sample = random.Random(args.seed).sample(paragraphs, min(args.windows, len(paragraphs)))
    return [(ids[:1], ids[1:WINDOW]) for ids in map(tokenizer.encode, sample)]


def train_with_replay(model: Any, tokenizer: Any, rows: list[Row], batch_size: int, rate: float) -> None:
    data = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in rows]
    run = {"num_train_epochs": 1, "per_device_train_batch_size": batch_size, "train_sampling_strategy": "sequential"}
    with tempfile.TemporaryDirectory() as folder:
        args = ChunkSFTConfig(folder, learning_rate=rate, replay_share="auto", **run, **PLAIN)
        ChunkSFTTrainer(model, args, train_dataset=Dataset.from_list(data), processing_class=tokenizer).train()


def measure(args: argparse.Namespace, method: str | None, rate: float | None) -> dict[str, Any]:
    """Each task's loss right after its turn, and what is left at the end. With no method, the untrained model's."""
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), load_base(args.model)
    tasks = load_tasks(args, tokenizer)
    torch.manual_seed(args.seed)
    if method:
        model = get_peft_model(model, METHODS[method](args.seed))
    losses = []
    for rows, held_out in tasks:
        if rate and method == HELD:
            train_with_replay(model, tokenizer, rows, args.batch_size, rate)
        elif rate:
            train(model, rows, args.batch_size, rate)
        losses.append(evaluate(model, held_out))
    return {
        "losses": losses,
        "first_task_at_end": evaluate(model, tasks[0][1]) if method else losses[0],
        "perplexity": math.exp(evaluate(model, load_wikitext(args, tokenizer))),
    }


def task_gain(run: dict[str, Any], untrained: dict[str, Any]) -> float:
    """The share of its loss that a task shed in its own turn, in percent, averaged over the tasks."""
    return 100 * statistics.mean(1 - now / was for now, was in zip(run["losses"], untrained["losses"], strict=True))


def plot(runs: dict[str, dict[float, dict[str, Any]]], untrained: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = {"perplexity": "WikiText-2 perplexity", "first_task_at_end": "Loss on the first task"}
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.axhline(untrained[key], color="grey", linestyle=":", label="untrained")
        for marker, (method, by_rate) in zip("oDs^", runs.items(), strict=False):
            points = {rate: (task_gain(run, untrained), run[key]) for rate, run in by_rate.items()}
            (line,) = axes.plot(*zip(*points.values(), strict=True), marker=marker, label=method)
            for rate, point in points.items():
                offset = (5, -11) if marker == "o" else (-38, 5)
                axes.annotate(f"{rate:.1e}", point, offset, textcoords="offset points", size=8, color=line.get_color())
        axes.set(title=f"{title} after all three tasks", xlabel="Task gain (mean fall in held-out loss, %)")
        axes.set(yscale="log", ylabel="log scale; lower is better")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if key == "perplexity" else (1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(0.12)
    figure.axes[0].legend(title="Labels are learning rates", fontsize=9, title_fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = make_parser(__doc__, Path("outputs/forgetting.jsonl"))
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=16, help="for each task")
    parser.add_argument("--batch_size", type=int, default=3)
    parser.add_argument("--eval_rows", type=int, default=20, help="for each task")
    parser.add_argument("--windows", type=int, default=8, help=f"WikiText-2 passages of {WINDOW} tokens")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curlora_rates", type=float, nargs="+", default=[6e-5, 2.5e-4, 1e-3])
    parser.add_argument("--replay_rates", type=float, nargs="*", default=[CURLoRAConfig().default_learning_rate])
    parser.add_argument("--lora_rates", type=float, nargs="+", default=[2.5e-4, 1e-3, 4e-3])
    parser.add_argument("--paper_rates", type=float, nargs="*", default=[], help="the paper uses 2.5e-4")
    parser.add_argument("--plot", type=Path, default=Path("outputs/forgetting.png"))
    args = parser.parse_args()
    size = {name: getattr(args, name) for name in ("model", "steps", "batch_size", "eval_rows", "windows", "seed")}

    def result(method: str | None, rate: float | None) -> dict[str, Any]:
        settings = {**size, "method": method, "rate": rate, "gain": GAIN}
        return remembered(args.results, settings, partial(measure, args, method, rate))

    def show(method: str, rate: float | str, run: dict[str, Any]) -> None:
        losses = ", ".join(f"{loss:.3f}" for loss in run["losses"])
        print(
            f"| {method} | {rate} | {losses} | {task_gain(run, untrained):.1f}% "
            f"| {run['first_task_at_end']:.3f} | {run['perplexity']:.1f} |",
            flush=True,
        )

    untrained = result(None, None)
    print("| Method | Rate | Each task's loss after its turn | Gain | First task at the end | Perplexity |")
    show("Untrained", "", untrained)
    runs: dict[str, dict[float, dict[str, Any]]] = {method: {} for method in METHODS}
    for method, rates in zip(
        METHODS, (args.curlora_rates, args.replay_rates, args.lora_rates, args.paper_rates), strict=True
    ):
        for rate in sorted(rates):
            runs[method][rate] = result(method, rate)
            show(method, rate, runs[method][rate])
    plot({method: by_rate for method, by_rate in runs.items() if by_rate}, untrained, args.plot)


if __name__ == "__main__":
    main()

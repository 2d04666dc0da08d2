"""What a run gains against what it forgets, with `replay_share auto` and with 0.

    python -m benchmarks.quality.replay --data DIR --jobs small    # about 12 minutes on one core; draws the plot
    python -m benchmarks.quality.replay --data DIR --jobs larger   # about 45 minutes
    python -m benchmarks.quality.replay --data DIR --jobs narrow   # about 15 minutes; each exits 1 on a miss

In the first two an English model, with its whole vocabulary, learns Swahili in steps of 4 x 128 tokens. Forgetting is
the rise in its loss on WikiText-2. Time is the CPU time of `train()`, with the sampling. In `narrow`, `chunk-trl sft`
with default flags tunes a chat model on demo/, and forgetting is the rise in its loss on Alpaca's answers.
Finished runs are kept in --ledger and not repeated; delete that file after changing the code.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from datasets import Dataset
from matplotlib.figure import Figure
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.jobs import PLAIN, alpaca, held_out_loss
from benchmarks.harness.ledger import Ledger
from chunk_trl import ChunkPretrainConfig, ChunkPretrainTrainer, CURLoRAConfig, cli

MODELS = {
    "small": "EleutherAI/pythia-14m",
    "larger": "HuggingFaceTB/SmolLM2-135M",
    "narrow": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
# The rates that each method tries without replay, where None is its default. The one that gains most is also replayed.
RATES: dict[str, dict[str, tuple[float | None, ...]]] = {
    "small": {"chunks": (None,), "dense": (None,), "LoRA": (3e-4, 1e-3, 3e-3), "CURLoRA": (None,)},
    "larger": {"chunks": (None,), "LoRA": (1.6e-3,)},
}
STEPS = {"small": 64, "larger": 128}
BATCH, BLOCK, TRAINED_LINES, SCORED_ROWS = 4, 128, 1900, 48
LEAST_FALL, LEAST_GAIN, MOST_TIME, MOST_POINTS = 0.7, 0.95, 1.25, 0.02


@dataclass(frozen=True)
class ReplayTrial:
    job: str
    method: str  # or "untrained"
    rate: float | None = None
    replay: bool = False

    def run(self, data: Path) -> dict[str, Any]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool, tempfile.TemporaryDirectory() as folder:
            return pool.submit(self.narrow if self.job == "narrow" else self.language, data, folder).result()

    def language(self, data: Path, folder: str) -> dict[str, Any]:
        tokenizer = AutoTokenizer.from_pretrained(MODELS[self.job])
        model = AutoModelForCausalLM.from_pretrained(MODELS[self.job], dtype="float32")

        def blocks(text: str, count: int | None = None) -> list[dict[str, list[int]]]:
            ids = tokenizer.encode(text, verbose=False)
            starts = range(0, len(ids) - BLOCK + 1, BLOCK)
            starts = starts[:: max(1, len(starts) // count)][:count] if count else starts
            return [dict.fromkeys(("input_ids", "labels"), ids[start : start + BLOCK]) for start in starts]

        lines, result = (data / "ntrex" / "swa.txt").read_text(encoding="utf-8").splitlines(), {}
        if self.method != "untrained":
            adapter = {
                "LoRA": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
                "CURLoRA": CURLoRAConfig(task_type="CAUSAL_LM"),
            }.get(self.method)
            run = {"max_steps": STEPS[self.job], "per_device_train_batch_size": BATCH, "max_length": BLOCK}
            ours = {"chunk_num": 8 if self.method == "chunks" else 1, "replay_share": "auto" if self.replay else 0}
            args = ChunkPretrainConfig(folder, learning_rate=self.rate, **run, **ours, **PLAIN)
            rows = Dataset.from_list(blocks("\n".join(lines[:TRAINED_LINES]))).remove_columns("labels")
            options = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": adapter}
            trainer, began = ChunkPretrainTrainer(model, args, **options), time.process_time()
            trainer.train()
            result = {"seconds": time.process_time() - began, "rate": args.learning_rate}
        texts = "\n".join(lines[TRAINED_LINES:]), (data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
        taught, other = (held_out_loss(model, blocks(text, SCORED_ROWS)) for text in texts)
        return result | {"taught": taught, "other": other}

    def narrow(self, data: Path, folder: str) -> dict[str, Any]:
        name, result = MODELS[self.job], {}
        if self.method != "untrained":
            flags = ["--model_name_or_path", name, "--dataset_name", "demo/train.jsonl", "--output_dir", folder]
            began = time.process_time()
            if cli.main(["sft", *flags, *([] if self.replay else ["--replay_share", "0"])]):
                raise SystemExit(f"{self} failed")
            forgetting = json.loads(Path(folder, "report.json").read_text())["forgetting"]
            name, result = folder, {"seconds": time.process_time() - began, "forgetting": forgetting}
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        chats = [json.loads(row)["messages"] for row in Path("demo/held_out.jsonl").read_text().splitlines()]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template([chat[:-1] for chat in chats], **options)
        written = model.generate(**inputs, max_new_tokens=40, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(written, skip_special_tokens=True)
        right = sum(answer == chat[-1]["content"] for answer, chat in zip(answers, chats, strict=True))
        other = held_out_loss(model, alpaca(data, tokenizer)[1][:SCORED_ROWS])
        return result | {"score": right / len(chats), "other": other}


def compare(base: dict[str, Any], free: dict[str, Any], held: dict[str, Any]) -> dict[str, bool]:
    fall = (free["other"] - held["other"]) / (free["other"] - base["other"])
    slower = held["seconds"] / free["seconds"]
    return {
        f"{fall:.0%} less forgetting, of at least {LEAST_FALL:.0%}": fall >= LEAST_FALL,
        f"{slower:.2f} times as long, of at most {MOST_TIME}": slower <= MOST_TIME,
    }


def narrow_job(ledger: Ledger) -> dict[str, bool]:
    trial = ReplayTrial("narrow", "default")
    runs = [ledger.result(each) for each in (replace(trial, method="untrained"), trial, replace(trial, replay=True))]
    for label, run in zip(("untrained", "without replay", "with replay"), runs, strict=True):
        print(f"{label}: {run}")
    kept = runs[2]["score"] >= runs[1]["score"] - MOST_POINTS
    return compare(*runs) | {"the job's score is within 2 points": kept}


def language_job(ledger: Ledger, job: str, plot: Path) -> dict[str, bool]:
    base, runs, best = ledger.result(ReplayTrial(job, "untrained")), {}, {}
    print(f"\n{job}: untrained {base}\n\n| Method | Rate | Replay | Gain | Forgetting | CPU seconds |\n{'|---' * 6}|")
    for method, rates in RATES[job].items():
        trials = [ReplayTrial(job, method, rate) for rate in rates]
        best[method] = min(trials, key=lambda trial: ledger.result(trial)["taught"])
        for trial in trials + [replace(best[method], replay=True)] * (job == "small" or method == "chunks"):
            run = ledger.result(trial)
            run = runs[trial] = run | {"gain": base["taught"] - run["taught"], "lost": run["other"] - base["other"]}
            figures = f"{run['gain']:.3f} | {run['lost']:.3f} | {run['seconds']:.0f}"
            print(f"| {method} | {run['rate']:g} | {'on' if trial.replay else 'off'} | {figures} |", flush=True)
    if job == "small":
        draw(runs, plot)
    free, held = runs[best["chunks"]], runs[replace(best["chunks"], replay=True)]
    share = held["gain"] / free["gain"]
    return compare(base, free, held) | {
        f"{share:.0%} of the gain, of at least {LEAST_GAIN:.0%}": share >= LEAST_GAIN,
        "less forgetting than LoRA": held["lost"] < runs[best["LoRA"]]["lost"],
    }


def draw(runs: dict[ReplayTrial, dict[str, Any]], path: Path) -> None:
    axes = Figure(figsize=(7.5, 4.5), layout="constrained").subplots()
    for number, method in enumerate(dict.fromkeys(trial.method for trial in runs)):
        style = {"color": f"C{number}", "marker": "oDs^"[number], "markersize": 8}
        own = {trial: (run["gain"], run["lost"]) for trial, run in runs.items() if trial.method == method}
        free = [point for trial, point in own.items() if not trial.replay]
        axes.plot(*zip(*free, strict=True), markerfacecolor="white", linestyle=":", label=method, **style)
        for trial, point in own.items():
            if trial.replay:
                arrow = {"arrowstyle": "->", "color": style["color"], "shrinkA": 6, "shrinkB": 6}
                axes.annotate("", point, own[replace(trial, replay=False)], arrowprops=arrow)
                axes.plot(*point, **style)
            else:
                axes.annotate(f"{runs[trial]['rate']:g}", point, (7, 3), textcoords="offset points", size=8)
    axes.set(xlabel="Gain: the fall in held-out Swahili loss", ylabel="Forgetting: the rise in WikiText-2 loss")
    axes.margins(x=0.12)
    axes.set_ylim(bottom=0)
    axes.legend(title="Hollow: no replay, at that rate\nFilled: with replay", title_fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--jobs", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ledger", type=Path, default=Path("outputs/replay.jsonl"))
    parser.add_argument("--plot", type=Path, default=Path("outputs/replay.png"))
    options, missed = parser.parse_args(), False
    ledger = Ledger(options.ledger, options.data)
    for job in options.jobs:
        for check, met in (narrow_job(ledger) if job == "narrow" else language_job(ledger, job, options.plot)).items():
            print(f"{'met' if met else 'MISSED'}: {check}", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())

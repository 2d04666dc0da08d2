"""The plan's time estimate beside real runs on one thread of this CPU. Needs no download.

    python -m benchmarks.speed.duration [WORD...]    # exits 1 if an estimate is off by more than 30%

The models have random weights, and the rows random lengths. A run is timed in CPU seconds from its first step to its
last, with DPO's reference pass, so other programs disturb it little.
"""

import random
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, TrainerCallback

import chunk_trl
from benchmarks.memory.plan import Case, shape, tokenizer
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.flags import parse_flags
from chunk_trl.launch.sizing import follow_plan, settle

LARGEST_ERROR = 0.3
LLAMA_23M = shape("llama", 384, 1024, 12, 6, 2, vocab_size=8192, tie_word_embeddings=True)
QWEN_10M = shape("qwen3", 256, 768, 8, 4, 2, vocab_size=8192, head_dim=64)
CASES = {
    "Llama 23M, 8 chunks, 2 rows of up to 192": Case(LLAMA_23M, 2, 192, "--chunk_num 8 --max_steps 8"),
    "Llama 23M, LoRA, checkpointing, 4 rows of up to 64": Case(
        LLAMA_23M, 4, 64, "--peft_type lora --activation_checkpointing true --max_steps 6"
    ),
    "Qwen3 10M, DPO, 4 chunks, 2 pairs of up to 128": Case(QWEN_10M, 2, 128, "--chunk_num 4 --max_steps 8", "DPO"),
    "Qwen3 10M, 6 chunks, bf16, no assist, 2x2 rows of up to 128": Case(
        QWEN_10M,
        2,
        128,
        "--chunk_num 6 --max_steps 6 --gradient_accumulation_steps 2 --dtype bfloat16 --chunk_assist_rank 0",
    ),
    "GPT-2 16M, dense, 1 row of up to 128": Case(
        {"model_type": "gpt2", "n_layer": 3, "n_embd": 192}, 1, 128, "--chunk_tuning false --max_steps 8"
    ),
}


class _Stopwatch(TrainerCallback):
    seconds = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.seconds -= time.process_time()

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        self.seconds += time.process_time() * (state.global_step == state.max_steps)


def _row(case: Case, draw: random.Random) -> dict[str, list[int]]:
    """The first half is a prompt."""
    half = draw.randint(case.length // 4, case.length // 2)
    prompt, answer, other = ([draw.randrange(3, 8000) for _ in range(half)] for _ in range(3))
    if case.task == "DPO":
        return {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": other}
    return {"input_ids": prompt + answer, "labels": [-100] * half + answer}


def measure(case: Case) -> tuple[float, float]:
    """Seconds: measured, and estimated."""
    config, draw = AutoConfig.for_model(**case.config, pad_token_id=0, bos_token_id=1, eos_token_id=2), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        fixed = (
            f"--model_name_or_path {folder} --output_dir {folder}/out --use_cpu --learning_rate 1e-4 --disable_tqdm "
            f"--per_device_train_batch_size {case.rows} --max_length {case.length} --save_strategy no"
        )
        flags = parse_flags(getattr(chunk_trl, f"Chunk{case.task}Config"), f"{fixed} {case.flags}".split())
        args = flags.training
        count = case.rows * args.gradient_accumulation_steps * args.max_steps
        train = Dataset.from_list([_row(case, draw) for _ in range(count)])
        choice, plan = settle(flags, train, None, None, config)
        follow_plan(flags, choice)
        model, watch = AutoModelForCausalLM.from_config(config, dtype=choice.job.dtype), _Stopwatch()
        parts = {"train_dataset": train, "processing_class": tokenizer(), "peft_config": adapter_config(flags)}
        began = time.process_time()
        trainer = getattr(chunk_trl, f"Chunk{case.task}Trainer")(model, args=args, callbacks=[watch], **parts)
        reference = (time.process_time() - began) * (case.task == "DPO")
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return reference + watch.seconds, plan.seconds_estimate


def main(words: list[str]) -> int:
    torch.set_num_threads(1)
    disable_progress_bars()
    print("| Run | Seconds, measured | Estimated | Error |\n|---|---|---|---|")
    errors = []
    for name, case in CASES.items():
        if all(word in name for word in words):
            measured, estimated = measure(case)
            errors.append(estimated / measured - 1)
            print(f"| {name} | {measured:.1f} | {estimated:.1f} | {errors[-1]:+.0%} |", flush=True)
    return int(max(map(abs, errors)) > LARGEST_ERROR)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

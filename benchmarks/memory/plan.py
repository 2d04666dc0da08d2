"""The planner's peak beside that of real runs, as torch's CPU allocator reports it. Needs no download.

    python -m benchmarks.memory.plan     # small runs of each method; exits 1 if a plan is off by 5%, or GRPO's by 10%
    python -m benchmarks.memory.plan 7b  # Llama-2-7B's shape in bf16: needs 15 GiB of RAM, and minutes with native bf16

The models have random weights. Every token is scored, and one row is a token short, as in the planner's worst batch.
"""

import gc
import json
import multiprocessing
import sys
import tempfile
from bisect import bisect_right
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.profiler import ProfilerActivity, profile, record_function
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

import chunk_trl
from chunk_trl.data.prompts import REFERENCE, ROW
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.device import limit_fragmentation
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.sizing import follow_plan, settle
from chunk_trl.reporting.meter import peak_memory_bytes

GIB, LARGEST_ERROR, CHUNKFT_7B = 2**30, 0.05, 13.72
LARGEST_GRPO_ERROR = 0.1  # its plan gives every answer a prompt of its own
_STEP_END = "step end"


def shape(kind: str, hidden: int, inner: int, layers: int, heads: int, groups: int, **rest: Any) -> dict[str, Any]:
    sizes = dict(hidden_size=hidden, intermediate_size=inner, num_hidden_layers=layers, num_attention_heads=heads)
    return dict(model_type=kind, **sizes, num_key_value_heads=groups, **rest)


SMOL_135M = shape("llama", 576, 1536, 30, 9, 3, vocab_size=49152, tie_word_embeddings=True)
SMOL_360M = shape("llama", 960, 2560, 32, 15, 5, vocab_size=49152, tie_word_embeddings=True)
QWEN_600M = shape("qwen3", 1024, 3072, 28, 16, 8, vocab_size=151936, head_dim=128, tie_word_embeddings=True)
MIXTRAL_60M = shape("mixtral", 384, 1024, 5, 6, 2, vocab_size=8192, num_local_experts=8)
DEEP_6M = shape("llama", 256, 512, 8, 4, 4, vocab_size=1024)
LLAMA_7B = shape("llama", 4096, 11008, 32, 32, 32, vocab_size=32000)


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    rows: int
    length: int
    flags: str
    task: str = "SFT"
    evaluates: bool = True


@dataclass
class Result:
    planned: int
    planned_host: int
    weights: int
    step_peaks: list[int] = field(default_factory=list)  # and, last, that of whatever follows the last step
    chunks: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    resident: int = 0

    @property
    def error(self) -> float:
        return self.planned / max(self.step_peaks) - 1


_BF16, _PLAIN = "--dtype bfloat16", "--chunk_assist_rank 0"
_ON, _OFF = "--activation_checkpointing true", "--activation_checkpointing false"
_ANSWERS = "--max_cut_share 1 --max_completion_length"
_ONE_ROW = "--chunk_batch_tokens 128"
CASES = {
    "GPT-2 82M, dense, fp32, 2x128": Case(
        {"model_type": "gpt2", "n_layer": 6}, 2, 128, f"--chunk_tuning false --max_steps 2 {_OFF}"
    ),
    "Llama 135M, 4 chunks with the assist, fp32, 1x128, saving": Case(
        SMOL_135M, 1, 128, f"--chunk_num 4 --max_steps 4 --save_strategy steps {_ON}"
    ),
    "Llama 135M, DPO, 4 chunks, bf16, a pair of 256": Case(
        SMOL_135M, 1, 256, f"--chunk_num 4 --max_steps 4 {_PLAIN} {_BF16} {_OFF}", task="DPO"
    ),
    "Llama 135M, LoRA, bf16 autocast, 2x256": Case(
        SMOL_135M, 2, 256, f"--peft_type lora --max_steps 2 --bf16 {_BF16} {_OFF}"
    ),
    "Llama 135M, QLoRA, 1x256, checkpointing": Case(
        SMOL_135M, 1, 256, f"--peft_type lora --load_in_4bit --max_steps 2 {_BF16} {_ON}"
    ),
    "Llama 360M, CURLoRA, bf16, 1x256": Case(SMOL_360M, 1, 256, f"--peft_type curlora --max_steps 2 {_BF16} {_OFF}"),
    "Llama 135M, GRPO with a reference, 8 chunks, 8 answers of 8 to prompts of 24": Case(
        SMOL_135M, 8, 24, f"{_ANSWERS} 8 --max_steps 2 --beta 0.01 --chunk_num 8 --chunk_depth 1 {_OFF}", "GRPO", False
    ),
    "Llama 6M, GRPO, mostly cache: 64 answers of 8 to prompts of 120": Case(
        DEEP_6M,
        1,
        120,
        f"{_ANSWERS} 8 --max_steps 1 --gradient_accumulation_steps 64 --chunk_num 8 {_ONE_ROW} {_ON}",
        "GRPO",
        False,
    ),
    "Mixtral 60M, 6 chunks, fp32, 2x256": Case(MIXTRAL_60M, 2, 256, f"--chunk_num 6 --max_steps 6 {_PLAIN} {_OFF}"),
    "Qwen3 600M, 3 chunks, bf16, 1x128, checkpointing": Case(
        QWEN_600M, 1, 128, f"--chunk_num 3 --max_steps 3 {_PLAIN} {_BF16} {_ON}"
    ),
}
# With this seed the random order begins with a middle chunk, the lowest and the highest.
_THREE_CHUNKS = "--chunk_num 256 --chunk_update_interval 1 --max_steps 3 --seed 200094"
BIG = {
    "Llama 7B, 256 chunks, bf16, 1x1024": Case(
        LLAMA_7B, 1, 1024, f"{_THREE_CHUNKS} {_PLAIN} {_BF16} {_ON}", "SFT", False
    )
}


def tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()  # so that a text has its usual number of tokens
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def live_tensor_bytes() -> int:
    tensors = (item for item in gc.get_objects() if issubclass(type(item), torch.Tensor) and not item.is_meta)
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(storages.values())


def random_model(config: Any, flags: Flags) -> Any:
    """One block of random numbers is repeated, since drawing seven billion takes longer than a step."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=flags.dtype)
    model.to_empty(device="cpu").tie_weights()
    block = (0.02 * torch.randn(1_000_003)).to(model.dtype)
    for name, weight in model.named_parameters():
        for part in weight.data.view(-1).split(len(block)):
            part.copy_(block[: len(part)] + (weight.ndim == 1 and name.endswith("weight")))
    for buffer in model.buffers():  # the rotary frequencies
        buffer.copy_(10_000 ** -torch.linspace(0, 1, buffer.numel()).view(buffer.shape))
    if not (flags.model.load_in_4bit or getattr(flags.training, "keeps_reference", False)):
        return model
    model.save_pretrained(flags.model.model_name_or_path)
    return load_model(flags, tokenizer())


def random_rows(case: Case, count: int, vocabulary: int) -> Dataset:
    def tokens(length: int) -> list[int]:
        return torch.randint(3, vocabulary, (length,)).tolist()

    if case.task == "DPO":
        answers = {"chosen_ids": case.length - 1, "rejected_ids": case.length - 2, "prompt_ids": 1}
        return Dataset.from_list([{name: tokens(size) for name, size in answers.items()} for _ in range(count)])
    if case.task == "GRPO":
        row = json.dumps({"prompt": "", REFERENCE: {"text": ""}})
        return Dataset.from_list([{"prompt_ids": tokens(case.length - at % 2), ROW: row} for at in range(8)])
    rows = [tokens(case.length - (number % case.rows == 1)) for number in range(count)]
    return Dataset.from_dict({"input_ids": rows, "labels": rows})


def _first_token(completion_ids: list[list[int]], **_: Any) -> list[int]:
    """Only the first prompt's answers differ. Each further pass would add nothing but events to the profile."""
    return [ids[0] * (at < 8) for at, ids in enumerate(completion_ids)]


class _MarkSteps(TrainerCallback):
    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        with record_function(_STEP_END):
            pass


def step_peaks(events: list[Any], start: int) -> list[int]:
    ends = sorted(event.start_ns() for event in events if event.name() == _STEP_END)
    peaks, live = [0] * (len(ends) + 1), start
    for event in sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns()):
        live += event.nbytes()
        step = bisect_right(ends, event.start_ns())
        peaks[step] = max(peaks[step], live)
    return peaks


def measure(case: Case) -> Result:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**case.config, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    with tempfile.TemporaryDirectory() as folder:
        fixed = (
            f"--model_name_or_path {folder} --output_dir {folder}/out --use_cpu --learning_rate 1e-4 --disable_tqdm "
            f"--per_device_train_batch_size {case.rows} --max_length {case.length} --save_strategy no "
            "--train_sampling_strategy sequential"
        )
        flags = parse_flags(getattr(chunk_trl, f"Chunk{case.task}Config"), f"{fixed} {case.flags}".split())
        train = random_rows(case, case.rows * flags.training.max_steps, config.vocab_size)
        held_out = random_rows(case, case.rows, config.vocab_size) if case.evaluates else None
        choice, _ = settle(flags, train, held_out, None, config)
        follow_plan(flags, choice)

        gc.collect()
        before = live_tensor_bytes()
        model = random_model(config, flags)
        parts = {"train_dataset": train, "eval_dataset": held_out, "peft_config": adapter_config(flags)}
        parts |= {"reward_funcs": _first_token} if case.task == "GRPO" else {}
        kind = getattr(chunk_trl, f"Chunk{case.task}Trainer")
        trainer = kind(model, args=flags.training, processing_class=tokenizer(), callbacks=[_MarkSteps()], **parts)
        trainer.remove_callback(PrinterCallback)
        limit_fragmentation(model, flags.training.device)  # as a recipe does
        gc.collect()
        result = Result(choice.device_bytes, choice.host_bytes, live_tensor_bytes() - before)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            trainer.train()
            if held_out is not None:
                trainer.evaluate()
            result.resident = peak_memory_bytes(torch.device("cpu"))
    result.step_peaks = step_peaks(profiler.profiler.kineto_results.events(), result.weights)
    result.losses = [round(loss, 3) for _, loss in trainer.loss_watch.curve]
    result.chunks = [trainer.chunk_plan.chunk_at(step) for step in range(len(result.losses)) if trainer.chunk_plan]
    return result


def main(words: list[str]) -> int:
    cases = BIG if words == ["7b"] else {name: case for name, case in CASES.items() if all(w in name for w in words)}
    print(
        "| Run | Tensors, measured | Planned | Error | Process (RSS), measured | Planned |\n|---|---|---|---|---|---|"
    )
    met = True
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:  # for a peak RSS of its own
            result = process.submit(measure, case).result()
        sizes = [max(result.step_peaks), result.planned, result.resident, result.planned_host]
        cells = [f"{size / GIB:.3f}" for size in sizes]
        print("|", " | ".join([name, *cells[:2], f"{result.error:+.1%}", *cells[2:]]), "|", flush=True)
        met &= abs(result.error) <= (LARGEST_GRPO_ERROR if case.task == "GRPO" else LARGEST_ERROR)
        if cases is BIG:
            print(f"\nweights: {result.weights / GIB:.3f} GiB")
            for chunk, peak, loss in zip(result.chunks, result.step_peaks, result.losses, strict=False):
                print(f"chunk {chunk + 1}: {peak / GIB:.3f} GiB, loss {loss}")
            met &= max(result.step_peaks) < CHUNKFT_7B * GIB and {0, 255} < set(result.chunks)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

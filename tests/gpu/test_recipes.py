"""Each recipe from flags to a checked model, as a user runs it: train, save, resume, merge and check."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

from chunk_trl import check_model, cli
from tests.chunk_runs import assert_same_bits
from tests.gpu.test_cuda import AT_FULL_SIZE, ON_GPU
from tests.launch.runs import chat, write_rows
from tests.recipes.inputs import LOW_TOKENS
from tests.tiny import save_teacher, save_tiny

# On a GPU, heads and rows long enough for the fused attention kernels to split their work.
SIZES = dict(hidden_size=128, intermediate_size=256) if AT_FULL_SIZE else dict(hidden_size=64, num_hidden_layers=2)
WORDS = 60 if AT_FULL_SIZE else 4
CHUNKS = "--chunk_num 3 --chunk_update_interval 2"
ANSWERS = f"--gradient_accumulation_steps 8 --max_completion_length {WORDS} --max_cut_share 1"
ANSWERS += f" --num_generations_eval 8 --learning_rate 2e-2 --reward_funcs {LOW_TOKENS}"
PROMPTS = f"--gradient_accumulation_steps 2 --max_completion_length {WORDS}"
JOBS = {
    "sft": f"sft {CHUNKS}",
    "sft_fp16_kept_state": f"sft {CHUNKS} --dtype float16 --chunk_state cpu --chunk_assist_rank 4",
    "dpo": f"dpo {CHUNKS}",
    "kto": f"kto {CHUNKS}",
    "grpo": f"grpo {CHUNKS} {ANSWERS} --beta 0.01",
    "grpo_lora": f"grpo --peft_type lora {ANSWERS} --answers_at_once 6",
    "distill": f"distill {CHUNKS} {PROMPTS}",
    "distill_streamed_teacher": f"distill {CHUNKS} {PROMPTS} --stream_teacher",
    "distill_lora_4bit_teacher": f"distill --peft_type lora {PROMPTS} --teacher_load_in_4bit",
    "pretrain": f"pretrain {CHUNKS} --max_length {6 * WORDS}",
    "curlora_4bit": "sft --peft_type curlora --lora_r 16 --load_in_4bit",
    "sft_streamed": f"sft {CHUNKS} --chunk_weights cpu",
    "dpo_streamed": f"dpo {CHUNKS} --chunk_weights cpu",
    "pretrain_from_disk": f"pretrain {CHUNKS} --max_length {6 * WORDS} --chunk_weights disk",
    "curlora_from_disk": "sft --peft_type curlora --lora_r 16 --chunk_weights disk",
}


def rows_for(recipe, count, seed):
    draw = random.Random(seed)

    def text(words):
        return " ".join(draw.choices(words.split(), k=draw.randint(WORDS // 2, WORDS)))

    triples = [(text("who what"), text("red green blue"), text("1 22 333")) for _ in range(count)]
    return {
        "sft": [chat(prompt, answer) for prompt, answer, _ in triples],
        "dpo": [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in triples],
        "kto": [
            {"prompt": row[0], "completion": row[1 + at % 2], "label": at % 2 == 0} for at, row in enumerate(triples)
        ],
        "grpo": [{"question": " ".join(triple)} for triple in triples],
        "distill": [{"question": f"{prompt} {answer}"} for prompt, answer, _ in triples],
        "pretrain": [{"text": " ".join(triple)} for triple in triples],
    }[recipe]


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_recipe_learns_resumes_to_the_bit_and_passes_the_check(job, tmp_path):
    recipe, *flags = JOBS[job].split()
    if "load_in_4bit" in JOBS[job]:
        pytest.importorskip("bitsandbytes")
    flags += ["--model_name_or_path", save_tiny(tmp_path / "base", **SIZES)]
    if recipe == "distill":
        flags += ["--teacher_model_name_or_path", save_teacher(tmp_path / "teacher", dtype=torch.bfloat16)]
    flags += ["--dataset_name", write_rows(tmp_path / "train.jsonl", rows_for(recipe, 48, seed=0))]
    flags += ["--eval_dataset_name", write_rows(tmp_path / "held_out.jsonl", rows_for(recipe, 4, seed=1))]
    # Step 9 is the first of a visit, in the second cycle. The steps beyond two cycles are for fp16 to skip.
    sizes = "--max_steps 16 --save_steps 9 --per_device_train_batch_size 2 --learning_rate 2e-3 --eval_strategy no"
    flags = [*sizes.split(), *flags, "--full_determinism", "--use_cpu", str(not ON_GPU)]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"

    assert cli.main([recipe, *flags, "--output_dir", str(whole)]) == 0
    report = json.loads((whole / "report.json").read_text())
    assert (report["device"], report["coverage"]) == ("cuda" if ON_GPU else "cpu", 1)
    if recipe == "grpo":
        gain = report["eval_reward_after"] - report["eval_reward_before"]
        assert gain != 0 if "--peft_type" in flags else gain > 0  # an adapter cannot move a random model's head
    else:
        assert report["eval_loss_after"] < 0.99 * report["eval_loss_before"]

    checkpoint = ["--resume_from_checkpoint", str(whole / "checkpoint-9")]
    assert cli.main([recipe, *flags, "--output_dir", str(resumed), *checkpoint]) == 0
    assert not (resumed / "checkpoint-9").exists(), "the run began again"
    assert_same_bits(weights(resumed), weights(whole))

    model = resumed
    if "--peft_type" in flags:
        model = tmp_path / "merged"
        assert cli.main(["merge", str(resumed), str(model)]) == 0
    result = check_model(model, max_new_tokens=8)
    assert result.passed, str(result)
    statuses = {finding.name: finding.status for finding in result.findings}
    assert (statuses["fingerprint"], statuses["update"]) == ("pass", "pass")

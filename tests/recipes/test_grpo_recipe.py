import json

import pytest
from transformers import LlamaConfig

from chunk_trl import cli, plan_run
from tests.launch.runs import write_rows
from tests.recipes.inputs import LOW_TOKENS
from tests.tiny import tiny_model

SIZES = "--per_device_train_batch_size 16 --max_completion_length 4 --max_cut_share 1 --max_steps 10"
SIZES += " --num_generations_eval 8 --learning_rate 5e-2 --eval_strategy no"
PUSH = "--push_to_hub --hub_model_id tester/tuned"
LLAMA_8B = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32)
LLAMA_8B |= dict(num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192)


def grpo(job, flags):
    job.train, job.held_out = (
        write_rows(job.folder / name, [{"question": f"{n}+1?", "question_id": n} for n in numbers])
        for name, numbers in (("a.jsonl", range(20)), ("b.jsonl", range(100, 112)))
    )
    return cli.main(["grpo", *job.argv(f"{SIZES} {flags}")])


@pytest.mark.slow
def test_a_run_is_judged_by_its_held_out_reward_and_pushed_without_its_answers(job, hub, capsys):
    assert grpo(job, f"--reward_funcs {LOW_TOKENS} --chunk_num 2 {PUSH}") == 0
    report, printed, pushed = job.report, capsys.readouterr().out, hub.repos["tester/tuned"].files
    assert report["eval_reward_after"] > report["eval_reward_before"] + 0.1
    assert report["verdict"] in ("converged", "still improving")
    assert "The reward low_tokens gives" in printed and "after; answer length " in printed
    answers = [json.loads(line) for line in (job.out / "answers.jsonl").read_text().splitlines()]
    assert {(0, "held-out"), (1, "train"), (10, "held-out")} <= {(each["step"], each["split"]) for each in answers}
    assert "model.safetensors" in pushed and "answers.jsonl" not in pushed
    assert not [name for name, content in pushed.items() if b"rewards.py" in content]


def test_a_model_whose_held_out_reward_fell_is_not_pushed(job, hub, capsys):
    reward = LOW_TOKENS.replace(":low_tokens", ":high_on_held_out")
    assert grpo(job, f"--reward_funcs {reward} {PUSH}") != 0
    assert "worse than its base on held-out data (reward" in capsys.readouterr().err and not hub.repos


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("", "--reward_funcs is missing"),
        ("--reward_funcs final_answer_match", "needs reference answers"),
        ("--reward_funcs valid_json --num_generations 3", "16 answers, which is no multiple of num_generations (3)"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_the_weights_load(job, capsys, flags, problem):
    (job.folder / "model" / "model.safetensors").write_bytes(b"")
    assert grpo(job, flags) != 0
    assert problem in capsys.readouterr().err


def test_a_plan_counts_the_cache_and_generates_fewer_answers_at_once_if_it_must():
    config = tiny_model(max_position_embeddings=4096).config
    sizes = dict(max_length=48, max_completion_length=2000, max_steps=10, per_device_train_batch_size=1, chunk_num=1)
    sizes |= dict(task="grpo", gradient_accumulation_steps=4096, activation_checkpointing=True)
    plan = plan_run(config, gpu_memory="2.25GiB", **sizes)
    per_answer = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2047 * 2
    assert plan.fits and 1 < plan.answers_at_once < 4096
    assert plan.device_parts["cache"] == pytest.approx(plan.answers_at_once * per_answer, rel=0.01)


@pytest.mark.slow
def test_an_8b_fits_24_gib_with_8_answers_of_1024_tokens_and_a_reference():
    sizes = dict(max_length=1024, max_completion_length=1024, max_steps=500, gpu_memory="24GiB", beta=0.01)
    plan = plan_run(LlamaConfig(**LLAMA_8B), task="grpo", **sizes)
    assert plan.fits and (plan.answers_at_once, plan.chunk_weights) == (8, "device")
    assert plan.cache_bytes == pytest.approx(2 * 2**30, rel=0.01)

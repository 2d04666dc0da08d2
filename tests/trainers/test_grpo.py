"""`ChunkGRPOTrainer` beside TRL's `GRPOTrainer`."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from chunk_trl import ChunkGRPOConfig, ChunkGRPOTrainer, CURLoRAConfig
from chunk_trl.errors import InputError, RunError
from chunk_trl.model_folder import mapped_pages
from chunk_trl.trainers.rl.generation import generating
from chunk_trl.trainers.rl.groups import SharedPrompts
from tests.chunk_runs import QUIET, assert_same_bits, weights_of
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

PROMPTS = Dataset.from_list([{"prompt": f"say it {'ab' * (n % 3)}{n}:", "wanted": n % 2} for n in range(12)])
STOPS = list(range(2, 60))  # so that answers end at many lengths
SAMPLING = dict(
    num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=3, max_completion_length=5
)


def low_ids(completion_ids, wanted, **_):
    """All answers to every second prompt get the same."""
    return [
        each * sum(token < 130 for token in ids) / len(ids) for ids, each in zip(completion_ids, wanted, strict=True)
    ]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), num_hidden_layers=2, eos_token_id=STOPS)


def build(base, folder, *, ours=True, reward=low_ids, rows=PROMPTS, held_out=None, adapter=None, **settings):
    config, trainer = (ChunkGRPOConfig, ChunkGRPOTrainer) if ours else (GRPOConfig, GRPOTrainer)
    args = config(str(folder), **QUIET | SAMPLING | dict(max_steps=4, learning_rate=1e-3, logging_steps=1) | settings)
    return trainer(base, reward, args, rows, held_out, tiny_tokenizer(), peft_config=adapter)


def trained(*args, resume=None, **settings):
    trainer = build(*args, **settings)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.5, "steps_per_generation": 1},
        {"loss_type": "dr_grpo", "num_iterations": 2, "mask_truncated_completions": True, "pad_to_multiple_of": 8},
        {"loss_type": "bnpo"},
        {"beta": 0.5, "adapter": LoraConfig(r=2, target_modules=["v_proj"])},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_one_chunk_equals_the_stock_trainer(base, tmp_path, settings):
    stock = trained(base, tmp_path, ours=False, adam_epsilon=1e-4, **settings)
    ours = build(base, tmp_path, chunk_num=1, adam_epsilon=1e-4, **settings)
    start = weights_of(ours.model)
    ours.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(stock.model), atol=5e-6, rtol=0)
    assert max((value - start[key]).abs().max() for key, value in weights_of(ours.model).items()) > 1e-3
    for name in ("reward", "loss", "num_tokens"):
        logs = [[entry[name] for entry in each.state.log_history if name in entry] for each in (ours, stock)]
        assert logs[0] == pytest.approx(logs[1], abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_num": 3, "beta": 0.1},
        {"chunk_num": 3, "chunk_assist_rank": 4, "num_iterations": 3},
        {"beta": 0.1, "steps_per_generation": 9, "adapter": CURLoRAConfig(r=4)},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_resume_is_bit_exact_also_between_two_generations(base, tmp_path, settings):
    settings = settings | dict(max_steps=5, save_strategy="steps", save_steps=2, held_out=PROMPTS.take(3))
    settings |= dict(eval_strategy="steps", eval_steps=3)
    whole = trained(base, tmp_path, **settings)
    answers = (tmp_path / "answers.jsonl").read_text()
    resumed = trained(base, tmp_path, resume=str(tmp_path / "checkpoint-2"), **settings)
    assert_same_bits(weights_of(resumed.model), weights_of(whole.model))
    assert (tmp_path / "answers.jsonl").read_text() == answers


def test_the_reference_of_a_whole_model_stays_in_its_files(base, tmp_path):
    trainer, files = trained(base, tmp_path, chunk_num=2, beta=0.1), mapped_pages.private_files()
    assert all(mapped_pages.is_in(files, weight) for weight in trainer.ref_model.parameters())
    assert not any(mapped_pages.is_in(files, weight) for weight in trainer.model.parameters())
    first, *_, last = (entry["kl"] for entry in trainer.state.log_history if "kl" in entry)
    assert first < 1e-9 < 1e-7 < last


def test_a_run_stops_if_the_references_file_is_written_over(tmp_path):
    trainer = build(save_tiny(tmp_path / "base"), tmp_path, beta=0.1)
    with (tmp_path / "base" / "model.safetensors").open("ab") as file:
        file.write(b"0")
    with pytest.raises(RunError, match="safetensors was written over"):
        trainer.train()


def test_a_reference_that_the_files_cannot_give_is_refused(base, tmp_path):
    grown = AutoModelForCausalLM.from_pretrained(base)
    grown.resize_token_embeddings(300, mean_resizing=False)
    for model, problem in ((tiny_model(), "not loaded from any"), (grown, "other shapes")):
        with pytest.raises(InputError, match=problem):
            build(model, tmp_path, beta=0.1)


def test_a_step_is_one_pass_without_the_answers_that_teach_nothing(base, tmp_path):
    trainer, passes = (
        build(base, tmp_path, chunk_num=2, chunk_assist_rank="full", max_steps=1, shuffle_dataset=False),
        [],
    )

    def note(_, __, inputs):
        passes.extend([inputs["input_ids"].shape] * torch.is_grad_enabled() * trainer.is_in_train)

    trainer.model.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    rows, tokens = passes[-1]
    assert len(trainer._passes) == rows == 1 and tokens <= len(PROMPTS[1]["prompt"]) + 4 * 5


@pytest.mark.parametrize("settings", [{"chunk_batch_tokens": 20}, {"loss_type": "bnpo"}], ids=["passes", "batches"])
def test_answers_that_meet_moved_weights_are_weighed_against_the_weights_that_drew_them(base, tmp_path, settings):
    def clipped(rate):
        run = trained(
            base, tmp_path, chunk_num=2, chunk_assist_rank="full", max_steps=1, learning_rate=rate, **settings
        )
        return run.state.log_history[0]["clip_ratio/region_mean"]

    assert clipped(1e-6) == 0 < clipped(0.3)


def test_the_assists_step_keeps_the_size_of_the_advantages(base, tmp_path):
    def last_step(scale):
        def reward(completion_ids, trainer_state, **_):
            return [ids[0] * (scale if trainer_state.global_step == 2 else 1) for ids in completion_ids]

        settings = dict(chunk_num=2, chunk_assist_rank="full", scale_rewards="none", lr_scheduler_type="constant")
        return weights_of(trained(base, tmp_path, reward=reward, max_steps=3, **settings).model)

    still, *moved = map(last_step, (0, 0.01, 0.1))
    small, large = (torch.cat([(each[key] - still[key]).flatten() for key in still]).norm() for each in moved)
    assert large / small == pytest.approx(10, rel=0.1)


def test_fewer_answers_at_once_are_the_same_answers(base, tmp_path):
    trainer, rows = build(base, tmp_path, answers_at_once=5, held_out=PROMPTS), []
    trainer.model.register_forward_hook(lambda _, __, outputs: rows.append(len(outputs.logits)))
    in_parts = trainer.evaluate()
    trainer.args.answers_at_once, most = None, max(rows)
    assert most <= 5 and trainer.evaluate()["eval_reward"] == in_parts["eval_reward"] > 0


def test_continuous_batching_gives_the_same_greedy_answers(base, tmp_path):
    paged = {"num_blocks": 16, "max_batch_tokens": 256}
    ways = ({}, dict(use_transformers_continuous_batching=True, transformers_continuous_batching_config=paged))
    plain, batched = (build(base, tmp_path, held_out=PROMPTS, max_steps=1, **way) for way in ways)
    assert batched.evaluate()["eval_reward"] == plain.evaluate()["eval_reward"] > 0
    assert batched.train().global_step == 1


def test_a_stream_of_prompts_and_an_async_reward_from_a_file_train(base, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "async def first(completion_ids, **_): return [i[0] for i in completion_ids]"
    )
    rows = PROMPTS.rename_column("prompt", "question").to_iterable_dataset()
    assert trained(base, tmp_path, reward=f"{file}:first", rows=rows, max_steps=1).state.log_history[0]["reward"] > 2


def test_generation_leaves_no_hook_that_would_draw_backward_to_the_embedding(base, tmp_path):
    trainers = [trained(base, tmp_path, chunk_num=1, activation_checkpointing=True, max_steps=n) for n in (1, 3)]
    assert len({len(each.model.get_input_embeddings()._forward_hooks) for each in trainers}) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_fewer_rows_generate_the_same_answers(family):
    model, sizes, answers = tiny_model(family).eval(), [], []
    prompts = tiny_tokenizer()(["abc", "de"] * 6, padding=True, padding_side="left", return_tensors="pt")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    for fewer_rows in (False, True):
        sizes.clear()
        torch.manual_seed(0)
        with generating(model, STOPS, fewer_rows=fewer_rows):
            answers.append(model.generate(**prompts, do_sample=True, max_new_tokens=12, eos_token_id=STOPS))
    assert torch.equal(*answers) and sizes[0] == 2 and sizes[-1] < 6


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_shared_prompts_give_each_row_its_own_log_probabilities(family, tmp_path):
    model = build(tiny_model(family), tmp_path).model
    rows = [([5] * 9 + [6, 7], [8, 9, 3]), ([5] * 9, [4]), ([5] * 9 + [6, 7], [8, 4]), ([5], [7, 7]), ([5] * 9, [])]
    ids = torch.tensor(
        [[0] * (11 - len(prompt)) + prompt + answer + [0] * (3 - len(answer)) for prompt, answer in rows]
    )
    labels = ids.masked_fill((ids == 0) | (torch.arange(14) < 11), -100)
    found = SharedPrompts(model, model.config, 3, 1)(
        input_ids=ids, attention_mask=ids > 0, labels=labels, fused_lm_head=True
    )
    for (prompt, answer), scores in zip(rows, found.log_probs[:, -3:], strict=True):
        alone = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(scores[: len(answer)], alone[range(len(answer)), answer])


def test_the_held_out_reward_is_the_mean_over_greedy_answers(base, tmp_path):
    def length(prompts, **_):
        return [len(prompt) for prompt in prompts]

    trainer = build(base, tmp_path, reward=[length, low_ids], held_out=PROMPTS.select([*range(12), 2]))
    first, second = trainer.evaluate(), trainer.evaluate()
    assert first["eval_rewards/length/mean"] == pytest.approx(sum(length(trainer.eval_dataset["prompt"])) / 13)
    assert first["eval_reward"] == second["eval_reward"] and "eval_loss" not in first


def test_a_run_without_signal_stops_and_names_the_reward(base, tmp_path):
    def never(prompts, **_):
        return [0] * len(prompts)

    with pytest.raises(RunError, match=r"(?s)first 18 prompts.*step 6.*never gave 0 throughout.*prompt  'say it"):
        trained(base, tmp_path, reward=never, max_steps=50)
    assert trained(base, tmp_path, reward=never, max_steps=2, signal_patience=0).state.global_step == 2


def test_answers_that_are_nearly_all_cut_stop_the_run_or_get_a_warning(tmp_path):
    with pytest.raises(RunError, match=r"(?s)cut at --max_completion_length 5.*--max_cut_share 1.*answer  "):
        trained(tiny_model(), tmp_path, max_cut_share=0.9)
    with pytest.warns(UserWarning, match="first answers were cut"):
        trained(tiny_model(), tmp_path, max_steps=2)


def test_rows_in_our_layouts_and_rewards_by_name_work_in_python_with_a_stock_config(base, tmp_path):
    rows = Dataset.from_list([{"question": f"{n}+1?", "answer": n + 1, "wanted": 1} for n in range(4)])
    args = GRPOConfig(str(tmp_path), **QUIET | SAMPLING, max_steps=1)
    ChunkGRPOTrainer(base, ["final_answer_match", low_ids], args, rows).train()
    saved = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    assert saved["prompt"][0]["role"] == "user" and list(saved["rewards"]) == ["final_answer_match", "low_ids"]

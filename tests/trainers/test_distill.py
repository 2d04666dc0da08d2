"""`ChunkDistillationTrainer` beside TRL's `DistillationTrainer`."""

import inspect

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import DistillationConfig, DistillationTrainer
from trl.trainer import distillation_trainer

from chunk_trl import ChunkDistillationConfig, ChunkDistillationTrainer, CURLoRAConfig
from chunk_trl.errors import InputError
from chunk_trl.model_folder import mapped_pages
from tests.chunk_runs import QUIET, assert_same_bits, weights_of
from tests.tiny import save_teacher, save_tiny, tiny_model, tiny_tokenizer

PROMPTS = Dataset.from_list([{"prompt": f"say {'ab' * (n % 4)}{n}:", "teacher_id": "ab"[n % 2]} for n in range(12)])
STOPS = list(range(2, 60))  # so that answers end at many lengths
SAMPLING = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_completion_length=4)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("student"), num_hidden_layers=2, eos_token_id=STOPS)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


def build(student, teacher, folder, *, ours=True, rows=PROMPTS, held_out=None, adapter=None, **settings):
    config, trainer = ChunkDistillationConfig, ChunkDistillationTrainer
    config, trainer = (config, trainer) if ours else (DistillationConfig, DistillationTrainer)
    args = config(str(folder), **QUIET | SAMPLING | dict(max_steps=3, learning_rate=1e-3, logging_steps=1) | settings)
    return trainer(student, teacher, args, rows, held_out, tiny_tokenizer(), peft_config=adapter)


def trained(*args, resume=None, **settings):
    trainer = build(*args, **settings)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.0, "temperature": 0.7, "pad_to_multiple_of": 8, "family": "gemma2"},
        {"beta": 0.3, "teachers": 2},
        {"adapter": LoraConfig(r=2, target_modules=["v_proj"])},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_one_chunk_equals_the_stock_trainer(student, teacher, tmp_path, settings):
    settings = settings | {"adam_epsilon": 1e-4, "rows": PROMPTS.take(8)}  # so that a second epoch begins
    if family := settings.pop("family", None):
        student = save_tiny(tmp_path / "student", family, num_hidden_layers=2, eos_token_id=STOPS)
    if settings.pop("teachers", None):
        teacher = {"a": teacher, "b": save_teacher(tmp_path / "other", seed=2)}
    stock = trained(student, teacher, tmp_path, ours=False, **settings)
    ours = build(student, teacher, tmp_path, chunk_num=1, **settings)
    start = weights_of(ours.model)
    ours.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(stock.model), atol=5e-6, rtol=0)
    assert max((value - start[key]).abs().max() for key, value in weights_of(ours.model).items()) > 1e-3
    for name in ("loss", "entropy", "num_tokens"):
        logs = [[entry[name] for entry in each.state.log_history if name in entry] for each in (ours, stock)]
        assert logs[0] == pytest.approx(logs[1], abs=1e-5)


def test_the_sliced_head_trains_chunks_as_trls_whole_gradient_does(student, teacher, tmp_path, monkeypatch):
    settings = dict(chunk_num=3, chunk_assist_rank=0, chunk_strategy="column", adam_epsilon=1e-4)
    ours = trained(student, teacher, tmp_path, **settings)
    monkeypatch.setattr("chunk_trl.trainers.rl.distill.divergence_loss", distillation_trainer._chunked_divergence_loss)
    whole = trained(student, teacher, tmp_path, **settings)
    torch.testing.assert_close(weights_of(ours.model), weights_of(whole.model), atol=2e-5, rtol=0)


def test_every_weight_trains_at_every_step_unless_a_depth_is_given(student, teacher, tmp_path):
    plans = [
        trained(student, teacher, tmp_path, chunk_num=3, max_steps=1, chunk_depth=d).chunk_plan for d in (None, 0.6)
    ]
    assert [(plan.assist_rank, plan.chunk_depth) for plan in plans] == [("full", 1), ("full", 0.6)]


def test_trl_still_calls_its_loss_by_the_name_that_we_set():
    assert "= _chunked_divergence_loss(" in inspect.getsource(DistillationTrainer._compute_loss)


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_num": 3, "chunk_assist_rank": "full"},
        {"adapter": CURLoRAConfig(r=4), "rows": PROMPTS.to_iterable_dataset()},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_resume_is_bit_exact_also_in_a_later_epoch(student, teacher, tmp_path, settings):
    settings = settings | dict(max_steps=5, save_strategy="steps", save_steps=4, held_out=PROMPTS.take(3))
    whole = trained(student, teacher, tmp_path, **settings)
    resumed = trained(student, teacher, tmp_path, resume=str(tmp_path / "checkpoint-4"), **settings)
    assert_same_bits(weights_of(resumed.model), weights_of(whole.model))
    assert resumed.evaluate()["eval_loss"] == whole.evaluate()["eval_loss"]


def test_a_resume_with_another_teacher_is_refused(student, teacher, tmp_path):
    settings = dict(max_steps=2, save_strategy="steps", save_steps=1)
    trained(student, teacher, tmp_path, **settings)
    other, checkpoint = save_teacher(tmp_path / "other", seed=2), str(tmp_path / "checkpoint-1")
    with pytest.raises(InputError, match="teacher"):
        trained(student, other, tmp_path, resume=checkpoint, **settings)
    moved = save_teacher(tmp_path / "moved")
    assert trained(student, moved, tmp_path, resume=checkpoint, stream_teacher=True, **settings).state.global_step == 2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_held_out_loss_is_the_mean_over_the_tokens_of_unpadded_rows(family, teacher, tmp_path):
    model = tiny_model(family, eos_token_id=STOPS)
    trainer, batches = build(model, teacher, tmp_path, held_out=PROMPTS.take(5), per_device_eval_batch_size=3), []
    prepare = trainer._prepare_inputs
    trainer._prepare_inputs = lambda rows: batches.append(prepare(rows)) or batches[-1]
    loss, divergences = trainer.evaluate()["eval_loss"], []
    for batch in batches:
        parts = (batch[f"{part}_{kind}"] for part in ("prompt", "completion") for kind in ("ids", "mask"))
        for prompt, of_prompt, answer, of_answer in zip(*parts, strict=True):
            ids = torch.cat([prompt[of_prompt > 0], answer[of_answer > 0]])[None, :-1]
            models = model, trainer.teacher_models[None]
            mine, theirs = (each(ids).logits[0, -of_answer.sum() :].log_softmax(-1) for each in models)
            divergences += (mine.exp() * (mine - theirs)).sum(-1).tolist()
    assert loss == pytest.approx(sum(divergences) / len(divergences), abs=1e-5)
    torch.rand(1)
    assert trainer.evaluate()["eval_loss"] == loss


def test_a_streamed_teacher_stays_in_its_files_and_teaches_the_same(student, tmp_path):
    teacher = save_teacher(tmp_path / "teacher", dtype=torch.bfloat16)
    held, streamed = (trained(student, teacher, tmp_path, chunk_num=2, stream_teacher=each) for each in (None, True))
    assert_same_bits(weights_of(streamed.model), weights_of(held.model))
    files = mapped_pages.private_files()
    for trainer, is_mapped in ((held, False), (streamed, True)):
        assert {mapped_pages.is_in(files, weight) for weight in trainer.teacher_models[None].parameters()} == {
            is_mapped
        }


def test_a_teacher_in_4_bits_gives_nearly_the_same_loss(student, teacher, tmp_path):
    pytest.importorskip("bitsandbytes")
    whole, small = (build(student, teacher, tmp_path, teacher_load_in_4bit=each) for each in (False, True))
    assert small.teacher_models[None].is_loaded_in_4bit
    assert small.evaluate(PROMPTS)["eval_loss"] == pytest.approx(whole.evaluate(PROMPTS)["eval_loss"], rel=0.05)
    with pytest.raises(InputError, match="is not quantized"):
        build(student, teacher, tmp_path, teacher_load_in_4bit=True, stream_teacher=True)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_teacher_whose_head_has_more_padding_teaches_the_same(student, teacher, tmp_path, streamed):
    padded = AutoModelForCausalLM.from_pretrained(teacher)
    padded.resize_token_embeddings(320, mean_resizing=False)
    padded.save_pretrained(folder := str(tmp_path / "padded"))
    with pytest.raises(InputError, match=r"padded has a vocabulary of 320 tokens, and the student .*student"):
        build(student, folder, tmp_path)
    tiny_tokenizer().save_pretrained(folder)
    trainers = (build(student, each, tmp_path, stream_teacher=streamed) for each in (teacher, folder))
    assert len({trainer.evaluate(PROMPTS.take(2))["eval_loss"] for trainer in trainers}) == 1


def test_another_vocabulary_of_the_same_size_is_refused_by_name(student, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<other>"])
    teacher = save_teacher(tmp_path / "stranger", tokenizer=tokenizer)
    for given in (teacher, AutoModelForCausalLM.from_pretrained(teacher)):
        with pytest.raises(InputError, match=r"stranger has another vocabulary.*'<other>' to the teacher"):
            build(student, given, tmp_path)


def test_a_stock_config_names_the_teacher_and_rows_may_be_in_our_layouts(student, teacher, tmp_path):
    rows = Dataset.from_list([{"instruction": f"{n}+1?", "input": "", "output": "x"} for n in range(4)])
    args = DistillationConfig(str(tmp_path), **QUIET | SAMPLING, max_steps=1)
    with pytest.raises(InputError, match="teacher_model_name_or_path is missing"):
        ChunkDistillationTrainer(student, args=args, train_dataset=rows)
    args.teacher_model_name_or_path = teacher
    assert ChunkDistillationTrainer(student, args=args, train_dataset=rows).train().training_loss > 0.1

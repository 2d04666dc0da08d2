import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, EvalPrediction, TrainingArguments

from chunk_trl import (
    ChunkQuestionAnsweringTrainer,
    ChunkSeq2SeqTrainer,
    ChunkSeq2SeqTrainingArguments,
    ChunkTrainer,
    ChunkTrainingArguments,
)
from chunk_trl.tasks.prepare import Collator
from chunk_trl.trainers.rates import default_learning_rate
from tests.chunk_runs import QUIET, AfterStep, assert_same_bits, chunk_masks, weights_of
from tests.tasks.small import small_model, word_tokenizer

CHUNKS = 6
HEADS = ("classifier", "pre_classifier", "score", "qa_outputs", "bert.pooler")
CASES = [
    ("bert", "SequenceClassification", "row"),
    ("bert", "MaskedLM", "column"),
    ("roberta", "TokenClassification", "column"),
    ("roberta", "SequenceClassification", "row"),
    ("distilbert", "QuestionAnswering", "row"),
    ("distilbert", "SequenceClassification", "column"),
    ("gpt_neo", "CausalLM", "row"),
    ("gpt_neo", "SequenceClassification", "column"),
    ("t5", "Seq2SeqLM", "row"),
    ("t5", "Seq2SeqLM", "column"),
]


def rows_for(kind, count=2 * CHUNKS):
    generator, rows = torch.Generator().manual_seed(0), []
    for number in range(count):
        ids = torch.randint(3, 48, (8 + number * 5 % 7,), generator=generator).tolist()
        targets = {
            "SequenceClassification": {"labels": number % 2},
            "TokenClassification": {"labels": [token % 2 for token in ids]},
            "QuestionAnswering": {"start_positions": number % 4, "end_positions": number % 4 + 2},
            "Seq2SeqLM": {"labels": ids[::-2]},
        }.get(kind, {"labels": [-100] * 4 + ids[4:]})
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), **targets})
    return rows


def build(model, kind, folder, parts=None, **settings):
    trainer, config = {
        "QuestionAnswering": (ChunkQuestionAnsweringTrainer, ChunkTrainingArguments),
        "Seq2SeqLM": (ChunkSeq2SeqTrainer, ChunkSeq2SeqTrainingArguments),
        "CausalLM": (ChunkSeq2SeqTrainer, ChunkSeq2SeqTrainingArguments),
    }.get(kind, (ChunkTrainer, ChunkTrainingArguments))
    rows = Dataset.from_list(rows_for(kind))
    parts = {"data_collator": Collator(0, trims_logits=kind == "CausalLM"), **(parts or {})}
    return trainer(model, config(str(folder), **QUIET | settings), train_dataset=rows, eval_dataset=rows, **parts)


@pytest.mark.parametrize(("family", "kind", "strategy"), CASES)
def test_each_step_takes_autograds_gradient_on_its_slice_and_on_the_task_head(tmp_path, family, kind, strategy):
    model, steps = small_model(family, kind, initializer_range=0.2), AfterStep()
    reference = copy.deepcopy(model)
    settings = dict(optim="sgd", learning_rate=0.05, max_grad_norm=0, lr_scheduler_type="constant")
    settings |= dict(chunk_num=CHUNKS, chunk_strategy=strategy, chunk_assist_rank=0, max_steps=CHUNKS)
    settings |= dict(activation_checkpointing=strategy == "column")
    trainer = build(model, kind, tmp_path, {"callbacks": [steps]}, **settings)
    trainer.train()

    named = dict(reference.named_parameters())
    head = [name for name in named if name.startswith(HEADS)]
    assert bool(head) == (not kind.endswith("LM"))
    for name in head:
        named[name].requires_grad_(False)
    masks = chunk_masks(reference, CHUNKS, strategy)
    reference.requires_grad_(True)
    moved = set()
    for step, after in enumerate(steps.seen):
        reference.zero_grad()
        reference(**Collator(0)(rows_for(kind)[2 * step : 2 * step + 2]), use_cache=False).loss.backward()
        for name, mask in (masks[trainer.chunk_plan.chunk_at(step)] | dict.fromkeys(head, True)).items():
            named[name].data -= 0.05 * named[name].grad * mask
            moved |= {name} if (named[name].grad * mask).abs().max() > 1e-4 else set()
        torch.testing.assert_close(after, reference.state_dict(), atol=2e-6, rtol=1e-5)
    assert len(steps.seen) == CHUNKS and trainer.chunk_coverage == 1
    if family == "t5":
        assert "shared.weight" in moved and sum("relative_attention_bias" in name for name in moved) == 2


def test_a_head_that_trains_alone_is_cut_into_chunks(tmp_path):
    model = small_model("distilbert", "SequenceClassification")
    model.distilbert.requires_grad_(False)
    trainer = build(model, "SequenceClassification", tmp_path, chunk_num=2, max_steps=2)
    trainer.train()
    assert trainer.chunk_plan.chunk_num == 2 and trainer.chunk_coverage == 1


def test_stock_arguments_are_taken_and_get_chunk_fields(tmp_path):
    trainer = ChunkTrainer(small_model("bert"), TrainingArguments(str(tmp_path), learning_rate=0.3, use_cpu=True))
    assert (trainer.args.learning_rate, trainer.args.chunk_tuning) == (0.3, True)


def test_grouping_by_length_and_dropping_a_batch_leave_the_predictions_whole_and_in_order(tmp_path):
    settings = dict(train_sampling_strategy="group_by_length", dataloader_drop_last=True, per_device_eval_batch_size=5)
    kind = "Seq2SeqLM"
    trainer = build(small_model("t5"), kind, tmp_path, **settings)
    labels = trainer.predict(trainer.eval_dataset).label_ids
    assert [row[row >= 0].tolist() for row in labels] == [row["labels"] for row in rows_for(kind)]
    assert trainer.args.train_sampling_strategy == "group_by_length"


@pytest.mark.parametrize("collator", [Collator(0, trims_logits=True), DataCollatorForSeq2Seq(word_tokenizer())])
def test_a_causal_model_generates_from_its_prompt_alone(tmp_path, collator):
    model = small_model("llama", initializer_range=0.5, eos_token_id=None)
    trainer = build(model, "CausalLM", tmp_path, {"data_collator": collator}, predict_with_generate=True)
    rows = rows_for("CausalLM", 4)
    for number, row in enumerate(rows):
        row["labels"][: 4 + number] = [-100] * (4 + number)
    output = trainer.predict(Dataset.from_list(rows), max_new_tokens=3)
    alone = [model.generate(torch.tensor([row["input_ids"][: 4 + n]]), max_new_tokens=3) for n, row in enumerate(rows)]
    assert output.predictions.tolist() == [tokens[0, -3:].tolist() for tokens in alone]
    assert output.metrics["test_loss"] == pytest.approx(model(**Collator(0)(rows)).loss.item(), rel=1e-5)


def test_the_qa_trainer_scores_what_its_post_processing_returns(tmp_path):
    calls = []

    def post_process(examples, features, logits, stage="eval"):
        calls.append(SimpleNamespace(examples=examples, columns=features.column_names, stage=stage))
        return EvalPrediction(logits[0].argmax(1), np.array(examples))

    parts = dict(eval_examples=[1, 2], post_process_function=post_process)
    parts |= dict(compute_metrics=lambda answers: {"windows": len(answers.predictions), "sum": answers.label_ids.sum()})
    trainer = build(small_model("bert", "QuestionAnswering"), "QuestionAnswering", tmp_path, parts)
    trainer.eval_dataset = windows = trainer.eval_dataset.add_column("example_id", list(range(12)))
    metrics = trainer.evaluate()
    assert (metrics["eval_windows"], metrics["eval_sum"]) == (12, 3) and metrics["eval_loss"] > 0
    assert trainer.state.log_history[-1]["eval_sum"] == 3
    output = trainer.predict(windows, [4, 5])
    assert (output.predictions.shape, output.metrics["test_sum"]) == ((12,), 9)
    assert [call.stage for call in calls] == ["eval", "predict"] and "example_id" in calls[0].columns


@pytest.mark.parametrize(
    ("kind", "layers", "factor"),
    [
        ("TokenClassification", 2, 2.5),
        ("TokenClassification", 12, 1.25),
        ("TokenClassification", 24, 1),
        ("MaskedLM", 2, 1),
    ],
)
def test_only_a_shallow_backbone_under_a_task_head_gets_a_higher_default_rate(tmp_path, kind, layers, factor):
    model = small_model("bert", kind, num_hidden_layers=layers)
    model.bert.embeddings.LayerNorm.bias.data.normal_()  # as in a pretrained model
    rate = build(model, kind, tmp_path, learning_rate=None, chunk_num=1).args.learning_rate
    assert rate == pytest.approx(default_learning_rate(model) * factor, rel=0.05)


@pytest.mark.parametrize(
    ("rate", "assist_rank", "head_rate"), [(2e-5, 16, 2e-4), (3e-4, 16, 1e-3), (1e-2, 16, 1e-2), (2e-5, 0, 2e-5)]
)
def test_with_the_assist_a_task_head_takes_longer_steps_up_to_a_limit(tmp_path, rate, assist_rank, head_rate):
    model, steps = small_model("bert", "TokenClassification"), AfterStep()
    start = copy.deepcopy(model.state_dict())
    settings = dict(chunk_num=2, chunk_order="ascending", max_steps=2, chunk_assist_rank=assist_rank)
    build(model, "TokenClassification", tmp_path, {"callbacks": [steps]}, learning_rate=rate, **settings).train()
    # Adam's first step is its rate.
    moved = {name: (value - start[name]).abs().max().item() for name, value in steps.seen[0].items()}
    assert [moved["classifier.weight"], moved["classifier.bias"]] == pytest.approx([head_rate] * 2, rel=0.01)
    assert moved["bert.embeddings.word_embeddings.weight"] == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(("kind", "share"), [("TokenClassification", 0.0025), ("MaskedLM", 0.005)])
def test_the_assist_is_on_by_default_and_takes_half_the_step_under_a_task_head(tmp_path, kind, share):
    model, steps, name = small_model("bert", kind), AfterStep(), "bert.encoder.layer.1.output.dense.weight"
    start = model.get_parameter(name).data.clone()
    trainer = build(model, kind, tmp_path, {"callbacks": [steps]}, chunk_num=2, chunk_order="ascending", max_steps=2)
    trainer.train()
    assert (trainer.chunk_plan.state, trainer.chunk_plan.assist_rank) == ("reset", 16)
    assert ((steps.seen[0][name] - start).norm() / start.norm()).item() == pytest.approx(share, rel=0.05)


def test_a_resume_under_a_task_head_is_bit_exact(tmp_path):
    def trained(folder, resume=None):
        model = small_model("distilbert", "SequenceClassification")
        settings = dict(chunk_num=3, max_steps=12, learning_rate=5e-5, save_strategy="steps", save_steps=5)
        build(model, "SequenceClassification", folder, **settings).train(resume)
        return weights_of(model)

    unbroken = trained(tmp_path / "a")
    assert_same_bits(trained(tmp_path / "b", str(tmp_path / "a" / "checkpoint-5")), unbroken)

import math

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from chunk_trl import ChunkPretrainConfig, ChunkPretrainTrainer
from chunk_trl.errors import InputError
from tests.chunk_runs import QUIET, TOKENIZER, assert_same_bits, weights_of
from tests.tiny import save_tiny, tiny_model

TEXTS = [f"Document {n} says " + "la " * n * 3 for n in range(6)]


def make(model, folder, rows=None, parts=None, **settings):
    args = ChunkPretrainConfig(str(folder), **{**QUIET, "max_length": 32, "max_steps": 4, **settings})
    rows = Dataset.from_dict({"text": TEXTS}) if rows is None else rows
    return ChunkPretrainTrainer(model, args, train_dataset=rows, **{"processing_class": TOKENIZER, **(parts or {})})


def test_one_chunk_gives_the_weights_of_trls_wrapped_packing(tmp_path):
    settings = {**QUIET, "max_length": 32, "max_steps": 5, "learning_rate": 1e-3, "weight_decay": 0.1}
    args = SFTConfig(str(tmp_path), packing=True, packing_strategy="wrapped", **settings)
    stock = SFTTrainer(tiny_model(), args, train_dataset=Dataset.from_dict({"text": TEXTS}), processing_class=TOKENIZER)
    stock.train()
    ours = make(tiny_model(), tmp_path, chunk_num=1, **settings)
    ours.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(stock.model), rtol=0, atol=2e-6)


@pytest.mark.parametrize("form", ["text", "stream", "tokens"])
def test_blocks_stay_full_across_thousands_of_rows(form, tmp_path):
    texts = [str(n) for n in range(2100)]
    tokens = [TOKENIZER.encode(f"{text}</s>") for text in texts]
    rows = Dataset.from_dict({"input_ids": tokens} if form == "tokens" else {"text": texts})
    packed = make(tiny_model(), tmp_path, rows.to_iterable_dataset(3) if form == "stream" else rows).train_dataset
    blocks = [row["input_ids"] for row in packed]
    assert {len(block) for block in blocks[:-1]} == {32}
    assert [token for block in blocks for token in block] == [token for row in tokens for token in row]


@pytest.mark.parametrize("step", [2, 7], ids=["in the first pass", "after the stream ran out"])
def test_a_stream_resumes_at_the_right_place(step, tmp_path):
    def build(folder):
        stream, saving = Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(2), {"save_strategy": "steps"}
        return make(tiny_model(), tmp_path / folder, stream, chunk_num=3, max_steps=9, save_steps=step, **saving)

    whole, resumed = build("whole"), build("resumed")
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / f"checkpoint-{step}"))
    assert_same_bits(weights_of(resumed.model), weights_of(whole.model))


def test_perplexity_is_over_tokens_so_a_short_last_block_counts_for_little(tmp_path):
    model, ids = tiny_model(initializer_range=0.5), TOKENIZER.encode("x" * 33 + "</s>")
    blocks = [torch.tensor([block]) for block in (ids[:32], ids[32:])]
    loss = sum(model(block, labels=block).loss.item() * (block.shape[1] - 1) for block in blocks) / 32
    metrics = make(model, tmp_path, per_device_eval_batch_size=1).evaluate(Dataset.from_dict({"text": ["x" * 33]}))
    assert (metrics["eval_loss"], metrics["eval_perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-4)


def test_from_scratch_takes_the_config_and_the_seed_and_no_weight(tmp_path):
    path, parts = save_tiny(tmp_path / "model", seed=5), {"processing_class": None}
    named = make(path, tmp_path, parts=parts, from_scratch=True, seed=0, model_init_kwargs={"num_hidden_layers": 2})
    given = make(tiny_model(num_hidden_layers=2).config, tmp_path, seed=0)
    assert_same_bits(weights_of(named.model), weights_of(tiny_model(num_hidden_layers=2)))
    assert_same_bits(weights_of(given.model), weights_of(named.model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing": False}, "packing is False"),
        ({"packing_strategy": "bfd"}, "full blocks"),
        ({"max_length": 600}, "made for 512 tokens"),
        ({"dataset_text_field": "body"}, "has the columns text"),
        ({"tokenizer_name_or_path": "other"}, "needs from_scratch"),
    ],
)
def test_settings_that_would_lose_text_or_cannot_work_are_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make(tiny_model(), tmp_path, **settings)

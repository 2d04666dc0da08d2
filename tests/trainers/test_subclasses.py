"""Users subclass a trainer as TRL's docs show, and need not call `super()`."""

import copy

import pytest
import torch
from datasets import Dataset

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer, ChunkSFTConfig, ChunkSFTTrainer
from tests.chunk_runs import QUIET, TOKENIZER, make_rows, make_trainer, weights_of
from tests.tiny import tiny_model


def mean_loss(model, inputs):
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:])


class OwnLoss(ChunkSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return mean_loss(model, inputs)


class OwnStep(ChunkSFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := mean_loss(model.train(), inputs))
        return loss.detach()


class OwnBackward(ChunkSFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := mean_loss(model.train(), inputs)).backward()
        return loss.detach()


class OwnOptimizer(ChunkSFTTrainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.args.learning_rate, eps=1e-4, weight_decay=0)
        return self.optimizer


@pytest.mark.parametrize("assist", [0, 4, "full"])
@pytest.mark.parametrize("subclass", [OwnLoss, OwnStep, OwnBackward, OwnOptimizer])
def test_a_method_of_its_own_trains_as_the_one_that_it_replaces(tmp_path, subclass, assist):
    settings = dict(chunk_num=3, chunk_assist_rank=assist, max_steps=6, learning_rate=1e-3, adam_epsilon=1e-4)
    stock, own = tiny_model("llama_tied"), tiny_model("llama_tied")
    make_trainer(stock, tmp_path, **settings).train()
    make_trainer(own, tmp_path, kind=(subclass, ChunkSFTConfig), **settings).train()
    torch.testing.assert_close(weights_of(own), weights_of(stock), atol=5e-5, rtol=0)


def test_a_loss_of_its_own_gets_the_micro_batches_as_the_user_set_them(tmp_path):
    class Counting(OwnLoss):
        def compute_loss(self, model, inputs, *args, **kwargs):
            rows.append(len(inputs["input_ids"]))
            return super().compute_loss(model, inputs)

    rows, settings = [], dict(chunk_num=2, chunk_assist_rank="full", max_steps=2, gradient_accumulation_steps=3)
    make_trainer(tiny_model(), tmp_path, kind=(Counting, ChunkSFTConfig), **settings).train()
    assert rows == [2] * 6


def test_a_preference_loss_of_its_own_finds_the_reference_in_its_batch(tmp_path):
    class OwnPreference(ChunkDPOTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            each = logits[:, :-1].log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
            chosen, rejected = (each * inputs["completion_mask"][:, 1:]).sum(1).chunk(2)
            margin = chosen - inputs["ref_chosen_logps"] - rejected + inputs["ref_rejected_logps"]
            return -torch.nn.functional.logsigmoid(self.beta * margin).mean()

    answers = [row["input_ids"] for row in make_rows(9)]
    pairs = Dataset.from_dict({"prompt_ids": [[5, 6]] * 8, "chosen_ids": answers[1:], "rejected_ids": answers[:-1]})
    args = ChunkDPOConfig(
        str(tmp_path), **QUIET | dict(chunk_num=2, max_steps=4, learning_rate=1e-3, adam_epsilon=1e-4)
    )
    stock, own = tiny_model(), tiny_model()
    for kind, model in (ChunkDPOTrainer, stock), (OwnPreference, own):
        kind(model, args=copy.deepcopy(args), train_dataset=pairs, processing_class=TOKENIZER).train()
    torch.testing.assert_close(weights_of(own), weights_of(stock), atol=5e-5, rtol=0)

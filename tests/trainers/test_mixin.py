import copy
from dataclasses import dataclass

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from chunk_trl import ChunkArguments, ChunkSFTConfig, ChunkSFTTrainer, ChunkUpdateMixin
from chunk_trl.errors import InputError, RunError
from tests.chunk_runs import QUIET, TOKENIZER, AfterStep, make_rows, make_trainer, weights_of
from tests.tiny import tiny_model

STOCK = (SFTTrainer, SFTConfig)
PAIRS = [{"prompt": f"{number} and one:", "completion": f" {number + 1}" * (number % 3 + 1)} for number in range(24)]


class ChunkedTrainer(ChunkUpdateMixin, Trainer): ...


@dataclass
class ChunkedArguments(ChunkArguments, TrainingArguments): ...


@pytest.mark.parametrize(
    "settings",
    [{"packing": True, "max_length": 48}, {"padding_free": True, "max_length": None}, {"loss_type": "dft"}, {}],
)
def test_trls_options_and_logs_are_the_stock_trainers(tmp_path, settings):
    settings = dict(settings, max_steps=3, logging_steps=1, eval_strategy="steps", eval_steps=3, adam_epsilon=1e-4)
    logs = []
    for kind in ((ChunkSFTTrainer, ChunkSFTConfig), STOCK):
        parts = {"eval_dataset": Dataset.from_list(PAIRS[:4])}
        trainer = make_trainer(tiny_model(), tmp_path, rows=PAIRS, parts=parts, kind=kind, **settings)
        trainer.train()
        entries = trainer.state.log_history[:-1]
        logs.append([{k: v for k, v in entry.items() if "time" not in k and "second" not in k} for entry in entries])
    for ours, stock in zip(*logs, strict=True):
        assert ours == pytest.approx(stock, rel=1e-4)


def test_an_adapter_trains_as_in_the_stock_trainer_and_can_be_chunked(tmp_path):
    def run(**settings):
        parts = {"peft_config": LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])}
        trainer = make_trainer(tiny_model(), tmp_path, parts=parts, max_steps=6, adam_epsilon=1e-4, **settings)
        start = weights_of(trainer.model)
        trainer.train()
        end = weights_of(trainer.model)
        return end, {name for name in end if not torch.equal(start[name], end[name])}

    (stock, adapter), (ours, _), (_, chunked) = run(kind=STOCK), run(), run(chunk_num=3, chunk_assist_rank=16)
    torch.testing.assert_close(ours, stock)
    assert chunked == adapter


@pytest.mark.parametrize("crash", [False, True])
def test_the_model_is_ordinary_again_after_training_or_a_crash(tmp_path, crash):
    def traits(model):
        modules = [
            (name, "forward" in vars(module), len(module._forward_hooks)) for name, module in model.named_modules()
        ]
        weights = [(name, w.requires_grad, w.grad, w.dtype) for name, w in model.named_parameters()]
        return modules, weights, sum(len(module._state_dict_hooks) for module in model.modules())

    model = tiny_model()
    model.model.layers[1].requires_grad_(False)
    parts = {"callbacks": [AfterStep(lambda _: 1 / (not crash))]}
    trainer = make_trainer(model, tmp_path, parts=parts, chunk_num=3, max_steps=3, chunk_assist_rank=2)
    before, frozen = traits(model), weights_of(model.model.layers[1])
    if crash:
        with pytest.raises(ZeroDivisionError):
            trainer.train()
    else:
        trainer.train()
    assert traits(model) == before
    torch.testing.assert_close(weights_of(model.model.layers[1]), frozen, atol=0, rtol=0)


def test_a_second_train_call_trains_again(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, rows=make_rows(2), chunk_num=2, max_steps=4, chunk_assist_rank=2)
    trainer.create_optimizer()
    assert trainer.train().training_loss > trainer.train().training_loss + 0.02


def test_two_lines_give_a_plain_trainer_chunk_updates(tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, vocab_size=20)
    model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
    rows = [{"input_ids": [3, 4 + number, 9], "labels": number} for number in (0, 1)]
    start = copy.deepcopy(model)
    start(input_ids=torch.tensor([row["input_ids"] for row in rows]), labels=torch.tensor([0, 1])).loss.backward()
    # At a small rate, a cycle of SGD steps adds up to one step of the whole gradient.
    settings = dict(QUIET, optim="sgd", max_grad_norm=0, lr_scheduler_type="constant", chunk_assist_rank=0)
    args = ChunkedArguments(str(tmp_path), chunk_num=5, max_steps=5, chunk_order="descending", **settings)
    ChunkedTrainer(model, args, train_dataset=Dataset.from_list(rows)).train()
    for ours, theirs in zip(model.parameters(), start.parameters(), strict=True):
        torch.testing.assert_close((theirs - ours) / 1e-2, theirs.grad, atol=2e-5, rtol=0.02)
    with pytest.raises(InputError, match="no chunk fields"):
        ChunkedTrainer(model, TrainingArguments(str(tmp_path)))


def test_a_stock_config_is_taken_over(tmp_path):
    args = SFTConfig(str(tmp_path), **QUIET, max_steps=2, max_length=7)
    trainer = ChunkSFTTrainer(tiny_model(), args, None, Dataset.from_list(make_rows()), processing_class=TOKENIZER)
    trainer.train()
    assert (trainer.args.max_length, trainer.args.learning_rate, trainer.chunk_plan.steps) == (7, 1e-2, 2)


def test_a_chunk_that_no_batch_uses_is_passed_over(tmp_path):
    model = tiny_model()
    model.unused = torch.nn.Linear(200, 200)
    trainer = make_trainer(model, tmp_path, chunk_num=4, max_steps=4)
    trainer.train()
    assert trainer.chunk_coverage == 1


def test_explicit_values_that_cannot_complete_a_cycle_warn_with_the_share(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, chunk_num=8, chunk_update_interval=2, max_steps=4)
    with pytest.warns(UserWarning, match=r"75.0% of the weights will be left untrained.*16 steps"):
        trainer.train()
    assert trainer.chunk_coverage == pytest.approx(0.25, abs=0.01)


def test_stopping_early_warns_with_the_share(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    with pytest.warns(UserWarning, match=r"7\d.\d% of the weights were left untrained"):
        make_trainer(tiny_model(), tmp_path, parts={"callbacks": [Stop()]}, chunk_num=4, max_steps=8).train()


@pytest.mark.parametrize("settings", [{"chunk_num": 5, "chunk_assist_rank": 2}, {"chunk_tuning": False}])
def test_a_cycle_that_changes_no_weight_stops_the_run(tmp_path, settings):
    trainer = make_trainer(tiny_model(), tmp_path, learning_rate=0, max_steps=20, **settings)
    with pytest.raises(RunError, match=r"No weight has changed.*learning rate"):
        trainer.train()
    assert trainer.state.global_step <= 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chunk_num": 0}, "chunk_num is 0"),
        ({"chunk_num": 2.5}, "chunk_num is 2.5"),
        ({"chunk_num": 10**6, "chunk_update_interval": 1}, "weights are trainable"),
        ({"chunk_num": 9}, "at least 9 steps"),
        ({"chunk_update_interval": "often"}, "chunk_update_interval is 'often'"),
        ({"chunk_assist_rank": -1}, "chunk_assist_rank is -1"),
        ({"chunk_order": "up"}, "ascending, descending, random"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"optim": "adafactor"}, "optim=adafactor does not work"),
        ({"optim": "galore_adamw"}, "optim=galore_adamw"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        make_trainer(tiny_model(), tmp_path, max_steps=4, **settings).train()


def test_a_frozen_model_and_a_ready_made_optimizer_are_refused(tmp_path):
    with pytest.raises(InputError, match="Nothing to train"):
        make_trainer(tiny_model().requires_grad_(False), tmp_path).train()
    model = tiny_model()
    with pytest.raises(InputError, match="ready-made AdamW"):
        make_trainer(model, tmp_path, parts={"optimizers": (torch.optim.AdamW(model.parameters()), None)}).train()


def test_the_config_works_as_flags_and_on_a_cpu_without_any():
    (args,) = HfArgumentParser(ChunkSFTConfig).parse_args_into_dataclasses(
        ["--chunk_num", "8", "--chunk_update_interval", "auto", "--chunk_tuning", "false"]
    )
    assert (args.chunk_num, args.chunk_update_interval, args.chunk_tuning) == (8, "auto", False)
    assert args.bf16 == torch.cuda.is_available()

"""A resume from Python is the unbroken run, or says how it differs."""

import json
import random
import shutil
import signal
import warnings
from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer
from chunk_trl.errors import InputError
from tests.chunk_runs import TOKENIZER, assert_same_bits, make_rows, make_trainer, weights_of
from tests.tiny import save_tiny, tiny_model

RUN = dict(chunk_num=2, chunk_update_interval=1, chunk_state="cpu", chunk_assist_rank="full", max_steps=4)
RUN |= dict(weight_decay=0.1, train_sampling_strategy="random", logging_steps=1)
SAVING = dict(save_strategy="steps", save_steps=1)
ROWS = make_rows(12)


def small(seed=0, **config):
    return tiny_model(seed=seed, num_hidden_layers=1, **{"attention_dropout": 0.1, **config})


def lora(**settings):
    return {"parts": {"peft_config": LoraConfig(r=2, target_modules=["q_proj"], **settings)}, "chunk_num": "auto"}


def train(folder, resume=None, model=None, rows=ROWS, **settings):
    """The trainer once it has trained, with what it warned of as `said`."""
    trainer = make_trainer(model or small(), folder, rows=rows, **RUN | settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume if resume in (None, True) else str(resume))
    trainer.said = " ".join(str(each.message) for each in caught if each.category is UserWarning)
    return trainer


def rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


def forget_record(checkpoint):
    """Leave the manifest as the first release wrote it."""
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    first = {key: manifest[key] for key in ("format_version", "settings", "files")}
    (checkpoint / "checkpoint.json").write_text(json.dumps(first))


def change_byte(file, place, bits=0x10):
    content = bytearray(file.read_bytes())
    content[place] ^= bits
    file.write_bytes(content)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, weights_of(train(folder, **SAVING).model)


@pytest.fixture
def unbroken(saved):
    return saved[1]


@pytest.fixture
def killed(saved, tmp_path):
    """A folder with checkpoints 1 and 2 of 4."""
    return shutil.copytree(saved[0], tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-[34]"))


def test_the_same_run_resumes_without_a_word(killed, unbroken):
    resumed = train(killed, True, save_total_limit=7, per_device_eval_batch_size=1, activation_checkpointing=True)
    assert resumed.said == ""
    assert_same_bits(weights_of(resumed.model), unbroken)


@pytest.mark.parametrize("rank", ["full", 2])
def test_one_changed_byte_gives_the_unbroken_run_or_is_named(tmp_path, rank):
    unbroken = weights_of(train(tmp_path, chunk_assist_rank=rank, **SAVING).model)
    checkpoint, draw = tmp_path / "checkpoint-2", random.Random(0)
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    assert (checkpoint / "chunk_state" / "assist.safetensors" in files) == (rank == "full")
    trainer = make_trainer(small(), tmp_path, rows=ROWS, **RUN | {"chunk_assist_rank": rank})
    for file in files:
        # Text is easily broken, so it gets more tries, and with changes that keep a digit a digit.
        for _ in range(12 if file.name in ("checkpoint.json", "trainer_state.json", "engine.json") else 2):
            place, bits = draw.randrange(file.stat().st_size), draw.choice([1, 2, 4])
            change_byte(file, place, bits)
            try:
                trainer.train(str(checkpoint))
            except InputError as error:
                assert file.name in str(error)
            else:
                assert_same_bits(weights_of(trainer.model), unbroken)
                trainer = make_trainer(small(), tmp_path, rows=ROWS, **RUN | {"chunk_assist_rank": rank})
            change_byte(file, place, bits)


CHANGES = {
    "seed": lambda draw: draw.randint(1, 41),
    "data_seed": lambda draw: draw.randint(1, 41),
    "per_device_train_batch_size": lambda draw: draw.choice([1, 3]),
    "gradient_accumulation_steps": lambda draw: draw.choice([2, 3]),
    "learning_rate": lambda draw: draw.uniform(1e-4, 5e-3),
    "weight_decay": lambda draw: draw.uniform(0.2, 0.5),
    "adam_beta2": lambda draw: draw.uniform(0.8, 0.95),
    "max_grad_norm": lambda draw: draw.uniform(0.01, 0.5),
    "max_steps": lambda draw: draw.choice([3, 5]),
    "warmup_steps": lambda draw: draw.choice([1, 3]),
    "lr_scheduler_type": lambda draw: draw.choice(["cosine", "constant"]),
    "optim": lambda draw: draw.choice(["sgd", "adagrad"]),
    "max_length": lambda draw: draw.randint(8, 16),
    "loss_type": lambda draw: "dft",
    "neftune_noise_alpha": lambda draw: draw.uniform(1, 5),
    "train_sampling_strategy": lambda draw: "sequential",
    "ignore_data_skip": lambda draw: True,
    "chunk_order": lambda draw: "ascending",
    "chunk_assist_rank": lambda draw: draw.choice([0, 2]),
    "logging_steps": lambda draw: draw.randint(2, 5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_one_changed_setting_gives_the_unbroken_run_or_is_named(killed, unbroken, name):
    try:
        resumed = train(killed, True, **{name: CHANGES[name](random.Random(name))})
    except InputError as error:
        assert name in str(error)
    else:
        same = all(torch.equal(weight, unbroken[key]) for key, weight in weights_of(resumed.model).items())
        assert same != (name in resumed.said)


def test_other_rows_another_template_or_config_are_refused_by_name_and_nothing_changes(killed, monkeypatch):
    edited = [dict(ROWS[0], labels=[-100, *ROWS[0]["input_ids"][1:]]), *ROWS[1:]]
    model = small()
    with pytest.raises(InputError, match=r"the training data differs\..*--resume_anyway"):
        train(killed, True, model, edited)
    assert_same_bits(weights_of(model), weights_of(small()))
    with pytest.raises(InputError, match="had 12 rows and now has 13"):
        train(killed, True, rows=make_rows(13))
    with pytest.raises(InputError, match=r"attention_dropout was 0\.1 and is now 0\.2"):
        train(killed, True, small(attention_dropout=0.2))
    monkeypatch.setattr(TOKENIZER, "chat_template", "{{ messages[0].content }}")
    with pytest.raises(InputError, match="the chat template differs"):
        train(killed, True)


def test_what_deals_out_rows_or_draws_numbers_is_part_of_a_run(killed):
    with pytest.raises(InputError, match="use_seedable_sampler was true and is now false"):
        train(killed, True, accelerator_config={"use_seedable_sampler": False})
    held_out = {"eval_dataset": Dataset.from_list(ROWS[:2])}
    assert "eval_strategy was no and is now steps" in train(killed, True, eval_strategy="steps", parts=held_out).said


@pytest.mark.parametrize("shards", [1, 2])
def test_other_loader_workers_are_refused_where_they_reorder_a_stream(tmp_path, shards):
    def run(workers, resume=None):
        trainer = make_trainer(small(), tmp_path, **RUN | SAVING, dataloader_num_workers=workers)
        trainer.train_dataset = Dataset.from_list(ROWS).to_iterable_dataset(shards)
        trainer.train(resume)
        return weights_of(trainer.model)

    unbroken = run(0)
    with pytest.raises(InputError, match="read the stream was 1 and is now 2") if shards > 1 else nullcontext():
        assert_same_bits(run(2, str(tmp_path / "checkpoint-2")), unbroken)


def test_resume_anyway_goes_on_and_names_each_difference(killed):
    resumed = train(killed, True, rows=ROWS[::-1], seed=1, resume_anyway=True)
    assert resumed.state.global_step == 4
    assert "seed was 42 and is now 1" in resumed.said and "the training data differs" in resumed.said


def test_a_step_of_as_many_rows_in_smaller_batches_goes_on_with_a_note(killed):
    resumed = train(killed, True, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    assert "as many rows as before" in resumed.said


def test_rows_added_behind_a_run_in_order_give_the_run_on_all_of_them(tmp_path):
    in_order = dict(train_sampling_strategy="sequential")
    train(tmp_path, rows=ROWS[:6], **in_order, **SAVING)
    resumed = train(tmp_path, tmp_path / "checkpoint-2", **in_order)
    assert "The new rows come after the old ones" in resumed.said
    assert_same_bits(weights_of(resumed.model), weights_of(train(tmp_path, **in_order).model))


def test_a_changed_base_is_refused_under_an_adapter_and_noted_under_a_whole_model(killed, unbroken, tmp_path):
    resumed = train(killed, True, small(seed=1))
    assert "the base model has other weights" in resumed.said
    assert_same_bits(weights_of(resumed.model), unbroken)
    train(tmp_path, **lora(), **SAVING)
    base = small()
    base.model.embed_tokens.weight.data[7, 3] += 1e-3
    with pytest.raises(InputError, match="the base model has other weights"):
        train(tmp_path, tmp_path / "checkpoint-2", base, **lora())
    with pytest.raises(InputError, match="lora_alpha was 8 and is now 16"):
        train(tmp_path, tmp_path / "checkpoint-2", **lora(lora_alpha=16))


def test_another_dpo_beta_is_refused(tmp_path):
    pairs = [{"prompt": f"{number}?", "chosen": "yes", "rejected": "no"} for number in range(4)]
    dpo = dict(kind=(ChunkDPOTrainer, ChunkDPOConfig), rows=pairs, max_steps=2)
    train(tmp_path, **dpo, **SAVING)
    with pytest.raises(InputError, match=r"beta was 0\.1 and is now 0\.5"):
        train(tmp_path, tmp_path / "checkpoint-1", beta=0.5, **dpo)


@pytest.mark.parametrize("form", ["a stream", "a list", "a torch data set that draws"])
def test_data_that_is_no_table_is_compared_too(tmp_path, form):
    class Drawing(torch.utils.data.Dataset):
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            length = random.randint(5, 6)
            return {name: values[:length] for name, values in self.rows[index].items()}

    def run(rows, resume=None):
        trainer = make_trainer(small(), tmp_path, **RUN | SAVING | {"max_steps": 2})
        forms = {"a stream": Dataset.from_list(rows).to_iterable_dataset(), "a list": rows}
        trainer.train_dataset = forms.get(form, Drawing(rows))
        random.seed(str(resume))
        trainer.train(resume and str(tmp_path / resume))

    run(ROWS)
    run(ROWS, "checkpoint-1")
    with pytest.raises(InputError, match="the training data differs"):
        run([*ROWS[:-1], ROWS[0]], "checkpoint-1")


class ByHand(TrainerCallback):
    """Changes the rate and the decay in the middle of an unbroken run."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step >= 2 else ():
            group["lr"] = 1e-3 * (1 - state.global_step / 4)
            group["weight_decay"] = group["weight_decay"] and 0.5


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("kind", ["chunks", "an adapter"])
def test_a_new_rate_and_decay_are_applied_and_said(tmp_path, kind, recorded):
    def settings(**parts):
        chosen = lora() if kind == "an adapter" else {"parts": {}, "chunk_assist_rank": 0}
        return chosen | {"parts": chosen["parts"] | parts}

    by_hand = train(tmp_path, **settings(callbacks=[ByHand()]), **SAVING)
    if not recorded:
        forget_record(tmp_path / "checkpoint-2")
    resumed = train(tmp_path, tmp_path / "checkpoint-2", learning_rate=1e-3, weight_decay=0.5, **settings())
    assert_same_bits(weights_of(resumed.model), weights_of(by_hand.model))
    assert "learning_rate was 0.01 and is now 0.001" in resumed.said
    assert "weight_decay was 0.1 and is now 0.5" in resumed.said


def test_a_trainer_that_has_trained_resumes_at_the_rate_that_it_is_given(tmp_path):
    trainer = train(tmp_path, **lora(), **SAVING)
    trainer.args.learning_rate = 1e-3
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert rates(trainer)[2:] == pytest.approx([5e-4, 2.5e-4])


@pytest.mark.parametrize("rank", ["full", 2])
def test_a_lower_rate_slows_the_assist_too(tmp_path, rank):
    train(tmp_path, chunk_assist_rank=rank, **SAVING)
    before = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2").state_dict()
    after = weights_of(train(tmp_path, tmp_path / "checkpoint-2", chunk_assist_rank=rank, learning_rate=1e-6).model)
    assert max((after[name] - before[name]).abs().max() for name in after) < 1e-4


@pytest.mark.parametrize("recorded", [True, False])
def test_a_derived_rate_stays_the_checkpoints(killed, unbroken, recorded):
    if not recorded:
        forget_record(killed / "checkpoint-2")
    resumed = train(killed, True, learning_rate=None)
    assert resumed.args.learning_rate == 1e-2 and ("no record of its run" in resumed.said) != recorded
    assert_same_bits(weights_of(resumed.model), unbroken)


def test_a_finished_run_goes_on_at_the_longer_runs_rate(saved, tmp_path):
    resumed = train(tmp_path, saved[0] / "checkpoint-4", max_steps=8)
    assert rates(resumed)[4:] == pytest.approx([1e-2 * left / 8 for left in (4, 3, 2, 1)])
    assert "max_steps was 4 and is now 8" in resumed.said


def test_a_finished_run_takes_no_step_more_and_claims_no_new_rate(saved, unbroken, tmp_path):
    resumed = train(tmp_path, saved[0] / "checkpoint-4", learning_rate=1e-3)
    assert (resumed.state.global_step, resumed.args.learning_rate) == (4, 1e-2)
    assert_same_bits(weights_of(resumed.model), unbroken)


@pytest.mark.parametrize(
    "name, recorded",
    [
        ("model.safetensors", True),
        ("chunk_state/assist.safetensors", True),
        *((name, kind) for name in ("optimizer.pt", "rng_state.pth") for kind in (True, False)),
    ],
)
def test_a_block_of_zeros_falls_back_on_the_checkpoint_before(killed, unbroken, name, recorded):
    if not recorded:
        forget_record(killed / "checkpoint-2")
    content = bytearray((file := killed / "checkpoint-2" / name).read_bytes())
    content[len(content) // 3 : len(content) // 3 + 2048] = bytes(2048)
    file.write_bytes(content)
    resumed = train(killed, True)
    assert f"checkpoint-2 is skipped: {name}" in resumed.said
    assert_same_bits(weights_of(resumed.model), unbroken)


def test_save_steps_may_be_edited_in_a_checkpoint_but_not_its_step(killed):
    state = json.loads((file := killed / "checkpoint-2" / "trainer_state.json").read_text())
    file.write_text(json.dumps(state | {"global_step": 3}))
    with pytest.raises(InputError, match=r"trainer_state\.json does not match its checksum"):
        train(killed, file.parent)
    file.write_text(json.dumps(state | {"save_steps": 100}))
    assert "trainer_state.json changed after the save" in train(killed, file.parent).said


class Signal(TrainerCallback):
    def __init__(self, event):
        setattr(self, event, lambda *_, **__: signal.raise_signal(signal.SIGINT))


def test_a_run_that_went_back_is_the_one_that_goes_on(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        train(folder, folder / "checkpoint-1", learning_rate=1e-3, parts={"callbacks": [Signal("on_step_end")]})
    resumed = train(folder, True, learning_rate=1e-3)
    assert rates(resumed) == pytest.approx([1e-2, 7.5e-4, 5e-4, 2.5e-4])
    assert rates(train(folder, folder / "checkpoint-3")) == pytest.approx([1e-2, 7.5e-3, 5e-3, 2.5e-3])


def test_a_signal_after_the_last_step_leaves_the_model(unbroken, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, parts={"callbacks": [Signal("on_train_end")]})
    assert_same_bits(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "model-4")), unbroken)


def test_a_signal_waits_for_save_model(tmp_path, monkeypatch):
    trainer = make_trainer(small(), tmp_path, rows=ROWS)
    save = trainer.model.save_pretrained
    trainer.model.save_pretrained = lambda *args, **kwargs: (signal.raise_signal(signal.SIGINT), save(*args, **kwargs))
    with pytest.raises(KeyboardInterrupt):
        trainer.save_model()
    assert_same_bits(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path)), weights_of(trainer.model))


def test_a_generation_config_that_cannot_be_saved_is_mended(tmp_path):
    model = small()
    model.generation_config.temperature, model.generation_config.repetition_penalty = 0.7, 1.1
    assert "temperature=0.7" in train(tmp_path, model=model, max_steps=2, **SAVING).said
    stored = json.loads((tmp_path / "checkpoint-2" / "generation_config.json").read_text())
    assert "temperature" not in stored and stored["repetition_penalty"] == 1.1


@pytest.mark.parametrize("fault", ["max_length", "shared tensors"])
def test_a_model_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path, fault):
    model = small()
    if fault == "max_length":
        model.config.max_length = 7
    else:
        model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
    before = weights_of(model)
    with pytest.raises(InputError, match=f"(?s)could not be saved.*{fault}"):
        train(tmp_path, model=model, **SAVING)
    assert_same_bits(weights_of(model), before)
    assert "cannot be saved" in train(tmp_path, model=model, max_steps=2).said


@pytest.mark.parametrize("place", ["out", "out/checkpoint-1"])
def test_the_output_never_replaces_the_base(tmp_path, place):
    base = save_tiny(tmp_path / place)
    with pytest.raises(InputError, match="holds the model that this run starts from"):
        train(tmp_path / "out", model=AutoModelForCausalLM.from_pretrained(base), **lora(), **SAVING)

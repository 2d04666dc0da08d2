import copy
import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from transformers.trainer_callback import PrinterCallback
from trl import DPOConfig, DPOTrainer

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer, ChunkSFTConfig, ChunkSFTTrainer, CURLoRAConfig
from chunk_trl.errors import InputError, RunError
from chunk_trl.trainers.dpo import reference
from chunk_trl.trainers.dpo.trainer import LOSS_TYPES
from tests.chunk_runs import QUIET, TOKENIZER, assert_same_bits, weights_of
from tests.data.small import merging_tokenizer
from tests.tiny import save_tiny, tiny_model

STOCK = (DPOTrainer, DPOConfig)


def pairs(count=12, start=0):
    rows = (
        {
            "prompt": f"What follows the number {n}? ",
            "chosen": f"It is {n + 1}" + "." * (n % 3),
            "rejected": f"no{n % 7}",
        }
        for n in range(start, start + count)
    )
    return Dataset.from_list(list(rows))


def make(model, folder, *, kind=(ChunkDPOTrainer, ChunkDPOConfig), parts=None, **settings):
    args = kind[1](str(folder), **{**QUIET, "max_steps": 4, "logging_steps": 1, **settings})
    trainer = kind[0](model, args=args, **{"train_dataset": pairs(), "processing_class": TOKENIZER, **(parts or {})})
    trainer.remove_callback(PrinterCallback)
    return trainer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def plain_log_prob(model, prompt, answer):
    prompt, answer = TOKENIZER.encode(prompt), TOKENIZER.encode(answer + TOKENIZER.eos_token)
    loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    return -loss.item() * len(answer)


def plain_margins(model, reference, rows):
    def gain(row, side):
        return plain_log_prob(model, row["prompt"], row[side]) - plain_log_prob(reference, row["prompt"], row[side])

    return torch.tensor([0.1 * (gain(row, "chosen") - gain(row, "rejected")) for row in rows])


def lora(**settings):
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **settings)


@pytest.fixture
def scored(monkeypatch):
    """The pairs that reference passes have put through a model."""
    seen, score = [], reference.score
    monkeypatch.setattr(reference, "score", lambda m, batch, *rest: seen.extend(batch) or score(m, batch, *rest))
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        {"optim": "adamw_torch", "learning_rate": 1e-4, "weight_decay": 0.1, "activation_checkpointing": True},
        {"loss_type": list(LOSS_TYPES), "label_smoothing": 0.1},
        {"loss_type": [n for n in LOSS_TYPES if n != "sft"], "label_smoothing": 0.1, "gradient_accumulation_steps": 2},
        {"use_weighting": True, "ld_alpha": 0.5, "max_length": 34, "learning_rate": 1e3},
        {"f_divergence_type": "js_divergence", "pad_to_multiple_of": 8, "train_sampling_strategy": "random"},
    ],
)
def test_one_chunk_gives_stock_dpos_weights_and_logs(settings, tmp_path):
    start, settings = tiny_model("llama_tied"), {"optim": "sgd", "learning_rate": 0.1, **settings}
    stock = make(copy.deepcopy(start), tmp_path, kind=STOCK, parts={"ref_model": copy.deepcopy(start)}, **settings)
    stock.train()
    ours = make(copy.deepcopy(start), tmp_path, chunk_num=1, **settings)
    ours.train()
    wanted, before = weights_of(stock.model), weights_of(start)
    moved = max((wanted[name] - before[name]).abs().max() for name in wanted)
    assert moved > 1e-5
    torch.testing.assert_close(weights_of(ours.model), wanted, rtol=0, atol=moved * 5e-3)
    del stock.state.log_history[0]["rewards/accuracies"]  # the signs of rounding errors
    for mine, theirs in zip(ours.state.log_history[:4], stock.state.log_history, strict=False):
        assert {key: mine[key] for key in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def test_the_sft_term_is_the_same_however_a_step_is_split(tmp_path):
    rows = Dataset.from_list([{"prompt": "Count.", "chosen": " 1" * n, "rejected": "No."} for n in (1, 2, 9, 14)])
    logs = []
    for size in (4, 1):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "max_steps": 1}
        settings = {"parts": {"train_dataset": rows}, "loss_type": ["sigmoid", "sft"], "chunk_num": 1, **sizes}
        (trainer := make(tiny_model(), tmp_path, **settings)).train()
        logs.append([trainer.state.log_history[0][key] for key in ("loss", "grad_norm")])
    assert logs[1] == pytest.approx(logs[0], rel=1e-5)


@pytest.mark.parametrize("mode", ["chunks", "lora", "curlora", "prompt_tuning", "lora_4bit"])
def test_the_first_loss_is_ln_2_and_the_model_then_learns(mode, tmp_path):
    model = tiny_model()
    adapters = {
        "lora": lora(),
        "lora_4bit": lora(),
        "curlora": CURLoRAConfig(r=4, task_type="CAUSAL_LM"),
        "prompt_tuning": PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }
    if mode == "lora_4bit":
        pytest.importorskip("bitsandbytes")
        path = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=64)
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(path, quantization_config=config, device_map="cpu")
    chunks = {"chunk_num": 3} if mode == "chunks" else {}
    parts = {"peft_config": adapters.get(mode), "train_dataset": pairs(2)}
    trainer = make(model, tmp_path / "run", parts=parts, beta=1.0, **chunks)
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=2e-5)
    assert losses(trainer)[-1] < losses(trainer)[0] - 1e-4


@pytest.mark.parametrize("adapter", [lora(init_lora_weights="pissa"), CURLoRAConfig(r=4, task_type="CAUSAL_LM")])
def test_a_trained_adapter_is_its_own_reference_and_is_saved_alone(adapter, tmp_path):
    model = get_peft_model(tiny_model(), adapter)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.3)
    start = copy.deepcopy(model)
    trainer = make(model, tmp_path)
    assert_same_bits(weights_of(model), weights_of(start))
    trainer.train()
    trainer.save_model()
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert list(model.peft_config) == ["default"] and not (tmp_path / "ref").exists()
    unseen = pairs(3, start=50)
    margin = plain_margins(model, start, unseen).mean().item()
    assert trainer.evaluate(unseen)["eval_reward_margin"] == pytest.approx(margin, abs=1e-5) and abs(margin) > 1e-3


def test_no_second_model_is_built_and_changes_in_memory_reach_the_reference(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "model"))
    model.lm_head.weight.data.mul_(9)
    monkeypatch.setattr(PreTrainedModel, "__init__", lambda *_, **__: pytest.fail("a second model"))
    monkeypatch.setattr(type(model), "__deepcopy__", lambda *_: pytest.fail("a second model"), raising=False)
    trainer = make(model, tmp_path / "run", chunk_num=2)
    trainer.train()
    assert trainer.ref_model is None and losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-5)


def test_backward_stays_short_under_checkpointing(tmp_path):
    model, reached, hooks = tiny_model(), [], set()

    def look(layer, inputs, output):
        if torch.is_grad_enabled():
            reached.append((trainer.state.global_step, output.requires_grad))
            hooks.add(len(model.model.embed_tokens._forward_hooks))

    model.model.layers[0].register_forward_hook(look)
    chunks = dict(chunk_num=4, chunk_update_interval=1, chunk_order="ascending", chunk_assist_rank=0)
    trainer = make(model, tmp_path, activation_checkpointing=True, max_steps=8, **chunks)
    trainer.train()
    assert [needed for step, needed in dict(reached).items() if step % 4 in (0, 3)] == [True, False, True, False]
    assert len(hooks) == 1


def test_the_head_gets_no_whole_gradient(tmp_path):
    model, whole = tiny_model(), []
    model.lm_head.weight.register_hook(lambda gradient: whole.append(gradient is not None))
    before = model.lm_head.weight.clone()
    make(model, tmp_path, chunk_num=4, use_weighting=True, optim="sgd", learning_rate=1e4).train()
    assert not any(whole) and not torch.equal(before, model.lm_head.weight)


@pytest.mark.parametrize("start", ["the starting model", "the checkpoint", "a stream", "an adapter"])
def test_a_resumed_run_equals_an_unbroken_one(start, tmp_path):
    def build(model, folder):
        parts = {"eval_dataset": pairs(3, start=50), "peft_config": lora() if start == "an adapter" else None}
        parts["train_dataset"] = pairs(5).to_iterable_dataset() if start == "a stream" else pairs(5)
        settings = dict(chunk_num=2, chunk_update_interval=2, train_sampling_strategy="random")
        return make(model, tmp_path / folder, parts=parts, max_steps=8, save_strategy="steps", save_steps=5, **settings)

    whole = build(tiny_model(), "whole")
    whole.train()
    checkpoint = str(tmp_path / "whole" / "checkpoint-5")
    model = AutoModelForCausalLM.from_pretrained(checkpoint) if start == "the checkpoint" else tiny_model()
    resumed = build(model, "resumed")
    resumed.train(resume_from_checkpoint=checkpoint)
    assert_same_bits(weights_of(resumed.model), weights_of(whole.model))
    assert resumed.evaluate()["eval_loss"] == whole.evaluate()["eval_loss"]


def test_half_trained_weights_never_become_the_reference(tmp_path):
    first = make(tiny_model(), tmp_path, chunk_num=2, save_strategy="steps", save_steps=2)
    first.train()
    with pytest.raises(InputError, match="trained since"):
        first.evaluate(pairs(2, start=50))
    assert first.evaluate({"seen": pairs(2)})["eval_seen_reward_accuracy"] == 1
    checkpoint = tmp_path / "checkpoint-2"
    more = {"train_dataset": pairs(13)}
    second = make(AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path, parts=more, chunk_num=2)
    with pytest.raises(InputError, match="trained since"):
        second.train(resume_from_checkpoint=str(checkpoint))
    make(tiny_model(), tmp_path / "more", parts=more, chunk_num=2).train(resume_from_checkpoint=str(checkpoint))
    (checkpoint / "reference.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"reference\.npz"):
        make(tiny_model(), tmp_path, chunk_num=2).train(resume_from_checkpoint=str(checkpoint))


def test_the_cache_is_keyed_by_weights_settings_and_tokens(tmp_path, scored):
    def newly_scored(model=None, **settings):
        scored.clear()
        make(model or tiny_model(), tmp_path, **settings)
        return len(scored)

    nudged = tiny_model()
    nudged.model.norm.weight.data[3] += 1e-3
    assert [newly_scored(), newly_scored(beta=0.5, ld_alpha=0.3, per_device_train_batch_size=3)] == [12, 0]
    assert [newly_scored(nudged), newly_scored(tiny_model(rms_norm_eps=0.1))] == [12, 12]
    assert newly_scored(parts={"train_dataset": pairs(14)}) == 2
    assert newly_scored(max_length=30) == 12
    for path in (tmp_path / ".reference").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert newly_scored() == 12


def test_a_short_run_scores_only_the_pairs_that_it_meets(tmp_path, scored):
    settings = dict(parts={"train_dataset": pairs(260)}, train_sampling_strategy="random", chunk_num=2)
    make(tiny_model(), tmp_path, gradient_accumulation_steps=2, **settings).train()
    assert len(scored) == 4 * 2 * 2
    make(tiny_model(), tmp_path, precompute_ref_log_probs=True, precompute_ref_batch_size=128, **settings)
    assert len(scored) == 260


def test_an_explicit_reference_is_used_and_rewards_are_means_over_pairs(tmp_path):
    model, reference, rows = tiny_model(), tiny_model(seed=1), pairs(5, start=7)
    margins = plain_margins(model, reference, rows)
    parts = {"ref_model": reference, "eval_dataset": rows}
    metrics = make(model, tmp_path, parts=parts, per_device_eval_batch_size=4).evaluate()
    assert metrics["eval_reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert metrics["eval_reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())
    assert metrics["eval_loss"] == pytest.approx(-torch.nn.functional.logsigmoid(margins).mean().item(), abs=1e-5)


@pytest.mark.parametrize("prompt", ["Say: ", "Say:\n"])
def test_no_answer_token_is_lost_after_white_space(prompt, tmp_path):
    tokenizer, row = merging_tokenizer(), {"prompt": prompt, "chosen": "a b", "rejected": "\nc"}
    parts = {"train_dataset": Dataset.from_list([row]), "processing_class": tokenizer}
    batch = next(iter(make(tiny_model(vocab_size=len(tokenizer)), tmp_path, parts=parts).get_train_dataloader()))
    for ids, scored, side in zip(batch["input_ids"], batch["completion_mask"], ("chosen", "rejected"), strict=True):
        assert tokenizer.decode(ids[:4]) == "Say:"
        assert tokenizer.decode(ids[scored.bool()]) == f"{prompt[-1]}{row[side]}</s>"


def test_pairs_with_nothing_to_prefer_are_dropped_and_counted(tmp_path):
    rows = [("p", "a", "b"), ("p", "same", "same"), ("p", "long tail a", "long tail b"), ("p" * 9, "a", "b")]
    data = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows])
    with pytest.warns(UserWarning) as caught:
        assert len(make(tiny_model(), tmp_path, parts={"train_dataset": data}, max_length=8).train_dataset) == 1
    told = " ".join(str(warning.message) for warning in caught)
    reasons = ("equal answers;", "equal answers within max_length", "no answer token within max_length")
    assert all(f"1 pair dropped: {reason}" in told for reason in reasons)
    with pytest.raises(InputError, match="No pair of the train data is left at max_length 8"):
        make(tiny_model(), tmp_path, parts={"train_dataset": data.select([1, 2])}, max_length=8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"sync_ref_model": True}, "live second copy"), ({"loss_type": "sigmod"}, "sigmoid"), ({"beta": 0}, "beta is 0")],
)
def test_settings_that_cannot_work_are_refused_before_any_pass(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ChunkDPOConfig(str(tmp_path), use_cpu=True, **settings)


def test_a_reference_that_is_not_finite_stops_the_run_and_is_not_cached(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(RunError, match="cannot be DPO's reference"):
        make(model, tmp_path)
    assert not (tmp_path / ".reference").exists()


def test_without_chunk_tuning_it_is_trls_trainer_and_says_what_that_costs(tmp_path):
    path, settings = save_tiny(tmp_path / "model"), dict(sync_ref_model=True, ref_model_sync_steps=2)
    stock = make(path, tmp_path / "stock", kind=STOCK, **settings)
    stock.train()
    with pytest.warns(UserWarning, match="second copy of the model"):
        ours = make(path, tmp_path / "ours", chunk_tuning=False, **settings)
    ours.train()
    assert_same_bits(weights_of(ours.model), weights_of(stock.model))


def test_the_default_rate_is_a_tenth_of_sfts(tmp_path):
    args = ChunkSFTConfig(str(tmp_path), **QUIET | {"learning_rate": None, "chunk_num": 2}, chunk_assist_rank=16)
    full_batch = Dataset.from_dict({"text": ["a" * 300]})
    ChunkSFTTrainer(tiny_model(), args, train_dataset=full_batch, processing_class=TOKENIZER)
    rate = make(tiny_model(), tmp_path, learning_rate=None, chunk_num=2).args.learning_rate
    assert rate == pytest.approx(args.learning_rate / 10)

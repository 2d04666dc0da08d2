import json
import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, IA3Config, LoHaConfig, LoraConfig, PromptTuningConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from chunk_trl import CURLoRAConfig, check_model, merge_adapter
from chunk_trl.artifacts.merge import merge_adapter as merge
from chunk_trl.errors import InputError, RunError
from chunk_trl.model_folder import atomic, shards
from tests.artifacts.runs import (
    IDS,
    adapter_run,
    chat_tokenizer,
    contents,
    edit_json,
    edit_tensors,
    load_whole,
    logits,
    save_base,
)
from tests.tiny import FAMILIES


def lora(**options):
    return LoraConfig(
        **{"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM", **options}
    )


def merged_like_live(run, tmp_path, *, streamed=True, loader=AutoModelForCausalLM, ids=IDS, atol=2e-6):
    result = merge_adapter(run.folder, tmp_path / "out")
    assert ("in memory" not in str(result)) == streamed
    model = load_whole(result.folder, loader)
    torch.testing.assert_close(logits(model, ids), logits(run.model, ids), atol=atol, rtol=1e-5)
    return model


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_ELEMENTS", 100)


@pytest.mark.parametrize("family", FAMILIES)
def test_merged_curlora_gives_the_live_logits(tmp_path, family):
    run = adapter_run(
        tmp_path, base=save_base(tmp_path / "base", family), config=CURLoRAConfig(r=2, task_type="CAUSAL_LM")
    )
    model = merged_like_live(run, tmp_path)
    assert (logits(model) - logits(load_whole(run.base))).abs().max() > 1e-4
    assert shards.read_checkpoint(tmp_path / "out").keys() == shards.read_checkpoint(tmp_path / "base").keys()


def test_known_factors_give_the_known_sum(tmp_path):
    run = adapter_run(tmp_path, lora(), fingerprint=False)
    edit_tensors(run.folder / "adapter_model.safetensors", lambda tensors: [t.fill_(0.5) for t in tensors.values()])
    merge_adapter(run.folder, tmp_path / "out")
    before, after = load_file(f"{run.base}/model.safetensors"), load_file(tmp_path / "out/model.safetensors")
    for key, weight in before.items():
        assert torch.equal(after[key], weight + 1.5 if "q_proj" in key or "down_proj" in key else weight)


@pytest.mark.parametrize(
    "options",
    [
        dict(use_rslora=True),
        dict(rank_pattern={"q_proj": 3}, alpha_pattern={"layers.1.mlp.down_proj": 20}),
        dict(bias="all"),
        dict(bias="lora_only"),
        dict(modules_to_save=["norm", "up_proj"]),
        dict(task_type=None),
    ],
    ids=str,
)
def test_lora_options_are_streamed(tmp_path, options):
    base = save_base(tmp_path / "base", attention_bias=True, layers=2)
    merged_like_live(adapter_run(tmp_path, lora(**options), base=base), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["q_proj"], target_parameters=["experts.down_proj"]),
        dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"], use_rslora=True),
        dict(target_modules="all-linear"),
    ],
    ids=str,
)
def test_lora_on_fused_experts_is_streamed(tmp_path, options):
    run = adapter_run(tmp_path, lora(**options), base=save_base(tmp_path / "base", "mixtral"))
    merged_like_live(run, tmp_path)
    assert check_model(tmp_path / "out", max_new_tokens=1).passed


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", lora(use_dora=True)),
        ("llama", lora(init_lora_weights="pissa")),
        ("llama_tied", lora(use_dora=True, target_modules=["q_proj", "lm_head"])),
        ("llama_tied", IA3Config(task_type="CAUSAL_LM")),
        ("llama", LoHaConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")),
        ("mixtral", LoHaConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")),
    ],
)
def test_other_adapters_go_through_peft(tmp_path, family, config):
    run = adapter_run(tmp_path, config, base=save_base(tmp_path / "base", family))
    model = merged_like_live(run, tmp_path, streamed=False)
    assert model.config.tie_word_embeddings == isinstance(config, IA3Config)
    assert check_model(tmp_path / "out", max_new_tokens=1).passed


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        (dict(), True),
        (dict(trainable_token_indices=[259, 260]), True),
        (dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
        (dict(modules_to_save=["lm_head"]), False),
        (dict(modules_to_save=["embed_tokens"]), False),
        (dict(modules_to_save=["embed_tokens", "lm_head"]), False),
        (dict(target_modules=["embed_tokens"]), False),
        (dict(target_modules=["lm_head"]), False),
    ],
    ids=str,
)
def test_added_tokens_and_tied_embeddings_come_out_as_they_trained(tmp_path, family, options, stays_tied):
    base = save_base(tmp_path / "base", family)
    # With one end targeted, PEFT does not save the other's new rows: only rows that started at the mean come back.
    at_mean = "target_modules" in options and family == "llama"
    run = adapter_run(tmp_path, lora(**options), base=base, added=["<a>", "<b>"], pad_to=8, mean_resizing=at_mean)
    model = merged_like_live(run, tmp_path, ids=torch.tensor([[5, 259, 77, 260, 9]]), atol=2e-4 if at_mean else 2e-6)
    assert model.config.vocab_size == 264
    assert model.config.tie_word_embeddings == (stays_tied and family == "llama_tied")
    assert ("lm_head.weight" in shards.read_checkpoint(tmp_path / "out")) != model.config.tie_word_embeddings
    assert AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids("<b>") == 260
    result = check_model(tmp_path / "out", max_new_tokens=1)
    assert result.passed, str(result)


def test_trls_way_of_adding_tokens_merges_or_is_refused_before_training(tmp_path):
    options = dict(trainable_token_indices={"embed_tokens": [259]}, modules_to_save=["lm_head"])
    merged_like_live(adapter_run(tmp_path, lora(**options), added=["<a>"]), tmp_path, ids=torch.tensor([[5, 259, 7]]))
    with pytest.raises(InputError, match="PEFT cannot run this adapter"):
        adapter_run(tmp_path, lora(**options), base=save_base(tmp_path / "tied", "llama_tied"), added=["<a>"])


def test_added_tokens_survive_a_merge_through_peft(tmp_path):
    base = save_base(tmp_path / "base", "llama_tied")
    run = adapter_run(tmp_path, lora(use_dora=True), base=base, added=["<a>"], pad_to=8)
    merged_like_live(run, tmp_path, streamed=False, ids=torch.tensor([[5, 259, 77]]))


@pytest.mark.parametrize("fingerprint", [True, False])
@pytest.mark.parametrize(
    ("task", "loader"),
    [
        ("SEQ_CLS", transformers.AutoModelForSequenceClassification),
        ("TOKEN_CLS", transformers.AutoModelForTokenClassification),
    ],
)
def test_a_task_head_replaces_the_language_head(tmp_path, task, loader, fingerprint):
    labels = dict(id2label={0: "no", 1: "maybe", 2: "yes"})
    run = adapter_run(tmp_path, lora(task_type=task), loader=loader, load=labels, fingerprint=fingerprint)
    model = merged_like_live(run, tmp_path, loader=loader)
    assert model.config.id2label[2] == ("yes" if fingerprint else "LABEL_2")
    assert check_model(tmp_path / "out").passed


def test_an_encoder_decoder_keeps_its_shared_embedding(tmp_path):
    sizes = dict(vocab_size=259, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    chat_tokenizer().save_pretrained(tmp_path / "base")
    adapter = lora(target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    run = adapter_run(
        tmp_path, adapter, base=str(tmp_path / "base"), loader=transformers.AutoModelForSeq2SeqLM, size=0.1
    )
    result = check_model(run.folder, max_new_tokens=2)
    assert {finding.status for finding in result.findings} == {"pass"}, str(result)


def test_a_checkpoint_without_the_prefix_is_merged(tmp_path):
    base = save_base(tmp_path / "base", "gpt2")

    def as_first_published(tensors):
        tensors.update({key.removeprefix("transformer."): tensors.pop(key) for key in list(tensors)})
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)

    edit_tensors(tmp_path / "base/model.safetensors", as_first_published)
    merged_like_live(
        adapter_run(tmp_path, lora(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True), base=base), tmp_path
    )


def test_a_pickled_base_is_merged_into_safetensors(tmp_path):
    base = save_base(tmp_path / "base")
    torch.save(load_file(f"{base}/model.safetensors"), f"{base}/pytorch_model.bin")
    (tmp_path / "base/model.safetensors").unlink()
    merged_like_live(adapter_run(tmp_path, base=base), tmp_path, streamed=False)


def test_shards_in_give_shards_out(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    merged_like_live(adapter_run(tmp_path, base=save_base(tmp_path / "base", shard="10KB")), tmp_path)
    assert len(shards.weight_files(tmp_path / "out")) > 2


@pytest.mark.parametrize(
    ("trained_in", "fingerprint", "expected"),
    [("float32", True, "float32"), ("bfloat16", True, "bfloat16"), ("float32", False, "bfloat16")],
)
def test_the_default_dtype_is_that_of_training_or_else_the_bases(tmp_path, trained_in, fingerprint, expected):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    run = adapter_run(tmp_path, base=base, load={"dtype": trained_in}, fingerprint=fingerprint)
    assert merge_adapter(run.folder, tmp_path / "out").dtype == expected
    assert load_whole(tmp_path / "out").dtype == getattr(torch, expected)


@pytest.mark.parametrize(("size", "warned"), [(1e-5, True), (0.1, False)])
def test_the_share_rounded_away_is_measured_and_much_is_warned_of(tmp_path, size, warned):
    run = adapter_run(tmp_path, lora(), base=save_base(tmp_path / "base", dtype=torch.bfloat16), size=size)
    result = merge_adapter(run.folder, tmp_path / "rounded", dtype="bf16")
    assert merge_adapter(run.folder, tmp_path / "exact", dtype=torch.float32).rounded_away == 0
    base, exact, rounded = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "exact", "rounded"))
    assert all(torch.equal(rounded[key], exact[key].bfloat16()) for key in exact)
    error, update = (sum((exact[key] - other[key]).square().sum() for key in exact) for other in (rounded, base))
    assert result.rounded_away == pytest.approx((error / update).sqrt().item(), rel=1e-2)
    assert any("--dtype float32" in warning for warning in result.warnings) == warned


@pytest.mark.parametrize("config", [lora(), lora(use_dora=True)], ids=["streamed", "in memory"])
@pytest.mark.parametrize(("size", "written"), [(1e-5, torch.float32), (0.1, torch.bfloat16)])
def test_by_default_the_merge_has_a_type_that_keeps_the_update(tmp_path, config, size, written):
    run = adapter_run(tmp_path, config, base=save_base(tmp_path / "base", dtype=torch.bfloat16), size=size)
    result = merge_adapter(run.folder, tmp_path / "out")
    assert result.rounded_away < 0.25 and not result.warnings and load_whole(tmp_path / "out").dtype == written
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {written}


def test_an_overflow_of_float16_is_refused(tmp_path):
    run = adapter_run(tmp_path, lora(), size=1e3, fingerprint=False)
    with pytest.raises(InputError, match="too large for float16"):
        merge_adapter(run.folder, tmp_path / "out", dtype="float16")


def four_bit():
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return {"quantization_config": config, "device_map": "cpu"}


def test_a_base_stored_in_4_bits_is_dequantized(tmp_path):
    original = save_base(tmp_path / "float", hidden_size=64, intermediate_size=64)
    AutoModelForCausalLM.from_pretrained(original, **four_bit()).save_pretrained(tmp_path / "base")
    chat_tokenizer().save_pretrained(tmp_path / "base")
    run = adapter_run(tmp_path, base=str(tmp_path / "base"), load={"device_map": "cpu"})
    assert "dequantized" in str(merge_adapter(run.folder, tmp_path / "out"))
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    torch.testing.assert_close(logits(load_whole(tmp_path / "out")), logits(run.model.train()), atol=1e-4, rtol=0)
    assert check_model(tmp_path / "out", max_new_tokens=1).passed


@pytest.mark.parametrize("config", [lora(), lora(use_dora=True)], ids=["streamed", "in memory"])
@pytest.mark.parametrize("other", [dict(seed=5), dict(hidden_size=32), dict(layers=1), dict(family="gpt2")], ids=str)
def test_a_wrong_base_is_refused_by_name(tmp_path, config, other):
    run = adapter_run(tmp_path, config, base=save_base(tmp_path / "base", layers=2))
    wrong = save_base(tmp_path / "wrong", **{"layers": 2, **other})
    with pytest.raises(InputError, match=f"{wrong} is not the model.*trained on {run.base}"):
        merge_adapter(run.folder, tmp_path / "out", base=wrong)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "run", "wrong"]


def test_a_moved_base_is_known_again_in_another_dtype_and_sharding(tmp_path):
    run = adapter_run(tmp_path, load={"dtype": "bfloat16"})
    shutil.rmtree(run.base)
    with pytest.raises(InputError, match="--base"):
        merge_adapter(run.folder, tmp_path / "out")
    moved = save_base(tmp_path / "moved", dtype=torch.bfloat16, shard="10KB")
    assert merge_adapter(run.folder, tmp_path / "out", base=moved).base == moved


def test_the_revision_of_training_is_used_after_the_base_has_moved_on(tmp_path, hub):
    repo = hub.add_repo("maker/base", save_base(tmp_path / "first", shard="20KB"))
    run, first = adapter_run(tmp_path, base="maker/base"), repo.branches["main"]
    second = repo.commit(contents(save_base(tmp_path / "second", seed=9)))
    with pytest.raises(InputError, match=f"maker/base at revision {second[:12]} is not.*at revision {first}"):
        merge_adapter(run.folder, tmp_path / "out", revision="main")
    with pytest.raises(InputError, match="maker/base at revision absent cannot be loaded: it has no such revision"):
        merge_adapter(run.folder, tmp_path / "out", revision="absent")
    merged_like_live(run, tmp_path)
    (run.folder / "fingerprint.json").unlink()
    edit_json(run.folder / "adapter_config.json", revision=first)
    with pytest.raises(InputError, match="the revision is another"):
        merge_adapter(run.folder, tmp_path / "again", revision="main")


def test_a_cached_base_is_enough_when_the_hub_no_longer_has_it(tmp_path, hub):
    hub.add_repo("maker/base", save_base(tmp_path / "first"))
    run = adapter_run(tmp_path, base="maker/base")
    del hub.repos["maker/base"]
    hub.requests.clear()
    merged_like_live(run, tmp_path)
    assert len(hub.requests) == 1


def test_companions_travel_and_the_inputs_stay_as_they_were(run, tmp_path):
    edit_json(run.folder / "generation_config.json", eos_token_id=[2, 7])
    (run.folder / "chat_template.jinja").write_text("{{ messages }}")
    before = contents(run.folder), contents(run.base)
    merge_adapter(run.folder, tmp_path / "out")
    assert (contents(run.folder), contents(run.base)) == before
    for name in ("generation_config.json", "chat_template.jinja", "tokenizer.json", "fingerprint.json"):
        assert (tmp_path / "out" / name).read_bytes() == before[0][name]
    assert not list((tmp_path / "out").glob("adapter*"))


def test_another_tools_adapter_gets_the_stop_token_of_its_template(tmp_path):
    run = adapter_run(tmp_path, lora(), added=["<end>"], fingerprint=False)
    template = run.folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("</s>", "<end>"))
    assert "also stops on '<end>'" in str(merge_adapter(run.folder, tmp_path / "out"))
    assert load_whole(tmp_path / "out").generation_config.eos_token_id == [259, 2]


def test_an_adapter_without_a_tokenizer_gets_the_bases(run, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (run.folder / name).unlink()
    assert check_model(run.folder, max_new_tokens=1).passed


def test_a_failure_midway_leaves_nothing(run, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(merge, "copy_companions", full_disk)
    with pytest.raises(RunError, match="No space left"):
        merge_adapter(run.folder, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "run"]


def test_what_a_killed_merge_left_is_cleared_by_the_next(run, tmp_path):
    left = tmp_path / f"{atomic._MARK}-{atomic.socket.gethostname()}-{2**22 + 1}-abc"
    left.mkdir()
    merge_adapter(run.folder, tmp_path / "out")
    assert not left.exists()


def test_as_lora_gives_an_adapter_that_stock_peft_loads_exactly(run, tmp_path):
    merge_adapter(run.folder, tmp_path / "lora", as_lora=True)
    assert json.loads((tmp_path / "lora/adapter_config.json").read_text())["peft_type"] == "LORA"
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora")), logits(run.model))
    assert check_model(tmp_path / "lora", max_new_tokens=1).passed


def _cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (lambda run: _cut_short(run / "adapter_model.safetensors"), "adapter_model.safetensors cannot be read"),
        (lambda run: _cut_short(run / "adapter_config.json"), "adapter_config.json cannot be read as JSON"),
        (lambda run: _cut_short(run.parent / "base/model.safetensors"), "cut short"),
        (lambda run: edit_json(run / "adapter_config.json", peft_type="NOVEL"), "not a NOVEL config"),
        (lambda run: edit_json(run / "adapter_config.json", base_model_name_or_path=None), "names no base"),
        (lambda run: edit_json(run / "fingerprint.json", format_version=99), "format version 99"),
        (lambda run: edit_tensors(run / "adapter_model.safetensors", lambda t: t[min(t)].fill_(torch.nan)), "diverged"),
        (lambda run: shutil.copytree(run, run.parent / "out"), "not an empty folder"),
        (lambda run: shutil.rmtree(run), "is not a folder"),
    ],
)
def test_bad_input_is_named(run, tmp_path, damage, message):
    damage(run.folder)
    with pytest.raises(InputError, match=message):
        merge_adapter(run.folder, tmp_path / "out")


def test_what_cannot_be_merged_is_said_to_be_so(tmp_path):
    run = adapter_run(tmp_path, PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), fingerprint=False)
    for folder, options, message in [
        (run.folder, {}, "cannot be merged"),
        (run.folder, {"as_lora": True}, "takes a CURLoRA adapter"),
        (run.folder, {"dtype": "int4"}, "always gives float weights"),
        (run.base, {}, "nothing to merge"),
        (tmp_path, {}, "These folders in it do: base, run"),
    ]:
        with pytest.raises(InputError, match=message):
            merge_adapter(folder, tmp_path / "out", **options)

"""The check fails a model that will not work as it trained, wherever the fault lies, and passes one that will."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from chunk_trl import CURLoRAConfig, check_model, merge_adapter
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from tests.artifacts.runs import adapter_run, chat_tokenizer, edit_json, edit_tensors, finish, load_whole, save_base

EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w2.weight"
UNPROBED = 200


def failures(folder):
    return {row.name: f"{row.detail}. {row.cause}" for row in check_model(folder, max_new_tokens=1).failures}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A fully tuned mixture with a sliding window. No token is ever sent to its experts 0 and 1."""
    folder = tmp_path_factory.mktemp("tuned")
    base = save_base(folder / "base", "mixtral", num_local_experts=4, sliding_window=256)
    model = load_whole(base)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        model.model.layers[0].mlp.gate.weight[:2, 0] = -9
    finish(model, chat_tokenizer(), folder / "run", 0.005)
    assert not any(UNPROBED in probe for probe in read_fingerprint(folder / "run")["probes"])
    return folder / "run"


@pytest.fixture
def folder(tuned, tmp_path):
    return Path(shutil.copytree(tuned, tmp_path / "run"))


def as_released(folder):
    """Cut the fingerprint down to what its first version holds."""
    record = json.loads((folder / "fingerprint.json").read_text())
    for part in ("texts", "encoded"):
        record["tokenizer"][part].pop()
    newer = ("configs", "summaries", "checksums", "frozen_head", "layout")
    record = {name: value for name, value in record.items() if name not in newer}
    (folder / "fingerprint.json").write_text(json.dumps(record | {"format_version": 1}))


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(
    ("file", "change", "row", "said"),
    [
        ("tokenizer_config", {"split_special_tokens": True}, "tokenizer", "split_special_tokens"),
        ("generation_config", {"do_sample": True, "temperature": 0.0}, "generation", "temperature"),
        ("generation_config", {"eos_token_id": [2, 67]}, "stop token", "the ordinary text 'a'"),
        ("generation_config", {"suppress_tokens": [2]}, "stop token", "remove suppress_tokens"),
        ("generation_config", {"sequence_bias": [[[2], -100.0]]}, "stop token", "remove sequence_bias"),
        ("generation_config", {"min_new_tokens": 500}, "stop token", "remove min_new_tokens"),
    ],
)
def test_a_setting_that_spoils_answers_is_named(folder, file, change, row, said, released):
    if released:
        as_released(folder)
    edit_json(folder / f"{file}.json", **change)
    assert said in failures(folder)[row]


def test_a_config_that_is_not_trainings_is_named_though_no_probe_is_long_enough_to_show_it(folder):
    edit_json(folder / "config.json", sliding_window=128)
    assert list(failures(folder)) == ["config"] and "sliding_window is 128, and was 256" in failures(folder)["config"]


@pytest.mark.parametrize(
    "change",
    [
        {"num_beams": 4, "num_return_sequences": 2, "early_stopping": True, "length_penalty": 2.0},
        {"num_beams": 2, "return_dict_in_generate": True},
        {"do_sample": True, "temperature": 0.7, "min_new_tokens": 1},
    ],
)
def test_another_way_to_decode_is_no_failure(folder, change):
    edit_json(folder / "generation_config.json", **change)
    assert not failures(folder)


@pytest.mark.parametrize("released", [False, True])
def test_a_template_may_differ_by_a_last_newline_that_does_not_render(folder, released):
    if released:
        as_released(folder)
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template + "\n")
    assert not failures(folder)
    (folder / "chat_template.jinja").write_text(template + "\n\n\n")
    assert list(failures(folder)) == ["template"]


def _swap_experts(tensors):
    first, second = EXPERT.format(0), EXPERT.format(1)
    tensors[first], tensors[second] = tensors[second], tensors[first]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda tensors: None, None),
        (
            lambda tensors: tensors["model.embed_tokens.weight"][UNPROBED].zero_(),
            "embed_tokens.weight has 1 zeroed row",
        ),
        (lambda tensors: tensors[EXPERT.format(0)].zero_(), "down_proj has 16 zeroed rows"),
        (_swap_experts, "down_proj has other values"),
    ],
)
def test_damage_that_no_probe_reaches_is_told_from_a_change_of_dtype(folder, dtype, damage, said):
    edit_tensors(folder / "model.safetensors", damage)
    edit_tensors(folder / "model.safetensors", lambda found: found.update({k: t.to(dtype) for k, t in found.items()}))
    edit_json(folder / "config.json", dtype=str(dtype).removeprefix("torch."))
    assert said in failures(folder)["fingerprint"] if said else not failures(folder)


def test_one_changed_value_is_found_in_a_tuned_model(folder):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[EXPERT.format(0)][0, :1].mul_(1.001))
    assert f"{EXPERT.format(0)} is not as it was saved" in failures(folder)["fingerprint"]


def test_a_zeroed_embedding_row_is_found_in_a_merge(run, tmp_path):
    merged = merge_adapter(run.folder, tmp_path / "merged").folder
    edit_tensors(merged / "model.safetensors", lambda tensors: tensors["model.embed_tokens.weight"][UNPROBED].zero_())
    assert "1 zeroed row" in failures(merged)["fingerprint"]


@pytest.mark.parametrize("trains_the_row", [False, True])
@pytest.mark.parametrize("kind", ["zero", "like the reserved rows"])
def test_an_adapter_fails_if_its_stop_token_was_never_trained(tmp_path, kind, trains_the_row):
    def untrain(tensors):
        head = tensors["lm_head.weight"]
        head[[2, 250, 251]] = 0 if kind == "zero" else head[250] * torch.tensor([[1.003], [1], [0.999]])

    base = save_base(tmp_path / "base")
    edit_tensors(Path(base, "model.safetensors"), untrain)
    config = LoraConfig(task_type="CAUSAL_LM", trainable_token_indices={"lm_head": [2]} if trains_the_row else None)
    found = failures(adapter_run(tmp_path, config, base=base).folder)
    assert not found if trains_the_row else "the model cannot stop" in found["stop token"]


def good_merge(folder, seed):
    """Dense and MoE bases in turn, with weights large enough for an expert to matter."""
    family = ("mixtral", "llama", "mixtral", "qwen3", "mixtral")[seed % 5]
    experts = {"num_local_experts": 8} if family == "mixtral" else {}
    dtype = (torch.float32, torch.bfloat16)[seed % 2]
    base = save_base(folder / "base", family, dtype, seed, layers=2, initializer_range=0.3, **experts)
    run = adapter_run(folder, CURLoRAConfig(r=4, task_type="CAUSAL_LM"), base=base, size=(0.02, 0.002)[seed // 2 % 2])
    return merge_adapter(run.folder, folder / "merged", dtype="bfloat16").folder


@pytest.mark.slow
def test_fifty_good_merges_in_bf16_pass_whatever_their_routers_near_ties(tmp_path):
    assert {seed: found for seed in range(50) if (found := failures(good_merge(tmp_path / str(seed), seed)))} == {}


def test_leaving_out_rerouted_positions_does_not_let_a_mixtures_base_pass(tmp_path):
    merged = good_merge(tmp_path, 5)
    shutil.copy(tmp_path / "base/model.safetensors", merged)
    assert "the adapter was not applied" in failures(merged)["update"]

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from chunk_trl import CURLoRAConfig, check_model, merge_adapter
from chunk_trl.artifacts.check.answers import loops
from chunk_trl.artifacts.fingerprint.record import read_fingerprint, record_fingerprint, take_baseline
from chunk_trl.commands.check import main as check_command
from chunk_trl.errors import InputError
from chunk_trl.model_folder import shards
from tests.artifacts.runs import (
    adapter_run,
    chat_tokenizer,
    edit_json,
    edit_tensors,
    finish,
    full_run,
    nudge,
    save_base,
)
from tests.tiny import tiny_model


def statuses(result):
    return {finding.name: finding.status for finding in result.findings}


def causes(folder):
    result = check_model(folder, max_new_tokens=1)
    assert not result.passed
    return {finding.name: finding.cause for finding in result.failures}


@pytest.fixture
def merged(run, tmp_path):
    return merge_adapter(run.folder, tmp_path / "merged").folder


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def typed_run(request, tmp_path):
    return adapter_run(tmp_path, base=save_base(tmp_path / "base", dtype=request.param))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_good_merge_passes_every_check(typed_run, tmp_path, dtype):
    result = check_model(merge_adapter(typed_run.folder, tmp_path / "merged", dtype=dtype).folder, max_new_tokens=2)
    assert set(statuses(result).values()) == {"pass"}, str(result)
    assert json.loads((tmp_path / "merged/check.json").read_text()) == result.to_json()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama_tied", "gemma2", "gpt2", "mixtral"])
def test_a_fully_tuned_model_passes_and_its_base_does_not(tmp_path, family, dtype):
    run = full_run(tmp_path, family, dtype)
    result = check_model(run.folder, max_new_tokens=2)
    assert result.passed and "skip" not in statuses(result).values(), str(result)
    shutil.copy(f"{run.base}/model.safetensors", run.folder)
    assert "saved before training" in causes(run.folder)["update"]


def test_an_adapter_that_was_not_applied_is_caught(typed_run, tmp_path):
    merged = merge_adapter(typed_run.folder, tmp_path / "merged").folder
    shutil.copy(f"{typed_run.base}/model.safetensors", merged)
    assert "the adapter was not applied" in causes(merged)["update"]


def test_an_adapter_applied_twice_is_caught(typed_run, tmp_path):
    once = merge_adapter(typed_run.folder, tmp_path / "once").folder
    with pytest.raises(InputError, match="is not the model that this adapter was trained on"):
        merge_adapter(typed_run.folder, tmp_path / "twice", base=once)
    (typed_run.folder / "fingerprint.json").unlink()
    twice = merge_adapter(typed_run.folder, tmp_path / "twice", base=once).folder
    shutil.copy(once / "fingerprint.json", twice)
    assert "applied twice" in causes(twice)["update"]


def test_an_adapter_with_other_c_and_r_is_caught(typed_run, tmp_path):
    other = adapter_run(tmp_path / "other", CURLoRAConfig(r=4, seed=7, task_type="CAUSAL_LM"), base=typed_run.base)
    drawn = {key: t for key, t in load_file(other.folder / "adapter_model.safetensors").items() if "_U" not in key}
    edit_tensors(typed_run.folder / "adapter_model.safetensors", lambda tensors: tensors.update(drawn))
    assert "other C and R" in " ".join(causes(typed_run.folder).values())


def test_an_update_that_the_dtype_rounded_away_is_caught(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    run = adapter_run(tmp_path, base=base, size=2e-5)
    assert "--dtype float32" in causes(merge_adapter(run.folder, tmp_path / "lost", dtype="bfloat16").folder)["update"]
    assert check_model(run.folder, max_new_tokens=1).passed


def test_another_tools_adapter_that_changes_nothing_is_caught(tmp_path):
    assert "saved before training" in causes(adapter_run(tmp_path, size=0, fingerprint=False).folder)["update"]


def test_a_run_that_changed_nothing_is_caught(tmp_path):
    assert "Training changed nothing" in causes(full_run(tmp_path, size=0).folder)["update"]


def test_a_missing_or_short_shard_is_caught(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    merged = merge_adapter(run.folder, tmp_path / "merged").folder
    shard = merged / shards.weight_files(merged)[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "cut short" in check_model(merged).failures[0].detail
    shard.unlink()
    assert check_model(merged).failures[0].detail == f"missing shard: {shard.name}"


def test_a_wrong_tokenizer_of_the_same_size_is_caught(merged):
    content = json.loads((merged / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]
    (merged / "tokenizer.json").write_text(json.dumps(content))
    assert causes(merged).keys() == {"tokenizer"}


@pytest.mark.parametrize("head_is_dropped", [True, False])
def test_untied_weights_saved_as_tied_are_caught(merged, head_is_dropped):
    edit_json(merged / "config.json", tie_word_embeddings=True)
    if head_is_dropped:
        edit_tensors(merged / "model.safetensors", lambda tensors: tensors.pop("lm_head.weight"))
    assert "Untied weights were saved as tied" in causes(merged)["tying"]


def _weights(change):
    return lambda folder: edit_tensors(folder / "model.safetensors", change)


def _template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


@pytest.mark.parametrize(
    ("damage", "name", "cause"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "template", "It was lost"),
        (_template("{{ messages }}"), "template", "replaced it"),
        (_template("{% for"), "template", "broken"),
        (_template("the same for everyone"), "template", "broken"),
        (lambda folder: edit_json(folder / "generation_config.json", eos_token_id=5), "stop token", "add 2 to"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer", "was not saved"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "files", "left from an adapter"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{}"), "files", "wins over the shards"),
        (lambda folder: (folder / "model.safetensors").unlink(), "files", "did not finish"),
        (lambda folder: edit_json(folder / "config.json", vocab_size=300), "keys", "resized"),
        (lambda folder: edit_json(folder / "config.json", model_type="novel"), "keys", "code that transformers lacks"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.01), "fingerprint", "another"),
        (_weights(lambda t: t.pop("model.norm.weight")), "keys", "was not saved"),
        (_weights(lambda t: t.update({"model.lora_A.weight": torch.ones(1)})), "keys", "not merged"),
        (_weights(lambda t: t["model.norm.weight"][:1].fill_(torch.inf)), "finite", "diverged"),
    ],
)
def test_each_fault_is_caught_with_its_cause(merged, damage, name, cause):
    damage(merged)
    assert cause in causes(merged)[name]


def test_another_tools_folder_passes_and_says_what_could_not_be_checked(tmp_path):
    folder = save_base(tmp_path / "other")
    result = check_model(folder, max_new_tokens=1)
    assert result.passed and "Could not check: fingerprint, update." in str(result)
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    assert "without resizing" in causes(folder)["tokenizer"]


def test_a_generating_model_needs_no_row_for_a_last_mask_token(tmp_path):
    folder, tokenizer = save_base(tmp_path / "other"), chat_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.save_pretrained(folder)
    assert check_model(folder, max_new_tokens=1).passed


def test_the_users_prompts_are_answered_as_plain_generate_answers_them(merged):
    prompts, tokenizer = ["Hi", "A much longer prompt \x1b[2J"], chat_tokenizer()
    result = check_model(merged, prompts=prompts, system="Be brief.", max_new_tokens=5)
    for prompt, sample in zip(prompts, result.samples, strict=True):
        ids = tokenizer(f"system: Be brief.</s>\nuser: {prompt}</s>\nassistant: ", return_tensors="pt").input_ids
        answer = AutoModelForCausalLM.from_pretrained(merged).generate(ids, max_new_tokens=5)[0, ids.shape[1] :]
        assert (sample["prompt"], sample["answer"]) == (prompt, tokenizer.decode(answer))
    assert "\x1b" not in str(result)


def test_runaway_repetition_is_flagged_but_is_no_failure(tmp_path):
    result = check_model(save_base(tmp_path / "echo", "gpt2", initializer_range=1e-3, n_embd=64, n_positions=512))
    assert result.passed and statuses(result)["generation"] == "warn" and "[repeats]" in str(result)


def test_a_loop_is_a_long_enough_repeated_ending():
    assert loops([9, 8, *[1] * 24]) and loops([9, *range(10), *range(10), *range(10)])
    assert not loops([1] * 23) and not loops([*range(20), *range(20)]) and not loops([*[1] * 40, 2]) and not loops([])


def test_a_full_run_without_a_baseline_still_checks_the_fingerprint(tmp_path):
    model, tokenizer = tiny_model(), chat_tokenizer()
    finish(model, tokenizer, tmp_path, 0.01, fingerprint=False)
    record_fingerprint(model, tokenizer, tmp_path, None, write=False)
    assert not (tmp_path / "fingerprint.json").exists()
    record_fingerprint(model, tokenizer, tmp_path, None)
    found = statuses(check_model(tmp_path, max_new_tokens=1))
    assert (found["fingerprint"], found["update"]) == ("pass", "skip")


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["adapter", "whole"])
def test_a_model_under_fsdp2_gives_the_fingerprint_of_the_plain_one(tmp_path, mesh, kind):
    base = save_base(tmp_path / "base", "llama_tied")
    run = adapter_run(tmp_path, base=base) if kind == "adapter" else full_run(tmp_path, "llama_tied")
    record_fingerprint(run.model, chat_tokenizer(), tmp_path / "plain", None)
    for module in [*(m for m in run.model.modules() if type(m).__name__ == "LlamaDecoderLayer"), run.model]:
        fully_shard(module, mesh=mesh)
    record_fingerprint(run.model, chat_tokenizer(), run.folder, None)
    assert all(isinstance(weight, DTensor) for weight in run.model.parameters())
    plain, sharded = read_fingerprint(tmp_path / "plain"), read_fingerprint(run.folder)
    assert (sharded["live"], sharded["tied"]) == (plain["live"], True)
    assert check_model(run.folder, max_new_tokens=1).passed


def test_the_fingerprint_is_the_live_models_log_probabilities_and_names_no_path(tmp_path):
    (tmp_path / "private.jsonl").write_text("")
    run = adapter_run(tmp_path, datasets=[str(tmp_path / "private.jsonl"), "gone/private.csv", "maker/data"])
    record = read_fingerprint(run.folder)
    scores = run.model(torch.tensor(record["probes"][:1])).logits[0].log_softmax(-1)
    expected = scores.gather(1, torch.tensor(record["columns"][0])).flatten().tolist()
    assert record["live"]["trained"][: len(expected)] == pytest.approx(expected, abs=1e-6)
    assert record["run"]["datasets"] == ["maker/data"]
    assert tmp_path.name not in (run.folder / "fingerprint.json").read_text()


def test_probing_leaves_the_model_and_the_random_state_as_they_were(tmp_path):
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig(target_modules=["q_proj"], lora_dropout=0.5)).train()
    nudge(model, 0.01)
    next(weight for weight in model.parameters() if weight.requires_grad).requires_grad_(False)

    def state():
        weights = [(weight.data_ptr(), weight.dtype, weight.requires_grad) for weight in model.parameters()]
        return weights, [(m.training, len(m._forward_hooks)) for m in model.modules()], torch.get_rng_state().tolist()

    before = state()
    record_fingerprint(model, chat_tokenizer(), tmp_path, take_baseline(model, chat_tokenizer()))
    assert state() == before


@pytest.mark.slow
def test_the_check_loads_in_a_process_that_cannot_import_this_package(
    merged, tmp_path, fresh_process, monkeypatch, capfd
):
    (tmp_path / "site").mkdir()
    ours = "repr([(name, module) for name, module in sys.modules.items() if name.startswith('chunk_trl')])"
    report = f"open({str(tmp_path / 'imported')!r}, 'w').write({ours})"
    (tmp_path / "site/sitecustomize.py").write_text(f"import atexit, sys\natexit.register(lambda: {report})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    (merged / "chat_template.jinja").unlink()
    capfd.readouterr()
    assert check_command([str(merged), "--json", "--max-new-tokens", "2"]) == 1
    rows = {row["name"]: row["status"] for row in json.loads(capfd.readouterr().out)["findings"]}
    assert (rows["fingerprint"], rows["template"]) == ("pass", "fail")
    assert (tmp_path / "imported").read_text() == "[('chunk_trl', None)]"

"""From real training steps to a load by repo id."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers.utils import cached_file
from trl import SFTConfig, SFTTrainer

import chunk_trl
from chunk_trl import MergeAndPushCallback, cli, publish
from chunk_trl.errors import InputError
from chunk_trl.launch import run as launch
from chunk_trl.trainers import fingerprinting
from tests.artifacts.runs import IDS, contents, edit_json, load_whole, logits, save_base
from tests.loopback_hub import READ_TOKEN

REPO = "tester/model"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {
        "messages": [
            {"role": "system", "content": "Hi"},
            {"role": "user", "content": f"{n}?"},
            {"role": "assistant", "content": f"Zanzibar {n}"},
        ]
    }
    for n in range(2)
]
LOAD_BY_ID = f"""
import sys
sys.modules["chunk_trl"] = sys.modules["peft"] = None
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained({REPO!r})
save_file({{"logits": model(torch.tensor({IDS.tolist()})).logits}}, sys.argv[1])
"""


def trainer_for(tmp_path, callback, *, classes=(SFTTrainer, SFTConfig), model=None, peft_config=None, **settings):
    trainer_class, config_class = classes
    usual = dict(max_steps=2, learning_rate=1e-2, use_cpu=True, bf16=False, disable_tqdm=True, report_to=[])
    return trainer_class(
        model=model or save_base(tmp_path / "base"),
        args=config_class(str(tmp_path / "run"), **{**usual, **settings}),
        train_dataset=Dataset.from_list(ROWS),
        peft_config=peft_config,
        callbacks=[callback],
    )


@pytest.mark.parametrize("method", ["lora", "dense", "dense under autocast", "chunks"])
def test_the_callback_takes_a_trainer_through_the_gate(tmp_path, hub, method):
    options = {
        "lora": lambda: dict(peft_config=LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")),
        "dense": dict,
        "dense under autocast": lambda: dict(bf16=True),
        "chunks": lambda: dict(classes=(chunk_trl.ChunkSFTTrainer, chunk_trl.ChunkSFTConfig), chunk_num=2, max_steps=4),
    }[method]()
    callback = MergeAndPushCallback(max_new_tokens=1)
    trainer = trainer_for(tmp_path, callback, hub_model_id=REPO, **options)
    assert not hub.repos
    trainer.train()
    assert not {"fail", "skip"} & {finding.status for finding in callback.result.check.findings}
    live = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    torch.testing.assert_close(logits(load_whole(REPO)), logits(live))
    assert json.loads(hub.repos[REPO].files["fingerprint.json"])["tokenizer"]["stop_token_ids"] == [2]


def test_the_callback_pushes_a_stock_trainers_model_with_its_cache_on_and_all_that_its_base_had(tmp_path, hub):
    trainer = trainer_for(tmp_path, MergeAndPushCallback(REPO, max_new_tokens=1))
    (tmp_path / "base/LICENSE").write_text("Use it well.")
    trainer.train()
    assert load_whole(REPO).config.use_cache and hub.repos[REPO].files["LICENSE"] == b"Use it well."


@pytest.mark.parametrize("config", [None, LoraConfig(), LoraConfig(use_dora=True)], ids=["dense", "lora", "dora"])
def test_the_callback_loses_no_run_to_a_generation_config_that_transformers_would_not_save(tmp_path, hub, config):
    base, callback = save_base(tmp_path / "base"), MergeAndPushCallback(REPO, max_new_tokens=1)
    edit_json(tmp_path / "base/generation_config.json", temperature=0.6, do_sample=False, _from_model_config=False)
    with pytest.warns(UserWarning, match="temperature=0.6"):
        trainer = trainer_for(tmp_path, callback, model=base, peft_config=config)
    trainer.train()
    assert {finding.status for finding in callback.result.check.findings} == {"pass"}, callback.result.check
    load_whole(REPO).save_pretrained(tmp_path / "saved again")


@pytest.mark.parametrize("config", [None, LoraConfig()], ids=["dense", "lora"])
def test_the_callback_never_saves_over_the_base(tmp_path, config):
    before = contents(base := save_base(tmp_path / "base"))
    (tmp_path / "run").symlink_to(base)
    with pytest.raises(InputError, match="holds the model that this run starts from"):
        trainer_for(tmp_path, MergeAndPushCallback(REPO), model=base, peft_config=config)
    assert contents(base) == before


def test_the_callback_refuses_a_bad_token_before_training(tmp_path):
    with pytest.raises(InputError, match="can only read"):
        trainer_for(tmp_path, MergeAndPushCallback(REPO, token=READ_TOKEN))


def test_the_callback_refuses_the_trainers_own_unchecked_push(tmp_path):
    with pytest.raises(InputError, match="uploads unchecked"):
        trainer_for(tmp_path, MergeAndPushCallback(REPO), push_to_hub=True, hub_model_id=REPO)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs `chunk-trl sft --push_to_hub` in this process, and notes the logits of each model that it trains."""
    data = tmp_path / "train.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    held_out = tmp_path / "other.jsonl"
    held_out.write_text(data.read_text().replace("?", "??"))
    record = fingerprinting.record_fingerprint

    def run(model, *flags):
        paths = ["--model_name_or_path", model, "--dataset_name", str(data), "--output_dir", str(tmp_path / "run")]
        paths += ["--eval_dataset_name", str(held_out)]
        steps = ["--max_steps", "2", "--per_device_train_batch_size", "1", "--gradient_accumulation_steps", "1"]
        return cli.main(["sft", *paths, *steps, "--dtype", "float32", "--push_to_hub", "--hub_model_id", REPO, *flags])

    def note_and_record(model, *args, **kwargs):
        run.live.append(logits(model.eval()))
        record(model, *args, **kwargs)

    run.live = []
    monkeypatch.setattr(fingerprinting, "record_fingerprint", note_and_record)
    monkeypatch.setattr(launch, "publish", partial(publish, max_new_tokens=4))
    return run


def test_a_recipe_tests_the_token_first_and_finishes_a_failed_push_without_retraining(recipe, hub, tmp_path):
    base, rate = save_base(tmp_path / "base"), ("--learning_rate", "3e-2")
    assert recipe(base, *rate, "--hub_token", READ_TOKEN) == 2 and not recipe.live
    hub.fail("commit", *[502] * 6)
    assert recipe(base, *rate) == 1 and list(hub.repos[REPO].files) == [".gitattributes"]
    assert recipe(base, *rate) == 0 and len(recipe.live) == 1
    torch.testing.assert_close(logits(load_whole(REPO)), recipe.live[0])
    private = (b"Zanzibar", tmp_path.name.encode(), b"train.jsonl")
    assert not [name for name, content in hub.repos[REPO].files.items() if any(word in content for word in private)]


@pytest.mark.parametrize(
    ("held_out", "rate", "said"), [("Zanzibar 0", "1e-5", "not learning"), ("%&" * 20, "3e-2", "worse than its base")]
)
def test_a_recipe_keeps_a_poor_model_back_and_names_the_command_that_pushes_it(
    recipe, hub, tmp_path, capsys, held_out, rate, said
):
    chat = [{"role": "user", "content": "0?"}, {"role": "assistant", "content": held_out}]
    (tmp_path / "held_out.jsonl").write_text(json.dumps({"messages": chat}))
    flags = ["--eval_dataset_name", str(tmp_path / "held_out.jsonl"), "--learning_rate", rate, "--hub_revision", "try"]
    flags += ["--max_steps", "8"]
    assert recipe(save_base(tmp_path / "base"), *flags) == 1 and not hub.repos
    error = capsys.readouterr().err.rpartition("Error:")[2]
    assert said in error
    assert cli.main([*shlex.split(re.search("`chunk-trl (.*)`", error)[1]), "--max_new_tokens=1"]) == 0
    repo = hub.repos[REPO]
    assert said in repo.commits[repo.branches["try"]]["README.md"].decode().partition("A fine-tune")[0]


def test_the_adapter_scripts_are_the_commands(run, hub, tmp_path, monkeypatch):
    merged, short = str(tmp_path / "merged"), "--max_new_tokens=1"
    for name, argv, status in [
        ("merge", [str(run.folder), merged], 0),
        ("merge", [str(run.folder), merged], 2),
        ("check", [merged, short], 0),
        ("push", [merged, REPO, short], 0),
    ]:
        monkeypatch.setattr(sys, "argv", [name, *argv])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(Path(__file__).parents[2] / "adapters" / f"{name}.py"), run_name="__main__")
        assert ended.value.code == status
    assert "model.safetensors" in hub.repos[REPO].files


@pytest.fixture(scope="session")
def smollm():
    """Fetched before the test is confined to the loopback Hub, which then serves it as the base."""
    names = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    return {name: Path(cached_file(SMOLLM, name)) for name in names}


@pytest.mark.real_model
@pytest.mark.parametrize("flags", [["--peft_type", "curlora"], ["--chunk_num", "2"]], ids=["curlora", "chunks"])
def test_smollm_loads_by_repo_id_without_this_package_and_gives_the_live_logits(
    smollm, recipe, hub, tmp_path, request, flags
):
    if "curlora" in flags:
        request.getfixturevalue("fresh_process")
    for folder in (tmp_path, hub.home):  # Gigabytes, which pytest would keep for three runs.
        request.addfinalizer(partial(shutil.rmtree, folder))
    hub.add_repo(SMOLLM, {name: path.read_bytes() for name, path in smollm.items()})
    assert recipe(SMOLLM, *flags) == 0
    subprocess.run([sys.executable, "-c", LOAD_BY_ID, tmp_path / "logits"], cwd=tmp_path, check=True)
    torch.testing.assert_close(load_file(tmp_path / "logits")["logits"], recipe.live[0], atol=1e-3, rtol=0)
    card = hub.repos[REPO].files["README.md"].decode()
    assert f"base_model: {SMOLLM}" in card and "| update | pass |" in card and "training_loss.png" in card

import json
import shlex

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from chunk_trl import cli, plan_run
from chunk_trl.errors import InputError
from chunk_trl.launch import sizing
from chunk_trl.planner import needs, plan
from chunk_trl.planner.simulation import training
from chunk_trl.trainers import workload
from tests.tiny import save_tiny

WIDE = LlamaConfig(vocab_size=1024, hidden_size=2048, intermediate_size=8192, num_hidden_layers=1)


@pytest.fixture
def no_comparison(monkeypatch):
    monkeypatch.setattr(plan, "alternatives", lambda *_: [])


@pytest.fixture
def ask(tmp_path, capsys):
    WIDE.save_pretrained(tmp_path / "config-only")

    def run(flags):
        sizes = f"--model_name_or_path {tmp_path / 'config-only'} --max_length 128 --max_steps 100"
        status = cli.main(["plan", *shlex.split(f"{sizes} {flags}")])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


def test_a_config_alone_gives_a_plan_in_bf16_beside_the_other_methods(ask):
    status, found = ask("--gpu_memory 2.75GiB --host_memory 32GiB --per_device_train_batch_size 1 --json")
    assert (status, found["fits"], found["steps"], found["dtype"]) == (0, True, 100, "bfloat16")
    assert (found["chunk_num"], found["chunk_assist_rank"], found["chunk_batch_tokens"] > 0) == (256, "full", True)
    assert sum(found["device_parts"].values()) == found["device_peak_bytes"] <= 0.75 * 2**30
    assert found["disk_bytes"] > found["device_parts"]["weights"] < found["host_peak_bytes"]
    peaks = {other["method"]: other["device_peak_bytes"] for other in found["alternatives"] if other["checkpointing"]}
    assert peaks["qlora"] < peaks["lora"] < peaks["dense"] and peaks["curlora_4bit"] < peaks["curlora"]
    assert len(found["alternatives"]) == 10 and found["seconds_estimate"] == 100 * found["step_seconds_estimate"] > 0


@pytest.mark.usefixtures("no_comparison")
@pytest.mark.parametrize(
    "flags, change",
    [
        ("--gpu_memory 3GiB --chunk_num 1", "--chunk_num auto"),
        ("--gpu_memory 8GiB --host_memory 3.7GiB --chunk_num 8 --chunk_state cpu", "--chunk_state disk"),
        ("--gpu_memory 2.14GiB --per_device_train_batch_size 1", "--load_in_4bit"),
        ("--gpu_memory 2.75GiB --max_steps 2 --per_device_train_batch_size 1 --chunk_assist_rank 16", "--max_steps"),
    ],
)
def test_what_does_not_fit_exits_1_with_a_change_that_does(ask, flags, change):
    status, found = ask(f"{flags} --activation_checkpointing true --json")
    assert (status, found["fits"]) == (1, False)
    advice = next(line for line in found["changes"] if change in line).removesuffix(" or more")
    assert ask(f"{flags} --activation_checkpointing true {advice}")[0] == 0


@pytest.mark.usefixtures("no_comparison")
@pytest.mark.parametrize(
    "flags", ["", "--packing --packing_strategy wrapped --max_length 64", "--dataloader_drop_last"]
)
def test_the_steps_are_those_that_the_recipe_takes(job, capsys, flags):
    argv = job.argv(f"--max_steps -1 --num_train_epochs 1.5 --per_device_train_batch_size 3 {flags}")
    argv += ["--gradient_accumulation_steps", "2", "--save_strategy", "no"]
    assert cli.main(["plan", *argv, "--json"]) == 0
    steps = json.loads(capsys.readouterr().out)["steps"]
    assert not job.out.exists()
    assert cli.main(["sft", *argv]) == 0 and job.report["steps"] == steps


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--gpu_memory 24", "such as 24GiB"),
        ("--host_memory lots", "--host_memory lots is not an amount"),
        ("--gpu_memory 2GiB", "leaves nothing"),
        ("--max_steps -1", "--dataset_name, or --max_length and --max_steps"),
        ("--gpu_memory 24GiB --num_gpus 0", "1 or more"),
        ("--gpu_memory 24GiB --num_gpus 2 --engine single", "uses one GPU"),
        ("--peft_type lora --lora_target_modules nowhere", "nowhere"),
        ("--task glue", "invalid choice"),
    ],
)
def test_bad_flags_exit_2(ask, flags, message):
    status, printed = ask(flags)
    assert status == 2 and message in printed


@pytest.mark.usefixtures("no_comparison")
def test_plan_run_takes_a_config_and_the_flags_as_keywords():
    sizes = dict(gpu_memory=80 * 2**30, max_length=128, max_steps=50)
    found = plan_run(WIDE, task="dpo", num_gpus=2, engine="zero3", **sizes)
    assert (found.fits, found.engine, found.chunk_num) == (True, "zero3", 1)
    assert "16 pairs" in str(found) and "estimated" in str(found)
    with pytest.raises(InputError, match="Did you mean chunk_num"):
        plan_run(WIDE, chunk_nun=2, **sizes)


@pytest.fixture
def memory(job, monkeypatch):
    """Sets the host's memory, in units of the bytes of a small model's fp32 weights."""
    save_tiny(job.model, hidden_size=256, intermediate_size=1024, num_hidden_layers=2)
    monkeypatch.setattr(needs, "CPU_PROCESS_BYTES", 0)
    weights = (job.folder / "model" / "model.safetensors").stat().st_size
    return lambda units: monkeypatch.setattr(workload, "host_memory", lambda: int(units * weights))


def test_a_recipe_prints_its_plan_and_follows_it(job, memory, capsys):
    memory(5)
    assert job.run("--chunk_assist_rank 0") == 0
    printed, chunks = capsys.readouterr().out, job.report["chunks"]["chunk_num"]
    assert chunks > 1 and printed.index(f"in {chunks} chunks") < printed.index("device     cpu")
    assert f"checkpointing {'on' if job.report['settings']['activation_checkpointing'] else 'off'}" in printed


def test_a_recipe_that_cannot_fit_says_so_before_loading(job, memory, monkeypatch, capsys):
    memory(0.1)
    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", None)
    assert job.run("--peft_type lora --dtype bfloat16") == 1
    assert "It does not fit" in capsys.readouterr().err


def test_a_tight_cpu_gets_bf16_and_single_rows_and_a_resume_keeps_them(job, memory):
    argv = ["sft", "--model_name_or_path", job.model, "--dataset_name", job.train, "--output_dir", str(job.out)]
    argv += ["--chunk_num=24", "--chunk_update_interval=1", "--chunk_assist_rank=0", "--resume_from_checkpoint=auto"]
    argv += ["--lr_scheduler_type=constant"]
    memory(1.15)
    assert cli.main([*argv, "--max_steps=2"]) == 0
    first = job.report
    assert first["dtype"] == "bfloat16" and first["settings"]["gradient_accumulation_steps"] == 8
    memory(1000)
    assert cli.main([*argv, "--max_steps=3"]) == 0
    assert (job.report["steps"], job.report["dtype"], job.report["settings"]) == (3, "bfloat16", first["settings"])


@pytest.mark.slow
def test_a_model_larger_than_the_ram_streams_from_disk_and_a_resume_keeps_that(job, memory, monkeypatch, capsys):
    memory(1.8)  # of two layers in fp32, and so less than eight take in bf16
    monkeypatch.setattr(needs, "MOST_SHARED_BYTES", 2**18)
    save_tiny(job.model, hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    flags = "--chunk_num=64 --chunk_update_interval=1 --lr_scheduler_type=constant --resume_from_checkpoint=auto"
    flags += " --chunk_assist_rank=0"
    assert job.run(f"{flags} --max_steps=1") == 0
    assert "of weights, from disk" in capsys.readouterr().out and job.report["chunks"]["chunk_weights"] == "disk"
    memory(1000)
    assert job.run(f"{flags} --max_steps=2") == 0
    assert (job.report["steps"], job.report["chunks"]["chunk_weights"]) == (2, "disk")


def test_a_model_that_cannot_be_traced_still_trains(job, monkeypatch, capsys):
    monkeypatch.setattr(training, "make_fake", lambda model: torch.zeros(2).view(3))
    assert job.run() == 0
    assert "cannot be traced" in capsys.readouterr().out and job.report["steps"] == 4
    assert cli.main(["plan", *job.argv()]) == 1


def test_too_little_disk_is_warned_of_at_the_start(job, monkeypatch):
    monkeypatch.setattr("chunk_trl.launch.output.folder.OutputFolder.free_bytes", lambda _: 1000)
    assert job.run() == 0 and "The run may write" in job.report["warnings"][0]


def test_sizes_are_binary_or_decimal_as_written():
    assert [sizing._bytes("", text) for text in ("24GiB", "24 gb", "1.5G", "512MiB")] == [
        24 * 2**30,
        24e9,
        1.5e9,
        2**29,
    ]


@pytest.mark.usefixtures("no_comparison")
def test_frozen_layers_hold_no_trainable_adapter():
    deep = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=4)
    flags = dict(peft_type="lora", lora_r=8, lora_target_modules=["q_proj"], max_length=8, max_steps=1)
    assert f"trains     {1 * 8 * 128:,} weights" in str(plan_run(deep, freeze_layers="0-2", **flags))
